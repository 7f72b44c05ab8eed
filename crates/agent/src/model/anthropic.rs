//! Anthropic's Messages API. Thinking blocks are not sent back, since rollbacks and summaries change what came before
//! them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    endpoint::{Protocol, items, text},
    message::{Message, Prompt, Reply, ToolCall},
};

pub const URL: &str = "https://api.anthropic.com";

/// The API refuses one that is blank.
fn text_block(text: &str) -> Option<Value> {
    (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text}))
}

fn blocks(message: &Message) -> (&'static str, Vec<Value>) {
    match message {
        Message::User(text) => ("user", text_block(text).into_iter().collect()),
        Message::Assistant(text, call) => {
            let call = call.as_ref().map(|call| {
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.parse_arguments().unwrap_or_default()})
            });
            ("assistant", text_block(text).into_iter().chain(call).collect())
        }
        Message::Output { id, text, failed, picture } => {
            let picture = picture.as_ref().map(|picture| {
                json!({"type": "image", "source": {"type": "base64", "media_type": picture.media_type, "data": picture.base64}})
            });
            let content: Vec<_> = text_block(text).into_iter().chain(picture).collect();
            ("user", vec![json!({"type": "tool_result", "tool_use_id": id, "content": content, "is_error": failed})])
        }
    }
}

pub fn request(model: &str, reply_tokens: u32, prompt: &Prompt) -> Value {
    let mut turns: Vec<(&str, Vec<Value>)> = Vec::new();
    for (role, more) in prompt.messages.iter().map(blocks) {
        match turns.last_mut() {
            Some((last, blocks)) if *last == role => blocks.extend(more),
            _ => turns.push((role, more)),
        }
    }
    // One mark keeps the tools and the role for every branch, and the other this conversation for its next step.
    // That step won't have this one's picture.
    let mut system = text_block(&prompt.system);
    let cacheable = turns.iter_mut().flat_map(|(_, blocks)| blocks).take_while(|block| block["content"][1].is_null());
    for block in system.iter_mut().chain(cacheable.last()) {
        block["cache_control"] = json!({"type": "ephemeral"});
    }
    let tools = prompt
        .tools
        .iter()
        .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.schema}));
    json!({
        "model": model,
        "max_tokens": reply_tokens,
        "stream": true,
        "system": system.as_slice(),
        "tools": Value::from_iter(tools),
        "messages": Value::from_iter(turns.into_iter().map(|(role, content)| json!({"role": role, "content": content}))),
    })
}

#[derive(Default)]
pub struct Parser {
    reply: Reply,
    calls: BTreeMap<u64, ToolCall>,
    has_ended: bool,
}

impl Parser {
    fn read_block(&mut self, index: u64, block: &Value) {
        match text(&block["type"]) {
            "text" | "text_delta" => self.reply.text += text(&block["text"]),
            "tool_use" => {
                // In a stream it starts empty, and comes in pieces of text.
                let whole = block["input"].as_object().filter(|input| !input.is_empty());
                let arguments = whole.map(|_| block["input"].to_string()).unwrap_or_default();
                self.calls.insert(
                    index,
                    ToolCall { id: text(&block["id"]).into(), name: text(&block["name"]).into(), arguments },
                );
            }
            "input_json_delta" => {
                self.calls.entry(index).and_modify(|call| call.arguments += text(&block["partial_json"]));
            }
            _ => {}
        }
    }

    /// Each count is the whole so far.
    fn read_usage(&mut self, usage: &Value, stop_reason: &Value) {
        let spent = &mut self.reply.spent;
        for (count, name) in [
            (&mut spent.input_tokens, "input_tokens"),
            (&mut spent.cache_read_tokens, "cache_read_input_tokens"),
            (&mut spent.cache_write_tokens, "cache_creation_input_tokens"),
            (&mut spent.output_tokens, "output_tokens"),
        ] {
            *count = usage[name].as_u64().unwrap_or(*count);
        }
        self.has_ended |= stop_reason.is_string();
        self.reply.is_refusal |= stop_reason == "refusal";
        self.reply.is_truncated |= matches!(text(stop_reason), "max_tokens" | "model_context_window_exceeded");
    }
}

impl Protocol for Parser {
    fn headers(key: Option<&str>) -> Vec<(&'static str, String)> {
        key.map(|key| ("x-api-key", key.into()))
            .into_iter()
            .chain([("anthropic-version", "2023-06-01".into())])
            .collect()
    }

    fn read_event(&mut self, event: &Value) {
        let index = event["index"].as_u64().unwrap_or_default();
        match text(&event["type"]) {
            "message_start" => self.read_usage(&event["message"]["usage"], &Value::Null),
            "content_block_start" => self.read_block(index, &event["content_block"]),
            "content_block_delta" => self.read_block(index, &event["delta"]),
            "message_delta" => self.read_usage(&event["usage"], &event["delta"]["stop_reason"]),
            "message" => {
                (0..).zip(items(&event["content"])).for_each(|(index, block)| self.read_block(index, block));
                self.read_usage(&event["usage"], &event["stop_reason"]);
            }
            _ => {}
        }
    }

    fn finish(self) -> Option<Reply> {
        self.has_ended.then(|| Reply { calls: self.calls.into_values().collect(), ..self.reply })
    }
}
