//! Encodes and decodes packs, which are the blobs that hold pages.
//!
//! A pack is an index followed by its pages. The pages are compressed in blocks, so that a reader can get one page
//! without decompressing the whole pack. A page's position in the pack is its *slot*. The index has this layout, with
//! big-endian numbers:
//!
//! | Bytes | Holds |
//! |---|---|
//! | 8 | `HRTHPACK` |
//! | 4 | The format |
//! | 4 | The number of pages |
//! | 32 for each page | The page's BLAKE3 hash |
//! | 4 for each block | The block's compressed length |

use std::io;

use serde::{Deserialize, Serialize};

use crate::{Error, FORMAT, PAGE, hex_digest};

const MAGIC: &[u8; 8] = b"HRTHPACK";
/// The length of the magic, the format and the number of pages together.
const HEADER_BYTES: usize = 16;
const PAGES_PER_BLOCK: usize = 64;
const BLOCK_BYTES: usize = PAGES_PER_BLOCK * PAGE;
const COMPRESSION_LEVEL: i32 = 1;
pub(crate) const MAX_PAGES: usize = 4096;
/// The largest pack that is read. This is generous, as zstd adds only a little to data that it cannot compress.
pub(crate) const MAX_BYTES: u64 = 2 * (MAX_PAGES * PAGE) as u64;

pub(crate) type PageHash = [u8; 32];
/// The compressed length of a block, as a big-endian `u32`.
type BlockLength = [u8; 4];

/// A manifest's entry for one pack. The field names are part of the stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PackRef {
    pub key: String,
    /// The number of pages in the pack.
    pub pages: u32,
    /// The BLAKE3 hash of the pack's index, in hex. The index in turn holds the hash of each page.
    pub index_digest: String,
}

/// The index of a pack, verified against its digest.
pub(crate) struct Index<'a> {
    /// The hash of the page in each slot.
    pub hashes: &'a [PageHash],
    block_lengths: &'a [BlockLength],
}

pub(crate) fn hash_page(page: &[u8]) -> PageHash {
    blake3::hash(page).into()
}

/// Returns the length in bytes of the index of a pack with this many pages.
pub(crate) fn index_length(page_count: usize) -> usize {
    let block_count = page_count.div_ceil(PAGES_PER_BLOCK);
    HEADER_BYTES + page_count * size_of::<PageHash>() + block_count * size_of::<BlockLength>()
}

/// Builds a pack from whole pages and their hashes. Returns the entry for the manifest, and the bytes to store.
pub(crate) fn encode(key: String, hashes: &[PageHash], pages: &[u8]) -> io::Result<(PackRef, Vec<u8>)> {
    let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
    let mut blocks = Vec::new();
    for block in pages.chunks(BLOCK_BYTES) {
        blocks.push(compressor.compress(block)?);
    }

    let page_count = hashes.len() as u32;
    let mut bytes = Vec::with_capacity(index_length(hashes.len()));
    bytes.extend_from_slice(MAGIC);
    bytes.extend_from_slice(&FORMAT.to_be_bytes());
    bytes.extend_from_slice(&page_count.to_be_bytes());
    bytes.extend_from_slice(hashes.as_flattened());
    for block in &blocks {
        bytes.extend_from_slice(&(block.len() as u32).to_be_bytes());
    }
    let index_digest = hex_digest(&bytes);

    for block in &blocks {
        bytes.extend_from_slice(block);
    }
    Ok((PackRef { key, pages: page_count, index_digest }, bytes))
}

/// Reads and verifies the index at the start of `bytes`. The rest of the pack need not be present.
pub(crate) fn decode_index<'a>(pack: &PackRef, bytes: &'a [u8]) -> Result<Index<'a>, Error> {
    let page_count = pack.pages as usize;
    let Some(index) = bytes.get(..index_length(page_count)) else {
        return Err(Error::damaged(&pack.key, "it is cut short"));
    };
    if hex_digest(index) != pack.index_digest {
        return Err(Error::damaged(&pack.key, "its index does not match its hash"));
    }

    let (hashes, block_lengths) = index[HEADER_BYTES..].split_at(page_count * size_of::<PageHash>());
    Ok(Index { hashes: hashes.as_chunks().0, block_lengths: block_lengths.as_chunks().0 })
}

/// Returns all pages of a pack, in slot order. The slots that `is_used` marks are verified against their hashes. The
/// other slots may hold anything, so damage to them is not an error.
pub(crate) fn decode(pack: &PackRef, bytes: &[u8], is_used: &[bool]) -> Result<Vec<u8>, Error> {
    let index = decode_index(pack, bytes)?;
    let blocks = &bytes[index_length(index.hashes.len())..];
    let pages = decompress_used_blocks(pack, &index, blocks, is_used)?;

    for (slot, page) in pages.chunks(PAGE).enumerate() {
        if is_used[slot] && hash_page(page) != index.hashes[slot] {
            return Err(Error::damaged(&pack.key, "a page does not match its hash"));
        }
    }
    Ok(pages)
}

/// Decompresses each block that holds a used page. The pages of the other blocks are left as zeros.
fn decompress_used_blocks(
    pack: &PackRef,
    index: &Index,
    mut blocks: &[u8],
    is_used: &[bool],
) -> Result<Vec<u8>, Error> {
    let mut pages = vec![0; index.hashes.len() * PAGE];
    let mut decompressor = zstd::bulk::Decompressor::new()?;

    let outputs = pages.chunks_mut(BLOCK_BYTES).zip(is_used.chunks(PAGES_PER_BLOCK));
    for (number, (output, used_in_block)) in outputs.enumerate() {
        // A pack that is cut short gives a short block here, which is an error only if the block is used.
        let length = u32::from_be_bytes(index.block_lengths[number]) as usize;
        let (compressed, rest) = blocks.split_at(length.min(blocks.len()));
        blocks = rest;

        if used_in_block.contains(&true) && decompressor.decompress_to_buffer(compressed, output).is_err() {
            return Err(Error::damaged(&pack.key, "a block is cut short, or cannot be unpacked"));
        }
    }
    Ok(pages)
}
