//! What a model reads about its tools, and the arguments that they take.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    model::{Call, Tool},
    tree::{Subtask, one_line},
};

pub const NAMES: [&str; 11] =
    ["shell", "run_code", "read", "write", "edit", "search", "desktop", "checkpoint", "rollback", "recall", "delegate"];

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Shell { command: String, timeout_seconds: Option<u32> },
    RunCode { code: String, language: Option<String>, timeout_seconds: Option<u32> },
    Read { path: String, first_line: Option<usize>, line_count: Option<usize> },
    Write { path: String, content: String },
    Edit { path: String, old: String, new: String },
    Search { pattern: String, path: Option<String> },
    Desktop(Input),
    Checkpoint { name: String },
    Rollback { to: Option<Value>, lesson: Option<String> },
    Recall { query: Option<String>, step: Option<u32>, first_line: Option<usize> },
    Delegate { subtasks: Vec<Subtask> },
}

#[derive(Debug, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Input {
    // Without the braces, serde would take any arguments.
    Screenshot {},
    Click { x: u32, y: u32, count: Option<u32> },
    RightClick { x: u32, y: u32 },
    Move { x: u32, y: u32 },
    Drag { x: u32, y: u32, to_x: u32, to_y: u32 },
    Scroll { count: i32 },
    Type { text: String },
    Key { text: String },
}

/// The error is for the model.
pub fn parse(call: &Call, offered: &[Tool]) -> Result<Request, String> {
    if !offered.iter().any(|tool| tool.name == call.name) {
        let names: Vec<_> = offered.iter().map(|tool| tool.name).collect();
        return Err(format!("there is no tool {:?}; yours are {}", one_line(&call.name, 80), names.join(", ")));
    }
    let mut arguments = call.object().map_err(|error| {
        format!(
            "the arguments are not a JSON object ({}): {}",
            one_line(&error.to_string(), 200),
            one_line(&call.arguments, 200)
        )
    })?;
    // Some models write null for each argument that they leave out.
    arguments.retain(|_, value| !value.is_null());
    serde_json::from_value(json!({ &call.name: arguments }))
        .map_err(|error| format!("invalid arguments, so nothing was done: {}", one_line(&error.to_string(), 300)))
}

/// A field whose name ends with `?` may be left out.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let required: Vec<_> = fields.iter().map(|(name, _)| *name).filter(|name| !name.ends_with('?')).collect();
    let properties = fields.iter().map(|(name, schema)| (name.trim_end_matches('?').to_owned(), schema.clone()));
    json!({"type": "object", "properties": Value::from_iter(properties), "required": required})
}

