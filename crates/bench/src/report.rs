//! The rows, and their table.

use std::{fmt, io::Write, time::Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{stats::Summary, stop};

const NOT_MEASURED: &str = "not measured";

/// Progress. Nobody may be listening any more, which must not get in the way of cleaning up.
pub fn say(text: impl fmt::Display) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Which side of its target a value must be on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost,
    AtLeast,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    measure: String,
    /// NaN, and null in JSON, where a baseline's program is missing. `unit` then says so.
    value: f64,
    unit: String,
    /// With `bound` and `met`, null in a row that only reports.
    target: Option<f64>,
    bound: Option<Bound>,
    met: Option<bool>,
    /// The timings behind the value, the product's first.
    sides: Vec<Summary>,
}

impl Row {
    pub(crate) fn new(measure: impl Into<String>, value: f64, unit: impl Into<String>) -> Self {
        let (measure, unit) = (measure.into(), unit.into());
        Self { measure, value, unit, target: None, bound: None, met: None, sides: Vec::new() }
    }

    /// How many times as long as `baseline` the product takes.
    pub(crate) fn ratio(measure: impl Into<String>, product: Summary, baseline: Summary) -> Self {
        let unit = format!("× {}", baseline.name);
        Self::new(measure, product.median_ms / baseline.median_ms, unit).sides([product, baseline])
    }

    /// How many times as fast as `baseline` the product is.
    pub(crate) fn speed(measure: impl Into<String>, product: Summary, baseline: Summary) -> Self {
        let unit = format!("× as fast as {}", baseline.name);
        Self::new(measure, baseline.median_ms / product.median_ms, unit).sides([product, baseline])
    }

    /// The product's timings alone, since its baseline needs `program`.
    pub(crate) fn missing(measure: impl Into<String>, program: &str, product: Summary) -> Self {
        Self::new(measure, f64::NAN, format!("{NOT_MEASURED}: {program} is not installed")).sides([product])
    }

    fn is_measured(&self) -> bool {
        !self.unit.starts_with(NOT_MEASURED)
    }

    pub(crate) fn sides(self, sides: impl Into<Vec<Summary>>) -> Self {
        Self { sides: sides.into(), ..self }
    }

    pub(crate) fn at_most(self, target: f64) -> Self {
        Self {
            target: Some(target),
            bound: Some(Bound::AtMost),
            met: self.is_measured().then_some(self.value <= target),
            ..self
        }
    }

    pub(crate) fn at_least(self, target: f64) -> Self {
        Self {
            target: Some(target),
            bound: Some(Bound::AtLeast),
            met: self.is_measured().then_some(self.value >= target),
            ..self
        }
    }

    fn cells(&self) -> [String; 5] {
        let target = match self.bound.zip(self.target) {
            Some((Bound::AtMost, target)) => format!("≤ {target}"),
            Some((Bound::AtLeast, target)) => format!("≥ {target}"),
            None => String::new(),
        };
        let side = |side: &Summary| {
            let background = side.background_cpu_ms.map(|ms| format!(" +{ms:.0}")).unwrap_or_default();
            format!("{} {} / {}{background} ({})", side.name, figure(side.median_ms), figure(side.p95_ms), side.runs)
        };
        [
            self.measure.clone(),
            if self.is_measured() { format!("{} {}", figure(self.value), self.unit) } else { self.unit.clone() },
            target,
            self.met.map_or("", |met| if met { "yes" } else { "NO" }).into(),
            self.sides.iter().map(side).collect::<Vec<_>>().join("; "),
        ]
    }
}

/// About three significant digits.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 0.1, 0.01].iter().position(|&least| value.abs() >= least).unwrap_or(4);
    format!("{value:.decimals$}")
}

/// What a snapshot and a rollback cost at one depth.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AtDepth {
    pub depth: u32,
    pub snapshot: Summary,
    pub rollback: Summary,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub rows: Vec<Row>,
    /// What could not be measured, and why.
    pub failures: Vec<String>,
    pub emulated: bool,
    pub(crate) depths: Vec<AtDepth>,
}

impl Report {
    pub(crate) fn add(&mut self, row: Row) {
        let cells = row.cells().into_iter().filter(|cell| !cell.is_empty());
        say(format_args!("  {}", cells.collect::<Vec<_>>().join(" | ")));
        self.rows.push(row);
    }

