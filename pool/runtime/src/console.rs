//! Collects what a runtime and its guest print, for use in error messages.
//!
//! The output goes to a FIFO in the sandbox's folder. A FIFO is bounded, and a later server can open it again.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The name of the console's FIFO in a sandbox's folder.
pub const CONSOLE: &str = "console";
const MAX_DIAGNOSTIC_BYTES: usize = 2000;
/// How many bytes a FIFO holds on Linux.
const FIFO_CAPACITY: usize = 64 << 10;

pub fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o600.into())?)
}

/// Opens a FIFO without blocking, for both reading and writing, so that neither end ever sees the other end close.
pub fn open_fifo(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Empties the console, and returns the beginning of its text, which is where the cause of a failure appears. The
/// result is empty if there is no console.
pub fn drain(console: Option<&File>) -> String {
    let Some(mut console) = console else { return String::new() };
    let mut output = vec![0; FIFO_CAPACITY];
    let length = console.read(&mut output).unwrap_or(0);
    output.truncate(length.min(MAX_DIAGNOSTIC_BYTES));
    String::from_utf8_lossy(&output).trim().into()
}
