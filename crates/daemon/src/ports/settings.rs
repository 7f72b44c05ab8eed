//! The `[previews]` table of the configuration file.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PreviewSettings {
    /// Each preview gets a host name directly under it.
    pub domain: Option<String>,
    /// Where browsers reach the daemon, if not at its own port on localhost.
    pub public_url: Option<String>,
    pub max_lifetime_seconds: u32,
}

impl Default for PreviewSettings {
    fn default() -> Self {
        Self { domain: None, public_url: None, max_lifetime_seconds: 7 * 24 * 3600 }
    }
}
