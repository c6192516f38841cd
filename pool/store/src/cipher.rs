//! Encrypts the store's blobs, and the large values in the database.
//!
//! An encrypted value is a header followed by *segments*. Each segment is encrypted by itself with AES-256-GCM, so a
//! reader can decrypt the start of a value without fetching the rest. `docs/storage.md` gives the layout.

use std::io;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

const MAGIC: &[u8; 8] = b"HRTHENC1";
const SALT_BYTES: usize = 24;
/// The length of a header without its owner: the magic, the text's length, the salt and the owner's length.
const FIXED_HEADER_BYTES: usize = MAGIC.len() + size_of::<u64>() + SALT_BYTES + 1;
const MAX_HEADER_BYTES: usize = FIXED_HEADER_BYTES + u8::MAX as usize;
const SEGMENT_BYTES: usize = 16 << 10;
const TAG_BYTES: usize = 16;

/// A key that encrypts one owner's data. It does not implement `Debug`, so that no log can show it.
#[derive(Clone)]
pub struct DataKey {
    /// The name that tells a reader which key to use. It is not encrypted.
    owner: String,
    secret: [u8; 32],
}

impl DataKey {
    pub fn new(owner: &str, secret: [u8; 32]) -> Self {
        Self { owner: owner.into(), secret }
    }

    /// Encrypts `text`. It can be decrypted only with the same `context`, so it is useless if it is moved elsewhere.
    pub fn encrypt(&self, text: &[u8], context: &str) -> io::Result<Vec<u8>> {
        let owner_length = u8::try_from(self.owner.len()).map_err(io::Error::other)?;
        let mut value = Vec::with_capacity(Encrypted::stored_length(text.len() as u64) as usize);
        value.extend_from_slice(MAGIC);
        value.extend_from_slice(&(text.len() as u64).to_be_bytes());
        value.extend_from_slice(&rand::random::<[u8; SALT_BYTES]>());
        value.push(owner_length);
        value.extend_from_slice(self.owner.as_bytes());

        let cipher = self.cipher(&value, context)?;
        for (number, segment) in text.chunks(SEGMENT_BYTES).enumerate() {
            let start = value.len();
            value.extend_from_slice(segment);
            let tag = cipher.seal_in_place_separate_tag(nonce(number), Aad::empty(), &mut value[start..]);
            value.extend_from_slice(tag.map_err(io::Error::other)?.as_ref());
        }
        Ok(value)
    }

    /// Returns a keyed hash of `text`, against which nobody can test guesses without the key.
    pub fn digest(&self, text: &str) -> blake3::Hash {
        // The prefix keeps a digest from ever being a value's key, whose input begins with the magic.
        blake3::Hasher::new_keyed(&self.secret).update(b"digest\0").update(text.as_bytes()).finalize()
    }

    /// Returns the cipher of one value. The header's salt gives each value a key of its own, so one data key can
    /// encrypt any number of values without repeating a nonce.
    fn cipher(&self, header: &[u8], context: &str) -> io::Result<LessSafeKey> {
        let key = blake3::Hasher::new_keyed(&self.secret).update(header).update(context.as_bytes()).finalize();
        UnboundKey::new(&AES_256_GCM, key.as_bytes()).map(LessSafeKey::new).map_err(io::Error::other)
    }
}

