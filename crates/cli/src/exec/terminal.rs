//! The user's terminal: its mode, its size and its name.

use std::{
    convert::Infallible,
    io::{self, IsTerminal},
};

use anyhow::{Context, Result};
use nix::{
    libc,
    sys::termios::{self, SetArg, Termios},
};
use sandtree_client::Command;
use tokio::signal::unix::{SignalKind, signal};

nix::ioctl_read_bad!(window_size, libc::TIOCGWINSZ, libc::winsize);

/// A mode of the terminal on standard input, for as long as this lives. There is none if that is no terminal.
pub struct TerminalMode(Termios);

impl TerminalMode {
    /// Every key goes to the command, Ctrl-C too.
    pub fn raw() -> Result<Option<Self>> {
        Self::enter(termios::cfmakeraw)
    }

    pub fn no_echo() -> Result<Option<Self>> {
        Self::enter(|mode| mode.local_flags.remove(termios::LocalFlags::ECHO))
    }

    fn enter(change: fn(&mut Termios)) -> Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let saved = termios::tcgetattr(io::stdin()).context("can't read the terminal's mode")?;
        let mut mode = saved.clone();
        change(&mut mode);
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &mode).context("can't set the terminal's mode")?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for TerminalMode {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}

fn measure() -> Option<(u32, u32)> {
    [libc::STDOUT_FILENO, libc::STDIN_FILENO, libc::STDERR_FILENO].into_iter().find_map(|descriptor| {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the call writes one `winsize`, and `size` is one.
        unsafe { window_size(descriptor, &mut size) }.ok()?;
        (size.ws_row > 0 && size.ws_col > 0).then(|| (size.ws_row.into(), size.ws_col.into()))
    })
}

/// Rows and columns.
pub fn size() -> (u32, u32) {
    measure().unwrap_or((24, 80))
}

/// Keeps the command's terminal the size of ours.
pub async fn follow_size(command: &Command) -> Result<Infallible> {
    let mut changes = signal(SignalKind::window_change())?;
    loop {
        // The first round covers a change since the command started. If a resize fails, the output will say why.
        if let Some((rows, columns)) = measure() {
            let _ = command.resize(rows, columns).await;
        }
        changes.recv().await;
    }
}

/// A small image describes only the common terminals, and programs refuse to draw on one that they don't know.
pub fn portable_name(term: &str) -> &str {
    const COMMON: &str = "ansi dumb linux rxvt rxvt-unicode rxvt-unicode-256color screen screen-256color tmux \
                          tmux-256color vt100 vt102 vt220 xterm xterm-color";
    if COMMON.split(' ').any(|name| name == term) { term } else { "xterm-256color" }
}
