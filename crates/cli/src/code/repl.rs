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
    Place,
    editor::{Editor, Syntax},
    languages::{self, Language},
    show::Screen,
};
use crate::{
    failure, print, sandboxes,
    signals::{self, Stops},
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
    place: Place,
}

struct Session<'a> {
    sandbox: &'a Sandbox,
    place: &'a Place,
    language: &'static Language,
    /// The snapshot from before each cell, and the cell's first line.
    past: VecDeque<(String, String)>,
}

pub async fn run(client: &Client, Args { place }: Args) -> Result<ExitCode> {
    let template = place.language.map_or("python", |language| language.template);
    let work = async |sandbox: &Sandbox, stops: &mut Stops| {
        let language = match place.language {
            Some(language) => language,
            None => own_language(sandbox, place.context.as_deref()).await?,
        };
        let mut session = Session { sandbox, place: &place, language, past: VecDeque::new() };
        let ended = session.converse(stops).await;
        session.forget(0).await.and(ended)
    };
    place.visit(client, template, work).await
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
        if syntax.is_whole(text.strip_suffix('\n').unwrap_or(&text)) {
            break;
        }
    }
    if text.is_empty() { Err(ReadlineError::Eof) } else { Ok(text) }
}

impl Session<'_> {
    async fn converse(&mut self, stops: &mut Stops) -> Result<ExitCode> {
        let mut history = FileHistory::with_config(&editor_config()?);
        let is_terminal = io::stdin().is_terminal();
        // A session works as well with no history.
        let history_file = sandtree_client::home().ok().filter(|_| is_terminal).map(|home| home.join("repl-history"));
        let _ = history_file.as_ref().map(|file| history.load(file));
        if is_terminal {
            print::note(format_args!("{}; :help lists the commands", self.sandbox.id()));
        }
        let cooked = termios::tcgetattr(io::stdin()).ok();
        loop {
            let syntax = Syntax(self.language);
            let mut reading =
                tokio::task::spawn_blocking(move || (read_cell(&mut history, syntax, is_terminal), history));
            let read;
            (read, history) = loop {
                tokio::select! {
                    read = &mut reading => break read?,
                    () = tokio::time::sleep(TOUCH_EVERY), if self.place.sandbox.is_none() => drop(self.sandbox.files().stat("/").await),
                    signal = stops.next() => {
                        // A Ctrl-C that came too late for its cell.
                        if signal == SIGINT && is_terminal {
                            continue;
                        }
                        let _ = cooked.map(|cooked| termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &cooked));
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
                ref words if text.starts_with(':') => self.obey(words).await,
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

    async fn run_cell(&mut self, code: &str, stops: &mut Stops, signal: &mut Option<i32>) -> Result<()> {
        let before = self.sandbox.snapshot(SnapshotOptions::default().temporary()).await?;
        self.past.push_back((before.id, code.trim().lines().next().unwrap_or_default().into()));
        self.forget(UNDO_DEPTH).await?;
        let screen = Screen { folder: &self.place.out, stem: "cell" };
        let end = screen.attend(self.sandbox, self.place.cell(code.into(), self.language.name), stops, signal).await?;
        if end.context_lost {
            print::note("the context's variables are gone; :undo brings them back");
        } else if end.error.is_some_and(|error| error.name == "ExitStatus") {
            print::note(format_args!("exit code {}", end.exit_code));
        }
        Ok(())
    }

    async fn obey(&mut self, words: &[&str]) -> Result<()> {
        match words {
            [":undo"] => {
                let Some((snapshot, line)) = self.past.back() else { bail!("there is no cell to take back") };
                // It goes with the sandbox. One that has failed has no state to keep.
                let left = match self.sandbox.snapshot(SnapshotOptions::default().temporary()).await {
                    Err(error) if error.reason() == ErrorReason::SandboxFailed => None,
                    left => Some(left?),
                };
                let rolled_back = self.sandbox.rollback(snapshot).await?;
                print::note(format_args!("took back {line}"));
                left.inspect(|left| sandboxes::note_left(self.sandbox.id(), &left.id));
                sandboxes::report(&rolled_back, false)?;
                let snapshot = self.past.pop_back().unwrap_or_default().0;
                failure::unless_gone(self.sandbox.client().delete_snapshot(&snapshot).await)?;
            }
            [":language" | ":lang", name] => self.language = languages::named(name).map_err(|why| anyhow!(why))?,
            [":restart"] => {
                drop(self.sandbox.restart_context(self.place.context.as_deref().unwrap_or(self.language.name)).await?)
            }
            [":snapshot"] => print::line(self.sandbox.snapshot(SnapshotOptions::default()).await?.id)?,
            [":help"] => print::line(HELP)?,
            _ => bail!("there is no such command; :help lists them"),
        }
        Ok(())
    }

    /// Removes all but the newest `kept` snapshots.
    async fn forget(&mut self, kept: usize) -> Result<()> {
        for (snapshot, _) in self.past.drain(..self.past.len().saturating_sub(kept)) {
            failure::unless_gone(self.sandbox.client().delete_snapshot(&snapshot).await)?;
        }
        Ok(())
    }
}
