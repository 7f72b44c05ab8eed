//! Holds `docs/limits.md` to the source. A row names its tests, and ends with a comment that names its constants.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{
    fs,
    path::{Path, PathBuf},
};

const DOC: &str = include_str!("../docs/limits.md");

struct Row {
    limit: &'static str,
    tests: Vec<&'static str>,
    /// Each is a file and a name: `daemon/limits LABELS`.
    constants: Vec<(&'static str, &'static str)>,
}

fn rows() -> Vec<Row> {
    let row = |line: &'static str| {
        let ["", _, limit, _, last, ""] = line.split('|').collect::<Vec<_>>()[..] else { return None };
        let (tests, comment) = last.split_once("<!--").unwrap_or((last, ""));
        let constants = comment.replace("-->", "").leak().split(',').filter_map(|one| one.trim().split_once(' '));
        let row = Row { limit, tests: tests.split('`').skip(1).step_by(2).collect(), constants: constants.collect() };
        (!["test", "---"].contains(&last.trim())).then_some(row)
    };
    let rows: Vec<_> = DOC.lines().filter_map(row).collect();
    assert!(rows.len() > 50, "the tables have changed their form");
    rows
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let visible = entries.filter(|path| !path.file_name().unwrap().as_encoded_bytes().starts_with(b"."));
    let all = visible.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|extension| extension == "rs" || extension == "py")).collect()
}

/// A constant's value outside tests, or both ends of a range. Sizes are in bytes, and durations in seconds.
fn values(file: &str, name: &str) -> Option<Vec<f64>> {
    let (package, module) = file.split_once('/')?;
    let places = [
        format!("crates/{package}/src/{module}.rs"),
        format!("crates/{package}/src/{module}/mod.rs"),
        format!("{package}/src/sandtree/{module}.py"),
        format!("rootfs/{package}/usr/local/lib/sandtree/sandtree_code/{module}.py"),
    ];
    let text = places.iter().find_map(|place| fs::read_to_string(root().join(place)).ok())?;
    let defines = |line: &&str| line.contains(&format!("const {name}:")) || line.starts_with(&format!("{name} ="));
    let expression = text.lines().find(defines)?.split_once('=')?.1.split([';', '#']).next()?;
    let expression = expression.rsplit("else {").next()?.replace("Duration::from_secs", "");
    let unit = if name.ends_with("_MIB") { 20f64.exp2() } else { 1.0 };
    expression.replace(['_', ' ', '}'], "").split("..=").map(|end| Some(evaluate(end)? * unit)).collect()
}

fn evaluate(expression: &str) -> Option<f64> {
    if let Some((before, rest)) = expression.rsplit_once('(') {
        let (inner, after) = rest.split_once(')')?;
        evaluate(&format!("{before}{}{after}", evaluate(inner)?))
    } else if let Some((left, right)) = expression.rsplit_once("<<") {
        Some(evaluate(left)? * evaluate(right)?.exp2())
    } else if let Some((left, right)) = expression.rsplit_once('-') {
        Some(evaluate(left)? - evaluate(right)?)
    } else {
        expression.split('*').map(|factor| factor.parse::<f64>().ok()).product()
    }
}

/// The numbers in a cell, in bytes or seconds where they have a unit.
fn stated(cell: &str) -> Vec<f64> {
    let words: Vec<_> =
        cell.split_whitespace().map(|word| word.trim_matches([',', ';', '(', ')'])).chain([""]).collect();
    let unit = |word| match word {
        "KiB" => 10f64.exp2(),
        "MiB" => 20f64.exp2(),
        "GiB" => 30f64.exp2(),
        "TiB" => 40f64.exp2(),
        "minutes" => 60.0,
        "hour" | "hours" => 3600.0,
        "days" => 86_400.0,
        _ => 1.0,
    };
    words.windows(2).filter_map(|pair| Some(pair[0].replace(',', "").parse::<f64>().ok()? * unit(pair[1]))).collect()
}

#[test]
fn each_stated_limit_is_its_constants_value() {
    let mut wrong = Vec::new();
    for Row { limit, constants, .. } in rows() {
        for (file, name) in constants {
            let values = values(file, name);
            if !values.as_ref().is_some_and(|values| values.iter().all(|value| stated(limit).contains(value))) {
                wrong.push(format!("{file} {name} is {values:?}, and not{limit}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn each_test_that_is_named_exists() {
    let files = ["crates", "tests", "python/tests"].into_iter().flat_map(|folder| sources(&root().join(folder)));
    let all: String = files.map(|file| fs::read_to_string(file).unwrap()).collect();
    let exists = |test: &&str| all.contains(&format!("fn {test}(")) || all.contains(&format!("def {test}("));
    let wrong = rows().into_iter().filter(|row| !row.tests.iter().all(exists));
    assert_eq!(wrong.map(|row| (row.limit, row.tests)).collect::<Vec<_>>(), []);
}

#[test]
fn each_constant_in_a_file_of_limits_is_on_the_page() {
    let mut missing = Vec::new();
    for package in ["agent", "client", "common", "gateway", "net", "service"] {
        let text = fs::read_to_string(root().join(format!("crates/{package}/src/limits.rs"))).unwrap();
        let declared = text.lines().filter_map(|line| line.split_once("const ")?.1.split_once(": "));
        let sizes = declared.filter(|(_, kind)| !kind.starts_with("Duration"));
        let named = sizes.map(|(name, _)| format!("{package}/limits {name}"));
        missing.extend(named.filter(|name| !DOC.contains(&format!("{name} ")) && !DOC.contains(&format!("{name},"))));
    }
    assert!(missing.is_empty(), "{missing:#?}");
}
