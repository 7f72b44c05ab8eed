//! End-to-end tests on real Firecracker VMs. They share one emulated host and run one at a time, in the order of
//! their names. Those in `full` run only under `make test-full`. Those in `z_restarts` stop the host, and start it again.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cli;
mod errors;
mod images;
mod leaks;
mod snapshots;
mod z_restarts;
