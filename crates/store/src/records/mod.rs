//! Each module holds one kind of the catalog's rows: its type, its queries, and the store's calls that need no more.

pub(crate) mod requests;
pub(crate) mod sandboxes;
pub(crate) mod snapshots;
pub(crate) mod templates;
pub(crate) mod tenants;
