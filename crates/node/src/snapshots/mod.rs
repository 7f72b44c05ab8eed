//! Reading snapshots, comparing them, and moving them between stores.

mod compare;
pub mod export;
mod inspect;

pub use export::ImportRequest;
pub use inspect::{Inspector, Inspectors};
