//! What a check says: its exit code, and for partial credit the counts that test runners print.

use std::{fmt, sync::LazyLock};

use regex::Regex;
use sandtree_service::tools::cut;
use serde::{Deserialize, Serialize};

const KEPT_BYTES: usize = 4000;
/// As a shell says that it can't find a program.
const DID_NOT_RUN: i32 = 127;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub exit_code: i32,
    pub tests_passed: u32,
    pub tests_failed: u32,
    /// Zero unless a runner printed one of the [`TOTALS`].
    #[serde(default)]
    pub tests_run: u32,
    /// Whether a runner printed one of the [`FAILURES`].
    #[serde(default)]
    pub reports_failure: bool,
    /// Why it counts as a failure, though the check exits with 0 on the whole patch. It is shown after "failed".
    #[serde(default, rename = "objection")]
    pub rejection: Option<String>,
    pub output: String,
}

/// A runner's patterns for tests that passed, that failed, and for all. A match counts as its number, or else as one.
const RUNNERS: [[&str; 3]; 7] = [
    [r"^test result: \w+\. (\d+) passed", r"^test result: .*; (\d+) failed", ""],
    [r"^ *Tests:? .*\b(\d+) passed", r"^ *Tests:? .*\b(\d+) failed", ""],
    ["", r"(?:^FAILED \(|, )(?:failures|errors)=(\d+)", r"^Ran (\d+) tests? in"],
    ["", r"Tests run: \d+, Failures: (\d+), Errors: (\d+), Skipped: \d+$", r"Tests run: (\d+), .*Skipped: \d+$"],
    [r"^ *--- PASS: ", r"^ *--- FAIL: ", ""],
    [r"\b(\d+) pass(?:ed|ing)\b", r"\b(\d+) (?:failed|failing|errors?)\b", ""],
    [r"^ok \d", r"^not ok \d", ""],
];

/// Each adds up to the tests that ran, whether they pass or fail. [`RUNNERS`] won't do, as it counts other errors too.
const TOTALS: [&str; 8] = [
    r"^test result: \w+\. (\d+) passed; (\d+) failed",
    r"^ *Tests:? +(?:(\d+) failed)?.*?(?:(\d+) passed.*)?$",
    r"^Ran (\d+) tests? in",
    r"Tests run: (\d+), .*Skipped: \d+$",
    r"^=== RUN ",
    r"^[= ]*(?:(\d+) failed)?(?:, )?(?:(\d+) passed)?.* in [\d.]+s\b",
    r"^ *(\d+) (?:passing|failing)\b",
    r"^(?:not )?ok \d",
];

/// The lines with which runners say that a test failed, and which other output is unlikely to have.
const FAILURES: [&str; 8] = [
    r"^test result: FAILED\.",
    r"^ *Tests:? +[1-9]\d* failed",
    r"^FAILED \((?:failures|errors)=",
    r"Tests run: .*(?:Failures|Errors): [1-9].*Skipped: \d+$",
    r"^--- FAIL: ",
    r"^[= ]*(?:\d+ \w+, )*[1-9]\d* (?:failed|errors?)\b.* in [\d.]+s\b",
    r"^ *[1-9]\d* failing$",
    r"^not ok \d[^#\n]*$",
];

fn compile(pattern: &str) -> Option<Regex> {
    Regex::new(&format!("(?m){pattern}")).ok().filter(|_| !pattern.is_empty())
}

static TOTAL_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| TOTALS.into_iter().filter_map(compile).collect());
static FAILURE_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| FAILURES.into_iter().filter_map(compile).collect());
static PATTERNS: LazyLock<Vec<[Option<Regex>; 3]>> =
    LazyLock::new(|| RUNNERS.iter().map(|patterns| patterns.map(compile)).collect());

fn count(pattern: &Regex, output: &str) -> u32 {
    let number = |found: regex::Captures| match found.len() {
        1 => 1,
        _ => found.iter().skip(1).flatten().filter_map(|it| it.as_str().parse().ok()).fold(0, u32::saturating_add),
    };
    pattern.captures_iter(output).map(number).fold(0, u32::saturating_add)
}

