//! Fits a conversation into a budget of tokens: recent steps whole, older ones in a line each, the oldest left to
//! `recall`.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use sandtree_service::tools::{TOOL_TEXT_BYTES, cut};

use super::message::{Message, Picture, Prompt, Tool, ToolCall};
use crate::text::one_line;

/// Steps leave the prompt in runs, so that between two of them the servers' caches have all but its end.
const STRIDES: [usize; 4] = [16, 8, 4, 1];
const PICTURE_TOKENS: usize = 1600;
/// For the marks around a message.
const MESSAGE_TOKENS: usize = 16;

pub struct Conversation {
    pub system: String,
    pub tools: Vec<Tool>,
    pub task: String,
    /// With their numbers.
    pub steps: Vec<(usize, Exchange)>,
    pub advice: String,
    /// The last step's.
    pub picture: Option<Picture>,
}

/// One step, as the model saw it.
#[derive(Default)]
pub struct Exchange {
    /// What the model was told just before.
    pub advice: String,
    pub reply: String,
    pub call: Option<ToolCall>,
    pub output: String,
    pub failed: bool,
}

impl Exchange {
    /// A few words on what the model did.
    pub fn summary(&self) -> String {
        let Some(call) = &self.call else { return format!("said \"{}\"", one_line(&self.reply, 120)) };
        let arguments = call.parse_arguments().unwrap_or_default();
        let keys = ["command", "code", "pattern", "path", "query", "name", "action"];
        let subject = keys.iter().find_map(|key| arguments.get(*key)?.as_str());
        let name = one_line(&call.name, 40);
        subject.map_or(name.clone(), |subject| format!("{name} `{}`", one_line(subject, 80)))
    }
}

/// An estimate that errs high for prose and code, since every model splits text in its own way.
pub fn estimate_tokens(text: &str) -> usize {
    let sixths = |byte: u8| match byte {
        b'a'..=b'z' | b' ' => 2,
        b'A'..=b'Z' | 128.. => 3,
        _ => 6,
    };
    text.bytes().map(sixths).sum::<usize>().div_ceil(6)
}

fn size(messages: &[Message]) -> usize {
    let size = |message: &Message| match message {
        Message::User(text) => estimate_tokens(text),
        Message::Assistant(text, call) => {
            estimate_tokens(text)
                + call.as_ref().map_or(0, |call| {
                    estimate_tokens(&call.id) + estimate_tokens(&call.name) + estimate_tokens(&call.arguments)
                })
        }
        Message::Output { id, text, picture, .. } => {
            estimate_tokens(id) + estimate_tokens(text) + picture.as_ref().map_or(0, |_| PICTURE_TOKENS)
        }
    };
    messages.iter().map(|message| size(message) + MESSAGE_TOKENS).sum()
}

/// In a form that every API takes, whatever the model wrote.
fn sanitize(call: &ToolCall, number: usize, max_bytes: usize, ids: &mut HashSet<String>) -> ToolCall {
    let is_word = |text: &str| {
        (1..=40).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
    };
    let mut arguments = call.parse_arguments().unwrap_or_default();
    for value in arguments.values_mut() {
        if let Some(text) = value.as_str() {
            *value = cut(text, max_bytes).into();
        }
    }
    ToolCall {
        id: if is_word(&call.id) && ids.insert(call.id.clone()) { call.id.clone() } else { format!("s{number:08}") },
        name: if is_word(&call.name) { call.name.clone() } else { "unknown".into() },
        arguments: serde_json::Value::from(arguments).to_string(),
    }
}

fn messages(number: usize, step: &Exchange, max_bytes: usize, ids: &mut HashSet<String>) -> Vec<Message> {
    let call = step.call.as_ref().map(|call| sanitize(call, number, max_bytes, ids));
    let text = format!("[step {number}]\n{}", cut(&step.output, max_bytes));
    let output = match &call {
        Some(call) => Some(Message::Output { id: call.id.clone(), text, failed: step.failed, picture: None }),
        None => step.failed.then_some(Message::User(text)),
    };
    let reply =
        if step.reply.trim().is_empty() && call.is_none() { "[no reply]".into() } else { cut(&step.reply, max_bytes) };
    let advice = (!step.advice.is_empty()).then(|| Message::User(cut(&step.advice, max_bytes)));
    advice.into_iter().chain([Message::Assistant(reply, call)]).chain(output).collect()
}

fn summary(steps: &[(usize, Exchange)], mut available: usize) -> String {
    let mut lines = Vec::new();
    for (number, step) in steps.iter().rev() {
        let last = step.output.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
        let line = format!("{number}. {} -> {}\n", step.summary(), one_line(last, 100));
        let Some(left) = available.checked_sub(estimate_tokens(&line)) else { break };
        available = left;
        lines.push(line);
    }
    let lines: String = lines.into_iter().rev().collect();
    format!(
        "\n\nYour first {} steps are not shown; `recall` has them whole. In short, up to the latest:\n{lines}",
        steps.len()
    )
}

