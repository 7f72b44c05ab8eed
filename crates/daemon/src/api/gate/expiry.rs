//! Ends a call's streams when its token or its tenant ends.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::SystemTime,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as HttpBody, Frame};
use parking_lot::Mutex;
use sandtree_common::{Error, Reason};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Status, body::Body};

use crate::{api::status::to_status, auth};

/// The ways in which a call can lose its right to go on.
#[derive(Debug, Clone, Default)]
pub struct CallLimit {
    pub revoked: Option<CancellationToken>,
    pub tenant_deleted: Option<CancellationToken>,
    pub expires: Option<SystemTime>,
}

impl CallLimit {
    pub async fn end(self) -> Error {
        let left = self.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            biased;
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some() => auth::expired(),
            () = self.revoked.unwrap_or_default().cancelled_owned() => auth::revoked(),
            () = self.tenant_deleted.unwrap_or_default().cancelled_owned() => Error::new(Reason::TenantNotFound, "the tenant was deleted"),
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
        if (self.revoked.is_none() && self.tenant_deleted.is_none() && self.expires.is_none()) || body.is_end_stream() {
            return body;
        }
        let (shared, end) = (Arc::new(Mutex::new(Shared { body, ending: None, reader: None })), self.clone().end());
        let watched = shared.clone();
        // A task, since hyper doesn't poll a body while its client doesn't read, and the body may hold a command back.
        let watcher = AbortOnDropHandle::new(tokio::spawn(async move {
            let ended = Shared { ending: Some(end.await), body: Body::empty(), reader: None };
            let before = std::mem::replace(&mut *watched.lock(), ended);
            before.reader.iter().for_each(Waker::wake_by_ref);
        }));
        Body::new(Limited { shared, last_frame, _watcher: watcher })
    }
}

struct Shared {
    body: Body,
    ending: Option<Error>,
    reader: Option<Waker>,
}

struct Limited {
    shared: Arc<Mutex<Shared>>,
    last_frame: fn(Status) -> Result<Frame<Bytes>, Status>,
    _watcher: AbortOnDropHandle<()>,
}

impl HttpBody for Limited {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let mut shared = self.shared.lock();
        if let Some(error) = shared.ending.take() {
            return Poll::Ready(Some((self.last_frame)(to_status(error))));
        }
        shared.reader = Some(context.waker().clone());
        Pin::new(&mut shared.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        let shared = self.shared.lock();
        shared.ending.is_none() && shared.body.is_end_stream()
    }
}

impl Drop for Limited {
    /// Now, and not when the aborted task gets its turn.
    fn drop(&mut self) {
        self.shared.lock().body = Body::empty();
    }
}
