//! A pack: an index, then pages compressed in blocks, so that one page can be had without the rest.
//!
//! The index is `HRTHPACK`, the format (4 bytes), the number of pages (4), each page's BLAKE3 hash (32), and each block's
//! compressed length (4). Numbers are big-endian. The manifest holds the hash of the index.

use std::io;

use crate::manifest::PackRef;
use crate::{Error, FORMAT, PAGE};

const MAGIC: &[u8; 8] = b"HRTHPACK";
const HEAD: usize = 16;
const BLOCK_PAGES: usize = 64;
pub(crate) const MAX_PAGES: usize = 4096;
/// Generous: zstd adds only a little to what it cannot compress.
pub(crate) const MAX_BYTES: u64 = 2 * (MAX_PAGES * PAGE) as u64;

pub(crate) type PageHash = [u8; 32];

pub(crate) fn hash(page: &[u8]) -> PageHash {
    blake3::hash(page).into()
}

pub(crate) fn index_length(pages: usize) -> usize {
    HEAD + pages * size_of::<PageHash>() + pages.div_ceil(BLOCK_PAGES) * 4
}

pub(crate) fn encode(key: String, hashes: &[PageHash], pages: &[u8]) -> io::Result<(PackRef, Vec<u8>)> {
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    let blocks = pages.chunks(BLOCK_PAGES * PAGE).map(|block| compressor.compress(block));
    let blocks = blocks.collect::<io::Result<Vec<_>>>()?;
    let count = hashes.len() as u32;
    let mut bytes = [&MAGIC[..], &FORMAT.to_be_bytes(), &count.to_be_bytes(), hashes.as_flattened()].concat();
    bytes.extend(blocks.iter().flat_map(|block| (block.len() as u32).to_be_bytes()));
    let reference = PackRef { key, pages: count, index_digest: blake3::hash(&bytes).to_hex().to_string() };
    blocks.iter().for_each(|block| bytes.extend_from_slice(block));
    Ok((reference, bytes))
}

pub(crate) struct Index<'a> {
    pub hashes: &'a [PageHash],
    block_lengths: &'a [[u8; 4]],
}

/// Reads and checks the index at the start of `bytes`.
pub(crate) fn index<'a>(pack: &PackRef, bytes: &'a [u8]) -> Result<Index<'a>, Error> {
    let pages = pack.pages as usize;
    let index = bytes.get(..index_length(pages)).ok_or_else(|| damaged(pack, "it is cut short"))?;
    if blake3::hash(index).to_hex().as_str() != pack.index_digest {
        return Err(damaged(pack, "its index does not match its hash"));
    }
    let (hashes, block_lengths) = index[HEAD..].split_at(pages * size_of::<PageHash>());
    Ok(Index { hashes: hashes.as_chunks().0, block_lengths: block_lengths.as_chunks().0 })
}

/// The pages of a pack. Those that are used are checked against their hashes, and the others may be anything.
pub(crate) fn decode(pack: &PackRef, bytes: &[u8], is_used: &[bool]) -> Result<Vec<u8>, Error> {
    let index = index(pack, bytes)?;
    let mut rest = &bytes[index_length(index.hashes.len())..];
    let mut pages = vec![0; index.hashes.len() * PAGE];
    let mut decompressor = zstd::bulk::Decompressor::new()?;
    let blocks = pages.chunks_mut(BLOCK_PAGES * PAGE).zip(is_used.chunks(BLOCK_PAGES));
    for (length, (block, is_used)) in index.block_lengths.iter().zip(blocks) {
        let compressed = rest.split_off(..rest.len().min(u32::from_be_bytes(*length) as usize)).unwrap_or_default();
        if is_used.contains(&true) {
            decompressor
                .decompress_to_buffer(compressed, block)
                .map_err(|_| damaged(pack, "a block is cut short, or cannot be unpacked"))?;
        }
    }
    match pages
        .chunks(PAGE)
        .zip(index.hashes)
        .zip(is_used)
        .all(|((page, expected), is_used)| !is_used || hash(page) == *expected)
    {
        true => Ok(pages),
        false => Err(damaged(pack, "a page does not match its hash")),
    }
}

fn damaged(pack: &PackRef, cause: &'static str) -> Error {
    Error::Damaged { key: pack.key.clone(), cause }
}