impl Conversation {
    pub fn fit(&self, budget: usize, with_picture: bool) -> Result<Prompt> {
        let tools: usize = self
            .tools
            .iter()
            .map(|tool| {
                estimate_tokens(&tool.name)
                    + estimate_tokens(&tool.description)
                    + estimate_tokens(&tool.schema.to_string())
            })
            .sum();
        let fixed = estimate_tokens(&self.system) + tools + estimate_tokens(&self.task) + 8 * MESSAGE_TOKENS;
        let available = budget.saturating_sub(fixed);
        ensure!(
            available >= 400,
            "the task and the tools take about {fixed} tokens, which leaves no room in a prompt of {budget}"
        );

        // No byte is over a token, so one step's advice, words and output fit beside the summary.
        let (summary_tokens, max_bytes) = (available / 5, (available / 4).min(TOOL_TEXT_BYTES));
        let ending = (!self.advice.is_empty()).then(|| Message::User(cut(&self.advice, max_bytes)));
        let mut ids = HashSet::new();
        let mut steps: Vec<_> =
            self.steps.iter().map(|(number, step)| messages(*number, step, max_bytes, &mut ids)).collect();
        if let Some(Message::Output { picture, text, .. }) = steps.last_mut().and_then(|last| last.last_mut()) {
            *picture = self.picture.clone().filter(|_| with_picture && available >= 4 * PICTURE_TOKENS);
            if picture.is_none() && self.picture.is_some() {
                *text += "\n[its picture can't be shown]";
            }
        }

        let mut left = (available - summary_tokens).saturating_sub(size(ending.as_slice()));
        let fitting = steps.iter().rev().map_while(|step| left.checked_sub(size(step)).map(|rest| left = rest)).count();
        let min_dropped = steps.len() - fitting;
        let rounded = STRIDES.iter().map(|&stride| min_dropped.next_multiple_of(stride));
        let first = rounded.into_iter().find(|first| first - min_dropped <= fitting / 2).unwrap_or(min_dropped);

        let summary = if first == 0 { String::new() } else { summary(&self.steps[..first], summary_tokens) };
        let mut all = vec![Message::User(format!("{}{summary}", self.task))];
        for message in steps.drain(first..).flatten().chain(ending) {
            // Some servers insist that the user and the model take turns.
            match (all.last_mut(), message) {
                (Some(Message::User(before)), Message::User(text)) => before.extend(["\n\n", &text]),
                (_, message) => all.push(message),
            }
        }
        let tokens = fixed - estimate_tokens(&self.task) + size(&all);
        Ok(Prompt { system: self.system.clone(), tools: self.tools.clone(), messages: all, tokens })
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn conversation() -> Conversation {
        let (system, task) = ("Be brief.".into(), "Count.".into());
        Conversation { system, tools: Vec::new(), task, steps: Vec::new(), advice: String::new(), picture: None }
    }

    fn step(command: &str, output: String) -> Exchange {
        let call = ToolCall {
            id: "call".into(),
            name: "shell".into(),
            arguments: serde_json::json!({ "command": command }).to_string(),
        };
        Exchange { call: Some(call), output, ..Exchange::default() }
    }

    #[test]
    fn any_history_fits_and_each_call_has_its_own_id_and_its_output() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..60 {
            let (mut conversation, budget) = (conversation(), random.random_range(600..20_000));
            let mut text =
                || ["word ", "7", "é", "\"\n"][random.random_range(0..4)].repeat(1 << random.random_range(0..13));
            for number in 1..40 {
                conversation.steps.push((number, Exchange { advice: text(), reply: text(), ..step(&text(), text()) }));
            }
            conversation.advice = text();
            let prompt = conversation.fit(budget, true).unwrap();
            assert!(size(&prompt.messages) + estimate_tokens(&prompt.system) <= budget);
            let mut ids = HashSet::new();
            for pair in prompt.messages.windows(2) {
                if let Message::Assistant(_, Some(call)) = &pair[0] {
                    assert!(ids.insert(&call.id) && call.parse_arguments().is_ok());
                    assert!(matches!(&pair[1], Message::Output { id, .. } if *id == call.id));
                }
            }
        }
    }

    #[test]
    fn a_growing_history_keeps_its_last_step_and_mostly_its_beginning() {
        let (mut conversation, mut before, mut changes) = (conversation(), Vec::new(), 0);
        for number in 1..=200 {
            conversation.steps.push((number, step("make", format!("{}\nend of {number}", "output ".repeat(80)))));
            let messages = conversation.fit(12_000, true).unwrap().messages;
            assert!(
                matches!(messages.last(), Some(Message::Output { text, .. }) if text.ends_with(&format!("end of {number}")))
            );
            changes += usize::from(!messages.starts_with(&before));
            before = messages;
        }
        assert!((1..=13).contains(&changes), "{changes}");
        assert!(matches!(&before[0], Message::User(text) if text.contains("150. shell `make` -> end of 150\n")));
    }

    #[test]
    fn a_task_that_fills_the_prompt_is_refused() {
        let error = Conversation { task: "7".repeat(3000), ..conversation() }.fit(3000, true).unwrap_err();
        assert!(error.to_string().contains("leaves no room in a prompt of 3000"));
    }
}
