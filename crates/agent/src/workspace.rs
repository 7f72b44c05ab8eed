//! The state from which a job's attempts start.

use serde::{Deserialize, Serialize};

use crate::search::Score;

/// Its JSON is stored, so a new field needs a default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Workspace {
    /// The project as it was given. Patches are made against it, and finally checked on it.
    #[serde(rename = "first")]
    pub original_snapshot: String,
    /// The same after the set-up command.
    #[serde(rename = "root")]
    pub root_snapshot: String,
    /// The digests of that command's changes, which are no part of the work.
    pub generated: Vec<String>,
    pub has_interpreter: bool,
    pub has_desktop: bool,
    pub listing: String,
    /// These two are None if there is nothing to check yet.
    pub check: Option<String>,
    pub baseline: Option<Score>,
}
