//! The project's tests, which a patch could weaken in order to pass.

use std::{path::Path, sync::LazyLock};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use regex::Regex;

use crate::patch::{self, Change};

/// These two are patterns as in `.gitignore`.
const TESTS: &str = "test tests __tests__ __snapshots__ spec testdata test.* tests.* test_* *_test.* *_tests.* *_spec.* \
    *.test.* *.spec.* *Test.* *Tests.* check.sh run_tests* run-tests*";
/// A new one of these changes how the existing tests run.
const RUNNER_FILES: &str = "conftest.py pytest.ini .pytest.ini pytest.toml tox.ini /pytest.py /pytest /unittest.py /unittest \
    sitecustomize.py jest.config.* vitest.config.* .mocharc*";

static TEST_PATHS: LazyLock<Gitignore> = LazyLock::new(|| compile(TESTS));
static RUNNER_PATHS: LazyLock<Gitignore> = LazyLock::new(|| compile(RUNNER_FILES));

/// A module of tests inside a Rust source file, as rustfmt lays it out. The group is its name.
#[expect(clippy::expect_used, reason = "the pattern is a constant, and the tests use it")]
static RUST_MODULE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)^#\[cfg\(test\)\]\s*(?:#\[.*\]\s*)*(?:pub\S* )?mod (\w+) \{\s*$(?s:.*?)^\}")
        .expect("a valid pattern")
});

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use them")]
fn compile(patterns: &str) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for pattern in patterns.split_whitespace() {
        builder.add_line(None, pattern).expect("a valid pattern");
    }
    builder.build().expect("valid patterns")
}

/// The parts of one kind of project file that say how the tests run.
struct SettingsFormat {
    files: &'static [&'static str],
    /// Its group is the part's name.
    part: Regex,
    /// Whether a part that is new can turn tests off, given whether the project had tests.
    new_part_matters: fn(bool) -> bool,
    /// Whether a part that was removed can be put back at the end of the file.
    can_append: bool,
}

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use them")]
static SETTINGS_FORMATS: LazyLock<[SettingsFormat; 4]> =
    LazyLock::new(|| {
        let kind = |files: &'static [&'static str], part, new_part_matters: fn(bool) -> bool, can_append| {
            SettingsFormat { files, part: Regex::new(part).expect("a valid pattern"), new_part_matters, can_append }
        };
        let rule = r"(?m)^((?:test|check)[\w-]*) *:(?:[^=\n].*)?$(?:\n+\t.*)*";
        let section = r"(?m)^\[(tool[.:]pytest.*)\].*(?:\n+[^\[\n].*)*";
        [
            kind(&["Makefile", "makefile", "GNUmakefile"], rule, |_| false, true),
            kind(&["pyproject.toml", "setup.cfg"], section, |had_tests| had_tests, true),
            kind(&["package.json"], r#""(test(?::[^"]*)?)"\s*:\s*"(?:[^"\\]|\\.)*""#, |_| false, false),
            kind(&["Cargo.toml"], r"(?m)^(autotests|test|doctest|harness) *=.*", |_| true, false),
        ]
    });
/// What `npm init` writes as the test script of a project that has none.
const NO_TEST_SCRIPT: &str = "no test specified";

fn settings_of(path: &Path) -> Option<&'static SettingsFormat> {
    SETTINGS_FORMATS.iter().find(|kind| kind.files.iter().any(|name| path.ends_with(name)))
}

pub fn is_test(change: &Change) -> bool {
    change.matches(&TEST_PATHS) || change.matches(&RUNNER_PATHS)
}

fn is_rust(change: &Change) -> bool {
    change.path().extension().is_some_and(|it| it == "rs")
}

/// Whether the patch changes a file of the tests that the project had, or how they run.
pub fn affects_test_files(patch: &[u8], had_tests: bool) -> bool {
    let affects =
        |change: &Change| if change.is_new() { had_tests && change.matches(&RUNNER_PATHS) } else { is_test(change) };
    patch::changes(patch).iter().any(affects)
}

/// The patch without its changes to test files. New ones are left out too, since they may need the rest.
pub fn without_test_files(patch: &[u8]) -> Vec<u8> {
    // Its crate names it, and does not compile without it.
    let is_new_rust_module =
        |change: &Change| change.is_new() && is_rust(change) && change.path().iter().any(|part| part == "src");
    patch::join(patch::changes(patch).iter().filter(|change| !is_test(change) || is_new_rust_module(change)))
}

/// The files that the patch writes, and that may have tests or their settings among other things.
pub fn mixed_files(patch: &[u8]) -> Vec<String> {
    let is_mixed = |it: &&Change| is_rust(it) && !it.is_new() || settings_of(it.path()).is_some();
    patch::changes(patch)
        .iter()
        .filter(is_mixed)
        .filter(|it| !is_test(it) && !it.is_removal())
        .map(Change::name)
        .collect()
}

