//! Tests that take long in an emulated host.

mod bench;
mod builds;
mod cells;
mod chaos;
mod commands;
mod diffs;
mod faults;
mod files;
mod interpreter;
mod limits;
mod network;
mod sync;
mod tenants;
mod tree;
mod vm;
