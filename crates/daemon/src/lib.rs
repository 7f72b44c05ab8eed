//! Sandtree's daemon.

mod config;

pub use config::{Config, Settings};

/// Serves until SIGTERM or SIGINT.
pub async fn serve(_config: Config) -> anyhow::Result<()> {
    anyhow::bail!("not written yet")
}
