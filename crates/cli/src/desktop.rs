//! `sandtree desktop`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use sandtree_client::{Client, proto::PointerButton};

use crate::{args, print};

#[derive(clap::Args)]
pub struct Args {
    id: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Save the screen as a PNG
    Screenshot {
        /// [default: standard output]
        file: Option<PathBuf>,
    },
    /// Move the pointer, to pixels from the top left corner
    Move { x: u32, y: u32 },
    /// Move the pointer and click
    Click {
        x: u32,
        y: u32,
        /// left, middle or right
        #[arg(long, default_value = "left", value_parser = args::choice::<PointerButton>)]
        button: PointerButton,
        /// 2 is a double click
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
    },
    /// Drag with the left button
    Drag { x: u32, y: u32, to_x: u32, to_y: u32 },
    /// Turn the wheel where the pointer is
    #[command(allow_negative_numbers = true)]
    Scroll {
        /// Notches down; a negative number is up
        down: i32,
        /// Notches to the right
        #[arg(default_value_t = 0)]
        right: i32,
    },
    /// Type text
    Type {
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Press keys together, such as Return or ctrl+l
    Key { key: String },
}

pub async fn run(client: &Client, Args { id, action }: Args) -> Result<ExitCode> {
    let desktop = client.sandbox(id).desktop();
    match action {
        Action::Screenshot { file: Some(file) } => {
            let png = desktop.screenshot().await?.png;
            std::fs::write(&file, png).with_context(|| format!("can't write {}", file.display()))?;
        }
        Action::Screenshot { file: None } => {
            ensure!(!io::stdout().is_terminal(), "name a file for the screenshot, or redirect the output");
            print::stdout(desktop.screenshot().await?.png).await?;
        }
        Action::Move { x, y } => desktop.move_to((x, y)).await?,
        Action::Click { x, y, button, count } => desktop.click_with((x, y), button, count).await?,
        Action::Drag { x, y, to_x, to_y } => desktop.drag((x, y), (to_x, to_y)).await?,
        Action::Scroll { down, right } => desktop.scroll(right, down).await?,
        Action::Type { text } => desktop.type_text(&text).await?,
        Action::Key { key } => desktop.key(&key).await?,
    }
    Ok(ExitCode::SUCCESS)
}
