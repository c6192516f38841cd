//! Keeps the store's blobs in a local folder. This is the backend unless a bucket is configured.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use tokio::task::spawn_blocking;

use crate::blobs::Blobs;

/// How many folders above a new blob are synced: the object's, the store's, and the store's parent. Each of the three
/// may have gained an entry.
const FOLDERS_TO_SYNC: usize = 3;

/// A backend that keeps each blob in the file `ROOT/OBJECT/NAME`.
pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// Returns the path for a key. Only letters, digits and hyphens are allowed, so no key can lead out of the root.
    fn path(&self, key: &str) -> io::Result<PathBuf> {
        if !key.split('/').all(is_valid_key_part) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{key:?} is not a key")));
        }
        Ok(self.root.join(key))
    }
}

#[async_trait]
impl Blobs for Folder {
    /// Writes the file in place. No rename is needed, because nobody reads a key before its writer has recorded the
    /// whole object.
    async fn put(&self, key: &str, value: Vec<u8>) -> io::Result<()> {
        let path = self.path(key)?;
        spawn_blocking(move || write_durably(&path, &value)).await?
    }

    async fn replace(&self, key: &str, value: Vec<u8>) -> io::Result<()> {
        let path = self.path(key)?;
        spawn_blocking(move || replace_durably(&path, &value)).await?
    }

    async fn get(&self, key: &str, at_most: u64) -> io::Result<Option<Vec<u8>>> {
        let path = self.path(key)?;
        let result = spawn_blocking(move || read_prefix(&path, at_most)).await?;
        none_if_not_found(result)
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        let path = self.path(key)?;
        spawn_blocking(move || remove_blob(&path)).await?
    }

    async fn delete_under(&self, object: &str) -> io::Result<()> {
        let path = self.path(object)?;
        let result = spawn_blocking(move || fs::remove_dir_all(path)).await?;
        none_if_not_found(result)?;
        Ok(())
    }
}

fn is_valid_key_part(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// Creates a file, and syncs both the file and the folders that lead to it.
fn write_durably(path: &Path, value: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mut file = File::create_new(path)?;
    file.write_all(value)?;
    file.sync_all()?;

    for folder in path.ancestors().skip(1).take(FOLDERS_TO_SYNC) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}

/// Returns where a blob's next value is written. No key has a dot, so this is no other blob's file.
fn staging_path(path: &Path) -> PathBuf {
    path.with_extension("new")
}

fn replace_durably(path: &Path, value: &[u8]) -> io::Result<()> {
    let staged = staging_path(path);
    none_if_not_found(fs::remove_file(&staged))?;
    write_durably(&staged, value)?;
    fs::rename(&staged, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn read_prefix(path: &Path, at_most: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let length = file.metadata()?.len().min(at_most);
    let mut value = Vec::with_capacity(length as usize);
    file.take(at_most).read_to_end(&mut value)?;
    Ok(value)
}

/// Removes a blob's file, and the object's folder if that was its last blob.
fn remove_blob(path: &Path) -> io::Result<()> {
    none_if_not_found(fs::remove_file(staging_path(path)))?;
    none_if_not_found(fs::remove_file(path))?;
    if let Some(folder) = path.parent() {
        // This fails, as it should, while the object has other blobs.
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}

fn none_if_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
