//! Comparisons of two guests that no snapshot stands behind, for fuzzing and for tests with a hostile agent.

use std::sync::Arc;

use super::{
    locate,
    walk::{self, Likeness, Purpose},
};
use crate::{error::Result, guest::Link};

const LIKENESS: Likeness = Likeness { same_image: true, parted: None };

/// Each of these gives the size of its result.
pub async fn files(links: [Arc<Link>; 2]) -> Result<usize> {
    Ok(walk::changes(&mut locate(links, "/").await?, LIKENESS, Purpose::List).await?.len())
}

pub async fn patch(links: [Arc<Link>; 2]) -> Result<usize> {
    Ok(super::patch::patch(locate(links, "/").await?, LIKENESS, false).await?.len())
}

pub async fn processes(links: [Arc<Link>; 2]) -> Result<usize> {
    Ok(super::processes::changes(&links).await?.len())
}
