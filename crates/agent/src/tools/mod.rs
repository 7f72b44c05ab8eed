//! The tools that work on a sandbox.

mod schema;

use base64::prelude::*;
use sandtree_client::{CodeOptions, CommandOptions, Error, ErrorReason, Result, Sandbox, proto};
use sandtree_service::tools;
pub use schema::{DesktopAction, Request, all, parse};
use sha2::{Digest, Sha256};

use crate::{
    limits::PICTURE_BYTES,
    model::Picture,
    sandboxes::{self, PROJECT, in_project},
};

#[derive(Default)]
pub struct Output {
    pub text: String,
    pub failed: bool,
    pub picture: Option<Picture>,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl Output {
    pub fn failure(text: impl std::fmt::Display) -> Self {
        Self { text: format!("error: {text}"), failed: true, picture: None }
    }
}

impl Request {
    /// Whether the sandbox needs a snapshot afterwards.
    pub fn can_change(&self) -> bool {
        use Request::*;
        !matches!(
            self,
            Read { .. }
                | Search { .. }
                | Desktop(DesktopAction::Screenshot {})
                | Checkpoint { .. }
                | Rollback { .. }
                | Recall { .. }
        )
    }
}

fn picture(media_type: &str, data: &[u8]) -> Option<Picture> {
    (data.len() <= PICTURE_BYTES)
        .then(|| Picture { media_type: media_type.into(), base64: BASE64_STANDARD.encode(data) })
}

fn absolute(path: &str) -> String {
    if path.starts_with('/') { path.into() } else { format!("{PROJECT}/{path}") }
}

async fn run_code(sandbox: &Sandbox, code: String, language: String, seconds: Option<u32>) -> Result<Output> {
    // The default contexts are in another folder. A compiled language has none.
    let name = format!("project-{}", if language.is_empty() { "code" } else { &language });
    let context = match sandbox.create_context(&name, &language, PROJECT).await {
        Err(error) if error.reason() == ErrorReason::InvalidArgument => String::new(),
        Err(error) if error.reason() != ErrorReason::NameTaken => return Err(error),
        _ => name,
    };
    let ran = sandbox
        .run_code(CodeOptions::new(code).language(language).context(context).timeout(tools::timeout(seconds)))
        .await?;
    let picture = tools::pictures(&ran).last().and_then(|(kind, data)| picture(kind, data));
    Ok(Output { text: tools::describe_cell(&ran), failed: !ran.success(), picture })
}

async fn search(sandbox: &Sandbox, pattern: &str, path: &str) -> Result<Output> {
    let script = r#"grep -rnIE --exclude-dir=.git --exclude-dir=node_modules -e "$0" -- "$1" | cut -c -400 |
        sed -e '1001s/.*/[over 1000 lines match, and the rest are left out]/' -e 1001q"#;
    let ran = sandbox
        .run(in_project(CommandOptions::new(["sh", "-c", script, pattern, path])).timeout(tools::timeout(None)))
        .await?;
    Ok(Output {
        text: tools::describe_run(&ran),
        failed: !ran.success() || !ran.stderr.bytes.is_empty(),
        picture: None,
    })
}

async fn desktop(sandbox: &Sandbox, action: DesktopAction) -> Result<Output> {
    let desktop = sandbox.desktop();
    match action {
        DesktopAction::Screenshot {} => {}
        DesktopAction::Click { x, y, count } => {
            desktop.click_with((x, y), proto::PointerButton::Left, count.unwrap_or(1)).await?
        }
        DesktopAction::RightClick { x, y } => desktop.click_with((x, y), proto::PointerButton::Right, 1).await?,
        DesktopAction::Move { x, y } => desktop.move_to((x, y)).await?,
        DesktopAction::Drag { x, y, to_x, to_y } => desktop.drag((x, y), (to_x, to_y)).await?,
        DesktopAction::Scroll { count } => desktop.scroll(0, count).await?,
        DesktopAction::Type { text } => desktop.type_text(&text).await?,
        DesktopAction::Key { text } => desktop.key(&text).await?,
    }
    let screen = desktop.screenshot().await?;
    // By this digest, five scrolls that show five screens are not taken for being stuck.
    let digest = hex::encode(&Sha256::digest(&screen.png)[..4]);
    let text = format!("screen {digest}, {} by {}; it may still be changing", screen.width, screen.height);
    Ok(Output { text, failed: false, picture: picture("image/png", &screen.png) })
}

pub async fn run(sandbox: &Sandbox, request: Request) -> Result<Output> {
    let files = sandboxes::files(sandbox);
    match request {
        Request::Shell { command, timeout_seconds } => {
            let ran = sandbox.run(in_project(tools::shell(&command, timeout_seconds))).await?;
            Ok(Output { text: tools::describe_run(&ran), failed: !ran.success(), picture: None })
        }
        Request::RunCode { code, language, timeout_seconds } => {
            run_code(sandbox, code, language.unwrap_or_default(), timeout_seconds).await
        }
        Request::Read { path, first_line, line_count } => {
            tools::read(&files, &absolute(&path), first_line, line_count).await.map(Into::into)
        }
        Request::Write { path, content } => tools::write(&files, &absolute(&path), content).await.map(Into::into),
        Request::Edit { path, old, new } => tools::edit(&files, &absolute(&path), &old, &new).await.map(Into::into),
        Request::Search { pattern, path } => {
            search(sandbox, &pattern, path.as_deref().filter(|path| !path.is_empty()).unwrap_or(".")).await
        }
        Request::Desktop(action) => desktop(sandbox, action).await,
        Request::Checkpoint { .. } | Request::Rollback { .. } | Request::Recall { .. } | Request::Delegate { .. } => {
            Err(Error::Invalid("that tool does not work on a sandbox".into()))
        }
    }
}
