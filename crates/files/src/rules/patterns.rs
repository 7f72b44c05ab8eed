//! The patterns of ignore files.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::Result;
use ignore::gitignore::Gitignore;

use crate::gitignore::{compile, lines};

/// A stack of ignore files, each of which overrides those before it.
#[derive(Clone, Default)]
pub struct Patterns(Option<Rc<Level>>);

struct Level {
    folder: PathBuf,
    patterns: Gitignore,
    above: Patterns,
}

impl Patterns {
    /// Adds a file whose patterns start from `folder`.
    pub fn push(&mut self, folder: &Path, text: &str, ignore_case: bool) -> Result<()> {
        let patterns = compile(text, ignore_case)?;
        if !patterns.is_empty() {
            self.0 = Some(Rc::new(Level { folder: folder.into(), patterns, above: self.clone() }));
        }
        Ok(())
    }

    /// Looks at the path itself, and not at the folders above it.
    pub fn ignore(&self, path: &Path, is_folder: bool) -> bool {
        std::iter::successors(self.0.as_deref(), |level| level.above.0.as_deref())
            .filter_map(|level| {
                Some(level.patterns.matched(&*path.strip_prefix(&level.folder).ok()?.to_string_lossy(), is_folder))
            })
            .find(|found| !found.is_none())
            .is_some_and(|found| found.is_ignore())
    }
}

/// Whether the text `new` is sure to ignore all that `old` does, whichever files there are.
///
/// The last pattern that matches a path decides. So each pattern that ignores must stay, and still come after each `!`
/// that it came after. A new `!` must name one path, which is not ignored now.
pub fn ignores_no_less(old: &str, new: &str, is_ignored: impl Fn(&str) -> bool) -> bool {
    fn last_places(text: &str) -> HashMap<&str, usize> {
        lines(text).zip(0..).collect()
    }
    let (old_lines, new_places) = (lines(old).collect::<Vec<_>>(), last_places(new));
    // For each old `!`, the earliest new place of the patterns that overrode it.
    let (mut limits, mut earliest) = (HashMap::new(), usize::MAX);
    for line in old_lines.into_iter().rev() {
        if line.starts_with('!') {
            limits.entry(line).or_insert(earliest);
        } else if let Some(place) = new_places.get(line) {
            earliest = earliest.min(*place);
        } else {
            return false;
        }
    }
    new_places.into_iter().all(|(line, place)| {
        let Some(pattern) = line.strip_prefix('!') else { return true };
        let is_one_path = pattern.trim_end_matches('/').contains('/')
            && pattern.chars().all(|character| character.is_alphanumeric() || "/._-".contains(character));
        limits.get(line).is_some_and(|limit| place < *limit) || is_one_path && !is_ignored(pattern.trim_matches('/'))
    })
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    /// Under an outer file, and with the folders above the path, as git looks at it.
    fn ignored(text: &str, path: &str) -> bool {
        let mut patterns = Patterns::default();
        ["key\n", text].iter().for_each(|text| patterns.push(Path::new("/"), text, false).unwrap());
        let path = Path::new("/").join(path);
        path.ancestors().any(|above| above != "/" && patterns.ignore(above, above != path))
    }

    fn accepted(old: &str, new: &str) -> bool {
        ignores_no_less(old, new, |path| ignored(old, path) || ignored(old, &format!("{path}/x")))
    }

    #[test]
    fn a_change_may_add_sort_and_comment_but_not_take_away() {
        let old = "# Secrets\n.env\n*.log\n!keep.log\n";
        for new in ["*.log\r\n.env\r\n", "dist/\n*.log\n!keep.log\n.env", &format!("{old}.yarn/*\n!.yarn/patches")] {
            assert!(accepted(old, new), "{new}");
        }
        for added in ["!.env", "!*", "!key", "!/key", "!sub/.env", "!sub/.en[v]", "!sub/.env\0x", "!sub/.env "] {
            assert!(!accepted(old, &format!("{old}{added}")), "{added}");
        }
        assert!(!accepted(old, "") && !accepted(old, "#.env\n*.log") && !accepted("!*\n.env", ".env\n!*"));
    }

    fn text() -> impl Strategy<Value = String> {
        let lines = vec!["a", "*", "a/", "a/b", "b", "!a", "!*", "!a/b", "!/a", "!key", "!a/key"];
        prop::collection::vec(prop::sample::select(lines), 0..4).prop_map(|lines| lines.join("\n"))
    }

    proptest! {
        #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn an_accepted_change_ignores_all_that_was_ignored(old in text(), new in text()) {
            if accepted(&old, &new) {
                for path in ["a", "b", "key", "a/b", "a/key", "a/b/c", "b/a", "c"] {
                    prop_assert!(!ignored(&old, path) || ignored(&new, path), "{}", path);
                }
            }
        }
    }
}