impl Score {
    pub fn parse(exit_code: i32, output: &str) -> Self {
        let counts = PATTERNS.iter().map(|patterns| {
            let [passed, failed, all] = patterns.each_ref().map(|it| it.as_ref().map_or(0, |it| count(it, output)));
            (passed.max(all.saturating_sub(failed)), failed)
        });
        let (tests_passed, tests_failed) = counts.into_iter().find(|&counts| counts != (0, 0)).unwrap_or_default();
        let tests_run = TOTAL_PATTERNS.iter().map(|it| count(it, output)).find(|&total| total > 0).unwrap_or_default();
        let reports_failure = FAILURE_PATTERNS.iter().any(|it| it.is_match(output));
        let output = cut(output, KEPT_BYTES);
        Self { exit_code, tests_passed, tests_failed, tests_run, reports_failure, rejection: None, output }
    }

    /// A pass with fewer tests than ran at the start is a failure of those that are missing. Nor is it a pass if tests
    /// failed the check at the start, and now fail without changing its exit code.
    pub fn compare_to_baseline(self, start: &Self) -> Self {
        if self.passed() && self.reports_failure && start.reports_failure && !start.passed() {
            let rejection = Some("because it still reports failed tests, though it exits with 0".into());
            return Self { exit_code: 1, rejection, ..self };
        }
        let (now, before) = (self.tests_run, start.tests_run);
        if !self.passed() || now >= before {
            return self;
        }
        let rejection = Some(format!("because it ran only {now} of the {before} tests that it ran at the start"));
        Self { exit_code: 1, tests_passed: now, tests_failed: before - now, rejection, ..self }
    }

    pub fn did_not_run(why: impl fmt::Display) -> Self {
        Self { exit_code: DID_NOT_RUN, output: cut(&why.to_string(), KEPT_BYTES), ..Self::default() }
    }

    pub fn passed(&self) -> bool {
        self.exit_code == 0
    }

    fn ran(&self) -> bool {
        !matches!(self.exit_code, 126 | DID_NOT_RUN)
    }

    /// From 0 to 1. Only the exit code gives 1, whatever the output claims.
    pub fn value(&self) -> f64 {
        let (passed, failed) = (f64::from(self.tests_passed), f64::from(self.tests_failed.max(1)));
        if self.passed() { 1.0 } else { passed / (passed + failed) }
    }