fn nonce(segment: usize) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[NONCE_LEN - size_of::<u64>()..].copy_from_slice(&(segment as u64).to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// An encrypted value, or the start of one.
pub struct Encrypted {
    pub owner: String,
    text_length: u64,
    header_length: usize,
    bytes: Vec<u8>,
}

/// The text of an [`Encrypted`].
pub struct Decrypted {
    /// A segment that is damaged has become zeros, and a segment that is cut short is left out.
    pub text: Vec<u8>,
    /// Whether the text is authentic, and has all the bytes that were asked for.
    pub is_intact: bool,
}

impl Encrypted {
    /// Reads the header. Returns `bytes` as the error if they are not an encrypted value.
    pub fn parse(bytes: Vec<u8>) -> Result<Self, Vec<u8>> {
        match parse_header(&bytes) {
            Some((owner, text_length)) => {
                Ok(Self { header_length: FIXED_HEADER_BYTES + owner.len(), owner: owner.into(), text_length, bytes })
            }
            None => Err(bytes),
        }
    }

    /// Returns how many stored bytes are enough to decrypt the first `text_length` bytes of any value.
    pub fn stored_length(text_length: u64) -> u64 {
        let segments = text_length.div_ceil(SEGMENT_BYTES as u64);
        MAX_HEADER_BYTES as u64 + segments * (SEGMENT_BYTES + TAG_BYTES) as u64
    }

    /// Returns at most `max_bytes` from the start of the text.
    pub fn decrypt(mut self, key: &DataKey, context: &str, max_bytes: u64) -> io::Result<Decrypted> {
        let wanted = self.text_length.min(max_bytes);
        let cipher = key.cipher(&self.bytes[..self.header_length], context)?;

        // Each segment's text moves to the front of the same buffer. Filling a new one would take longer than decrypting.
        let mut segment_start = self.header_length;
        let mut text_end = 0;
        let mut is_authentic = true;
        while (text_end as u64) < wanted {
            let length = (self.text_length - text_end as u64).min(SEGMENT_BYTES as u64) as usize;
            let segment_end = segment_start + length + TAG_BYTES;
            let Some(segment) = self.bytes.get_mut(segment_start..segment_end) else { break };
            if cipher.open_in_place(nonce(text_end / SEGMENT_BYTES), Aad::empty(), segment).is_err() {
                is_authentic = false;
                segment.fill(0);
            }
            self.bytes.copy_within(segment_start..segment_start + length, text_end);
            segment_start = segment_end;
            text_end += length;
        }

        let mut text = self.bytes;
        text.truncate(text_end.min(wanted as usize));
        Ok(Decrypted { is_intact: is_authentic && text.len() as u64 == wanted, text })
    }
}

/// Returns the owner and the length of the text.
fn parse_header(bytes: &[u8]) -> Option<(&str, u64)> {
    let (text_length, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (owner_length, rest) = rest.get(SALT_BYTES..)?.split_first()?;
    let owner = str::from_utf8(rest.get(..usize::from(*owner_length))?).ok()?;
    if owner.contains(char::is_control) { None } else { Some((owner, u64::from_be_bytes(*text_length))) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn key() -> DataKey {
        DataKey::new("acme", [1; 32])
    }

    fn decrypt(value: &[u8], key: &DataKey, context: &str) -> Decrypted {
        Encrypted::parse(value.into()).unwrap().decrypt(key, context, u64::MAX).unwrap()
    }

    fn three_segments() -> Vec<u8> {
        key().encrypt(&[7; 3 * SEGMENT_BYTES], "here").unwrap()
    }

    proptest! {
        #[test]
        fn any_start_of_a_text_is_read_from_the_start_of_its_value(length in 0..50_000_u32, wanted in 0..60_000_u64) {
            let text: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            let mut value = key().encrypt(&text, "here").unwrap();
            value.truncate(Encrypted::stored_length(wanted) as usize);

            let start = Encrypted::parse(value).unwrap().decrypt(&key(), "here", wanted).unwrap();
            prop_assert!(start.is_intact);
            prop_assert!(start.text == text[..text.len().min(wanted as usize)]);
        }
    }

    /// The bytes were computed outside of Hearth, from the layout in `docs/storage.md`. Never change them.
    #[test]
    fn a_value_of_format_1_opens() {
        let header = b"HRTHENC1\0\0\0\0\0\0\0\x05ssssssssssssssssssssssss\x04acme";
        let segment = b"\x47\x55\x88\xd4\xfe\x87\x80\x2c\xf1\x5e\x41\x4e\x63\x32\x40\x8c\xce\xe4\x41\xa4\xa6";
        assert_eq!(decrypt(&[&header[..], segment].concat(), &key(), "here").text, b"hello");
    }

    #[test]
    fn the_same_text_gives_another_value_each_time() {
        assert!(three_segments()[MAX_HEADER_BYTES..] != three_segments()[MAX_HEADER_BYTES..]);
    }

    #[test]
    fn a_value_opens_only_with_its_key() {
        assert!(!decrypt(&three_segments(), &DataKey::new("acme", [2; 32]), "here").is_intact);
    }

    #[test]
    fn a_value_opens_only_in_its_context() {
        assert!(!decrypt(&three_segments(), &key(), "elsewhere").is_intact);
    }

    #[test]
    fn a_value_that_has_lost_its_last_segment_is_not_intact() {
        let value = three_segments();
        assert!(!decrypt(&value[..value.len() - SEGMENT_BYTES - TAG_BYTES], &key(), "here").is_intact);
    }

    #[test]
    fn segments_cannot_be_reordered() {
        let mut value = three_segments();
        value[FIXED_HEADER_BYTES + "acme".len()..].rotate_left(SEGMENT_BYTES + TAG_BYTES);
        assert!(!decrypt(&value, &key(), "here").is_intact);
    }

    #[test]
    fn damage_spoils_only_its_own_segment() {
        let mut value = three_segments();
        value[SEGMENT_BYTES * 3 / 2] ^= 1;
        let expected = [[7; SEGMENT_BYTES], [0; SEGMENT_BYTES], [7; SEGMENT_BYTES]].concat();
        assert!(decrypt(&value, &key(), "here").text == expected);
    }
}
