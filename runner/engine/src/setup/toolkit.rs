//! A toolkit, which is the folder with a runtime's programs and the guest that sandboxes run from.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The files of a toolkit that need not be on the disk yet, by name.
pub struct Toolkit(pub(super) BTreeMap<String, Source>);

/// Where the content of one file comes from.
pub(super) enum Source {
    CopyOf(PathBuf),
    Data(Vec<u8>),
    Executable(Vec<u8>),
}

impl Toolkit {
    /// Returns 32 hex digits of a digest of all files. This function blocks.
    pub fn id(&self) -> io::Result<String> {
        let mut hasher = blake3::Hasher::new();
        for source in self.0.values() {
            match source {
                Source::CopyOf(path) => hasher.update_reader(File::open(path)?)?,
                Source::Data(bytes) | Source::Executable(bytes) => hasher.update(bytes),
            };
        }
        Ok(hasher.finalize().to_hex()[..32].into())
    }

    /// Writes the files into the new folder `folder`. This function blocks.
    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        for (name, source) in &self.0 {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            match source {
                Source::CopyOf(original) => drop(fs::copy(original, path)?),
                Source::Data(bytes) => fs::write(path, bytes)?,
                Source::Executable(bytes) => {
                    fs::write(&path, bytes)?;
                    fs::set_permissions(path, Permissions::from_mode(0o755))?;
                }
            }
        }
        Ok(())
    }
}
