//! Tells the host what some paths hold, so that an upgrade can compare two versions of a function's code.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hearth_link::Stream;
use hearth_link::changes::{Summary, digest};
use hearth_link::disk::RawPath;
use hearth_link::message;

use crate::reply::send_list;

/// Reads a list of paths from `stream`, and replies with a list of their summaries.
pub async fn summarize_paths(stream: &mut Stream) -> io::Result<()> {
    let mut summaries = Vec::new();
    while let Some(path) = message::read::<Option<RawPath>>(stream).await? {
        summaries.push(summarize(&Path::new("/").join(path.path()))?);
    }
    send_list(stream, summaries).await
}

fn summarize(path: &Path) -> io::Result<Summary> {
    let Ok(metadata) = path.symlink_metadata() else { return Ok(Summary::Missing) };
    Ok(if metadata.is_dir() {
        Summary::Folder
    } else if metadata.is_file() {
        Summary::File(digest(File::open(path)?)?)
    } else if metadata.is_symlink() {
        Summary::Link(digest(fs::read_link(path)?.as_os_str().as_bytes())?)
    } else {
        Summary::Other
    })
}