/// In the order of [`NAMES`].
pub fn all(roles: &[&str]) -> Vec<Tool> {
    let (text, number) = (|| json!({"type": "string"}), || json!({"type": "integer"}));
    let actions = ["screenshot", "click", "right_click", "move", "drag", "scroll", "type", "key"];
    let subtask = object([("role", json!({"type": "string", "enum": roles})), ("task", text())]);
    let described = [
        (
            "Run a command in a new shell in the project's folder, for 120 seconds unless told. End it with & to leave a server running.",
            object([("command", text()), ("timeout_seconds?", number())]),
        ),
        (
            "Run code as in a notebook, where variables last. The language is the machine's own unless told: python, javascript, bash, sql.",
            object([("code", text()), ("language?", text()), ("timeout_seconds?", number())]),
        ),
        (
            "Read a text file, or some of its lines.",
            object([("path", text()), ("first_line?", number()), ("line_count?", number())]),
        ),
        ("Create or replace a text file.", object([("path", text()), ("content", text())])),
        (
            "Replace `old`, which a file must have exactly once.",
            object([("path", text()), ("old", text()), ("new", text())]),
        ),
        ("Find the lines that match an extended regular expression.", object([("pattern", text()), ("path?", text())])),
        (
            "See the screen, or work it and then see it. `count` is clicks, or notches down; a key's `text` is like ctrl+l or Return.",
            object([
                ("action", json!({"type": "string", "enum": actions})),
                ("x?", number()),
                ("y?", number()),
                ("to_x?", number()),
                ("to_y?", number()),
                ("count?", number()),
                ("text?", text()),
            ]),
        ),
        ("Name the present state, to roll back to it later.", object([("name", text())])),
        (
            "Put files, processes and this conversation back. `to` is a checkpoint's name, a step's number or \"start\"; without it the last change is undone. You keep only `lesson`.",
            object([("to?", text()), ("lesson?", text())]),
        ),
        (
            "Search all earlier steps for words, those cut, left out or rolled back too; or read one step whole.",
            object([("query?", text()), ("step?", number()), ("first_line?", number())]),
        ),
        (
            "Give up to four subtasks to others, who each work in a copy of this machine and know only their task. Their changes to the project are merged into yours.",
            object([("subtasks", json!({"type": "array", "items": subtask}))]),
        ),
    ];
    NAMES.into_iter().zip(described).map(|(name, (description, schema))| Tool { name, description, schema }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(name: &str, arguments: &str) -> Result<Request, String> {
        parse(&Call { id: String::new(), name: name.into(), arguments: arguments.into() }, &all(&["coder"]))
    }

    fn example(schema: &Value) -> Value {
        match schema["type"].as_str().unwrap() {
            "object" => {
                schema["properties"].as_object().unwrap().iter().map(|(name, it)| (name.clone(), example(it))).collect()
            }
            "array" => json!([example(&schema["items"])]),
            "integer" => json!(1),
            _ => schema["enum"].get(0).cloned().unwrap_or("a".into()),
        }
    }

    #[test]
    fn each_tool_needs_just_what_its_schema_requires() {
        for Tool { name, schema, .. } in all(&["coder"]).into_iter().filter(|tool| tool.name != "desktop") {
            let whole = example(&schema);
            call(name, &whole.to_string()).unwrap();
            for field in whole.as_object().unwrap().keys() {
                let mut less = whole.clone();
                less.as_object_mut().unwrap().remove(field);
                let is_required = schema["required"].as_array().unwrap().contains(&json!(field));
                assert_eq!(call(name, &less.to_string()).is_err(), is_required, "{name} {field}");
            }
        }
    }

    #[test]
    fn every_tool_refuses_an_unknown_argument_and_names_its_own() {
        for Tool { name, schema, .. } in all(&["coder"]).into_iter().filter(|tool| tool.name != "desktop") {
            let mut arguments = example(&schema);
            arguments["cwd"] = "/".into();
            let error = call(name, &arguments.to_string()).unwrap_err();
            assert!(error.contains("nothing was done: unknown field `cwd`"), "{error}");
            assert!(schema["properties"].as_object().unwrap().keys().all(|own| error.contains(own)), "{error}");
        }
    }

    #[test]
    fn a_desktop_action_takes_only_its_own_arguments() {
        call("desktop", r#"{"action": "screenshot", "x": null}"#).unwrap();
        call("desktop", r#"{"action": "drag", "x": 1, "y": 1, "to_x": 2, "to_y": 2}"#).unwrap();
        for (arguments, words) in [
            (r#"{"action": "screenshot", "zoom": 2}"#, "unknown field `zoom`"),
            (r#"{"action": "type", "text": "a", "x": 1}"#, "unknown field `x`, expected `text`"),
            (r#"{"action": "click", "x": 1}"#, "missing field `y`"),
            ("{}", "missing field `action`"),
        ] {
            let error = call("desktop", arguments).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_malformed_call_is_explained() {
        for (name, arguments, words) in [
            ("bash", "{}", "yours are shell, "),
            ("shell", "{\"comm", "not a JSON object"),
            ("shell", "", "missing field `command`"),
        ] {
            assert!(call(name, arguments).unwrap_err().contains(words));
        }
    }
}
