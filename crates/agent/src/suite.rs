//! The project's tests, which a patch could weaken in order to pass.

use std::sync::LazyLock;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::patch::{self, Change};

/// These two are patterns as in `.gitignore`.
const TESTS: &str = "test tests __tests__ __snapshots__ spec testdata test.* tests.* test_* *_test.* *_tests.* *_spec.* \
    *.test.* *.spec.* *Test.* *Tests.* check.sh run_tests* run-tests*";
/// A new one of these changes how the existing tests run.
const RUNNER_FILES: &str = "conftest.py pytest.ini .pytest.ini pytest.toml tox.ini /pytest.py /pytest /unittest.py /unittest \
    sitecustomize.py jest.config.* vitest.config.* .mocharc*";

static TEST_PATHS: LazyLock<Gitignore> = LazyLock::new(|| compile(TESTS));
static RUNNER_PATHS: LazyLock<Gitignore> = LazyLock::new(|| compile(RUNNER_FILES));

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

/// The patch without its changes to the tests, or None if none of those can affect the tests that the project had.
/// New tests are left out too, since they may need the rest.
pub fn without_tests(patch: &[u8], had_tests: bool) -> Option<Vec<u8>> {
    let all = patch::changes(patch);
    let affects =
        |change: &Change| if change.is_new() { had_tests && change.matches(&RUNNER_PATHS) } else { is_test(change) };
    // Its crate names it, and does not compile without it.
    let is_new_rust_module = |change: &Change| {
        let path = change.path();
        change.is_new() && path.extension().is_some_and(|it| it == "rs") && path.iter().any(|part| part == "src")
    };
    let kept = all.iter().filter(|change| !is_test(change) || is_new_rust_module(change));
    all.iter().any(affects).then(|| patch::join(kept))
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
        let patch = without_tests(names.split(' ').map(change).collect::<String>().as_bytes(), had_tests)?;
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
    fn new_tests_and_a_first_runner_need_no_second_check() {
        assert_eq!(kept("contest.py src/pytest.py +tests/test_new.py", true), None);
        assert_eq!(kept("+a.py +conftest.py +test_a.py", false), None);
    }
}
