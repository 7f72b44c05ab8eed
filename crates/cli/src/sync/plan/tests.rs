use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

fn file(hash: &str) -> Entry {
    Entry::File { mode: 0o644, hash: hash.into() }
}

const FOLDER: Entry = Entry::Folder { mode: 0o755 };

/// Puts or removes an entry as a user would: what was below it goes, and its parents become folders.
fn edit(tree: &mut Tree, path: &str, entry: Option<Entry>) {
    if !entry.as_ref().is_some_and(Entry::is_folder) {
        tree.retain(|other, _| !tree::ancestors(other).any(|above| above == path));
    }
    let Some(entry) = entry else { return };
    for above in tree::ancestors(path).skip(1) {
        if !tree.get(above).is_some_and(Entry::is_folder) {
            tree.insert(above.into(), FOLDER);
        }
    }
    tree.insert(path.into(), entry);
}

fn tree_of(entries: &[(&str, Entry)]) -> Tree {
    edited(&Tree::new(), entries.iter().map(|(path, entry)| (path.to_string(), Some(entry.clone()))).collect())
}

fn edited(tree: &Tree, edits: Vec<(String, Option<Entry>)>) -> Tree {
    let mut tree = tree.clone();
    edits.into_iter().for_each(|(path, entry)| edit(&mut tree, &path, entry));
    tree
}

/// Gives the new base, local and remote trees.
fn apply(base: &Tree, local: &Tree, remote: &Tree) -> [Tree; 3] {
    let plan = plan(base, local, remote);
    let copies = plan.conflicts.iter().filter_map(|conflict| match conflict {
        Conflict::BothChanged { copy, .. } => Some(copy),
        Conflict::Removed { .. } => None,
    });
    let mut trees = [base.clone(), local.clone(), remote.clone()];
    for step in copies.chain(&plan.steps) {
        assert_eq!((step.local.as_ref(), step.remote.as_ref()), (local.get(&step.path), remote.get(&step.path)));
        for tree in &mut trees {
            match step.want.clone() {
                Some(want) => tree.insert(step.path.clone(), want),
                None => tree.remove(&step.path),
            };
        }
    }
    trees
}

fn merged(base: &[(&str, Entry)], local: &[(&str, Entry)], remote: &[(&str, Entry)]) -> Tree {
    let [_, local, remote] = apply(&tree_of(base), &tree_of(local), &tree_of(remote));
    assert_eq!(local, remote);
    local
}

#[test]
fn two_edits_keep_both_versions_and_the_local_one_keeps_the_name() {
    let taken = ("a.conflict-1", file("older"));
    assert_eq!(
        merged(&[("a", file("0"))], &[("a", file("mine")), taken.clone()], &[("a", file("theirs"))]),
        tree_of(&[("a", file("mine")), taken, ("a.conflict-2", file("theirs"))])
    );
}

#[test]
fn an_edit_outlives_the_removal_of_its_folder() {
    let base = [("d/a", file("0")), ("d/b", file("1"))];
    assert_eq!(merged(&base, &[("d/a", file("new")), ("d/b", file("1"))], &[]), tree_of(&[("d/a", file("new"))]));
}

#[test]
fn a_folder_with_new_work_keeps_its_name_against_a_file() {
    assert_eq!(
        merged(&[("d/a", file("0"))], &[("d", file("flat"))], &[("d/a", file("new"))]),
        tree_of(&[("d/a", file("new")), ("d.conflict-1", file("flat"))])
    );
}

#[test]
fn an_edit_and_a_chmod_merge() {
    let script = |hash: &str| Entry::File { mode: 0o755, hash: hash.into() };
    assert_eq!(merged(&[("a", file("0"))], &[("a", file("1"))], &[("a", script("0"))]), tree_of(&[("a", script("1"))]));
}

#[test]
fn ignored_files_keep_a_removed_folder_only_on_their_side() {
    let local = tree_of(&[("d/a", file("0")), ("d/cache", Entry::Skipped)]);
    let [_, local, remote] = apply(&tree_of(&[("d/a", file("0"))]), &local, &Tree::new());
    assert_eq!((local, remote), (tree_of(&[("d/cache", Entry::Skipped)]), Tree::new()));
}

