//! Limits the number of values in a JSON text. Parsed, a value of two bytes can take hundreds, so a limit on bytes alone
//! does not bound a request's memory.

use std::sync::{Arc, OnceLock};

use axum::{
    BoxError,
    body::Body,
    extract::Request,
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use serde::de::DeserializeOwned;

use crate::{
    failure::{Failure, Result},
    limits::JSON_VALUES,
};

/// Takes a text in pieces, and keeps none of it. Each `[`, `{` or `,` outside a string counts as one value.
#[derive(Default)]
struct Counter {
    values: usize,
    in_string: bool,
    after_backslash: bool,
}

impl Counter {
    fn add(&mut self, text: &[u8]) -> Result<()> {
        for byte in text {
            match byte {
                _ if self.after_backslash => self.after_backslash = false,
                b'\\' => self.after_backslash = self.in_string,
                b'"' => self.in_string = !self.in_string,
                b'[' | b'{' | b',' if !self.in_string => self.values += 1,
                _ => {}
            }
        }
        if self.values > JSON_VALUES {
            let message = format!("a request's JSON can hold {JSON_VALUES} values");
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(())
    }
}

/// For a text that has been read whole, and is yet to be parsed.
pub fn check(text: &[u8]) -> Result<()> {
    Counter::default().add(text)
}

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    check(text)?;
    serde_json::from_slice(text).map_err(Failure::invalid)
}

/// A layer for routes whose bodies are all JSON. It reads nothing that the route doesn't.
pub async fn limit(request: Request, next: Next) -> Response {
    let (refusal, mut counter) = (Arc::new(OnceLock::new()), Counter::default());
    let noted = refusal.clone();
    let request = request.map(|body| {
        Body::from_stream(body.into_data_stream().map(move |piece| {
            let piece = piece?;
            counter.add(&piece).map_err(|failure| noted.get_or_init(|| failure).message.clone())?;
            Ok::<_, BoxError>(piece)
        }))
    });
    let response = next.run(request).await;
    refusal.get().map_or(response, |failure| failure.clone().into_response())
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, middleware, routing::post};
    use serde_json::{Value, json};
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn json_is_refused_one_value_past_its_limit_however_it_is_cut() {
        let router = Router::new().route("/", post(async |_: Json<Value>| ())).layer(middleware::from_fn(limit));
        for (count, status) in [(JSON_VALUES, 200), (JSON_VALUES + 1, 413)] {
            let text = json!(vec![r#"[{,"\"#; count]).to_string();
            assert_eq!(parse::<Value>(text.as_bytes()).is_ok(), status == 200);
            let pieces: Vec<_> = text.as_bytes().chunks(7).map(|piece| Ok::<_, BoxError>(piece.to_vec())).collect();
            let body = Body::from_stream(futures::stream::iter(pieces));
            let request = Request::post("/").header("content-type", "application/json").body(body).unwrap();
            assert_eq!(router.clone().oneshot(request).await.unwrap().status(), status);
        }
    }
}
