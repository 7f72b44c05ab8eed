//! What a reply, or a whole job, has used.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::settings::Price;

/// No token is in two of the counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spent {
    pub steps: u64,
    pub seconds: u64,
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
    /// Of the models that have a price.
    pub cost_usd: Option<f64>,
}

impl Spent {
    pub fn tokens(&self) -> u64 {
        [self.cache_read_tokens, self.cache_write_tokens, self.output_tokens]
            .into_iter()
            .fold(self.input_tokens, u64::saturating_add)
    }

    pub(super) fn cost(&self, price: Price) -> f64 {
        let (read, write) = (price.cache_read.unwrap_or(price.input), price.cache_write.unwrap_or(price.input));
        let parts = [
            (self.input_tokens, price.input),
            (self.cache_read_tokens, read),
            (self.cache_write_tokens, write),
            (self.output_tokens, price.output),
        ];
        parts.iter().map(|&(tokens, price)| tokens as f64 * price / 1e6).sum()
    }
}

/// Adds the tokens and their cost.
impl AddAssign for Spent {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(more.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(more.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cost_usd = self.cost_usd.into_iter().chain(more.cost_usd).reduce(|one, other| one + other);
    }
}
