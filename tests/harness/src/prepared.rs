//! A first start spends seconds on storing and unpacking the base template. So it is made once, in the folder that
//! `TEST_PREPARED` names, and servers that would make the same data dir get a copy.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::{Output, Server};

/// A server with any of these makes its own.
const SHAPING_VARIABLES: [&str; 7] = ["API_KEY", "CACHE_DIR", "DATABASE", "DATA_DIR", "MASTER_KEY", "RUNTIME", "STORE"];

pub(crate) fn shapes_the_data_dir(variable: &str) -> bool {
    variable.strip_prefix("HEARTH_").is_some_and(|name| SHAPING_VARIABLES.iter().any(|start| name.starts_with(start)))
}

/// Without that folder, it does nothing.
pub(crate) fn copy_to(data: &Path, program: &Path) {
    static PREPARED: OnceLock<PathBuf> = OnceLock::new();
    let Some(folder) = std::env::var_os("TEST_PREPARED") else { return };
    let prepared = PREPARED.get_or_init(|| {
        let mut first = Server::new(program.to_str().unwrap());
        first.data = PathBuf::from(&folder);
        first.set_variable("HEARTH_DATA_DIR", folder);
        first.start().stop().data.clone()
    });
    fs::create_dir(data).unwrap();
    fs::set_permissions(data, prepared.metadata().unwrap().permissions()).unwrap();
    for entry in fs::read_dir(prepared).unwrap().map(Result::unwrap) {
        // Nothing writes to a layer's files, whereas tests damage the store's.
        let flags = if entry.file_name() == "layers" { "-al" } else { "-a" };
        Output::of(Command::new("cp").arg(flags).arg(entry.path()).arg(data)).success();
    }
}
