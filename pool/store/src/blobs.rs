//! Where the store's bytes lie.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use async_trait::async_trait;
use tokio::task::spawn_blocking;

/// Immutable values under keys of the form `OBJECT/NAME`. No key is written twice, so a backend needs neither
/// conditional writes nor listing in order.
#[async_trait]
pub trait Blobs: Send + Sync {
    /// Returns once the value would survive a power cut.
    async fn put(&self, key: &str, value: Vec<u8>) -> io::Result<()>;

    /// The value's first bytes, or `None` if there is no such key.
    async fn get(&self, key: &str, at_most: u64) -> io::Result<Option<Vec<u8>>>;

    async fn delete(&self, key: &str) -> io::Result<()>;

    async fn delete_under(&self, object: &str) -> io::Result<()>;
}

/// A file for each key.
pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    fn path(&self, key: &str) -> io::Result<PathBuf> {
        let is_plain = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        match key.split('/').all(is_plain) {
            true => Ok(self.root.join(key)),
            false => Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{key:?} is not a key"))),
        }
    }
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[async_trait]
impl Blobs for Folder {
    /// Written in place: nobody reads a key before its writer has recorded the whole object.
    async fn put(&self, key: &str, value: Vec<u8>) -> io::Result<()> {
        let path = self.path(key)?;
        let write = move || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file = File::create_new(&path)?;
            file.write_all(&value)?;
            file.sync_all()?;
            // The object's folder, the store's, and the one that holds it: any of their entries may be new.
            path.ancestors().skip(1).take(3).try_for_each(|folder| File::open(folder)?.sync_all())
        };
        spawn_blocking(write).await?
    }

    async fn get(&self, key: &str, at_most: u64) -> io::Result<Option<Vec<u8>>> {
        let path = self.path(key)?;
        let read = move || {
            let file = File::open(path)?;
            let mut value = Vec::with_capacity(file.metadata()?.len().min(at_most) as usize);
            file.take(at_most).read_to_end(&mut value).map(|_| value)
        };
        unless_absent(spawn_blocking(read).await?)
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        let path = self.path(key)?;
        let delete = move || {
            unless_absent(fs::remove_file(&path))?;
            // This fails while the object has other keys.
            let _ = path.parent().map(fs::remove_dir);
            Ok(())
        };
        spawn_blocking(delete).await?
    }

    async fn delete_under(&self, object: &str) -> io::Result<()> {
        let path = self.path(object)?;
        unless_absent(spawn_blocking(move || fs::remove_dir_all(path)).await?).map(drop)
    }
}
