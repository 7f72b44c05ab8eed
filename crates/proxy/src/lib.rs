//! The one HTTP proxy into guests, for the daemon's previews and for E2B's ports.
//!
//! A guest is hostile. It must see no credential of the daemon's, and its response must steer neither a proxy in front
//! of us nor another sandbox's origin. This crate knows nothing of sandboxes: its user admits the request, and
//! supplies a connection to the guest's port.

mod credentials;
mod forward;
pub mod headers;
mod unread;

pub use credentials::{DaemonCredentials, E2B_KEY_PREFIX, TOKEN_PREFIX};
pub use forward::{Error, Policy, forward};
pub use unread::RequestBody;
