//! The operator's commands. They pick an engine, start the daemon on this machine or in an emulated host, and keep it and
//! its sidecars running. Each of those processes is this same program in another role.
//!
//! ```text
//! local:     sandtree up ─ supervisor ─ sandtree serve ─ sidecars
//! systemd:                              sandtree serve ─ sidecars
//! emulated:  sandtree up ─ supervisor ┬ QEMU ┊ init ─ sandtree serve
//!                                     └ sidecars
//! ```
//!
//! This crate reads `config.toml` and wires the servers together. It reaches a running daemon only through the client.

mod checks;
mod commands;
mod config;
mod daemon;
mod daemon_log;
mod emulated;
mod endpoint;
mod engine;
mod fingerprint;
mod launch;
mod lock;
mod moving;
mod native;
mod plan;
mod poll;
mod ports;
mod progress;
mod role;
mod sidecars;
mod supervisor;
mod system;
mod template;
mod trial;

pub use commands::{Command, run};
pub use config::Configuration;
