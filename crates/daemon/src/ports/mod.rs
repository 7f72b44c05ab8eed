//! Tunnels, reverse ports and previews.

mod settings;

use std::sync::Arc;

pub use settings::PreviewSettings;

use crate::guest::Link;

#[derive(Debug, Default)]
pub struct ReversePorts {}

impl ReversePorts {
    pub fn carry_to(&self, _link: &Arc<Link>) {}
}
