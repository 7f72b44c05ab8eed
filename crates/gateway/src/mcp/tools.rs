//! The tools. Their descriptions, and their arguments' comments, are what a model reads.

use base64::prelude::*;
use futures::{StreamExt, TryStreamExt, stream};
use rmcp::{
    ErrorData,
    handler::server::{tool::IntoCallToolResult, wrapper::Parameters},
    model::{CallToolResponse, CallToolResult, ContentBlock},
    schemars::{self, JsonSchema},
    tool, tool_router,
};
use sandtree_client::{CodeOptions, ErrorReason, ReadOptions, Sandbox, SnapshotOptions, proto::FileKind};
use sandtree_service::tools::{self, TOOL_TEXT_BYTES, sections};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::{Delivery, Workspace, text};
use crate::failure::{Failure, unless};

const PICTURES: usize = 8;

pub struct Tools {
    pub workspace: Workspace,
    pub delivery: Delivery,
}

#[derive(Deserialize, JsonSchema)]
struct On<T> {
    #[serde(flatten)]
    asked: T,
    /// A fork's id. Leave it out for the main sandbox.
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
struct RunCommand {
    /// A shell command line.
    command: String,
    /// 120 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct RunCode {
    code: String,
    /// python, bash or sql; in their own templates also javascript, typescript, go, rust, java or cpp. The template's by default.
    language: Option<String>,
    /// 120 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    path: String,
    /// From 1.
    first_line: Option<usize>,
    line_count: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
struct WriteFile {
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
struct EditFile {
    path: String,
    /// Text that the file has exactly once.
    old: String,
    new: String,
}

#[derive(Deserialize, JsonSchema)]
struct Download {
    /// A file or a folder.
    path: String,
}

#[derive(Deserialize, JsonSchema)]
struct Checkpoint {
    /// What state this is, for `tree`.
    note: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Rollback {
    /// A checkpoint's id.
    checkpoint: String,
}

#[derive(Deserialize, JsonSchema)]
struct Fork {
    /// From 1 to 64; 1 by default.
    count: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Discard {
    /// The fork's id.
    sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
struct Diff {
    /// The earlier checkpoint's id.
    from: String,
    /// The later one's. Leave it out for the sandbox as it is now.
    to: Option<String>,
    /// Give this folder's changes as a patch, in place of the list.
    patch_of: Option<String>,
}

/// What the model is told of a failure.
pub struct Refusal(pub String);

type Result<T, E = Refusal> = std::result::Result<T, E>;

impl<E: Into<Failure>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(error.into().message)
    }
}

impl IntoCallToolResult for Refusal {
    fn into_call_tool_result(self) -> Result<CallToolResponse, ErrorData> {
        CallToolResult::error(vec![ContentBlock::text(self.0)]).into_call_tool_result()
    }
}

fn say(words: impl AsRef<str>) -> Result<CallToolResult> {
    Ok(CallToolResult::success(vec![ContentBlock::text(tools::cut(words.as_ref(), TOOL_TEXT_BYTES))]))
}

/// Runs `stop` if the client cancels the call before `work` ends.
async fn unless_cancelled<T, U>(
    work: impl Future<Output = sandtree_client::Result<T>>,
    call: CancellationToken,
    stop: impl Future<Output = U>,
) -> Result<T> {
    match call.run_until_cancelled(work).await {
        Some(done) => Ok(done?),
        None => {
            stop.await;
            Err(Refusal("the call was cancelled".into()))
        }
    }
}

impl Tools {
    async fn open<T>(&self, Parameters(On { asked, sandbox }): Parameters<On<T>>) -> Result<(Sandbox, T)> {
        Ok((self.workspace.sandbox(sandbox.as_deref()).await?, asked))
    }

