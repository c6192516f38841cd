//! Goes through what an earlier server left in the folder for sandboxes, and removes the folders of dead sandboxes.
//!
//! A problem with one entry affects neither the other entries nor the server's start.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::UnmountFlags;

use crate::error::{Error, during};

/// The file in its state folder on which runsc, since August 2026, mounts a network namespace. The mount outlives a
/// sandbox that was started in the host's mount namespace.
const RUNSC_MOUNT: &str = "null-netns";
/// The start of the new name of a folder that could not be removed.
const SET_ASIDE_PREFIX: &str = "unremovable-";

/// Calls `reopen` on each entry of `sandboxes`, and returns the sandboxes that it found. `reopen` returns `None` for an
/// entry without a record, which is then removed. An entry that fails is logged and left for the next start.
pub async fn reopen_all<T, Reopening: Future<Output = Result<Option<T>, Error>>>(
    sandboxes: &Path,
    reopen: impl Fn(PathBuf) -> Reopening,
) -> Result<Vec<T>, Error> {
    let entries = fs::read_dir(sandboxes).map_err(during("list sandboxes"))?;
    // The list is taken first, because an entry that is set aside would be listed again under its new name.
    let paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();

    let mut found = Vec::new();
    for path in paths {
        let reopened = if is_set_aside(&path) { Ok(None) } else { reopen(path.clone()).await };
        let result = match reopened {
            Ok(Some(sandbox)) => {
                found.push(sandbox);
                continue;
            }
            // An entry without a record has no process, because the record is always written first.
            Ok(None) => remove(&path).map_err(during("remove it")),
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            tracing::warn!(
                "{} is left from an earlier server, and the next start tries again: {error}",
                path.display()
            );
        }
    }
    Ok(found)
}

/// Removes the folder of a sandbox whose processes have ended. If that fails, the folder is set aside under another
/// name, because a session needs the same name when it wakes. This call blocks.
pub fn remove(folder: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(folder)?.is_dir() {
        return fs::remove_file(folder);
    }

    // This fails in the usual case, in which nothing is mounted there.
    let _ = rustix::mount::unmount(folder.join(RUNSC_MOUNT), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    let Err(error) = fs::remove_dir_all(folder) else { return Ok(()) };

    let new_path = folder.with_file_name(format!("{SET_ASIDE_PREFIX}{:016x}", rand::random::<u64>()));
    if is_set_aside(folder) || fs::rename(folder, &new_path).is_err() {
        return Err(error);
    }
    Err(io::Error::new(error.kind(), format!("{error}; the rest of it is now {}", new_path.display())))
}

fn is_set_aside(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(SET_ASIDE_PREFIX.as_bytes()))
}

#[cfg(test)]
mod tests {
    use rustix::mount::MountPropagationFlags;
    use rustix::thread::UnshareFlags;

    use super::*;

    /// Makes three sandbox folders, and reopens them with a failure for the one named "broken".
    async fn reopen_with_one_failure(sandboxes: &Path) -> Vec<PathBuf> {
        for name in ["first", "broken", "last"] {
            fs::create_dir(sandboxes.join(name)).unwrap();
        }
        let reopen = |folder: PathBuf| async move {
            if folder.ends_with("broken") {
                return Err(Error::host("open a pidfd for it", "permission denied"));
            }
            Ok(Some(folder))
        };
        reopen_all(sandboxes, reopen).await.unwrap()
    }

    #[tokio::test]
    async fn a_sandbox_that_cannot_be_reopened_does_not_affect_the_others() {
        let sandboxes = tempfile::TempDir::new().unwrap();
        assert_eq!(reopen_with_one_failure(sandboxes.path()).await.len(), 2);
    }

    #[tokio::test]
    async fn a_sandbox_that_cannot_be_reopened_is_kept_for_the_next_start() {
        let sandboxes = tempfile::TempDir::new().unwrap();
        reopen_with_one_failure(sandboxes.path()).await;
        assert!(sandboxes.path().join("broken").exists());
    }

    #[tokio::test]
    async fn an_entry_with_no_record_is_removed_even_if_it_is_a_file() {
        let sandboxes = tempfile::TempDir::new().unwrap();
        fs::create_dir_all(sandboxes.path().join("half-made/disk")).unwrap();
        fs::write(sandboxes.path().join("stray"), "").unwrap();
        reopen_all(sandboxes.path(), |_| async { Ok(None::<()>) }).await.unwrap();
        assert_eq!(fs::read_dir(sandboxes.path()).unwrap().count(), 0);
    }

    /// Makes a sandbox folder with a mount on its file `name`, cleans up as a starting server does, and returns the
    /// names that remain. This needs a private mount namespace, so it returns `None` for any user but root.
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
    fn a_folder_that_cannot_be_removed_is_set_aside_without_failing_the_start() {
        let Some(left) = start_with_mount_on("unknown") else { return };
        assert!(matches!(&left[..], [name] if name.starts_with("unremovable-")), "{left:?}");
    }
}
