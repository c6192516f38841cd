//! Checks that the paths and links in an archive stay inside the folder that it is unpacked into.

use std::path::{Component, Path, PathBuf};

use super::error::Error;

const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

/// Returns `path` without its `.` parts. Fails unless all that remains is ordinary file names.
pub fn sanitize(path: &Path) -> Result<PathBuf, Error> {
    let mut clean = PathBuf::new();
    for part in path.components().filter(|part| *part != Component::CurDir) {
        if path.as_os_str().len() > MAX_PATH_BYTES {
            return Err(Error::entry(path, "is a path longer than 1024 bytes"));
        }
        let Component::Normal(name) = part else { return Err(Error::entry(path, "climbs out of the folder")) };
        if name.len() > MAX_NAME_BYTES || name.as_encoded_bytes().contains(&0) {
            return Err(Error::entry(path, "is not a name that a file can have"));
        }
        clean.push(name);
    }
    Ok(clean)
}

/// Returns whether a symbolic link at the relative path `link` points above the top of its tree.
///
/// An absolute target does not count, because it means a place in the sandbox.
pub fn climbs_out(link: &Path, target: &Path) -> bool {
    if target.is_absolute() {
        return false;
    }

    let mut depth = link.components().count().saturating_sub(1);
    for part in target.components() {
        match part {
            Component::ParentDir if depth == 0 => return true,
            Component::ParentDir => depth -= 1,
            Component::Normal(_) => depth += 1,
            _ => {}
        }
    }
    false
}
