//! One kind of error for all services. Each gives it its own protocol's shape, as it does to the framework's refusals.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use sandtree_client::{Code, ErrorReason};
use serde_json::Value;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, Clone)]
pub struct Failure {
    pub status: StatusCode,
    /// The daemon's, if it was the daemon that refused.
    pub reason: ErrorReason,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, reason: ErrorReason::Unspecified, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn too_many(message: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("Sandtree does not support {what}"))
    }
}

impl From<sandtree_client::Error> for Failure {
    fn from(error: sandtree_client::Error) -> Self {
        use ErrorReason::*;
        let status = match (error.reason(), error.code()) {
            (NoSpace, _) => StatusCode::INSUFFICIENT_STORAGE,
            (HostFull, _) | (_, Code::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
            (WrongState | SandboxFailed, _) | (_, Code::AlreadyExists | Code::Aborted) => StatusCode::CONFLICT,
            (ProgramNotFound | UserNotFound, _) => StatusCode::BAD_REQUEST,
            (_, Code::InvalidArgument | Code::OutOfRange | Code::FailedPrecondition) => StatusCode::BAD_REQUEST,
            (_, Code::Unauthenticated) => StatusCode::UNAUTHORIZED,
            (_, Code::PermissionDenied) => StatusCode::FORBIDDEN,
            (_, Code::NotFound) => StatusCode::NOT_FOUND,
            (_, Code::ResourceExhausted) => StatusCode::TOO_MANY_REQUESTS,
            (_, Code::DeadlineExceeded) => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
        Self { status, reason: error.reason(), message: format!("{error}{cause}") }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the service can't use its folder: {error}"))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self.clone()), self.message).into_response()
    }
}

/// Gives an error the body that `shape` makes, and perhaps another status. Any other response stays as it is.
pub async fn format_error(response: Response, shape: impl FnOnce(&mut Failure) -> Value) -> Response {
    if response.status().as_u16() < 400 {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let mut failure = match parts.extensions.remove::<Failure>() {
        Some(failure) => failure,
        None => {
            let text = axum::body::to_bytes(body, 1 << 16).await.unwrap_or_default();
            let text = if text.is_empty() { parts.status.to_string() } else { String::from_utf8_lossy(&text).into() };
            let is_malformed = parts.status == StatusCode::UNPROCESSABLE_ENTITY;
            Failure::new(if is_malformed { StatusCode::BAD_REQUEST } else { parts.status }, text)
        }
    };
    let body = Json(shape(&mut failure));
    for stale in [header::CONTENT_TYPE, header::CONTENT_LENGTH] {
        parts.headers.remove(stale);
    }
    (failure.status, parts.headers, body).into_response()
}

/// `None` in place of the daemon's refusal for `reason`.
pub fn unless<T>(reason: ErrorReason, result: sandtree_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.reason() == reason => Ok(None),
        result => Ok(Some(result?)),
    }
}