    /// A patch with a part missing or changed doesn't apply. So one that can't be said whole is delivered as a file.
    async fn patch(&self, from: &str, to: &str, folder: &str) -> Result<CallToolResult> {
        let (mut rest, mut start) = (self.workspace.client.patch(from, to, Some(folder)).await?.fuse(), Vec::new());
        while start.len() <= TOOL_TEXT_BYTES {
            let Some(chunk) = rest.try_next().await? else { break };
            start.extend(chunk);
        }
        match str::from_utf8(&start) {
            Ok("") => say(text::NO_CHANGES),
            Ok(patch) if patch.len() <= TOOL_TEXT_BYTES => say(patch),
            _ => {
                let whole = stream::iter([Ok(start.into())]).chain(rest);
                let mut said = say("The patch is too long to show, or is not UTF-8, so it is a file.")?;
                said.content.extend(self.delivery.deliver("changes.patch", whole).await?);
                Ok(said)
            }
        }
    }
}

#[tool_router(vis = "pub")]
impl Tools {
    /// Run a shell command, and get its output and exit code. Each call is a new shell in the working folder. To leave a server running, end the line with `&`.
    #[tool]
    async fn run_command(&self, asked: Parameters<On<RunCommand>>, call: CancellationToken) -> Result<CallToolResult> {
        let (sandbox, RunCommand { command, timeout_seconds }) = self.open(asked).await?;
        let (command, events) = sandbox.stream(tools::shell(&command, timeout_seconds)).await?;
        say(tools::describe_run(&unless_cancelled(events.collect(), call, command.kill()).await?))
    }

    /// Run code as in a notebook: variables last from call to call, and are part of checkpoints. Gives what it printed, the last expression's value, and plots as images.
    #[tool]
    async fn run_code(&self, asked: Parameters<On<RunCode>>, call: CancellationToken) -> Result<CallToolResult> {
        let (sandbox, RunCode { code, language, timeout_seconds }) = self.open(asked).await?;
        let cell = sandbox
            .stream_code(
                CodeOptions::new(code).language(language.unwrap_or_default()).timeout(tools::timeout(timeout_seconds)),
            )
            .await?;
        let interrupt = cell.interrupt();
        let ran = unless_cancelled(cell.collect(), call, interrupt).await?;
        let mut said = say(tools::describe_cell(&ran))?;
        let pictures = tools::pictures(&ran).take(PICTURES);
        said.content.extend(pictures.map(|(kind, data)| ContentBlock::image(BASE64_STANDARD.encode(data), kind)));
        Ok(said)
    }

    /// Read a text file, or some of its lines.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(&self, asked: Parameters<On<ReadFile>>) -> Result<CallToolResult> {
        let (sandbox, ReadFile { path, first_line, line_count }) = self.open(asked).await?;
        say(tools::read(&sandbox.files(), &path, first_line, line_count).await?)
    }

    /// Create or replace a text file, and its folders.
    #[tool]
    async fn write_file(&self, asked: Parameters<On<WriteFile>>) -> Result<CallToolResult> {
        let (sandbox, WriteFile { path, content }) = self.open(asked).await?;
        say(tools::write(&sandbox.files(), &path, content).await?)
    }

    /// Replace one exact piece of a text file. Fails, and changes nothing, unless `old` is there exactly once.
    #[tool]
    async fn edit_file(&self, asked: Parameters<On<EditFile>>) -> Result<CallToolResult> {
        let (sandbox, EditFile { path, old, new }) = self.open(asked).await?;
        say(tools::edit(&sandbox.files(), &path, &old, &new).await?)
    }

    /// Give the user a file of any kind, or a folder as a tar archive. This is how work leaves the sandbox.
    #[tool(annotations(destructive_hint = false))]
    async fn download(&self, asked: Parameters<On<Download>>) -> Result<CallToolResult> {
        let (sandbox, Download { path }) = self.open(asked).await?;
        let files = sandbox.files();
        let found = files.stat_target(&path).await?;
        let (name, chunks) = match found.kind() {
            FileKind::Folder => {
                (format!("{}.tar", found.path.trim_end_matches('/')), files.download_archive(&path).await?)
            }
            _ => (path.clone(), files.read_stream(&path, ReadOptions::default()).await?),
        };
        Ok(CallToolResult::success(self.delivery.deliver(&name, chunks).await?))
    }

