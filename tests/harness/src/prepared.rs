//! A data dir that is prepared once, and copied for each new server.
//!
//! A server's first start spends seconds on storing and unpacking the base template. So one server does that in the
//! folder that `TEST_PREPARED` names, and every server that would make the same data dir gets a copy.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::{Output, Server};

/// The prefixes of the settings that change what a first start writes to the data dir.
const DATA_DIR_SETTINGS: [&str; 7] = ["API_KEY", "CACHE_DIR", "DATABASE", "DATA_DIR", "MASTER_KEY", "RUNTIME", "STORE"];

/// Returns whether a server with this environment variable must make its own data dir.
pub(crate) fn changes_the_data_dir(variable: &str) -> bool {
    let Some(setting) = variable.strip_prefix("HEARTH_") else { return false };
    DATA_DIR_SETTINGS.iter().any(|prefix| setting.starts_with(prefix))
}

/// Copies the prepared data dir to `data`. Does nothing if `TEST_PREPARED` is not set.
pub(crate) fn copy_to(data: &Path, program: &Path) {
    static PREPARED: OnceLock<PathBuf> = OnceLock::new();
    let Some(folder) = std::env::var_os("TEST_PREPARED") else { return };
    let prepared = PREPARED.get_or_init(|| prepare(folder.into(), program));

    fs::create_dir(data).unwrap();
    fs::set_permissions(data, prepared.metadata().unwrap().permissions()).unwrap();
    for entry in fs::read_dir(prepared).unwrap().map(Result::unwrap) {
        // Layers are hard-linked, because nothing writes to them. Tests damage the store, so that is really copied.
        let flags = if entry.file_name() == "layers" { "-al" } else { "-a" };
        Output::of(Command::new("cp").arg(flags).arg(entry.path()).arg(data)).success();
    }
}

/// Starts and stops a server in `folder`, unless an earlier process of this test run has done that. Returns the folder.
fn prepare(folder: PathBuf, program: &Path) -> PathBuf {
    if !folder.join("api-key").exists() {
        let mut server = Server::new(program.to_str().unwrap());
        server.data = folder.clone();
        server.set_variable("HEARTH_DATA_DIR", &folder).start().stop();
    }
    folder
}
