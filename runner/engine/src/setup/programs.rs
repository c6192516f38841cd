//! Finds a runtime's programs, and copies them into a toolkit, which is the folder that sandboxes run from.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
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
use crate::storage::files_in;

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

    /// Copies the programs and the guest into the new folder `toolkit`, and returns its id, which is their
    /// digest. Sandboxes run from such a copy, so upgrading the machine's programs does not affect them. This blocks.
    pub fn assemble(&self, toolkit: &Path) -> anyhow::Result<String> {
        fs::create_dir(toolkit)?;
        match self {
            Self::Gvisor(runsc) => copy_runsc(&runsc.path, toolkit).context("cannot copy runsc")?,
            Self::Firecracker(parts) => parts.copy_to(toolkit, GUEST)?,
        }
        Ok(digest(files_in(toolkit)?.iter().map(|(_, path)| path.as_path()))?)
    }
}

fn copy_runsc(runsc: &Path, toolkit: &Path) -> io::Result<()> {
    fs::copy(runsc, toolkit.join("runsc"))?;
    for (name, path) in helpers_of(runsc)? {
        let copy = toolkit.join(HELPERS).join(name);
        fs::create_dir_all(copy.parent().unwrap_or(toolkit))?;
        fs::copy(path, copy)?;
    }
    fs::write(toolkit.join("guest"), crate::failpoint::replacement("guest").as_deref().unwrap_or(GUEST))?;
    fs::set_permissions(toolkit.join("guest"), Permissions::from_mode(0o755))
}

/// Returns 32 hex digits of a digest of the files' contents. This function blocks.
pub fn digest<'a>(files: impl IntoIterator<Item = &'a Path>) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for path in files {
        hasher.update_reader(File::open(path)?)?;
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
