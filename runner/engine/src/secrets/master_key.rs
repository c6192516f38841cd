//! The key outside the database, under which all that is secret in it is encrypted.

use std::path::Path;

use anyhow::{Context, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::data_dir;

const FORMAT: &str = "1:";
const NEW_KEY: &str = "(umask 077; openssl rand -hex 32 > FILE)";

pub struct MasterKey {
    cipher: RandomizedNonceKey,
    for_digests: [u8; 32],
    pub cluster_seed: [u8; 32],
}

impl MasterKey {
    /// A missing file is made only if `may_create`.
    pub fn open(file: &Path, may_create: bool) -> anyhow::Result<Self> {
        let shown = file.display();
        ensure!(
            may_create || file.exists(),
            "the master key {shown} is missing, and secrets cannot be read without it; restore the file, or for a \
             new host of a cluster, copy it from another. To start a single host anew, and \
             set every secret again, write another key: {NEW_KEY}"
        );
        let text = data_dir::read_or_create(file, || hex::encode(rand::random::<[u8; 32]>()));
        let key = hex::decode(text.with_context(|| format!("cannot use the master key {shown}"))?).ok();
        let key = key.filter(|key| key.len() == 32);
        Self::new(
            &key.with_context(|| format!("{shown} does not hold a master key, which is 64 hex digits: {NEW_KEY}"))?,
        )
    }

    fn new(key: &[u8]) -> anyhow::Result<Self> {
        let cipher = RandomizedNonceKey::new(&AES_256_GCM, &blake3::derive_key("hearth sealing 1", key))?;
        Ok(Self {
            cipher,
            for_digests: blake3::derive_key("hearth digests 1", key),
            cluster_seed: blake3::derive_key("hearth cluster 1", key),
        })
    }

    /// It tells nothing of `bytes` to one who lacks the key, however few they are.
    pub fn digest(&self, bytes: &[u8]) -> String {
        blake3::keyed_hash(&self.for_digests, bytes).to_hex()[..32].into()
    }

    /// It opens only with the same `context`.
    pub fn seal(&self, text: &str, context: &[&str]) -> anyhow::Result<String> {
        let mut bytes = text.as_bytes().to_vec();
        let nonce = self.cipher.seal_in_place_append_tag(Aad::from(context.join("\0")), &mut bytes)?;
        Ok(format!("{FORMAT}{}", BASE64_STANDARD.encode([nonce.as_ref(), &bytes[..]].concat())))
    }

    pub fn unseal(&self, sealed: &str, context: &[&str]) -> Option<String> {
        let mut bytes = BASE64_STANDARD.decode(sealed.strip_prefix(FORMAT)?).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let text = self.cipher.open_in_place(Nonce::from(&*nonce), Aad::from(context.join("\0")), rest).ok()?;
        String::from_utf8(text.to_vec()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_sealed_opens_only_under_its_key_and_in_its_place() {
        let [key, other] = [[1; 32], [2; 32]].map(|key| MasterKey::new(&key).unwrap());
        let sealed = key.seal("value", &["org", "name"]).unwrap();
        assert_ne!(sealed, key.seal("value", &["org", "name"]).unwrap());
        assert_eq!(key.unseal(&sealed, &["org", "name"]).unwrap(), "value");
        assert_eq!((key.unseal(&sealed, &["other", "name"]), other.unseal(&sealed, &["org", "name"])), (None, None));
        // Users' databases hold this format.
        assert_eq!(key.unseal("1:TzZO4VHAM0JGQ3Cs51rsiuZY7PZPnf8pL30MXgOZJIb7", &["org", "name"]).unwrap(), "value");
    }
}
