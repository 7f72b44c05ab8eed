//! Sandtree's benchmark.
