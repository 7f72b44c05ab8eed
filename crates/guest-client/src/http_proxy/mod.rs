//! Sends one request of a preview through the proxy.

mod headers;

use std::{
    io,
    time::{Duration, SystemTime},
};

pub use headers::{PATH_PREFIX, PreviewRequest, UrlForm};
use http::{HeaderMap, Request, Response};
use sandtree_common::{Error, Reason, Result};
use sandtree_proxy::Policy;
use tokio::time::timeout;
use tonic::body::Body;

use crate::ports::{Tunnel, byte_stream};

/// Until a response's headers have come. A long poll takes less.
const HEAD_LIMIT: Duration = Duration::from_secs(300);

struct PreviewPolicy<'a, F> {
    visit: &'a PreviewRequest,
    is_credential: F,
}

impl<F: Fn(&str) -> bool> Policy for PreviewPolicy<'_, F> {
    fn is_credential(&self, secret: &str) -> bool {
        (self.is_credential)(secret)
    }

    fn edit_request(&self, headers: &mut HeaderMap) {
        self.visit.rewrite_request(headers);
    }

    fn edit_response(&self, headers: &mut HeaderMap) {
        self.visit.rewrite_response(headers);
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let left = self.visit.expires.duration_since(SystemTime::now()).unwrap_or_default();
        tokio::spawn(self.visit.revoked.clone().run_until_cancelled_owned(timeout(left, task)));
    }
}

/// All that it starts ends when the ticket expires or is revoked.
pub async fn relay(
    visit: &PreviewRequest,
    mut request: Request<Body>,
    tunnel: Tunnel,
    is_credential: impl Fn(&str) -> bool,
) -> Result<Response<Body>> {
    *request.uri_mut() = visit.target(request.uri()).ok_or_else(|| Error::invalid("the request has no path"))?;
    let policy = PreviewPolicy { visit, is_credential };
    let response = timeout(HEAD_LIMIT, sandtree_proxy::forward(request, byte_stream(tunnel), &policy)).await;
    let late = |_| Error::new(Reason::GuestUnresponsive, "the server in the sandbox did not answer in time");
    Ok(response.map_err(late)?.map_err(broken)?.map(Body::new))
}

/// The tunnel's own error, if that was the cause.
fn broken(error: sandtree_proxy::Error) -> Error {
    let mut causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    let tunnels = causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref::<Error>());
    tunnels.cloned().unwrap_or_else(|| Error::new(Reason::ConnectionLost, error.to_string()))
}
