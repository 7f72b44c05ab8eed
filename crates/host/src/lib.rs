//! Starts Sandtree's daemon, natively or in an emulated host.
