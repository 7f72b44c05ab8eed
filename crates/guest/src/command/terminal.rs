//! Pseudo-terminals. All but `open` take the master.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use nix::sys::termios::{self, InputFlags, LocalFlags, SetArg, SpecialCharacterIndices};
use rustix::fs::{Mode, OFlags};

use crate::sys::check;

/// The master, which doesn't block, and the slave.
pub fn open(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/ptmx", flags | OFlags::NONBLOCK, Mode::empty())?;
    // SAFETY: unlockpt takes any descriptor. TIOCGPTPEER takes flags, and returns a descriptor that nothing owns.
    let slave = unsafe {
        check(libc::unlockpt(master.as_raw_fd()))?;
        OwnedFd::from_raw_fd(check(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags.bits()))?)
    };
    let mut settings = termios::tcgetattr(&slave)?;
    settings.input_flags |= InputFlags::IUTF8;
    termios::tcsetattr(&slave, SetArg::TCSANOW, &settings)?;
    resize(&master, size)?;
    Ok((master, slave))
}

pub fn resize(master: &OwnedFd, (rows, columns): (u16, u16)) -> io::Result<()> {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ reads one `winsize`.
    check(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) }).map(drop)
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
