//! A job's report, in Markdown.

use std::fmt::Write;

use anyhow::Result;

use crate::{
    model::Spent,
    outcome::{Candidate, Outcome},
    search::Tree,
};

/// A model's words and a guest's are shown as they are, and never taken for Markdown.
fn quoted(text: &str) -> String {
    text.trim()
        .split(['\n', '\r'])
        .map(|line| format!("    {}\n", line.replace(|it: char| it.is_control() && it != '\t', "")))
        .collect()
}

pub fn render(task: &str, tree: &Tree, outcome: &Outcome, spent: Spent) -> Result<String> {
    let mut text = String::new();
    let best = outcome.candidates.first();
    let verdict = best.map_or("There is no result".into(), Candidate::verdict);
    write!(text, "# Report\n\n{verdict}.\n\n## Task\n\n{}", quoted(task))?;
    let output = best.and_then(|best| tree.attempts[best.attempt].score()).map(|score| score.output.clone());
    let changed = |best: &Candidate| match best.more_changed {
        0 => best.changed.join("\n"),
        more => format!("{}\nand {more} more", best.changed.join("\n")),
    };
    let sections = [
        ("Why it stopped", outcome.error.clone()),
        ("The model's account", best.map(|best| best.summary.clone())),
        ("Changed files", best.map(changed)),
        ("Protected files, whose changes were left out", best.map(|best| best.withheld.join("\n"))),
        ("The check's output", output),
    ];
    for (title, body) in
        sections.iter().filter_map(|(title, body)| Some((title, body.as_ref().filter(|body| !body.is_empty())?)))
    {
        write!(text, "\n## {title}\n\n{}", quoted(body))?;
    }
    writeln!(text, "\n## Ranking\n\n| patch | check | where it ran | files |\n|---|---|---|---|")?;
    for Candidate { patch, check, is_final, changed, more_changed, .. } in &outcome.candidates {
        let place = if *is_final { "a clean machine" } else { "the attempt's machine" };
        let (check, place) = check.as_deref().map_or(("none", ""), |check| (check, place));
        writeln!(text, "| {patch} | {check} | {place} | {} |", changed.len() + more_changed)?;
    }
    let cost = spent.cost_usd.map(|cost| format!(", ${cost:.4}")).unwrap_or_default();
    let (attempts, tokens) = (tree.main_attempts().count(), spent.tokens());
    writeln!(
        text,
        "\nAttempts: {attempts}. Steps: {}. Seconds: {}. Tokens: {tokens}{cost}.",
        spent.steps, spent.seconds
    )?;
    Ok(text)
}
