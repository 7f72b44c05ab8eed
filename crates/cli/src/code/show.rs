//! Shows a cell's events as they come.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use comfy_table::{Cell, CellAlignment};
use sandtree_client::{
    CellEvent, CellStatus, CodeOptions, Sandbox,
    proto::{self, table_value::Kind},
};

use crate::{
    print,
    signals::StopSignals,
    table::{self, MAX_CELL_CHARS},
};

/// On a terminal.
const ROWS: usize = 40;
/// Every row is as wide as the header, so even a pipe gets no more of a column's name.
const MAX_NAME_CHARS: usize = 256;
const PICTURES: [(&str, &str); 4] =
    [("image/png", "png"), ("image/jpeg", "jpg"), ("image/gif", "gif"), ("image/svg+xml", "svg")];

/// Pictures go to `folder`, with names that start with `stem`.
pub struct CellPrinter<'a> {
    pub folder: &'a Path,
    pub stem: &'a str,
}

impl CellPrinter<'_> {
    /// Runs a cell to its end. A signal, which is left in `signal`, interrupts it, and a second one gives up on it.
    pub async fn run(
        &self,
        sandbox: &Sandbox,
        options: CodeOptions,
        stops: &mut StopSignals,
        signal: &mut Option<i32>,
    ) -> Result<proto::CellEnd> {
        let mut cell = sandbox.stream_code(options).await?;
        loop {
            let event = tokio::select! {
                event = cell.next() => event?.context("the cell stopped with no end")?,
                number = stops.next() => {
                    if signal.replace(number).is_some() {
                        bail!("the code was told to stop, and has not yet");
                    }
                    tokio::spawn(cell.interrupt());
                    continue;
                }
            };
            let shown = match event {
                CellEvent::Stdout(text) => print::stdout(escape_for_terminal(&text, io::stdout()).into()).await,
                CellEvent::Stderr(text) => print::stderr(escape_for_terminal(&text, io::stderr()).into()).await,
                CellEvent::Result(result) => self.show(result),
                CellEvent::Ended(end) => return explain(&end).await.map(|()| end),
                _ => Ok(()),
            };
            if let Err(error) = shown {
                // It would run on unseen, and hold its context. The first failure is the one to report.
                let _ = cell.interrupt().await;
                return Err(error);
            }
        }
    }

    fn show(&self, result: proto::CodeResult) -> Result<()> {
        if let Some((bytes, extension)) =
            PICTURES.iter().find_map(|(kind, extension)| Some((result.formats.get(*kind)?, extension)))
        {
            let saved = self
                .save(bytes, extension)
                .with_context(|| format!("can't save a picture in {}", self.folder.display()))?;
            print::note(format_args!("saved {}", saved.display()));
            return Ok(());
        }
        let markup = ["text/markdown", "text/html"].iter().find_map(|kind| result.formats.get(*kind));
        match (&result.table, markup) {
            (Some(table), _) => print::line(draw(table, if io::stdout().is_terminal() { ROWS } else { usize::MAX })),
            // Its text only names the object that holds the markup.
            (_, Some(markup)) if result.text.is_empty() || result.text.starts_with("<IPython.") => {
                print::line(escape_for_terminal(&String::from_utf8_lossy(markup), io::stdout()))
            }
            _ => print::line(escape_for_terminal(&result.text, io::stdout())),
        }
    }

    fn save(&self, bytes: &[u8], extension: &str) -> io::Result<PathBuf> {
        fs::create_dir_all(self.folder)?;
        for number in 1.. {
            let path = self.folder.join(format!("{}-{number}.{extension}", self.stem));
            match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                file => return file?.write_all(bytes).map(|()| path),
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }
}

/// Escaped for a terminal, and otherwise as it is.
fn escape_for_terminal(text: &str, stream: impl IsTerminal) -> String {
    if stream.is_terminal() { print::Escaper::default().push(text.as_bytes()) } else { text.into() }
}

async fn explain(end: &proto::CellEnd) -> Result<()> {
    if end.context_restarted {
        print::note("the context had died, so this ran in a new one");
    }
    if end.truncated {
        print::note("some output was dropped, since there was too much");
    }
    if let Some(error) = &end.error {
        if !error.traceback.is_empty() {
            print::stderr(escape_for_terminal(&format!("{}\n", error.traceback.trim_end()), io::stderr()).into())
                .await?;
        }
        // A script's exit code speaks for itself.
        if end.status() != CellStatus::Failed || error.traceback.is_empty() && error.name != "ExitStatus" {
            let line = if error.line == 0 { String::new() } else { format!(" at line {}", error.line) };
            print::note(format_args!("{}{line}: {}", error.name, error.message));
        }
    }
    Ok(())
}

fn draw(table: &proto::Table, most_rows: usize) -> String {
    let cut = |text: &str| {
        let text = print::escape(text);
        if most_rows == usize::MAX || text.chars().count() <= MAX_CELL_CHARS {
            return text;
        }
        text.chars().take(MAX_CELL_CHARS - 1).chain(['…']).collect()
    };
    let cell = |value: &proto::TableValue| match &value.kind {
        None => Cell::new("NULL"),
        Some(Kind::Text(text)) => Cell::new(cut(text)),
        Some(Kind::Boolean(boolean)) => Cell::new(boolean),
        Some(Kind::Integer(integer)) => Cell::new(integer).set_alignment(CellAlignment::Right),
        Some(Kind::Number(number)) => Cell::new(format!("{number:?}")).set_alignment(CellAlignment::Right),
    };
    let head: Vec<_> = table.columns.iter().map(|name| print::cut(&cut(name), MAX_NAME_CHARS)).collect();
    let body: Vec<Vec<_>> =
        table.rows.iter().take(most_rows).map(|row| row.values.iter().map(cell).collect()).collect();
    let mut lines = table::ruled(&head, &body);
    if (body.len() as u64, head.len() as u64) != (table.total_rows, table.total_columns) {
        lines.push(format!("(of {} rows and {} columns)", table.total_rows, table.total_columns));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_lines_up_escapes_and_says_what_it_leaves_out() {
        let row = |name: &str, n| proto::TableRow {
            values: [Some(Kind::Text(name.into())), n].map(|kind| proto::TableValue { kind }).into(),
        };
        let rows = vec![row("a\x1b", Some(Kind::Integer(7))), row("bé", None), row("unseen", None)];
        let table = proto::Table { columns: vec!["name".into(), "n".into()], rows, total_rows: 3, total_columns: 2 };
        let drawn = "name    │ n\n────────┼─────\na\\u{1b} │    7\nbé      │ NULL\n(of 3 rows and 2 columns)";
        assert_eq!(draw(&table, 2), drawn);
    }

    #[test]
    fn a_picture_replaces_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let printer = CellPrinter { folder: folder.path(), stem: "plot" };
        let [first, second] = [b"1", b"2"].map(|bytes| printer.save(bytes, "png").unwrap());
        assert_eq!((fs::read(first).unwrap(), second), (b"1".into(), folder.path().join("plot-2.png")));
    }
}
