//! Cost against depth, as an SVG.

use crate::{Report, report::AtDepth, stats::Summary};

const LEFT: f64 = 60.0;
const TOP: f64 = 50.0;
const WIDTH: f64 = 540.0;
const HEIGHT: f64 = 240.0;
const TICKS: u32 = 5;

/// The least of 1, 2 or 5 times a power of ten at which the ticks reach `most`.
fn tick(most: f64) -> f64 {
    let least = most.max(f64::EPSILON) / f64::from(TICKS);
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|&tick| tick >= least).unwrap_or(10.0 * power)
}

fn label(x: f64, y: f64, anchor: &str, colour: &str, text: impl std::fmt::Display) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
}

/// `None` unless depth was measured.
pub fn plot(report: &Report) -> Option<String> {
    let depths = &report.depths;
    let x_tick = tick(depths.last()?.depth.into());
    let y_tick = tick(depths.iter().map(|at| at.snapshot.p95_ms.max(at.rollback.p95_ms)).fold(0.0, f64::max));
    let x = |depth: f64| LEFT + WIDTH * depth / x_tick / f64::from(TICKS);
    let y = |ms: f64| TOP + HEIGHT * (1.0 - ms / y_tick / f64::from(TICKS));
    let host = if report.emulated { ", on an emulated host" } else { "" };
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 340" font-family="sans-serif" font-size="13">"#
            .to_owned(),
        r#"<rect width="700" height="340" fill="white"/>"#.into(),
        label(
            LEFT,
            25.0,
            "start",
            "black",
            format!("Milliseconds{host}: the median, and a bar up to the 95th percentile"),
        ),
        label(LEFT + WIDTH / 2.0, TOP + HEIGHT + 40.0, "middle", "black", "depth in the chain of snapshots"),
    ];
    for step in (0..=TICKS).map(f64::from) {
        let (depth, ms) = (step * x_tick, step * y_tick);
        parts.push(format!(r#"<path d="M{LEFT} {:.1}h{WIDTH}" stroke="gainsboro"/>"#, y(ms)));
        parts.push(label(LEFT - 8.0, y(ms) + 4.0, "end", "black", (ms * 1e3).round() / 1e3));
        parts.push(label(x(depth), TOP + HEIGHT + 20.0, "middle", "black", depth));
    }
    let mut curve = |name: &str, colour: &str, pick: fn(&AtDepth) -> &Summary| {
        let (mut points, mut last) = (String::new(), TOP);
        for at in depths {
            let (x, median, p95) = (x(at.depth.into()), y(pick(at).median_ms), y(pick(at).p95_ms));
            parts.push(format!(r#"<path d="M{x:.1} {median:.1}V{p95:.1}m-3 0h6" stroke="{colour}"/>"#));
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{median:.1}" r="3" fill="{colour}"/>"#));
            points += &format!("{x:.1},{median:.1} ");
            last = median;
        }
        parts.push(format!(r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#, points.trim()));
        parts.push(label(LEFT + WIDTH + 12.0, last + 4.0, "start", colour, name));
    };
    curve("snapshot", "steelblue", |at| &at.snapshot);
    curve("rollback", "chocolate", |at| &at.rollback);
    Some(parts.join("\n") + "\n</svg>\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::Series;

    #[test]
    fn ticks_are_round_and_reach_the_largest_value() {
        assert_eq!([500.0, 501.0, 1200.0, 4000.0].map(tick), [100.0, 200.0, 500.0, 1000.0]);
    }

    #[test]
    fn each_median_is_drawn_to_scale_from_zero() {
        let side = |ms| Series { samples_ms: vec![ms], ..Series::default() }.summary("");
        let at = |depth, ms| AtDepth { depth, snapshot: side(ms), rollback: side(500.0) };
        let svg = plot(&Report { depths: vec![at(0, 0.0), at(500, 250.0)], ..Report::default() }).unwrap();
        assert!(svg.contains(r#""60.0,290.0 600.0,170.0""#) && svg.contains(r#""60.0,50.0 600.0,50.0""#), "{svg}");
        assert_eq!(plot(&Report::default()), None);
    }
}
