//! Opens and resizes the pseudo-terminal of a command that asks for one.

use std::io;
use std::os::fd::OwnedFd;

use hearth_link::exec::Window;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

/// The byte for Ctrl-D, which a terminal turns into the end of input.
pub const END_OF_INPUT: u8 = 4;

/// The two ends of a pseudo-terminal.
pub struct Terminal {
    pub guest_end: OwnedFd,
    pub command_end: OwnedFd,
}

pub fn open(window: Window) -> io::Result<Terminal> {
    let guest_end = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&guest_end)?;
    resize(&guest_end, window)?;

    let path = pty::ptsname(&guest_end, Vec::new())?;
    let command_end = rustix::fs::open(path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(Terminal { guest_end, command_end })
}

pub fn resize(terminal: &OwnedFd, window: Window) -> io::Result<()> {
    let size = Winsize { ws_row: window.rows, ws_col: window.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(terminal, size)?)
}
