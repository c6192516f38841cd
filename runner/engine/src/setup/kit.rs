//! A runtime's programs, from where they are found to the copy that sandboxes run from.

use std::fs::{
    File, Permissions, {self},
};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use hearth_model::RuntimeKind;
use hearth_model::config::RuntimeSettings;
use hearth_runtime::firecracker::Firecracker;
use hearth_runtime::gvisor::Gvisor;
use hearth_runtime::{Options, Runtime};

use super::firecracker::Parts;
use super::runsc::{HELPERS, Runsc, helpers_of};
use super::{CacheDir, Supply};
use crate::storage::files_in;

/// The guest, as `build.rs` has built it.
pub const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

pub async fn open_runtime(kind: RuntimeKind, options: Options) -> anyhow::Result<Box<dyn Runtime>> {
    Ok(match kind {
        RuntimeKind::Gvisor => Box::new(Gvisor::new(options).await?),
        RuntimeKind::Firecracker => Box::new(Firecracker::new(options)?),
    })
}

#[derive(Clone)]
pub enum Kit {
    Gvisor(Runsc),
    Firecracker(Parts),
}

impl Kit {
    /// Blocks.
    pub fn gather(
        kind: RuntimeKind,
        cache: &CacheDir,
        settings: &RuntimeSettings,
        supply: &Supply,
    ) -> anyhow::Result<Self> {
        match kind {
            RuntimeKind::Gvisor => Runsc::gather(cache, &settings.gvisor, supply).map(Self::Gvisor),
            RuntimeKind::Firecracker => Parts::gather(cache, &settings.firecracker, supply).map(Self::Firecracker),
        }
    }

    /// What each part is, and where.
    pub fn inventory(&self) -> Vec<(String, &Path)> {
        match self {
            Self::Gvisor(runsc) => vec![(format!("runsc {}", runsc.version), &runsc.path)],
            Self::Firecracker(parts) => {
                vec![(format!("firecracker {}", parts.version), &parts.firecracker), ("kernel".into(), &parts.kernel)]
            }
        }
    }

    /// What the operator must be told about programs that work, but are not safe.
    pub fn warning(&self) -> Option<String> {
        match self {
            Self::Gvisor(runsc) => runsc.warning(),
            Self::Firecracker(_) => None,
        }
    }

    /// Copies the programs and the guest into the new folder `toolkit`, and returns their digest. Sandboxes run from
    /// such a copy, so an upgrade of the machine's programs changes nothing under them. Blocks.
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
    fs::write(toolkit.join("guest"), crate::failpoint::stand_in("guest").as_deref().unwrap_or(GUEST))?;
    fs::set_permissions(toolkit.join("guest"), Permissions::from_mode(0o755))
}

pub fn digest<'a>(files: impl IntoIterator<Item = &'a Path>) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for path in files {
        hasher.update_reader(File::open(path)?)?;
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