#[test]
fn a_side_is_wiped_only_if_none_of_its_files_is_left_anywhere() {
    let base = tree_of(&[("src/a", file("0")), ("src/b", file("1"))]);
    assert!(is_wiped(&base, &tree_of(&[("src/other", file("2"))])));
    for left in [("lib/a", file("0")), ("src/a", file("2")), ("src", Entry::Skipped)] {
        assert!(!is_wiped(&base, &tree_of(&[left])));
    }
}

fn edits(skips: bool) -> impl Strategy<Value = Vec<(String, Option<Entry>)>> {
    let names = prop::sample::select(vec!["a", "a", "b", "b", "a.conflict-1"]);
    let path = prop::collection::vec(names, 1..4).prop_map(|names| names.join("/"));
    let mode = || prop::sample::select(vec![0o700, 0o755]);
    let entry = prop_oneof![
        3 => Just(None),
        5 => (mode(), 0..6u8).prop_map(|(mode, hash)| Some(Entry::File { mode, hash: hash.to_string() })),
        2 => mode().prop_map(|mode| Some(Entry::Folder { mode })),
        1 => (0..3u8).prop_map(|target| Some(Entry::Link { target: target.to_string() })),
        1 => Just(skips.then_some(Entry::Skipped)),
    ];
    prop::collection::vec((path, entry), 0..7)
}

/// Less what is skipped, and the folders that may linger around that.
fn synced_part(tree: &Tree, skipped: &[&String]) -> Tree {
    let within = |inner: &str, outer: &str| tree::ancestors(inner).any(|above| above == outer);
    let mut tree = tree.clone();
    tree.retain(|path, _| !skipped.iter().any(|skip| within(path, skip) || within(skip, path)));
    tree
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_merge_converges_and_loses_no_change(
        start in edits(false), ours in edits(true), theirs in edits(true), forgotten in prop::bool::weighted(0.2),
    ) {
        let base = edited(&Tree::new(), start);
        let (local, remote) = (edited(&base, ours), edited(&base, theirs));
        let base = if forgotten { Tree::new() } else { base };
        let [new_base, new_local, new_remote] = apply(&base, &local, &remote);
        let skipped: Vec<_> = local.iter().chain(&remote).filter(|(_, e)| **e == Entry::Skipped).map(|(p, _)| p).collect();

        prop_assert_eq!(synced_part(&new_local, &skipped), synced_part(&new_remote, &skipped));
        let again = plan(&new_base, &new_local, &new_remote);
        prop_assert!(again.steps.is_empty() && again.conflicts.is_empty(), "{:?}", again);

        for (before, after) in [(&local, &new_local), (&remote, &new_remote)] {
            for path in after.keys() {
                prop_assert!(tree::ancestors(path).skip(1).all(|above| after.get(above).is_some_and(Entry::is_folder)));
            }
            for (path, entry) in before {
                if tree::ancestors(path).any(|above| skipped.iter().any(|skip| *skip == above)) {
                    prop_assert_eq!(after.get(path), Some(entry), "{} is skipped", path);
                } else if !base.get(path).is_some_and(|old| old.same_content(entry)) {
                    let kept = |tree: &Tree| tree.iter().any(|(at, found)| {
                        (at == path || at.starts_with(&format!("{path}.conflict-"))) && found.same_content(entry)
                    });
                    prop_assert!(kept(&new_local) && kept(&new_remote), "{} was lost", path);
                }
            }
        }
    }

    #[test]
    fn one_sides_changes_arrive_exactly(start in edits(false), changes in edits(false)) {
        let base = edited(&Tree::new(), start);
        let changed = edited(&base, changes);
        for (local, remote) in [(&base, &changed), (&changed, &base)] {
            prop_assert!(plan(&base, local, remote).conflicts.is_empty());
            prop_assert_eq!(apply(&base, local, remote), [changed.clone(), changed.clone(), changed.clone()]);
        }
    }
}
