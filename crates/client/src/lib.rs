//! Rust client for Sandtree.
