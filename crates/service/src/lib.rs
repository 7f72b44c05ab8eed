//! What the gateway and the agent share: the front's HTTP server, which knows its callers by their Sandtree tokens, and
//! the tools that models use. Like them, it reaches the daemon only through the public client.

pub mod caller;
pub mod failure;
pub mod json;
mod limits;
pub mod request;
pub mod server;
pub mod tenants;
pub mod tools;
pub mod worker;

use sandtree_client::Network;
use serde::{Deserialize, Deserializer, de::Error};

/// An id that nobody can guess.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}-{:032x}", rand::random::<u128>())
}

/// For serde's `deserialize_with`.
pub fn network<'de, D: Deserializer<'de>>(input: D) -> Result<Network, D::Error> {
    String::deserialize(input)?.parse().map_err(D::Error::custom)
}
