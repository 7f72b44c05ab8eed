//! End-to-end tests on real sandboxes. They share one host and run one at a time, in the order of their names. Those in
//! `z_*` end the daemon or the host, and start it again. Those in `full` take long in an emulated host.
//!
//! A test runs on every engine, unless it is in a module of one of these names, by which `scripts/e2e.sh` chooses:
//!
//! - `vm` needs Firecracker;
//! - `container` needs the container engine;
//! - `local` needs the container engine on this machine itself;
//! - `emulated` needs an emulated host, as does every test that probes the boundary or could hurt a host.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bounds;
mod builds;
mod cli;
mod commands;
mod container;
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