    /// As the value, but a sandbox in which the check can't start is worse than one on which it fails.
    pub fn rank(&self) -> f64 {
        if self.ran() { self.value() } else { -1.0 }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rejection) = &self.rejection {
            return write!(f, "failed {rejection}");
        }
        match (self.tests_passed, self.tests_failed) {
            _ if self.passed() => f.write_str("passed"),
            _ if !self.ran() => f.write_str("could not run"),
            (_, 0) => write!(f, "failed with exit code {}", self.exit_code),
            (passed, failed) => write!(f, "failed {failed} of {} tests", passed.saturating_add(failed)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runners_counts_give_partial_credit() {
        for output in [
            "FAILED test_a.py::test_b\n==== 1 failed, 3 passed, 2 skipped, 1 error in 0.12s ====",
            "test result: ok. 2 passed; 0 failed; 0 ignored\ntest result: FAILED. 1 passed; 2 failed; 0 ignored",
            "Test Suites: 1 failed, 7 passed, 8 total\nTests:       2 failed, 3 passed, 5 total",
            " Test Files  1 failed (1)\n      Tests  2 failed | 3 passed (5)",
            "Ran 5 tests in 0.001s\n\nFAILED (failures=1, errors=1)",
            "Tests run: 2, Failures: 1, Errors: 0, Skipped: 0, Time elapsed: 1 s\n[ERROR] Tests run: 5, Failures: 1, Errors: 1, Skipped: 0",
            "--- PASS: A\n--- FAIL: B\n    --- PASS: B/x\n    --- FAIL: B/y\n--- PASS: C\nFAIL",
            "  3 passing (5ms)\n  2 failing",
            "ok 1 - a\nnot ok 2 - b\nok 3\nok 4\nnot ok 5\n1..5",
        ] {
            let score = Score::parse(1, output);
            assert!(score.reports_failure, "{output}");
            assert_eq!((score.value(), score.to_string()), (0.6, "failed 2 of 5 tests".into()), "{output}");
        }
    }

    #[test]
    fn a_check_that_runs_fewer_tests_than_at_the_start_has_not_passed() {
        for (start, fewer, all) in [
            ("1 failed, 2 passed, 1 error in 0.1s", "== 2 passed, 1 skipped in 0.1s ==", "3 passed in 61.0s (0:01:01)"),
            ("3 failed in 0.1s", "", "4 passed in 0.1s"),
            (
                "test result: FAILED. 2 passed; 1 failed",
                "test result: ok. 2 passed; 0 failed",
                "test result: ok. 3 passed; 0 failed",
            ),
            (
                "Tests: 1 failed, 1 skipped, 2 passed, 4 total",
                "Tests: 2 skipped, 2 passed, 4 total",
                "Tests: 3 passed, 3 total",
            ),
            ("  Tests  1 failed | 2 passed (3)", "  Tests  2 passed (2)", "  Tests  3 passed (3)"),
            ("Ran 3 tests in 0.1s\nFAILED (failures=7)", "Ran 2 tests in 0.1s", "Ran 3 tests in 0.1s"),
            (
                "Tests run: 3, Failures: 1, Skipped: 0",
                "Tests run: 2, Failures: 0, Skipped: 0",
                "Tests run: 3, Failures: 0, Skipped: 0",
            ),
            ("=== RUN A\n=== RUN B\n=== RUN C", "=== RUN A", "=== RUN A\n=== RUN B\n=== RUN C"),
            ("  2 passing\n  1 failing", "  2 passing\n  1 pending", "  3 passing (5ms)"),
            ("ok 1\nnot ok 2\nok 3", "ok 1\nok 2", "ok 1\nok 2\nok 3"),
        ] {
            let [fewer, all] =
                [fewer, all].map(|now| Score::parse(0, now).compare_to_baseline(&Score::parse(1, start)));
            assert!(!fewer.passed() && fewer.to_string().contains("of the 3 tests") && all.passed(), "{start}");
        }
        for start in ["Found 3 errors in 2 files", "--- FAIL: A (0.00s)", "2 errors in 0.1s"] {
            assert!(Score::parse(0, "ok").compare_to_baseline(&Score::parse(1, start)).passed(), "{start}");
        }
    }

    #[test]
    fn a_check_whose_exit_code_no_longer_follows_its_tests_has_not_passed() {
        for (start_code, start, now, passed) in [
            (1, "2 failed, 1 passed in 0.1s", "1 failed, 2 passed in 0.1s", false),
            (1, "1 passed, 1 error in 0.1s", "1 passed, 1 error in 0.1s", false),
            (1, "1 failed in 0.1s", "log: 3 errors, 1 failed login\n1 passed, 1 xfailed in 0.1s", true),
            (1, "not ok 1\nnot ok 2 # TODO", "ok 1\nnot ok 2 # TODO", true),
            // One check allows failures, and the other asks for one.
            (0, "1 failed in 0.1s", "1 failed in 0.1s", true),
            (1, "1 passed in 0.1s", "1 failed, 1 passed in 0.1s", true),
        ] {
            assert_eq!(
                Score::parse(0, now).compare_to_baseline(&Score::parse(start_code, start)).passed(),
                passed,
                "{start} {now}"
            );
        }
    }

    #[test]
    fn no_output_makes_a_failure_a_pass() {
        assert!(Score::parse(1, "4294967295 passed, 4294967295 passed, 99999999999999999999 passed").value() < 1.0);
        assert_eq!(Score::parse(0, "9 failed").value(), 1.0);
        assert!(Score::parse(127, "sh: pytest: not found").rank() < Score::parse(1, "").rank());
    }
}
