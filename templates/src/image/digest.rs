//! Computes and checks the digests that name an image's parts. A digest is written as `sha256:HEX`.

use std::io;
use std::io::Read;

use sha2::{Digest, Sha256};

pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Checks `bytes` against `digest`. Any name that is not a SHA-256 digest passes, because Docker's older archives name
/// their parts by path.
pub fn verify(bytes: &[u8], digest: &str) -> io::Result<()> {
    if digest.starts_with("sha256:") && sha256(bytes) != digest {
        return Err(mismatch(digest));
    }
    Ok(())
}

pub fn mismatch(digest: &str) -> io::Error {
    io::Error::other(format!("the content of {digest} does not match that digest; push or save the image again"))
}

/// A reader that hashes all that is read through it.
pub struct HashingReader<R> {
    source: R,
    hasher: Sha256,
}

impl<R> HashingReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, hasher: Sha256::new() }
    }

    pub fn into_digest(self) -> String {
        format!("sha256:{}", hex::encode(self.hasher.finalize()))
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
