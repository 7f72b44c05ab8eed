//! OpenAI's Chat Completions, as its own and compatible servers speak it. They cache a prompt's start automatically.

use serde_json::{Value, json};
use ureq::http::Uri;

use super::{
    endpoint::{Protocol, items, text},
    message::{Message, Prompt, Reply, ToolCall},
};

pub const URL: &str = "https://api.openai.com";
const MAX_CALLS: usize = 1000;

fn messages(message: &Message) -> Vec<Value> {
    match message {
        Message::User(text) => vec![json!({"role": "user", "content": text})],
        Message::Assistant(text, None) => vec![json!({"role": "assistant", "content": text})],
        Message::Assistant(text, Some(call)) => {
            let call = json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
            vec![json!({"role": "assistant", "content": text, "tool_calls": [call]})]
        }
        Message::Output { id, text, picture, .. } => {
            // A tool's message can hold only text.
            let picture = picture.as_ref().map(|picture| {
                let url = format!("data:{};base64,{}", picture.media_type, picture.base64);
                json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
            });
            [json!({"role": "tool", "tool_call_id": id, "content": text})].into_iter().chain(picture).collect()
        }
    }
}

pub fn tools(prompt: &Prompt) -> Value {
    let tools = prompt.tools.iter().map(|tool| {
        json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": tool.schema}})
    });
    tools.collect()
}

pub fn request(url: &Uri, model: &str, reply_tokens: u32, prompt: &Prompt) -> Value {
    let system = json!({"role": "system", "content": prompt.system});
    // OpenAI's reasoning models refuse the old name, and some other servers know no other.
    let host = url.host().unwrap_or_default();
    let limit = if host.ends_with(".openai.com") || host.ends_with(".azure.com") {
        "max_completion_tokens"
    } else {
        "max_tokens"
    };
    json!({
        "model": model,
        limit: reply_tokens,
        "stream": true,
        "stream_options": {"include_usage": true},
        "tools": tools(prompt),
        "messages": Value::from_iter([system].into_iter().chain(prompt.messages.iter().flat_map(messages))),
    })
}

#[derive(Default)]
pub struct Parser {
    reply: Reply,
    /// Each with its index in the stream.
    calls: Vec<(Option<u64>, ToolCall)>,
    has_ended: bool,
}

impl Parser {
    /// Some servers give every call the index 0, or none, so a new id starts a new call too.
    fn read_call_delta(&mut self, delta: &Value) {
        let (index, id) = (delta["index"].as_u64(), text(&delta["id"]));
        let found = self.calls.iter().rposition(|(at, call)| *at == index && (id.is_empty() || id == call.id));
        if found.is_none() && self.calls.len() < MAX_CALLS {
            self.calls.push((index, ToolCall { id: id.into(), ..ToolCall::default() }));
        }
        let at = found.unwrap_or(self.calls.len() - 1);
        let (call, function) = (&mut self.calls[at].1, &delta["function"]);
        if call.name.is_empty() {
            call.name = text(&function["name"]).into();
        }
        match &function["arguments"] {
            Value::Null => {}
            Value::String(more) => call.arguments += more,
            whole => call.arguments = whole.to_string(),
        }
    }
}

impl Protocol for Parser {
    fn headers(key: Option<&str>) -> Vec<(&'static str, String)> {
        key.map(|key| ("authorization", format!("Bearer {key}"))).into_iter().collect()
    }

    fn read_event(&mut self, event: &Value) {
        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        let part = if choice["delta"].is_object() { &choice["delta"] } else { &choice["message"] };
        self.reply.text.extend([text(&part["content"]), text(&part["refusal"])]);
        self.reply.is_refusal |= !text(&part["refusal"]).is_empty() || choice["finish_reason"] == "content_filter";
        self.reply.may_have_lost_prompt |= event["system_fingerprint"] == "fp_ollama";
        items(&part["tool_calls"]).iter().for_each(|delta| self.read_call_delta(delta));
        self.has_ended |= choice["finish_reason"].is_string() || choice["message"].is_object();
        self.reply.is_truncated |= choice["finish_reason"] == "length";
        if let Some(prompt) = usage["prompt_tokens"].as_u64() {
            let spent = &mut self.reply.spent;
            spent.cache_read_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or_default();
            spent.input_tokens = prompt.saturating_sub(spent.cache_read_tokens);
            spent.output_tokens = usage["completion_tokens"].as_u64().unwrap_or_default();
        }
    }

    fn finish(self) -> Option<Reply> {
        self.has_ended.then(|| Reply { calls: self.calls.into_iter().map(|(_, call)| call).collect(), ..self.reply })
    }
}
