//! Ollama's own API. Its other APIs can't set the context's size, and silently drop what doesn't fit in the default
//! one.

use serde_json::{Value, json};

use super::{
    endpoint::{Protocol, items, text},
    message::{Message, Prompt, Reply, ToolCall},
    openai,
};

pub const ROUTE: &str = "/api/chat";
/// The whole of its front page.
pub const GREETING: &str = "Ollama is running";

pub fn request(model: &str, context_tokens: usize, reply_tokens: u32, prompt: &Prompt) -> Value {
    let (mut messages, mut tool) = (vec![json!({"role": "system", "content": prompt.system})], "");
    for message in &prompt.messages {
        match message {
            Message::User(text) => messages.push(json!({"role": "user", "content": text})),
            Message::Assistant(text, None) => messages.push(json!({"role": "assistant", "content": text})),
            Message::Assistant(text, Some(call)) => {
                tool = &call.name;
                let call = json!({"id": call.id, "function": {"name": tool, "arguments": call.parse_arguments().unwrap_or_default()}});
                messages.push(json!({"role": "assistant", "content": text, "tool_calls": [call]}));
            }
            Message::Output { id, text, picture, .. } => {
                messages.push(json!({"role": "tool", "tool_call_id": id, "tool_name": tool, "content": text}));
                messages.extend(picture.iter().map(|it| json!({"role": "user", "content": "", "images": [it.base64]})));
            }
        }
    }
    json!({
        "model": model,
        "stream": true,
        "options": {"num_ctx": context_tokens, "num_predict": reply_tokens},
        // A model that was trained on less gets a smaller context than we ask for. These make too long a prompt an
        // error.
        "truncate": false,
        "shift": false,
        "tools": openai::tools(prompt),
        "messages": messages,
    })
}

#[derive(Default)]
pub struct Parser {
    reply: Reply,
    has_ended: bool,
}

impl Protocol for Parser {
    const IS_JSON_LINES: bool = true;

    fn headers(key: Option<&str>) -> Vec<(&'static str, String)> {
        openai::Parser::headers(key)
    }

    fn read_event(&mut self, event: &Value) {
        let (reply, message) = (&mut self.reply, &event["message"]);
        reply.text += text(&message["content"]);
        reply.calls.extend(items(&message["tool_calls"]).iter().map(|call| ToolCall {
            id: text(&call["id"]).into(),
            name: text(&call["function"]["name"]).into(),
            arguments: call["function"]["arguments"].to_string(),
        }));
        if event["done"] == true {
            self.has_ended = true;
            reply.is_truncated = event["done_reason"] == "length";
            reply.spent.input_tokens = event["prompt_eval_count"].as_u64().unwrap_or_default();
            reply.spent.output_tokens = event["eval_count"].as_u64().unwrap_or_default();
        }
    }

    fn finish(self) -> Option<Reply> {
        self.has_ended.then_some(self.reply)
    }
}
