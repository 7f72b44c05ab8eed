//! End-to-end tests on real Firecracker VMs. They share one emulated host and run one at a time, in the order of
//! their names. Those in `full` run only under `make test-full`. Those in `z_*` end the daemon or the host, and
//! start it again.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bounds;
mod builds;
mod cli;
mod commands;
mod diffs;
mod disk_usage;
mod errors;
mod files;
mod full;
mod images;
mod leaks;
mod limits;
mod network;
mod operations;
mod ports;
mod restores;
mod snapshots;
mod storage;
mod sync;
mod tenants;
mod terminal;
mod tokens;
mod tree;
mod z_faults;
mod z_restarts;
mod z_settings;
