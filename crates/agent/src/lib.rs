//! A coding agent that rolls its mistakes back. It has no privilege, and works only through the public client.
//!
//! A *step* is one tool call and the snapshot after it. An *attempt* takes steps until the model says that it is done,
//! and is then scored. A strategy says from which steps the next attempts start. Steps and attempts are stored as they
//! happen and sandboxes are disposable, so a job can be resumed at any moment.
//!
//! Each layer uses only those below it.
//!
//! ```text
//! http, queue                take jobs, and run some at a time
//! job                        sets the project up, starts attempts, outlasts outages, and writes the results
//! attempt                    one conversation with a model in one sandbox, and its patch
//! check, tools, sandboxes    what is done in sandboxes
//! journal, budget, store     what a job has done and spent, in SQLite
//! search                     the tree of steps, scores and strategies, with no I/O
//! model                      prompts that fit, the models' APIs, and failing over between them
//! ```

mod attempt;
mod budget;
mod check;
mod events;
mod http;
mod job;
mod job_files;
mod journal;
mod limits;
mod model;
mod outcome;
mod patch;
mod queue;
mod quota;
mod roles;
mod sandboxes;
mod search;
mod settings;
mod spec;
mod store;
mod text;
mod tools;
mod workspace;

pub use events::Event;
pub use http::serve;
pub use job_files::{PATCH, REPORT, ZIP};
pub use limits::ARCHIVE_BYTES;
pub use model::{Models, Spent};
pub use outcome::{Candidate, Outcome};
pub use queue::{Agent, Owner, new_job_id};
pub use search::StrategyName;
pub use settings::{Api, ModelSettings, Settings};
pub use spec::{Budgets, Spec};
