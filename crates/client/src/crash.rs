//! Telling a user what a resume has recovered from.

use crate::proto::Crash;

/// What became of a sandbox that was resumed after `crash`, to follow its name. The guest chose some of the words.
pub fn describe_recovery(crash: &Crash) -> String {
    let outcome = match crash.files_kept {
        true => "was booted on its files. Its processes are gone, and its last 15 seconds of writes may be missing",
        false => "went back to its last snapshot. What it did since then is lost",
    };
    format!("had failed ({}), and {outcome}", crash.detail)
}
