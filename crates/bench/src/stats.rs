//! Samples, and what is reported of them.

use serde::{Deserialize, Serialize};

/// The runs of one side of a measure.
#[derive(Debug, Clone, Default)]
pub struct Series {
    pub samples_ms: Vec<f64>,
    /// For the first few runs: the CPU time spent after the answer.
    pub background_ms: Vec<f64>,
    /// For the same runs: the longest that the host was idle before more of that work began.
    pub lulls_ms: Vec<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub runs: usize,
    pub median_ms: f64,
    pub p95_ms: f64,
    pub background_cpu_ms: Option<f64>,
}

impl Series {
    pub fn median_ms(&self) -> f64 {
        median(&self.samples_ms).unwrap_or(f64::NAN)
    }

    pub fn summary(&self, name: &str) -> Summary {
        Summary {
            name: name.into(),
            runs: self.samples_ms.len(),
            median_ms: self.median_ms(),
            p95_ms: p95(&self.samples_ms).unwrap_or(f64::NAN),
            background_cpu_ms: median(&self.background_ms),
        }
    }
}

fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

pub fn median(samples: &[f64]) -> Option<f64> {
    let (sorted, last) = (sorted(samples), samples.len().checked_sub(1)?);
    Some(sorted[last / 2].midpoint(sorted[last.div_ceil(2)]))
}

/// By nearest rank: the least sample that 95% of them don't exceed.
fn p95(samples: &[f64]) -> Option<f64> {
    Some(sorted(samples)[(samples.len() * 95).div_ceil(100).checked_sub(1)?])
}

pub fn milliseconds(duration: std::time::Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_or_between_the_two_there() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), Some(3.0));
        assert_eq!(median(&[]), None);
    }

    #[test]
    fn the_95th_percentile_is_a_sample_by_nearest_rank() {
        let down_from = |count: u32| (1..=count).rev().map(f64::from).collect::<Vec<_>>();
        let found = [0, 1, 5, 20, 30, 100].map(|count| p95(&down_from(count)));
        assert_eq!(found, [None, Some(1.0), Some(5.0), Some(19.0), Some(29.0), Some(95.0)]);
    }
}
