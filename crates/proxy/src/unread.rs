//! A server that answers before it has read the request's body must go on reading. Otherwise it closes the connection
//! on a client that is still writing, and most clients then report a broken pipe in place of the answer.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Request, Version, header};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};

const DISCARD_LIMIT: Duration = Duration::from_secs(30);

/// A request's body. What is unread when it is dropped is read and discarded, for a limited time.
#[derive(Debug)]
pub struct RequestBody {
    body: Option<Incoming>,
    /// In HTTP/2 the answer arrives anyway.
    is_http_1: bool,
    /// The client sends the body only once the first read has asked for it.
    is_withheld: bool,
}

impl RequestBody {
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let is_http_1 = request.version() < Version::HTTP_2;
        let is_withheld = request.headers().contains_key(header::EXPECT);
        request.map(|body| Self { body: Some(body), is_http_1, is_withheld })
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.is_withheld = false;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if frame.is_none() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut body) =
            self.body.take().filter(|body| self.is_http_1 && !self.is_withheld && !body.is_end_stream())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(tokio::time::timeout(DISCARD_LIMIT, discard));
        }
    }
}
