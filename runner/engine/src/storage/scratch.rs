//! Temporary folders, which are removed without blocking the thread that drops them.

use std::path::{Path, PathBuf};

use hearth_fair::Permit;

/// A folder that is removed, with all that it holds, when this is dropped.
pub struct Scratch {
    path: PathBuf,
    /// An upload counts against its org's share until its files are gone.
    permit: Option<Permit>,
}

impl Scratch {
    /// Takes charge of the folder at `path`, which need not exist yet.
    pub(super) fn at(path: PathBuf) -> Self {
        Self { path, permit: None }
    }

    /// Keeps `permit` until the folder has been removed.
    pub(super) fn holding(mut self, permit: Permit) -> Self {
        self.permit = Some(permit);
        self
    }
}

impl AsRef<Path> for Scratch {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl std::ops::Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        let permit = self.permit.take();
        // If there is no runtime, then the server is ending, and its next start removes the folder.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || {
                let _ = std::fs::remove_dir_all(path);
                drop(permit);
            });
        }
    }
}
