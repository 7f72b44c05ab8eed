//! `sandtree files`. None of it needs a program in the guest.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandtree_client::{
    Client, ErrorReason, Files,
    proto::{FileInfo, FileKind},
};

use crate::{
    args::{self, ReadablePath, SandboxPath},
    failure, json, print,
};

#[derive(clap::Args)]
pub struct Args {
    /// Act as this user [default: the template's]
    #[arg(short, long, value_name = "U", global = true)]
    user: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List a folder
    Ls {
        /// In a sandbox or a snapshot
        #[arg(value_name = "ID:PATH", value_parser = args::readable)]
        folder: ReadablePath,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Describe a file, folder or link
    Stat {
        /// In a sandbox or a snapshot
        #[arg(value_name = "ID:PATH", value_parser = args::readable)]
        file: ReadablePath,
        /// Describe what a link points to
        #[arg(short = 'L', long)]
        follow: bool,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Make folders, and their parents
    Mkdir {
        /// In octal [default: 755]
        #[arg(short, long, value_parser = args::mode)]
        mode: Option<u32>,
        #[command(flatten)]
        paths: Paths,
    },
    /// Move or rename within a sandbox, as mv does
    Mv {
        #[arg(value_name = "ID:PATH", value_parser = args::remote)]
        source: SandboxPath,
        /// PATH or ID:PATH
        destination: String,
    },
    /// Remove files, links or empty folders
    Rm {
        /// Remove folders with all that is in them
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        paths: Paths,
    },
    /// Set the mode
    Chmod {
        /// In octal
        #[arg(value_parser = args::mode)]
        mode: u32,
        #[command(flatten)]
        paths: Paths,
    },
    /// Set the owner
    Chown {
        /// USER, USER:GROUP or :GROUP
        owner: String,
        #[command(flatten)]
        paths: Paths,
    },
    /// Print a line for each change in a folder
    Watch {
        #[arg(value_name = "ID:PATH", value_parser = args::remote)]
        folder: SandboxPath,
        /// Watch the folders in it too
        #[arg(short, long)]
        recursive: bool,
        /// Print a JSON object per line
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
struct Paths {
    #[arg(required = true, value_name = "ID:PATH", value_parser = args::remote)]
    paths: Vec<SandboxPath>,
}

pub async fn run(client: &Client, Args { user, command }: Args) -> Result<ExitCode> {
    let files = |at: &SandboxPath| client.sandbox(&at.sandbox).files().user(user.clone().unwrap_or_default());
    match command {
        Command::Ls { folder, json } => {
            let (files, path) = folder.open(client, user);
            list(&files, &path, json).await?;
        }
        Command::Stat { file, follow, json } => {
            let (files, path) = file.open(client, user);
            let info = if follow { files.stat_target(&path).await? } else { files.stat(&path).await? };
            if json { print::message(&info) } else { print::line(describe(&info)) }?;
        }
        Command::Mv { source, destination } => rename(&files(&source), &source, destination).await?,
        Command::Watch { folder, recursive, json } => watch(&files(&folder), &folder.path, recursive, json).await?,
        Command::Mkdir { mode, paths } => {
            return paths.each(async |at| files(at).make_folder(&at.path, mode).await).await;
        }
        Command::Rm { recursive: true, paths } => {
            return paths.each(async |at| files(at).remove_all(&at.path).await).await;
        }
        Command::Rm { recursive: false, paths } => {
            return paths.each(async |at| files(at).remove(&at.path).await).await;
        }
        Command::Chmod { mode, paths } => return paths.each(async |at| files(at).set_mode(&at.path, mode).await).await,
        Command::Chown { owner, paths } => {
            return paths.each(async |at| files(at).set_owner(&at.path, &owner).await).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Paths {
    async fn each<T>(&self, call: impl AsyncFn(&SandboxPath) -> sandtree_client::Result<T>) -> Result<ExitCode> {
        Ok(failure::for_each(&self.paths, async |at| Ok(call(at).await.map(drop)?)).await)
    }
}

/// What is at `path` after links, if anything is.
pub async fn find(files: &Files, path: &str) -> Result<Option<FileInfo>> {
    match files.stat_target(path).await {
        Err(error) if error.reason() == ErrorReason::FileNotFound => Ok(None),
        info => Ok(Some(info?)),
    }
}

fn name_of(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

fn owner(file: &FileInfo) -> String {
    let or_number = |name: &str, number: u32| if name.is_empty() { number.to_string() } else { name.to_owned() };
    format!("{}:{}", or_number(&file.owner, file.uid), or_number(&file.group, file.gid))
}

async fn list(files: &Files, path: &str, as_json: bool) -> Result<()> {
    let entries = match files.list(path).await {
        Err(error) if error.reason() == ErrorReason::NotAFolder => vec![files.stat(path).await?],
        entries => entries?,
    };
    print::listing(&entries, as_json, ["KIND", "MODE", "OWNER", "SIZE", "MODIFIED", "NAME"], |file| {
        let name = match file.kind() {
            FileKind::Link => format!("{} -> {}", name_of(&file.path), file.link_target),
            _ => name_of(&file.path).to_owned(),
        };
        [
            json::word(file.kind()),
            format!("{:04o}", file.mode),
            owner(file),
            file.size.to_string(),
            print::time(file.modify_time),
            name,
        ]
    })
}

fn describe(file: &FileInfo) -> String {
    let rows = [
        ("path", file.path.clone()),
        ("kind", json::word(file.kind())),
        ("target", file.link_target.clone()),
        ("size", file.size.to_string()),
        ("mode", format!("{:04o}", file.mode)),
        ("owner", owner(file)),
        ("modified", print::time(file.modify_time)),
    ];
    print::table(rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| [key.into(), value]))
}

async fn rename(files: &Files, source: &SandboxPath, destination: String) -> Result<()> {
    let mut to =
        args::remote(&destination).unwrap_or(SandboxPath { sandbox: source.sandbox.clone(), path: destination });
    ensure!(to.sandbox == source.sandbox, "can't move between sandboxes; use `sandtree cp`, out and then in");
    if find(files, &to.path).await?.is_some_and(|found| found.kind() == FileKind::Folder) {
        to.path = format!("{}/{}", to.path.trim_end_matches('/'), name_of(&source.path));
    }
    Ok(files.rename(&source.path, &to.path).await.map(drop)?)
}

async fn watch(files: &Files, path: &str, recursive: bool, as_json: bool) -> Result<()> {
    let mut batches = files.watch(path, recursive).await?;
    print::note(format_args!("watching {path}"));
    while let Some(events) = batches.try_next().await.context("the watch ended")? {
        for event in events {
            if as_json {
                print::line(print::json_line(&json::message(&event)))?;
            } else {
                let slash = if event.is_folder { "/" } else { "" };
                print::line(format_args!("{} {}{slash}", json::word(event.kind()), print::escape(&event.path)))?;
            }
        }
    }
    Ok(())
}
