//! DesktopService. `sandtree-desktop`, in the image, does the work.

use std::time::Duration;

use sandtree_common::{Error, Reason, Result, bail, limits};
use sandtree_guest_client::commands::Follow;
use sandtree_node::CommandHandle;
use sandtree_proto::v1::{self, PointerButton, input_action::Kind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, commands, wire};

const PROGRAM: &str = "/usr/local/bin/sandtree-desktop";
/// Its exit code for an action that doesn't fit the screen or the keyboard.
const REFUSED: i32 = 2;
const SCREENSHOT_LIMIT: Duration = Duration::from_secs(30);
const INPUT_LIMIT: Duration = Duration::from_secs(300);
const KEY_BYTES: usize = 100;

/// The line that comes before the picture.
#[derive(Deserialize)]
struct Screen {
    width: u32,
    height: u32,
    x: u32,
    y: u32,
}

fn explain(error: Error) -> Error {
    if error.reason != Reason::ProgramNotFound {
        return error;
    }
    Error::new(Reason::NoDesktop, "this sandbox's image has no desktop; create one from the template desktop")
}

fn failed(exit_code: i32, stderr: &str) -> Error {
    Error::new(Reason::NoDesktop, format!("the desktop doesn't answer (exit code {exit_code}): {:?}", stderr.trim()))
}

/// As X numbers it.
fn button(number: i32) -> Result<u8> {
    match PointerButton::try_from(number) {
        Ok(PointerButton::Unspecified | PointerButton::Left) => Ok(1),
        Ok(PointerButton::Middle) => Ok(2),
        Ok(PointerButton::Right) => Ok(3),
        Err(_) => Err(Error::invalid(format!("{number} is no button"))),
    }
}

/// The action as the program takes it, and a word for the history, which has no text and no key.
fn encode(action: v1::InputAction) -> Result<(Value, String)> {
    let point = |at: Option<v1::Point>| at.map(|at| [at.x, at.y]);
    let word = |verb: &str, at: Option<v1::Point>| at.map_or(verb.into(), |at| format!("{verb}@{},{}", at.x, at.y));
    Ok(match action.kind.ok_or_else(|| Error::invalid("an action is empty"))? {
        Kind::Move(to) => (json!({"move": [to.x, to.y]}), word("move", Some(to))),
        Kind::Click(click) if click.count > limits::CLICKS => {
            bail!(InvalidArgument, "a click has a count of at most {}", limits::CLICKS);
        }
        Kind::Click(click) => {
            let fields = json!({"at": point(click.at), "button": button(click.button)?, "count": click.count.max(1)});
            (json!({ "click": fields }), word("click", click.at))
        }
        Kind::Drag(drag) if drag.end.is_none() => bail!(InvalidArgument, "a drag needs an end"),
        Kind::Drag(drag) => {
            let fields = json!({"start": point(drag.start), "end": point(drag.end), "button": button(drag.button)?});
            (json!({ "drag": fields }), word("drag", drag.end))
        }
        Kind::Scroll(it) if it.right.unsigned_abs().max(it.down.unsigned_abs()) > limits::NOTCHES => {
            bail!(InvalidArgument, "a scroll has at most {} notches either way", limits::NOTCHES);
        }
        Kind::Scroll(it) => {
            (json!({"scroll": {"at": point(it.at), "right": it.right, "down": it.down}}), word("scroll", it.at))
        }
        Kind::Text(text) => {
            limits::check_text("the text", &text, limits::TYPED_BYTES)?;
            (json!({ "text": text }), "type".into())
        }
        Kind::Key(key) => {
            let is_name =
                |name: &str| !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
            limits::check_size("a key's name", key.len(), KEY_BYTES)?;
            if !key.split('+').all(is_name) {
                bail!(InvalidArgument, "{key:?} is not names of keys joined by +, such as ctrl+l or ctrl+plus");
            }
            (json!({ "key": key }), "key".into())
        }
    })
}