    /// See the screen of a sandbox from the template `desktop`. The command `xdotool` works its pointer and keyboard.
    #[tool(annotations(read_only_hint = true))]
    async fn screenshot(&self, asked: Parameters<On<Nothing>>) -> Result<CallToolResult> {
        let png = self.open(asked).await?.0.desktop().screenshot().await?.png;
        Ok(CallToolResult::success(vec![ContentBlock::image(BASE64_STANDARD.encode(png), "image/png")]))
    }

    /// Save the whole machine: files, memory and running processes. It is cheap. Gives the checkpoint's id.
    #[tool(annotations(destructive_hint = false))]
    async fn checkpoint(&self, asked: Parameters<On<Checkpoint>>) -> Result<CallToolResult> {
        let (sandbox, Checkpoint { note }) = self.open(asked).await?;
        say(sandbox
            .snapshot(self.workspace.checkpoint_options(&sandbox).label(text::NOTE, note.unwrap_or_default()))
            .await?
            .id)
    }

    /// Put the machine back to a checkpoint, which may be an earlier one, a later one or a fork's. What was done since the last checkpoint is lost.
    #[tool]
    async fn rollback(&self, asked: Parameters<On<Rollback>>) -> Result<CallToolResult> {
        let (sandbox, Rollback { checkpoint }) = self.open(asked).await?;
        let back = sandbox.rollback(&self.workspace.own_snapshot(&checkpoint).await?).await?;
        let hosts: Vec<_> = back.side_effects.connections.iter().map(|it| format!("{}:{}", it.host, it.port)).collect();
        say(sections([
            ("", &format!("rolled back to {checkpoint}")),
            ("what was sent to these stays sent", &hosts.join("\n")),
        ]))
    }

    /// Make independent copies of the running machine. Gives their ids, which other tools take as `sandbox`. To keep a fork's work, checkpoint it and roll the main sandbox back to that.
    #[tool(annotations(destructive_hint = false))]
    async fn fork(&self, asked: Parameters<On<Fork>>) -> Result<CallToolResult> {
        let (sandbox, Fork { count }) = self.open(asked).await?;
        say(self.workspace.fork(&sandbox, count.unwrap_or(1)).await?.join("\n"))
    }

    /// Remove a fork that is no longer needed. Its checkpoints stay.
    #[tool]
    async fn discard_fork(&self, Parameters(Discard { sandbox }): Parameters<Discard>) -> Result<CallToolResult> {
        self.workspace.discard(&sandbox).await?;
        say(format!("removed {sandbox}"))
    }

    /// List the files and processes that differ between a checkpoint and another, or the present.
    #[tool(annotations(read_only_hint = true))]
    async fn diff(&self, asked: Parameters<On<Diff>>) -> Result<CallToolResult> {
        let ((sandbox, Diff { from, to, patch_of }), client) = (self.open(asked).await?, &self.workspace.client);
        let from = self.workspace.own_snapshot(&from).await?;
        let later = match &to {
            Some(to) => self.workspace.own_snapshot(to).await?,
            None => sandbox.snapshot(SnapshotOptions::default().temporary()).await?.id,
        };
        let changes = async {
            match patch_of {
                Some(folder) => self.patch(&from, &later, &folder).await,
                None => say(text::diff(&client.diff(&from, &later, None).await?)),
            }
        };
        let changes = changes.await;
        if to.is_none() {
            unless(ErrorReason::SnapshotNotFound, client.delete_snapshot(&later).await)?;
        }
        changes
    }

    /// List your checkpoints, each with the one that it came after, and where each of your sandboxes stands.
    #[tool(annotations(read_only_hint = true))]
    async fn tree(&self) -> Result<CallToolResult> {
        let mut sandboxes = Vec::new();
        for id in self.workspace.ids().await? {
            sandboxes.extend(unless(ErrorReason::SandboxNotFound, self.workspace.client.sandbox(id).info().await)?);
        }
        say(sections([("", &text::tree(&sandboxes, &self.workspace.snapshots().await?))]))
    }
}
