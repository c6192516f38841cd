//! What an earlier server left in the folder for sandboxes. A fault in one entry costs only that entry.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::UnmountFlags;

use crate::{Error, during};

/// Since August 2026, runsc mounts a network namespace on this file in its state folder. The mount outlives a sandbox
/// that was started in the host's mount namespace.
const RUNSC_MOUNT: &str = "null-netns";
/// Begins the name of a folder that could not be removed.
const SET_ASIDE: &str = "unremovable-";

/// Calls `reopen` on each entry, which gives `None` for one that has no record. Such an entry is removed.
pub async fn reopen_all<T, Reopening: Future<Output = Result<Option<T>, Error>>>(
    sandboxes: &Path,
    reopen: impl Fn(PathBuf) -> Reopening,
) -> Result<Vec<T>, Error> {
    let entries = fs::read_dir(sandboxes).map_err(during("list sandboxes"))?;
    // The list is taken first, because an entry that is set aside would be listed again.
    let paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    let mut found = Vec::new();
    for path in paths {
        let reopened = if is_set_aside(&path) { Ok(None) } else { reopen(path.clone()).await };
        let outcome = match reopened {
            Ok(Some(sandbox)) => {
                found.push(sandbox);
                continue;
            }
            // No process is started before the record is whole.
            Ok(None) => remove(&path).map_err(during("remove it")),
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            tracing::warn!(
                "{} is left from an earlier server, and the next start tries again: {error}",
                path.display()
            );
        }
    }
    Ok(found)
}

/// Removes the folder of a sandbox whose processes have ended. If that fails, the folder is renamed, because a session
/// needs the same name when it wakes. Blocks.
pub fn remove(folder: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(folder)?.is_dir() {
        return fs::remove_file(folder);
    }
    // This fails in the usual case, in which nothing is mounted there.
    let _ = rustix::mount::unmount(folder.join(RUNSC_MOUNT), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    let Err(error) = fs::remove_dir_all(folder) else { return Ok(()) };
    let aside = folder.with_file_name(format!("{SET_ASIDE}{:016x}", rand::random::<u64>()));
    if is_set_aside(folder) || fs::rename(folder, &aside).is_err() {
        return Err(error);
    }
    Err(io::Error::new(error.kind(), format!("{error}; the rest of it is now {}", aside.display())))
}

fn is_set_aside(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(SET_ASIDE.as_bytes()))
}

#[cfg(test)]
mod tests {
    use rustix::mount::MountPropagationFlags;
    use rustix::thread::UnshareFlags;

    use super::*;

    #[tokio::test]
    async fn a_sandbox_that_cannot_be_reopened_costs_no_other() {
        let sandboxes = tempfile::TempDir::new().unwrap();
        for name in ["first", "broken", "last"] {
            fs::create_dir(sandboxes.path().join(name)).unwrap();
        }
        let reopen = |folder: PathBuf| async move {
            match folder.ends_with("broken") {
                true => Err(during("take hold of it")(io::ErrorKind::PermissionDenied)),
                false => Ok(Some(folder)),
            }
        };
        assert_eq!(reopen_all(sandboxes.path(), reopen).await.unwrap().len(), 2);
        assert!(sandboxes.path().join("broken").exists(), "its record is needed for the next try");
    }

    #[tokio::test]
    async fn an_entry_with_no_record_is_removed_even_if_it_is_a_file() {
        let sandboxes = tempfile::TempDir::new().unwrap();
        fs::create_dir_all(sandboxes.path().join("half-made/disk")).unwrap();
        fs::write(sandboxes.path().join("stray"), "").unwrap();
        reopen_all(sandboxes.path(), |_| async { Ok(None::<()>) }).await.unwrap();
        assert_eq!(fs::read_dir(sandboxes.path()).unwrap().count(), 0);
    }

    /// Leaves a folder with a mount on the file `name`, and returns the names that a start then leaves. It works in a
    /// mount namespace of its own, which only root can make.
    fn start_with_mount_on(name: &str) -> Option<Vec<String>> {
        if !rustix::process::geteuid().is_root() {
            crate::report_skipped("it needs root");
            return None;
        }
        let sandboxes = tempfile::TempDir::new().unwrap();
        let start = || {
            // SAFETY: this flag does not unshare the descriptor table.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
            rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
            let file = sandboxes.path().join("sb-1").join(name);
            fs::create_dir(sandboxes.path().join("sb-1")).unwrap();
            fs::write(&file, "").unwrap();
            rustix::mount::mount_bind("/proc/self/ns/net", &file).unwrap();
            let executor = tokio::runtime::Builder::new_current_thread().build().unwrap();
            executor.block_on(reopen_all(sandboxes.path(), |_| async { Ok(None::<()>) })).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(start).join().unwrap());
        let entries = fs::read_dir(sandboxes.path()).unwrap();
        Some(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect())
    }

    #[test]
    fn the_mount_that_runsc_left_is_removed_with_its_folder() {
        let Some(left) = start_with_mount_on("null-netns") else { return };
        assert!(left.is_empty(), "{left:?}");
    }

    #[test]
    fn a_folder_that_cannot_be_removed_frees_its_name_and_fails_no_start() {
        let Some(left) = start_with_mount_on("unknown") else { return };
        assert!(matches!(&left[..], [name] if name.starts_with("unremovable-")), "{left:?}");
    }
}
