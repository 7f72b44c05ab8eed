//! Prompts and replies, in a form that belongs to no one API.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Spent;

#[derive(Debug, Clone)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub schema: Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    pub media_type: String,
    pub base64: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Message {
    User(String),
    Assistant(String, Option<ToolCall>),
    Output { id: String, text: String, failed: bool, picture: Option<Picture> },
}

#[derive(Debug)]
pub struct Prompt {
    pub system: String,
    pub tools: Vec<Tool>,
    pub messages: Vec<Message>,
    /// An estimate.
    pub tokens: usize,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub text: String,
    pub calls: Vec<ToolCall>,
    /// It reached its limit of tokens.
    pub is_truncated: bool,
    /// The API marked it as a refusal.
    pub is_refusal: bool,
    /// It came from a server that cuts long prompts and doesn't say so.
    pub may_have_lost_prompt: bool,
    pub spent: Spent,
}

impl ToolCall {
    pub fn parse_arguments(&self) -> serde_json::Result<Map<String, Value>> {
        if self.arguments.trim().is_empty() { Ok(Map::new()) } else { serde_json::from_str(&self.arguments) }
    }
}
