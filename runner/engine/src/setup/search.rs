//! Says where to look for a runtime's programs.

use std::path::PathBuf;

/// The places to try beyond the settings, `PATH` and the cache folder. The default value allows none.
#[derive(Default)]
pub struct ProgramSearch {
    /// A folder with the toolkit that the data dir used last.
    pub last_toolkit: Option<PathBuf>,
    /// Whether a missing program may be downloaded.
    pub may_fetch: bool,
    /// Whether to look for a newer release of gVisor even if the one at hand has no known fault.
    pub wants_latest: bool,
}

impl ProgramSearch {
    /// Returns the file of this name in the data dir's last toolkit, if there is one.
    pub(super) fn in_last_toolkit(&self, name: &str) -> Option<PathBuf> {
        Some(self.last_toolkit.as_ref()?.join(name)).filter(|path| path.exists())
    }
}

pub(super) fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}