fn encode_all(actions: Vec<v1::InputAction>) -> Result<(Vec<Value>, Vec<String>)> {
    if !(1..=limits::INPUT_ACTIONS).contains(&actions.len()) {
        bail!(InvalidArgument, "a call has 1 to {} actions", limits::INPUT_ACTIONS);
    }
    let typed = actions.iter().map(|action| if let Some(Kind::Text(text)) = &action.kind { text.len() } else { 0 });
    limits::check_size("the text", typed.sum(), limits::TYPED_BYTES)?;
    actions.into_iter().map(encode).collect()
}

pub async fn get_screenshot(call: Call, request: v1::GetScreenshotRequest) -> Result<v1::GetScreenshotResponse> {
    let sandbox = call.context.using(&request.sandbox_id)?;
    let done =
        sandbox.exec_internal(&[PROGRAM, "screenshot"], Vec::new(), SCREENSHOT_LIMIT, limits::SCREENSHOT_BYTES).await;
    let mut done = done.map_err(explain)?;
    let png = done.stdout.split_off(done.stdout.iter().position(|&byte| byte == b'\n').map_or(0, |at| at + 1));
    let screen =
        serde_json::from_slice(&done.stdout).ok().filter(|_| done.exit_code == 0 && png.starts_with(b"\x89PNG"));
    let Screen { width, height, x, y } = screen.ok_or_else(|| failed(done.exit_code, &done.stderr))?;
    Ok(v1::GetScreenshotResponse { png: png.into(), width, height, pointer: Some(v1::Point { x, y }) })
}

pub async fn send_input(call: Call, request: v1::SendInputRequest) -> Result<v1::SendInputResponse> {
    let sandbox = call.context.using(&request.sandbox_id)?;
    let (actions, words) = encode_all(request.actions)?;
    let spec = v1::CommandSpec {
        argv: [PROGRAM.into(), "input".into()].into_iter().chain(words).collect(),
        timeout: wire::from_duration(call.context.time_scale().scale(INPUT_LIMIT)),
        ..Default::default()
    };
    let input = Value::from(actions).to_string().into();
    let started = commands::start(&call.context, (&request.request_id, sandbox), Some(spec), input, Follow::No).await;
    let (CommandHandle { sandbox, command }, _) = started.map_err(explain)?;
    sandbox.awake(command.wait()).await?;
    match command.progress().ending().map_or(0, |ending| ending.exit_code) {
        0 => Ok(v1::SendInputResponse {}),
        REFUSED => Err(Error::invalid(command.logs[1].last_text(500).await.trim())),
        exit_code => Err(failed(exit_code, &command.logs[1].last_text(500).await)),
    }
}

#[cfg(test)]
mod tests {
    use v1::input_action::{Click, Scroll};

    use super::*;

    fn encoded(kinds: Vec<Kind>) -> Result<(Vec<Value>, Vec<String>)> {
        encode_all(kinds.into_iter().map(|kind| v1::InputAction { kind: Some(kind) }).collect())
    }

    #[test]
    fn input_is_taken_up_to_each_limit_and_no_further() {
        let at_and_past = |kinds: fn(u16) -> Vec<Kind>, limit| [limit, limit + 1].map(|n| encoded(kinds(n)).is_ok());
        let fits = [
            at_and_past(|n| vec![Kind::Move(Default::default()); n.into()], 100),
            at_and_past(|n| vec![Kind::Text("a".repeat(usize::from(n) - 1)), Kind::Text("b".into())], 10_000),
            at_and_past(|n| vec![Kind::Click(Click { count: n.into(), ..Default::default() })], 3),
            at_and_past(|n| vec![Kind::Scroll(Scroll { down: -i32::from(n), ..Default::default() })], 100),
        ];
        assert_eq!(fits, [[true, false]; 4]);
        for key in ["", "ctrl+", "--help", "a b"] {
            assert!(encoded(vec![Kind::Key(key.into())]).is_err(), "{key}");
        }
    }

    #[test]
    fn the_history_has_no_text_and_no_key() {
        let click = Kind::Click(Click { at: Some(v1::Point { x: 3, y: 4 }), ..Default::default() });
        let (actions, words) = encoded(vec![click, Kind::Text("hunter2".into()), Kind::Key("h".into())]).unwrap();
        assert_eq!(words, ["click@3,4", "type", "key"]);
        assert_eq!(actions[0], json!({"click": {"at": [3, 4], "button": 1, "count": 1}}));
    }
}
