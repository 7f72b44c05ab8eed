//! What an attempt is told of those that came before it.

use crate::{
    score::Score,
    tree::{Tree, one_line},
};

pub const LESSONS: usize = 16;
const DEEDS: usize = 4;

/// What some steps did to the machine, in a line.
pub fn deeds(tree: &Tree, steps: &[usize]) -> String {
    let changes = steps.iter().filter(|&&step| tree.changes_machine(step));
    let mut deeds: Vec<_> = changes.map(|&step| tree.steps[step].deed()).collect();
    if deeds.len() > DEEDS {
        let more = format!("{} more", deeds.len() - DEEDS);
        deeds.splice(DEEDS / 2..deeds.len() - DEEDS / 2, [more]);
    }
    if deeds.is_empty() { "no change".into() } else { deeds.join(", ") }
}

fn first_complaint(score: &Score) -> String {
    let marks = ["FAIL", "not ok", "E ", "rror"];
    let line = score.output.lines().find(|line| marks.iter().any(|mark| line.contains(mark)));
    one_line(line.or(score.output.lines().next()).unwrap_or_default(), 160)
}

/// For an attempt that starts at `start`.
pub fn advice(tree: &Tree, start: usize) -> String {
    let (mut lessons, mut failure) = (Vec::new(), None);
    for (_, attempt) in tree.main_attempts() {
        let (Some(score), path) = (attempt.score(), tree.path(attempt.head)) else { continue };
        if tree.same_machine(attempt.head, start) {
            failure = Some(score);
        } else if let Some(at) = path.iter().position(|&step| step == start) {
            let (did, said) = (deeds(tree, &path[at + 1..]), one_line(&tree.steps[attempt.head].said, 160));
            lessons.push(format!("- {did}; \"{said}\"\n  The check {score}: {}", first_complaint(score)));
        }
    }
    let mut parts = Vec::new();
    if let Some(score) = failure {
        parts.push(format!("The task is not done yet. As things stand, the check {score}:\n{}", score.output));
    }
    if !lessons.is_empty() {
        let latest = lessons[lessons.len().saturating_sub(LESSONS)..].join("\n");
        parts.push(format!("These were tried from here, and rolled back. Try another way.\n{latest}"));
    }
    parts.join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::{ROOT, examples::*};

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
