//! A build's steps: running them in a sandbox, caching their results, and gathering the files that they copy.

pub mod command;
pub mod context;
pub mod copy;
mod ignore;
pub mod payload;
pub mod runner;
