//! Finds a runtime's programs, and makes a toolkit of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::Context;
use hearth_model::RuntimeKind;
use hearth_model::config::RuntimeSettings;
use hearth_runtime::firecracker::Firecracker;
use hearth_runtime::gvisor::Gvisor;
use hearth_runtime::{Options, Runtime};

use super::cache_dir::CacheDir;
use super::firecracker::FirecrackerPrograms;
use super::runsc::{HELPERS, Runsc, helpers_of};
use super::search::ProgramSearch;
use super::toolkit::{Source, Toolkit};

/// The guest, as `build.rs` has built it.
pub const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

pub async fn open_runtime(kind: RuntimeKind, options: Options) -> anyhow::Result<Box<dyn Runtime>> {
    Ok(match kind {
        RuntimeKind::Gvisor => Box::new(Gvisor::new(options).await?),
        RuntimeKind::Firecracker => Box::new(Firecracker::new(options)?),
    })
}

/// A runtime's programs, wherever on this machine they were found.
#[derive(Clone)]
pub enum RuntimePrograms {
    Gvisor(Runsc),
    Firecracker(FirecrackerPrograms),
}

impl RuntimePrograms {
    /// Finds the programs, and downloads any that are missing if `search` allows that. This function blocks.
    pub fn find(
        kind: RuntimeKind,
        cache: &CacheDir,
        settings: &RuntimeSettings,
        search: &ProgramSearch,
    ) -> anyhow::Result<Self> {
        match kind {
            RuntimeKind::Gvisor => Runsc::find(cache, &settings.gvisor, search).map(Self::Gvisor),
            RuntimeKind::Firecracker => {
                FirecrackerPrograms::find(cache, &settings.firecracker, search).map(Self::Firecracker)
            }
        }
    }

    /// Returns a description and the path of each program, for the user to read.
    pub fn inventory(&self) -> Vec<(String, &Path)> {
        match self {
            Self::Gvisor(runsc) => vec![(format!("runsc {}", runsc.version), &runsc.path)],
            Self::Firecracker(parts) => {
                vec![(format!("firecracker {}", parts.version), &parts.firecracker), ("kernel".into(), &parts.kernel)]
            }
        }
    }

    /// Returns a warning for the operator if the programs work but have known security faults.
    pub fn warning(&self) -> Option<String> {
        match self {
            Self::Gvisor(runsc) => runsc.warning(),
            Self::Firecracker(_) => None,
        }
    }

    /// Returns the toolkit with these programs and the guest. Sandboxes run from a copy, so upgrading the machine's
    /// programs does not affect them. This function blocks.
    pub fn toolkit(&self) -> anyhow::Result<Toolkit> {
        match self {
            Self::Gvisor(runsc) => runsc_toolkit(&runsc.path).context("cannot read runsc"),
            Self::Firecracker(parts) => parts.toolkit(GUEST),
        }
    }

    /// Writes the toolkit into the new folder `folder`, and returns its id. This function blocks.
    pub fn assemble(&self, folder: &Path) -> anyhow::Result<String> {
        let toolkit = self.toolkit()?;
        toolkit.write_to(folder).context("cannot copy the runtime's programs")?;
        Ok(toolkit.id()?)
    }
}

fn runsc_toolkit(runsc: &Path) -> io::Result<Toolkit> {
    let guest = crate::failpoint::replacement("guest").unwrap_or_else(|| GUEST.into());
    let mut files =
        BTreeMap::from([("runsc".into(), Source::CopyOf(runsc.into())), ("guest".into(), Source::Executable(guest))]);
    for (name, path) in helpers_of(runsc)? {
        files.insert(format!("{HELPERS}/{name}"), Source::CopyOf(path));
    }
    Ok(Toolkit(files))
}

/// Returns 32 hex digits of a digest of the files' contents. This function blocks.
pub fn digest<'a>(files: impl IntoIterator<Item = &'a Path>) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for path in files {
        hasher.update_reader(File::open(path)?)?;
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
