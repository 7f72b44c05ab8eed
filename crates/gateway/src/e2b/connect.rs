//! The Connect protocol in its JSON form, which is all that E2B's clients speak.

use std::time::Duration;

use axum::{
    Json,
    body::{Body, BodyDataStream},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::prelude::*;
use bytes::{Buf, Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    caller,
    failure::{Failure, Result},
    limits::BODY_BYTES,
};

const END: u8 = 2;
const KEEP_ALIVE: Duration = Duration::from_secs(20);

pub fn code(status: StatusCode) -> &'static str {
    match status.as_u16() {
        400 | 405 | 415 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        409 => "already_exists",
        413 | 429 | 507 => "resource_exhausted",
        501 => "unimplemented",
        502 | 503 => "unavailable",
        504 => "deadline_exceeded",
        _ => "internal",
    }
}

/// Whom the call is to act as. Empty is the sandbox's default.
pub fn user(headers: &HeaderMap) -> String {
    let encoded = caller::header(headers, "authorization").and_then(|value| value.strip_prefix("Basic "));
    let pair = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()).unwrap_or_default();
    String::from_utf8_lossy(&pair).split(':').next().unwrap_or_default().into()
}

/// A request's body.
pub struct Messages {
    body: BodyDataStream,
    unread: BytesMut,
}

impl Messages {
    pub fn new(headers: &HeaderMap, body: Body) -> Result<Self> {
        if !caller::header(headers, "content-type").is_some_and(|kind| kind.contains("json")) {
            return Err(Failure::unsupported("Connect's binary form"));
        }
        Ok(Self { body: body.into_data_stream(), unread: BytesMut::new() })
    }

    /// Whether that many bytes have come before the end.
    async fn fill(&mut self, bytes: usize) -> Result<bool> {
        while self.unread.len() < bytes {
            let Some(data) = self.body.next().await else { return Ok(false) };
            self.unread.extend(data.map_err(Failure::invalid)?);
        }
        Ok(true)
    }

    /// Of a call that has no stream.
    pub async fn whole<T: DeserializeOwned>(mut self) -> Result<T> {
        if self.fill(BODY_BYTES + 1).await? {
            return Err(too_large());
        }
        crate::json::parse(&self.unread)
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let cut = || Failure::invalid("the request ends inside a message");
        if !self.fill(5).await? {
            return if self.unread.is_empty() { Ok(None) } else { Err(cut()) };
        }
        let (flags, length) = (self.unread.get_u8(), self.unread.get_u32() as usize);
        if flags != 0 {
            return Err(Failure::unsupported("compressed messages"));
        }
        if length > BODY_BYTES {
            return Err(too_large());
        }
        if !self.fill(length).await? {
            return Err(cut());
        }
        crate::json::parse(&self.unread.split_to(length)).map(Some)
    }

    pub async fn first<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.next().await?.ok_or_else(|| Failure::invalid("the request has no message"))
    }
}

fn too_large() -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a message can have {BODY_BYTES} bytes"))
}

pub fn unary(answer: Value) -> Result<Response> {
    Ok(Json(answer).into_response())
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flags], &u32::try_from(text.len()).unwrap_or(u32::MAX).to_be_bytes()[..], text.as_bytes()].concat().into()
}

/// A stream's status is always 200, and its error is in its last message. `keep_alive` is sent when nothing else is.
pub fn streaming(
    messages: Result<impl Stream<Item = Result<Value>> + Send + 'static>,
    keep_alive: Option<Value>,
) -> Result<Response> {
    let messages = match messages {
        Ok(messages) => messages.boxed(),
        Err(failure) => stream::iter([Err(failure)]).boxed(),
    };
    let frames = stream::unfold(Some((messages, keep_alive)), async |state| {
        let (mut messages, keep_alive) = state?;
        let message = loop {
            match (tokio::time::timeout(KEEP_ALIVE, messages.next()).await, &keep_alive) {
                (Ok(Some(Ok(message))), _) => break message,
                (Ok(Some(Err(mut failure))), _) => {
                    return Some((frame(END, &json!({"error": super::sandbox_error(&mut failure)})), None));
                }
                (Ok(None), _) => return Some((frame(END, &json!({})), None)),
                (Err(_), Some(message)) => break message.clone(),
                (Err(_), None) => {}
            }
        };
        Some((frame(0, &message), Some((messages, keep_alive))))
    });
    let body = Body::from_stream(frames.map(Ok::<_, std::convert::Infallible>));
    Ok(([(header::CONTENT_TYPE, "application/connect+json")], body).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(bytes: Vec<u8>, piece: usize) -> Messages {
        let pieces: Vec<_> = bytes.chunks(piece).map(|piece| Ok::<_, std::io::Error>(piece.to_vec())).collect();
        Messages { body: Body::from_stream(stream::iter(pieces)).into_data_stream(), unread: BytesMut::new() }
    }

    #[tokio::test]
    async fn messages_are_read_however_they_are_cut_and_up_to_their_limit() {
        let two = [frame(0, &json!(1)), frame(0, &json!("two"))].concat();
        let mut read = messages(two.clone(), 1);
        assert_eq!((read.first::<u8>().await.unwrap(), read.first::<String>().await.unwrap()), (1, "two".into()));
        assert!(read.next::<Value>().await.unwrap().is_none());
        for end in 1..6 {
            assert!(messages(two[..end].into(), 9).next::<Value>().await.is_err());
        }
        for (length, fits) in [(BODY_BYTES, true), (BODY_BYTES + 1, false)] {
            let framed = frame(0, &json!("a".repeat(length - 2)));
            assert_eq!(messages(framed.to_vec(), 1 << 20).first::<String>().await.is_ok(), fits);
            assert_eq!(messages(framed[5..].into(), 1 << 20).whole::<String>().await.is_ok(), fits);
        }
    }
}
