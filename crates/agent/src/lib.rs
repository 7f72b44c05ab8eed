//! A coding agent that rolls its mistakes back. It has no privilege, and works only through the public client.
//!
//! A *step* is one tool call and the snapshot after it. An *attempt* takes steps until the model says that it is done,
//! and is then judged. A strategy says from which steps the next attempts start. Steps and attempts are stored as they
//! happen and sandboxes are disposable, so a job can be taken up again at any moment.
//!
//! ```text
//! http ─▶ queue ─▶ job ─▶ strategy
//!                   ├──▶ attempt ─▶ context, model, tools
//!                   └──▶ judge, report
//! ```

mod attempt;
mod context;
mod events;
mod ground;
mod http;
mod job;
mod judge;
mod lessons;
mod limits;
mod machines;
mod model;
mod pack;
mod patch;
mod queue;
mod quota;
mod report;
mod roles;
mod score;
mod settings;
mod spec;
mod store;
mod strategy;
mod suite;
mod tools;
mod tree;

pub use events::Event;
pub use http::serve;
pub use limits::ARCHIVE_BYTES;
pub use model::Spent;
pub use queue::{Agent, Owner, Staff, new_job_id};
pub use report::{Candidate, Outcome, PATCH, REPORT, ZIP};
pub use settings::{Api, ModelSettings, Settings};
pub use spec::{Budgets, Spec};
pub use strategy::StrategyName;
