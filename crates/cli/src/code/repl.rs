//! `sandtree repl`. It takes a snapshot before each cell, and `:undo` rolls back to the last of those.

use std::{
    collections::VecDeque,
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use nix::{
    libc::SIGINT,
    sys::termios::{self, SetArg},
};
use rustyline::{
    Cmd, KeyCode, KeyEvent, Modifiers,
    error::ReadlineError,
    history::{FileHistory, History},
};
use sandtree_client::{Client, ErrorReason, Sandbox, SnapshotOptions};

use super::{
    CellArgs,
    editor::{Editor, Syntax},
    languages::{self, Language},
    show::CellPrinter,
};
use crate::{
    failure, print, sandboxes,
    signals::{self, StopSignals},
};

const UNDO_DEPTH: usize = 100;
const HISTORY_LINES: usize = 1000;
/// Well within the idle time of a sandbox of ours.
const TOUCH_EVERY: Duration = Duration::from_secs(600);
const HELP: &str = "\
:undo           take back the last cell: its variables, files and processes
:language NAME  change the language
:restart        drop the context's variables
:snapshot       save the sandbox, and print the snapshot's id
:quit           leave, as Ctrl-D does
Ctrl-C interrupts a cell. Alt-Enter adds a line to one.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cell_args: CellArgs,
}

struct Session<'a> {
    sandbox: &'a Sandbox,
    cell_args: &'a CellArgs,
    language: &'static Language,
    /// The snapshot from before each cell, and the cell's first line.
    undo_stack: VecDeque<(String, String)>,
}

pub async fn run(client: &Client, Args { cell_args }: Args) -> Result<ExitCode> {
    let template = cell_args.language.map_or("python", |language| language.template);
    let work = async |sandbox: &Sandbox, stops: &mut StopSignals| {
        let language = match cell_args.language {
            Some(language) => language,
            None => own_language(sandbox, cell_args.context.as_deref()).await?,
        };
        let mut session = Session { sandbox, cell_args: &cell_args, language, undo_stack: VecDeque::new() };
        let ended = session.read_eval_print(stops).await;
        session.trim_undo_stack(0).await.and(ended)
    };
    cell_args.with_sandbox(client, template, work).await
}

/// The context's language, or else the template's.
async fn own_language(sandbox: &Sandbox, context: Option<&str>) -> Result<&'static Language> {
    let contexts = sandbox.contexts().await?;
    let own = contexts.into_iter().find(|it| Some(it.name.as_str()) == context).map(|it| it.language);
    let templates = sandbox.info().await?.defaults.unwrap_or_default().env.remove("SANDTREE_LANGUAGE");
    languages::named(own.or(templates).as_deref().unwrap_or("python")).map_err(|why| anyhow!(why))
}

fn editor_config() -> rustyline::Result<rustyline::Config> {
    Ok(rustyline::Config::builder().max_history_size(HISTORY_LINES)?.build())
}

/// An editor takes SIGINT for itself as long as it exists, so it must be gone before the cell runs.
fn edit_cell(history: &mut FileHistory, syntax: Syntax) -> rustyline::Result<String> {
    let mut editor = Editor::with_history(editor_config()?, std::mem::take(history))?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "    ".into()));
    let prompt = format!("{}> ", syntax.0.name);
    editor.set_helper(Some(syntax));
    let read = editor.readline(&prompt);
    *history = std::mem::take(editor.history_mut());
    read
}

/// From a pipe, the editor would drop a cell that is not whole when the input ends.
fn read_cell(history: &mut FileHistory, syntax: Syntax, is_terminal: bool) -> rustyline::Result<String> {
    if is_terminal {
        return edit_cell(history, syntax);
    }
    let mut text = String::new();
    while io::stdin().read_line(&mut text)? > 0 {
        if syntax.is_complete(text.strip_suffix('\n').unwrap_or(&text)) {
            break;
        }
    }
    if text.is_empty() { Err(ReadlineError::Eof) } else { Ok(text) }
}

