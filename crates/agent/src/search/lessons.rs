//! What an attempt is told of those that came before it.

use super::{Score, Tree};
use crate::text::one_line;

pub const MAX_LESSONS: usize = 16;
const MAX_CHANGES: usize = 4;

/// What some steps did to the sandbox, in a line.
pub fn summarize_changes(tree: &Tree, steps: &[usize]) -> String {
    let changing = steps.iter().filter(|&&step| tree.changes_sandbox(step));
    let mut changes: Vec<_> = changing.map(|&step| tree.steps[step].summary()).collect();
    if changes.len() > MAX_CHANGES {
        let more = format!("{} more", changes.len() - MAX_CHANGES);
        changes.splice(MAX_CHANGES / 2..changes.len() - MAX_CHANGES / 2, [more]);
    }
    if changes.is_empty() { "no change".into() } else { changes.join(", ") }
}

fn first_error_line(score: &Score) -> String {
    let marks = ["FAIL", "not ok", "E ", "rror"];
    let line = score.output.lines().find(|line| marks.iter().any(|mark| line.contains(mark)));
    one_line(line.or(score.output.lines().next()).unwrap_or_default(), 160)
}

/// For an attempt that starts at `start`.
pub fn advice(tree: &Tree, start: usize) -> String {
    let (mut lessons, mut failure) = (Vec::new(), None);
    for (_, attempt) in tree.main_attempts() {
        let (Some(score), path) = (attempt.score(), tree.path(attempt.head)) else { continue };
        if tree.same_snapshot(attempt.head, start) {
            failure = Some(score);
        } else if let Some(at) = path.iter().position(|&step| step == start) {
            let (changes, reply) =
                (summarize_changes(tree, &path[at + 1..]), one_line(&tree.steps[attempt.head].reply, 160));
            lessons.push(format!("- {changes}; \"{reply}\"\n  The check {score}: {}", first_error_line(score)));
        }
    }
    let mut parts = Vec::new();
    if let Some(score) = failure {
        parts.push(format!("The task is not done yet. As things stand, the check {score}:\n{}", score.output));
    }
    if !lessons.is_empty() {
        let latest = lessons[lessons.len().saturating_sub(MAX_LESSONS)..].join("\n");
        parts.push(format!("These were tried from here, and rolled back. Try another way.\n{latest}"));
    }
    parts.join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::{ROOT, examples::*};

    #[test]
    fn an_abandoned_attempt_leaves_two_lines_and_one_that_goes_on_gets_the_checks_output() {
        let mut tree = tree(5);
        attempt(&mut tree, ROOT, &["a", "b", "c", "d\ne", "f"].map(String::from), 3);
        let lesson = "- shell `a`, shell `b`, 1 more, shell `d e`, shell `f`; \"done\"\n  The check failed 7 of 10 tests: E wrong sum";
        assert_eq!(advice(&tree, ROOT).split_once('\n').unwrap().1, lesson);
        assert!(advice(&tree, 3).contains("\n- shell `d e`, shell `f`;"));
        assert!(advice(&tree, 6).ends_with("the check failed 7 of 10 tests:\nE wrong sum\n7 failed, 3 passed"));
    }
}
