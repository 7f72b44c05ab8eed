//! The project's tests, which a patch could weaken in order to pass.

use std::sync::LazyLock;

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

/// The source files that the patch edits, and that may have tests inside.
pub fn edited_rust_files(patch: &[u8]) -> Vec<String> {
    let is_edited_source = |it: &&Change| is_rust(it) && !(is_test(it) || it.is_new() || it.is_removal());
    patch::changes(patch).iter().filter(is_edited_source).map(Change::name).collect()
}

/// The new text of a Rust file, with the modules of tests that its old text had.
pub fn with_old_rust_tests(old: &str, new: &str) -> String {
    let mut text = new.to_owned();
    for module in RUST_MODULE.captures_iter(old).filter(|it| it[0].contains("#[test]") || it[0].contains("::test")) {
        let namesake = RUST_MODULE.captures_iter(&text).find(|it| it[1] == module[1]);
        match namesake.and_then(|it| it.get(0)).map(|it| it.range()) {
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
    fn new_tests_and_a_first_runner_need_no_second_check() {
        assert_eq!(kept("contest.py src/pytest.py +tests/test_new.py", true), None);
        assert_eq!(kept("+a.py +conftest.py +test_a.py", false), None);
    }
}
