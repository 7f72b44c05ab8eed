//! Names for what is cached.

use sha2::{Digest, Sha256};

/// A name that changes with any part of `content`. Should a later version name things otherwise, a cache is lost.
pub fn hashed_name(prefix: &str, content: &impl std::fmt::Debug) -> String {
    format!("{prefix}-{}", hex::encode(&Sha256::digest(format!("{content:?}"))[..16]))
}
