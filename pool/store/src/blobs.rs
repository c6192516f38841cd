//! Defines what the store needs from a backend. `Folder` and `S3` are the two implementations.

use std::io;

use async_trait::async_trait;

/// Values under keys of the form `OBJECT/NAME`. A key's value changes only to be encrypted, so a backend needs neither
/// conditional writes nor ordered listings.
#[async_trait]
pub trait Blobs: Send + Sync {
    /// Stores a value, and returns once the value would survive a power cut.
    async fn put(&self, key: &str, value: Vec<u8>) -> io::Result<()>;

    /// Does the same as `put` for a key that may be in use. A reader sees either the whole old value or the new one.
    async fn replace(&self, key: &str, value: Vec<u8>) -> io::Result<()>;

    /// Returns the first `at_most` bytes of a value, or `None` if there is no such key. `at_most` must be at least 1.
    async fn get(&self, key: &str, at_most: u64) -> io::Result<Option<Vec<u8>>>;

    /// Deletes a key. A key that does not exist is not an error.
    async fn delete(&self, key: &str) -> io::Result<()>;

    /// Deletes every key that begins with `OBJECT/`.
    async fn delete_under(&self, object: &str) -> io::Result<()>;
}