impl Session<'_> {
    async fn read_eval_print(&mut self, stops: &mut StopSignals) -> Result<ExitCode> {
        let mut history = FileHistory::with_config(&editor_config()?);
        let is_terminal = io::stdin().is_terminal();
        // A session works as well with no history.
        let history_file = sandtree_client::home().ok().filter(|_| is_terminal).map(|home| home.join("repl-history"));
        let _ = history_file.as_ref().map(|file| history.load(file));
        if is_terminal {
            print::note(format_args!("{}; :help lists the commands", self.sandbox.id()));
        }
        let terminal_mode = termios::tcgetattr(io::stdin()).ok();
        loop {
            let syntax = Syntax(self.language);
            let mut reading =
                tokio::task::spawn_blocking(move || (read_cell(&mut history, syntax, is_terminal), history));
            let read;
            (read, history) = loop {
                tokio::select! {
                    read = &mut reading => break read?,
                    () = tokio::time::sleep(TOUCH_EVERY), if self.cell_args.sandbox.is_none() => drop(self.sandbox.files().stat("/").await),
                    signal = stops.next() => {
                        // A Ctrl-C that came too late for its cell.
                        if signal == SIGINT && is_terminal {
                            continue;
                        }
                        let _ = terminal_mode.map(|terminal_mode| termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &terminal_mode));
                        return Ok(signals::exit_code(signal));
                    }
                }
            };
            let text = match read {
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(ExitCode::SUCCESS),
                read => read?,
            };
            history.add(text.trim_end())?;
            let _ = history_file.as_ref().map(|file| history.append(file));
            let mut signal = None;
            let done = match text.split_whitespace().collect::<Vec<_>>()[..] {
                [] => Ok(()),
                [":quit" | ":q"] => return Ok(ExitCode::SUCCESS),
                ref words if text.starts_with(':') => self.run_command(words).await,
                _ => self.run_cell(&text, stops, &mut signal).await,
            };
            if let Some(signal) = signal.filter(|&signal| signal != SIGINT || !is_terminal) {
                return Ok(signals::exit_code(signal));
            }
            match done {
                Err(error)
                    if error.is::<print::OutputClosed>() || failure::reason(&error) == ErrorReason::SandboxNotFound =>
                {
                    return Err(error);
                }
                done => done.unwrap_or_else(|error| failure::report(&error)),
            }
        }
    }

    async fn run_cell(&mut self, code: &str, stops: &mut StopSignals, signal: &mut Option<i32>) -> Result<()> {
        let before = self.sandbox.snapshot(SnapshotOptions::default().temporary()).await?;
        self.undo_stack.push_back((before.id, code.trim().lines().next().unwrap_or_default().into()));
        self.trim_undo_stack(UNDO_DEPTH).await?;
        let printer = CellPrinter { folder: &self.cell_args.out, stem: "cell" };
        let end =
            printer.run(self.sandbox, self.cell_args.cell(code.into(), self.language.name), stops, signal).await?;
        if end.context_lost {
            print::note("the context's variables are gone; :undo brings them back");
        } else if end.error.is_some_and(|error| error.name == "ExitStatus") {
            print::note(format_args!("exit code {}", end.exit_code));
        }
        Ok(())
    }

    async fn run_command(&mut self, words: &[&str]) -> Result<()> {
        match words {
            [":undo"] => {
                let Some((snapshot, line)) = self.undo_stack.back() else { bail!("there is no cell to take back") };
                // It goes with the sandbox. One that has failed has no state to keep.
                let left = match self.sandbox.snapshot(SnapshotOptions::default().temporary()).await {
                    Err(error) if error.reason() == ErrorReason::SandboxFailed => None,
                    left => Some(left?),
                };
                let rolled_back = self.sandbox.rollback(snapshot).await?;
                print::note(format_args!("took back {line}"));
                left.inspect(|left| sandboxes::note_how_to_redo(self.sandbox.id(), &left.id));
                sandboxes::report(&rolled_back, false)?;
                let snapshot = self.undo_stack.pop_back().unwrap_or_default().0;
                failure::ignore_not_found(self.sandbox.client().delete_snapshot(&snapshot).await)?;
            }
            [":language" | ":lang", name] => self.language = languages::named(name).map_err(|why| anyhow!(why))?,
            [":restart"] => drop(
                self.sandbox.restart_context(self.cell_args.context.as_deref().unwrap_or(self.language.name)).await?,
            ),
            [":snapshot"] => print::line(self.sandbox.snapshot(SnapshotOptions::default()).await?.id)?,
            [":help"] => print::line(HELP)?,
            _ => bail!("there is no such command; :help lists them"),
        }
        Ok(())
    }

    /// Removes all but the newest `kept` snapshots.
    async fn trim_undo_stack(&mut self, kept: usize) -> Result<()> {
        for (snapshot, _) in self.undo_stack.drain(..self.undo_stack.len().saturating_sub(kept)) {
            failure::ignore_not_found(self.sandbox.client().delete_snapshot(&snapshot).await)?;
        }
        Ok(())
    }
}
