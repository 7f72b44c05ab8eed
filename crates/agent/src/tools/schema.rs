//! What a model reads about its tools, and the arguments that they take.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    model::{Tool, ToolCall},
    search::Subtask,
    text::one_line,
};

// Each variant is a tool, and its doc comment is what the model reads.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Run a command in a new shell in the project's folder, for 120 seconds by default. End it with & to leave a
    /// server running.
    Shell { command: String, timeout_seconds: Option<u32> },
    /// Run code as in a notebook, where variables last. The language is the machine's own by default: python,
    /// javascript, bash, sql.
    RunCode { code: String, language: Option<String>, timeout_seconds: Option<u32> },
    /// Read a text file, or some of its lines.
    Read { path: String, first_line: Option<usize>, line_count: Option<usize> },
    /// Create or replace a text file.
    Write { path: String, content: String },
    /// Replace `old`, which a file must have exactly once.
    Edit { path: String, old: String, new: String },
    /// Find the lines that match an extended regular expression.
    Search { pattern: String, path: Option<String> },
    /// See the screen, or work it and then see it. `count` is clicks, or notches down; a key's `text` is like ctrl+l
    /// or Return.
    Desktop(DesktopAction),
    /// Name the present state, to roll back to it later.
    Checkpoint { name: String },
    /// Put files, processes and this conversation back. `to` is a checkpoint's name, a step's number or "start";
    /// without it the last change is undone. You keep only `lesson`.
    Rollback {
        // Some models write a step's number without quotes.
        #[schemars(with = "Option<String>")]
        to: Option<Value>,
        lesson: Option<String>,
    },
    /// Search all earlier steps for words, those cut, left out or rolled back too; or read one step whole.
    Recall { query: Option<String>, step: Option<u32>, first_line: Option<usize> },
    /// Give up to four subtasks to others, who each work in a copy of this machine and know only their task. Their
    /// changes to the project are merged into yours.
    Delegate { subtasks: Vec<Subtask> },
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum DesktopAction {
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
pub fn parse(call: &ToolCall, offered: &[Tool]) -> Result<Request, String> {
    if !offered.iter().any(|tool| tool.name == call.name) {
        let names: Vec<_> = offered.iter().map(|tool| &tool.name[..]).collect();
        return Err(format!("there is no tool {:?}; yours are {}", one_line(&call.name, 80), names.join(", ")));
    }
    let mut arguments = call.parse_arguments().map_err(|error| {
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

/// Keeps the few keywords that every server takes. The others would also cost tokens in each prompt.
fn simplify(schema: &Value) -> Value {
    // Anthropic refuses `oneOf` at the top, so the desktop's actions become one object with all their arguments.
    if let Some(variants) = schema["oneOf"].as_array() {
        let mut properties: Map<_, _> = variants.iter().flat_map(simple_properties).collect();
        properties["action"]["enum"] = variants.iter().map(|it| it["properties"]["action"]["const"].clone()).collect();
        return json!({"type": "object", "properties": properties, "required": ["action"]});
    }
    // An optional argument's type is a list that ends with "null".
    let kind = schema["type"].get(0).unwrap_or(&schema["type"]);
    match kind.as_str() {
        Some("object") => {
            let required = schema["required"].as_array().cloned().unwrap_or_default();
            json!({"type": kind, "properties": simple_properties(schema), "required": required})
        }
        Some("array") => json!({"type": kind, "items": simplify(&schema["items"])}),
        _ => json!({"type": kind}),
    }
}

fn simple_properties(schema: &Value) -> Map<String, Value> {
    schema["properties"].as_object().into_iter().flatten().map(|(name, it)| (name.clone(), simplify(it))).collect()
}

/// `roles` are those that can be given a subtask.
pub fn all(roles: &[&str]) -> Vec<Tool> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let request = settings.into_generator().into_root_schema_for::<Request>().to_value();
    let tool = |variant: &Value| {
        let (name, mut schema) = simple_properties(variant).into_iter().next()?;
        if let Some(role) = schema.pointer_mut("/properties/subtasks/items/properties/role") {
            role["enum"] = json!(roles);
        }
        Some(Tool { name, description: variant["description"].as_str()?.replace('\n', " "), schema })
    };
    request["oneOf"].as_array().into_iter().flatten().filter_map(tool).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(name: &str, arguments: &str) -> Result<Request, String> {
        parse(&ToolCall { id: String::new(), name: name.into(), arguments: arguments.into() }, &all(&["coder"]))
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
    fn every_tool_that_a_role_can_name_has_a_plain_schema() {
        let tools = all(&["coder"]);
        assert_eq!(tools.iter().map(|tool| &tool.name).collect::<Vec<_>>(), crate::roles::TOOL_NAMES);
        assert!(tools[0].description.ends_with("End it with & to leave a server running."));
        let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
        let object =
            |properties, required: &[&str]| json!({"type": "object", "properties": properties, "required": required});
        let actions = ["screenshot", "click", "right_click", "move", "drag", "scroll", "type", "key"];
        let desktop = json!({"action": {"type": "string", "enum": actions}, "text": text,
            "x": number, "y": number, "to_x": number, "to_y": number, "count": number});
        let subtask = object(json!({"role": {"type": "string", "enum": ["coder"]}, "task": text}), &["role", "task"]);
        for (name, schema) in [
            ("shell", object(json!({"command": text, "timeout_seconds": number}), &["command"])),
            ("desktop", object(desktop, &["action"])),
            ("rollback", object(json!({"to": text, "lesson": text}), &[])),
            ("delegate", object(json!({"subtasks": {"type": "array", "items": subtask}}), &["subtasks"])),
        ] {
            assert_eq!(tools.iter().find(|tool| tool.name == name).unwrap().schema, schema);
        }
    }

    #[test]
    fn each_tool_needs_just_what_its_schema_requires() {
        for Tool { name, schema, .. } in all(&["coder"]).into_iter().filter(|tool| tool.name != "desktop") {
            let whole = example(&schema);
            call(&name, &whole.to_string()).unwrap();
            for field in whole.as_object().unwrap().keys() {
                let mut less = whole.clone();
                less.as_object_mut().unwrap().remove(field);
                let is_required = schema["required"].as_array().unwrap().contains(&json!(field));
                assert_eq!(call(&name, &less.to_string()).is_err(), is_required, "{name} {field}");
            }
        }
    }

    #[test]
    fn every_tool_refuses_an_unknown_argument_and_names_its_own() {
        for Tool { name, schema, .. } in all(&["coder"]).into_iter().filter(|tool| tool.name != "desktop") {
            let mut arguments = example(&schema);
            arguments["cwd"] = "/".into();
            let error = call(&name, &arguments.to_string()).unwrap_err();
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
