//! A request's host, query string, length and form.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{
    BoxError,
    body::Body,
    extract::{FromRequest, Multipart, Request, multipart::Field},
    http::{HeaderMap, StatusCode},
    middleware::Next,
    response::Response,
};
use futures::StreamExt;

use crate::{
    caller::header,
    failure::{Failure, Result},
    limits::FORM_GAP_BYTES,
};

/// A layer for routes that take no query string, where one would otherwise be ignored.
pub async fn refuse_query(request: Request, next: Next) -> Result<Response> {
    match request.uri().query().filter(|query| !query.is_empty()) {
        Some(query) => {
            let name = query.split(['=', '&']).next().unwrap_or_default();
            Err(Failure::invalid(format!("unknown field `{name}`: this route takes no query string")))
        }
        None => Ok(next.run(request).await),
    }
}

/// With its port, as the caller named it.
pub fn host(request: &Request) -> Option<&str> {
    header(request.headers(), "host").or(request.uri().authority().map(|authority| authority.as_str()))
}

/// Zero if the request doesn't say.
pub fn content_length(headers: &HeaderMap) -> u64 {
    header(headers, "content-length").and_then(|length| length.parse().ok()).unwrap_or(0)
}

/// A multipart body whose parts may be large. The parser holds in memory all that comes between them, so that is limited.
pub struct Form {
    parts: Multipart,
    /// How much more may be read.
    allowance: Arc<AtomicUsize>,
}

impl Form {
    pub async fn open(request: Request) -> Result<Self> {
        let allowance = Arc::new(AtomicUsize::new(0));
        let left = allowance.clone();
        let request = request.map(|body| {
            Body::from_stream(body.into_data_stream().map(move |piece| {
                let piece = piece?;
                left.store(left.load(Relaxed).saturating_sub(piece.len()), Relaxed);
                if left.load(Relaxed) == 0 { Err(BoxError::from("past the limit")) } else { Ok(piece) }
            }))
        });
        let parts = Multipart::from_request(request, &()).await.map_err(|error| Failure::invalid(error.body_text()))?;
        Ok(Self { parts, allowance })
    }

    pub async fn next_part(&mut self) -> Result<Option<Field<'_>>> {
        self.allowance.store(FORM_GAP_BYTES, Relaxed);
        let part = self.parts.next_field().await;
        if self.allowance.swap(usize::MAX, Relaxed) == 0 {
            let message = format!("no part of the form begins within {FORM_GAP_BYTES} bytes");
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        part.map_err(|error| Failure::new(error.status(), error.body_text()))
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, extract::DefaultBodyLimit, routing::post};
    use futures::stream;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn a_form_is_limited_between_its_parts_and_not_inside_them() {
        let read = async |request| {
            let mut form = Form::open(request).await?;
            while let Some(part) = form.next_part().await? {
                assert_eq!(part.bytes().await.unwrap().len(), FORM_GAP_BYTES);
            }
            Ok::<_, Failure>(())
        };
        let router = Router::new().route("/", post(read)).layer(DefaultBodyLimit::disable());
        for (start, status) in [("--b\r\nname: value\r\n\r\n", 200), ("--b\r\nname: ", 413), ("before", 413)] {
            let text = format!("{start}{}\r\n--b--\r\n", "a".repeat(FORM_GAP_BYTES));
            // Small and one at a time, as from a socket: the parser reads a few pieces ahead.
            let pieces: Vec<_> = text.as_bytes().chunks(1 << 18).map(Vec::from).collect();
            let pieces = stream::iter(pieces).then(async |piece: Vec<u8>| {
                tokio::task::yield_now().await;
                Ok::<_, BoxError>(piece)
            });
            let request = Request::post("/").header("content-type", "multipart/form-data; boundary=b");
            let response = router.clone().oneshot(request.body(Body::from_stream(pieces)).unwrap()).await.unwrap();
            assert_eq!(response.status(), status, "{start:?}");
        }
    }
}
