//! Pseudo-terminals. All but `open` take the master.

use std::{io, os::fd::OwnedFd};

use nix::sys::termios::{self, InputFlags, LocalFlags, SetArg, SpecialCharacterIndices};
use rustix::{
    fs::{Mode, OFlags},
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};

/// The master, which doesn't block, and the slave.
pub fn open(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/ptmx", OFlags::from(flags) | OFlags::NONBLOCK, Mode::empty())?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut settings = termios::tcgetattr(&slave)?;
    settings.input_flags |= InputFlags::IUTF8;
    termios::tcsetattr(&slave, SetArg::TCSANOW, &settings)?;
    resize(&master, size)?;
    Ok((master, slave))
}

pub fn resize(master: &OwnedFd, (rows, columns): (u16, u16)) -> io::Result<()> {
    Ok(tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

pub fn foreground_group(master: &OwnedFd) -> Option<i32> {
    nix::unistd::tcgetpgrp(master).ok().map(nix::unistd::Pid::as_raw).filter(|&group| group > 1)
}

/// What to type to end the input. In the middle of a line, the first end-of-file character only ends that line.
pub fn end_of_file(master: &OwnedFd, mid_line: bool) -> io::Result<Vec<u8>> {
    let settings = termios::tcgetattr(master)?;
    let twice = mid_line && settings.local_flags.contains(LocalFlags::ICANON);
    Ok(vec![settings.control_chars[SpecialCharacterIndices::VEOF as usize]; 1 + usize::from(twice)])
}
