//! Finds out how this machine can run VMs, and starts the daemon natively or in an emulated host.
//!
//! This crate owns a [`Home`]'s files and the processes that outlive `sandtree up`. It knows the daemon only as a
//! program to keep running: nothing of sandboxes, and nothing of the protocol.
//!
//! ```text
//! native:    sandtree up ─ keeper ─ sandtree serve ─ builder
//! emulated:  sandtree up ─ keeper ┬ QEMU ┊ init ─ sandtree serve
//!                                 └ builder
//! ```

pub mod checks;
mod companions;
mod config;
pub mod emulated;
mod engine;
mod home;
mod keeper;
mod log;
pub mod native;
mod process;
mod service;
mod supervise;
mod trial;

pub use companions::{AGENT_COMMAND, BUILDER_COMMAND, GATEWAY_COMMAND, RECIPES_COMMAND, keep_companions};
pub use config::{Configuration, EmulatedSettings, EngineChoice, HostSettings, LogFormat};
pub use engine::{Engine, Plan, advice_on_kvm};
pub use home::Home;
pub use keeper::{ROLE_COMMAND, run_role};
pub use service::Service;
pub use supervise::Restarts;
