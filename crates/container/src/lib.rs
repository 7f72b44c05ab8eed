//! The backend that runs each instance in Linux namespaces, under the OCI runtime crun, and saves its processes with CRIU.
//!
//! ```text
//! backend (Backend) ─▶ instance (Instance) ─▶ capture ─▶ start ─┬─▶ oci   a new guest agent, where no process was saved
//!                                                               └─▶ criu  the saved processes, with their agent
//! ```
//!
//! The host mounts the image and the disk, and the container sees them through a user namespace with ids of its own.
//! Nothing in a container can mount, so its mounts are always those that [`mounts`] lists. All that a later daemon
//! needs to adopt one is in its cgroup and in the folders of [`host`]. What is in a container is hostile: its paths are
//! followed only from inside its root, or while it is frozen and without following links.

mod backend;
mod capture;
mod cgroup_tree;
mod cgroups;
mod cpus;
mod criu;
mod dialer;
mod disk;
mod dump;
mod host;
mod images;
mod init;
mod instance;
mod last_pid;
mod monitor;
mod mounts;
mod oci;
mod proc_files;
mod programs;
mod restore;
mod saved;
mod stage;
mod start;
mod tmpfs;
mod user_namespace;

pub use backend::{ContainerConfig, Containers};
pub use cgroups::Hierarchies;
pub use programs::BACKEND;
