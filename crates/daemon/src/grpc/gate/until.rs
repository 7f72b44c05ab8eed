//! Ends a call's streams when its token ends.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::SystemTime,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use http_body::{Body as HttpBody, Frame, SizeHint};
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body};

use crate::{access, error::Error};

/// The ways in which a token can end.
#[derive(Debug, Clone, Default)]
pub struct Life {
    pub revoked: Option<CancellationToken>,
    pub expires: Option<SystemTime>,
}

impl Life {
    pub async fn end(self) -> Error {
        let left = self.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            biased;
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some() => access::expired(),
            () = self.revoked.unwrap_or_default().cancelled_owned() => access::revoked(),
        }
    }

    /// A handler may have passed its request's stream to a task, which outlives the response.
    pub fn request(&self, body: Body) -> Body {
        self.limit(body, Err)
    }

    pub fn response(&self, body: Body) -> Body {
        self.limit(body, |status| {
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        })
    }

    fn limit(&self, body: Body, last_frame: fn(Status) -> Result<Frame<Bytes>, Status>) -> Body {
        if self.revoked.is_none() && self.expires.is_none() {
            return body;
        }
        Body::new(Until { body, end: Some(self.clone().end().boxed()), last_frame })
    }
}

struct Until {
    body: Body,
    end: Option<BoxFuture<'static, Error>>,
    last_frame: fn(Status) -> Result<Frame<Bytes>, Status>,
}

impl HttpBody for Until {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(Poll::Ready(error)) = self.end.as_mut().map(|end| end.poll_unpin(context)) {
            (self.body, self.end) = (Body::empty(), None);
            return Poll::Ready(Some((self.last_frame)(error.into())));
        }
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