    /// Runs one part of the benchmark. If it fails, the others still run.
    pub(crate) fn section(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<()>) {
        if stop::signal().is_some() {
            return;
        }
        say(format_args!("Measuring {name}"));
        let start = Instant::now();
        match work(self) {
            Ok(()) => say(format_args!("  took {} s", start.elapsed().as_secs())),
            Err(_) if stop::signal().is_some() => {}
            Err(error) => {
                say(format_args!("  failed: {error:#}"));
                self.failures.push(format!("could not measure {name}: {error:#}"));
            }
        }
    }

    /// In Markdown, with its columns lined up.
    pub fn table(&self) -> String {
        let head = ["measure", "value", "target", "met", "ms: median / p95 +background CPU (runs)"].map(String::from);
        let mut lines: Vec<_> = [head].into_iter().chain(self.rows.iter().map(Row::cells)).collect();
        // The last column is too long to pad.
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
        let widths = [width(0), width(1), width(2), width(3), 3];
        lines.insert(1, widths.map(|width| "-".repeat(width)));
        let line = |cells: &[String; 5]| {
            let cells = cells.iter().zip(widths).map(|(cell, width)| format!("| {cell:width$} "));
            cells.chain(["|\n".into()]).collect::<String>()
        };
        lines.iter().map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::stats::Series;

    fn side(name: &str, samples_ms: &[f64]) -> Summary {
        Series { samples_ms: samples_ms.into(), ..Series::default() }.summary(name)
    }

    #[test]
    fn a_target_is_met_on_its_own_side_and_at_the_line() {
        let met = |value| [Row::new("", value, "").at_most(2.0).met, Row::new("", value, "").at_least(2.0).met];
        assert_eq!(met(1.9), [Some(true), Some(false)]);
        assert_eq!(met(2.0), [Some(true), Some(true)]);
        assert_eq!(met(2.1), [Some(false), Some(true)]);
        assert_eq!(met(f64::NAN), [Some(false), Some(false)]);
    }

    #[test]
    fn a_ratio_and_a_speed_are_of_medians_and_each_other_s_inverse() {
        let (product, bare) = (side("sandtree", &[1.0, 2.0, 90.0]), side("bare", &[8.0]));
        assert_eq!(Row::ratio("", product.clone(), bare.clone()).value, 0.25);
        assert_eq!(Row::speed("", product, bare).value, 4.0);
    }

    #[test]
    fn a_row_that_only_reports_has_a_null_target() {
        let expected = json!({
            "measure": "idle", "value": 7.5, "unit": "MiB", "target": null, "bound": null, "met": null, "sides": []
        });
        assert_eq!(serde_json::to_value(Row::new("idle", 7.5, "MiB")).unwrap(), expected);
    }

    #[test]
    fn a_row_whose_baseline_is_missing_says_so_and_is_neither_met_nor_missed() {
        let row = Row::missing("both", "runsc", side("sandtree", &[300.0])).at_least(10.0);
        assert_eq!(row.cells(), ["both", "not measured: runsc is not installed", "≥ 10", "", "sandtree 300 / 300 (1)"]);
    }

    #[test]
    fn the_table_shows_misses_and_the_timings_behind_them() {
        let product = Summary { background_cpu_ms: Some(12.4), ..side("sandtree", &[300.0]) };
        let rows = vec![Row::ratio("create", product, side("bare", &[20.0, 40.0])).at_most(1.0)];
        assert_eq!(
            Report { rows, ..Report::default() }.table(),
            "| measure | value       | target | met | ms: median / p95 +background CPU (runs) |\n\
             | ------- | ----------- | ------ | --- | --- |\n\
             | create  | 10.0 × bare | ≤ 1    | NO  | sandtree 300 / 300 +12 (1); bare 30.0 / 40.0 (2) |\n"
        );
    }

    #[test]
    fn a_failed_section_is_recorded_and_the_next_one_runs() {
        let mut report = Report::default();
        report.section("one", |_| anyhow::bail!("no room"));
        report.section("two", |report| {
            report.add(Row::new("two", 1.0, "MiB"));
            Ok(())
        });
        assert_eq!((report.failures, report.rows.len()), (vec!["could not measure one: no room".to_owned()], 1));
    }
}
