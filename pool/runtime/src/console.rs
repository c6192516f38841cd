//! What a runtime and its guest print. As a FIFO it is bounded, and a later server can open it again.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const MAX_DIAGNOSTICS: usize = 2000;
/// All that a FIFO holds.
const FIFO_BYTES: usize = 64 << 10;

pub fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o600.into())?)
}

/// Opened for both reading and writing, so that neither end ever sees the other leave.
pub fn open_fifo(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Empties it, and returns the beginning, where the cause of a failure stands.
pub fn drain(console: Option<&File>) -> String {
    let mut said = vec![0; FIFO_BYTES];
    let count = console.and_then(|mut console| console.read(&mut said).ok()).unwrap_or(0);
    String::from_utf8_lossy(&said[..count.min(MAX_DIAGNOSTICS)]).trim().into()
}