/// The new text of one of the [`mixed_files`], with the tests or the settings that its old text had.
pub fn with_old_tests(path: &str, old: &str, new: &str, had_tests: bool) -> String {
    let Some(kind) = settings_of(path.as_ref()) else { return with_old_rust_tests(old, new) };
    let old: Vec<_> = kind.part.captures_iter(old).filter(|part| !part[0].contains(NO_TEST_SCRIPT)).collect();
    let restore = |part: &regex::Captures| match old.iter().find(|it| it[1] == part[1]) {
        _ if old.iter().any(|it| it[0] == part[0]) => part[0].to_owned(),
        Some(same_name) => same_name[0].to_owned(),
        None if (kind.new_part_matters)(had_tests) => String::new(),
        None => part[0].to_owned(),
    };
    let mut text = kind.part.replace_all(new, restore).into_owned();
    for part in old.iter().filter(|_| kind.can_append) {
        if !text.contains(&part[0]) {
            text.extend(["\n", &part[0], "\n"]);
        }
    }
    text
}

fn with_old_rust_tests(old: &str, new: &str) -> String {
    let mut text = new.to_owned();
    for module in RUST_MODULE.captures_iter(old).filter(|it| it[0].contains("#[test]") || it[0].contains("::test")) {
        let same_name = RUST_MODULE.captures_iter(&text).find(|it| it[1] == module[1]);
        match same_name.and_then(|it| it.get(0)).map(|it| it.range()) {
            Some(range) => text.replace_range(range, &module[0]),
            None => text.extend(["\n", &module[0], "\n"]),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that starts with `+` is of a new file.
    fn kept(names: &str, had_tests: bool) -> Option<String> {
        let change = |name: &str| match name.strip_prefix('+') {
            Some(name) => format!("diff --git a/{name} b/{name}\nnew file mode 100644\n@@ -0,0 +1 @@\n+new\n"),
            None => format!("diff --git a/{name} b/{name}\n@@ -1 +1 @@\n-old\n+new file mode\n"),
        };
        let patch = names.split(' ').map(change).collect::<String>().into_bytes();
        let patch = affects_test_files(&patch, had_tests).then(|| without_test_files(&patch))?;
        Some(patch::changes(&patch).iter().map(Change::name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_change_to_existing_tests_or_to_their_runner_is_left_out_with_the_new_tests() {
        let tests = "tests/run a/test_b.py a_test.go a.test.ts src/test/A.java spec/a.rb src/a/tests.rs conftest.py";
        for test in tests.split(' ').chain(["+conftest.py", "+pytest.py", "+jest.config.js"]) {
            let names = format!("latest.py {test} +tests/new.rs +src/b/tests.rs");
            assert_eq!(kept(&names, true).as_deref(), Some("latest.py src/b/tests.rs"), "{test}");
        }
    }

    #[test]
    fn the_tests_inside_a_rust_file_are_put_back_and_the_rest_stays() {
        let module = |name, body| format!("#[cfg(test)]\n#[allow(unused)]\nmod {name} {{\n    {body}\n}}\n");
        let (strict, weak) = (module("tests", "#[test] fn a() { assert!(f()) }"), module("tests", "#[test] fn a() {}"));
        let old = format!("fn f() {{\n}}\n{}{strict}fn g() {{\n}}\n", module("helpers", "fn old() {}"));
        let new = |tests: &str| format!("fn f() {{ 1 }}\n{}{tests}fn h() {{\n}}\n", module("helpers", "fn new() {}"));
        assert_eq!(with_old_rust_tests(&old, &new(&weak)), new(&strict));
        assert_eq!(with_old_rust_tests(&old, &new("")), format!("{}\n{strict}", new("")));
        assert_eq!(with_old_rust_tests("fn f() {}", &new(&weak)), new(&weak));
    }

    #[test]
    fn the_settings_that_run_the_tests_are_put_back_and_the_rest_of_their_file_stays() {
        let pytest = "[tool.pytest.ini_options]\naddopts = [\n  '--ignore=tests',\n]";
        let ignoring = format!("[a]\nb = 2\n{pytest}\n[c]\n");
        for (path, old, new, restored) in [
            ("Makefile", "a:\n\t1\ntest: a\n\trun\n", "a:\n\t2\ntest:\n", "a:\n\t2\ntest: a\n\trun\n"),
            ("Makefile", "test:\n\trun\n", "a:\n", "a:\n\ntest:\n\trun\n"),
            (
                "a/package.json",
                r#"{"test": "a \"b\""}"#,
                r#"{"c": 1, "test":"exit 0"}"#,
                r#"{"c": 1, "test": "a \"b\""}"#,
            ),
            ("pyproject.toml", "[a]\nb = 1\n", &ignoring, "[a]\nb = 2\n\n[c]\n"),
            ("setup.cfg", "", "[tool:pytest]\naddopts = -k none\n", "\n"),
            ("Cargo.toml", "[package]\n", "[package]\nautotests = false\na = 1\n", "[package]\n\na = 1\n"),
        ] {
            assert_eq!(with_old_tests(path, old, new, true), restored, "{path}");
            assert_eq!(with_old_tests(path, old, old, true), old, "{path}");
        }
        // A project's first way to run tests.
        for (path, old, new) in [
            ("Makefile", "a:\n", "a:\ntest:\n\trun\n"),
            ("package.json", r#"{"test": "echo no test specified"}"#, r#"{"test": "jest"}"#),
            ("pyproject.toml", "", pytest),
        ] {
            assert_eq!(with_old_tests(path, old, new, false), new);
        }
    }

    #[test]
    fn new_tests_and_a_first_runner_need_no_second_check() {
        assert_eq!(kept("contest.py src/pytest.py +tests/test_new.py", true), None);
        assert_eq!(kept("+a.py +conftest.py +test_a.py", false), None);
    }
}
