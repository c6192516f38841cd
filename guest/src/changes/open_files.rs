//! Finds the files that the user's processes have open or mapped.
//!
//! A store through a shared mapping raises no event. A file that is open for both reading and writing can be mapped,
//! changed and unmapped at any time, so such a file must be compared again for each delta, just as a mapped one.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::events::Watch;
use super::index::Index;
use crate::procfs;

/// Paths that begin with these are not in the upper layer.
const OTHER_FILESYSTEMS: [&str; 6] = ["/dev/", "/proc/", "/run/hearth/", "/sys/", "/memfd:", "/SYSV"];
/// A child may take over a file while its parent is being looked at, so the processes are listed up to this often.
const MAX_LISTINGS: usize = 3;

/// The files of the index that are in use.
#[derive(Default)]
pub struct OpenFiles {
    pub all: HashSet<Watch>,
    /// Those that can change without an event.
    pub mappable: HashSet<Watch>,
}

/// One descriptor or mapping of a file.
#[derive(Debug, PartialEq)]
struct Use {
    path: PathBuf,
    inode: u64,
    can_store: bool,
}

impl OpenFiles {
    /// Looks at every process.
    pub fn find(index: &Index) -> Self {
        let mut found = Self::default();
        let mut seen = HashSet::new();
        for _ in 0..MAX_LISTINGS {
            let unseen: Vec<_> = procfs::processes().filter(|&process| seen.insert(process)).collect();
            if unseen.is_empty() {
                break;
            }
            for process in unseen {
                // Descriptors come first, because a file may be closed once it has been mapped.
                for file_use in descriptors(process).into_iter().chain(mappings(process)) {
                    found.add(&file_use, index);
                }
            }
        }
        found
    }

    fn add(&mut self, file_use: &Use, index: &Index) {
        let Ok(path) = file_use.path.strip_prefix("/") else { return };
        let mut watch = index.watch_at(path);
        // The name by which the file was opened may be gone, or be in `/tmp`, while the file has another.
        if watch.is_none() && file_use.can_store {
            watch = index.nodes.iter().find(|(_, node)| node.inode == file_use.inode).map(|(&watch, _)| watch);
        }
        let Some(watch) = watch.filter(|&watch| !index.belongs_to_sqlite(watch)) else { return };
        self.all.insert(watch);
        if file_use.can_store {
            self.mappable.insert(watch);
        }
    }
}

fn may_be_in_upper_layer(path: &[u8]) -> bool {
    path.starts_with(b"/") && !OTHER_FILESYSTEMS.iter().any(|prefix| path.starts_with(prefix.as_bytes()))
}

fn descriptors(process: Pid) -> Vec<Use> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    entries.filter_map(|entry| descriptor(process, &entry.path())).collect()
}

/// Describes the descriptor whose link is `link`, unless it is closed or is not a file's.
fn descriptor(process: Pid, link: &Path) -> Option<Use> {
    let path = fs::read_link(link).ok().filter(|path| may_be_in_upper_layer(path.as_os_str().as_bytes()))?;
    let info = fs::read_to_string(Path::new(&format!("/proc/{process}/fdinfo")).join(link.file_name()?)).ok()?;
    let flags = info.lines().find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok())?;
    let can_store = flags & libc::O_ACCMODE == libc::O_RDWR;
    Some(Use { path, inode: fs::metadata(link).ok()?.ino(), can_store })
}

fn mappings(process: Pid) -> Vec<Use> {
    let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    maps.split(|&byte| byte == b'\n').filter_map(parse_mapping).collect()
}

/// Parses a line of the form `RANGE PERMISSIONS OFFSET DEVICE INODE PATH`, if it maps a file.
fn parse_mapping(line: &[u8]) -> Option<Use> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let permissions = fields.nth(1)?;
    let inode = str::from_utf8(fields.nth(2)?).ok()?.parse().ok()?;
    let path = fields.next().map(<[u8]>::trim_ascii_start).filter(|path| may_be_in_upper_layer(path))?;
    let can_store = matches!(permissions, [_, b'w', _, b's']);
    Some(Use { path: OsStr::from_bytes(path).into(), inode, can_store })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_writable_mapping_can_change_its_file() {
        let parsed = parse_mapping(b"7f00-7f10 rw-s 00000000 00:13 42          /home/a b");
        assert_eq!(parsed, Some(Use { path: "/home/a b".into(), inode: 42, can_store: true }));
    }

    #[test]
    fn a_private_mapping_cannot_change_its_file() {
        assert!(!parse_mapping(b"7f00-7f10 rw-p 00000000 00:13 42   /lib/a.so").unwrap().can_store);
    }

    #[test]
    fn shared_memory_is_not_a_file() {
        assert_eq!(parse_mapping(b"7f00-7f10 rw-s 00000000 00:01 7   /dev/zero (deleted)"), None);
    }
}
