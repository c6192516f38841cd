//! Repairs `checkpoint.img`, the saved state of gVisor's kernel, after runsc has written it.
//!
//! `epoll.rs` and `order.rs` say what needs repair, and `wire.rs` reads gVisor's encoding. This module handles the file
//! around the encoded objects, whose layout has changed between runsc releases:
//!
//! | Part | What it holds |
//! |---|---|
//! | Magic | `gVisorSF` |
//! | Metadata | Its length as 8 big-endian bytes, and then that many bytes |
//! | Digest | 32 bytes, which runsc has left out since March 2026 |
//! | Body | The object graphs. Until September 2024 they were cut into chunks, each after a 4-byte length. |

mod epoll;
mod order;
mod wire;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Once;

const MAGIC: &[u8] = b"gVisorSF";
const DIGEST_BYTES: usize = 32;
/// The size from which a file is not repaired. The state of a kernel with a thousand threads is under a tenth of this.
const MAX_FILE_BYTES: u64 = 512 << 20;
/// The size of the chunks in which a chunked body is written back. runsc makes a chunk of nearly every byte, but large
/// chunks restore sooner.
const CHUNK_BYTES: usize = 1 << 20;

/// Repairs the state file in `image`, if it has one. A file that is too large, or whose format is unknown, is left as it
/// is. This call blocks.
pub fn repair(image: &Path) -> io::Result<()> {
    let path = image.join("checkpoint.img");
    if !path.exists() {
        return Ok(());
    }
    let mut file = Vec::new();
    File::open(&path)?.take(MAX_FILE_BYTES).read_to_end(&mut file)?;

    let is_whole = (file.len() as u64) < MAX_FILE_BYTES;
    if is_whole && let Some(repaired) = repair_file(&file) {
        // Truncating a new file would wait for the disk.
        fs::remove_file(&path)?;
        return fs::write(path, repaired);
    }
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        tracing::warn!("this runsc's snapshots have an unknown format, so their epoll state is not repaired")
    });
    Ok(())
}

/// Returns the repaired file in the layout that it came in, or `None` if its format is unknown.
fn repair_file(file: &[u8]) -> Option<Vec<u8>> {
    let body = find_body(file)?;
    let mut repaired = file[..file.len() - body.len()].to_vec();

    if wire::begins_with_graph(body) {
        repaired.extend(epoll::repair(body)?);
    } else {
        let graphs = order::reorder(&epoll::repair(&join_chunks(body)?)?)?;
        for chunk in graphs.chunks(CHUNK_BYTES) {
            repaired.extend((chunk.len() as u32).to_be_bytes());
            repaired.extend_from_slice(chunk);
        }
    }
    Some(repaired)
}

/// Returns what follows the magic, the metadata and any digest.
fn find_body(file: &[u8]) -> Option<&[u8]> {
    let (length, after_length) = file.strip_prefix(MAGIC)?.split_first_chunk()?;
    let metadata_bytes = usize::try_from(u64::from_be_bytes(*length)).ok()?;
    let after_metadata = after_length.get(metadata_bytes..)?;

    let has_digest = !wire::begins_with_graph(after_metadata);
    if has_digest { after_metadata.get(DIGEST_BYTES..) } else { Some(after_metadata) }
}

/// Returns the contents of a chunked body, without the lengths.
fn join_chunks(mut body: &[u8]) -> Option<Vec<u8>> {
    // Most chunks are one byte after a four-byte length.
    let mut joined = Vec::with_capacity(body.len() / 4);
    while !body.is_empty() {
        let (length, after_length) = body.split_first_chunk()?;
        let (chunk, rest) = after_length.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        joined.extend_from_slice(chunk);
        body = rest;
    }
    Some(joined)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The header of a graph of four objects.
    const GRAPH_HEADER: &[u8] = &[0x84, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1];
    const NIL: &[u8] = &[5];
    const TRUE: &[u8] = &[0, 1];

    fn string(text: &str) -> Vec<u8> {
        [&[text.len() as u8], text.as_bytes()].concat()
    }

    fn type_definition(name: &str, fields: [&str; 2]) -> Vec<u8> {
        [vec![17], string(name), vec![2], fields.map(string).concat()].concat()
    }

    /// Encodes an epoll instance that has one live interest, and a second interest that was deleted. The arguments are
    /// the `ready` fields of those three objects.
    fn graph(ready_queue: &[u8], live_is_ready: &[u8], deleted_is_ready: &[u8]) -> Vec<u8> {
        [
            GRAPH_HEADER,
            &type_definition("pkg/sentry/vfs.EpollInstance", ["interest", "ready"]),
            &type_definition("pkg/sentry/vfs.epollInterest", ["epoll", "ready"]),
            &type_definition("pkg/sentry/vfs.epollInterestList", ["head", "tail"]),
            // Object 1 is the instance, and points to object 2.
            &[2, 1, 11, 1, 13, 2, 6, 2, 0],
            ready_queue,
            // Object 2 is the map of live interests, and points to object 3.
            &[2, 2, 10, 1, 1, 8, 6, 3, 0],
            // Objects 3 and 4 are the interests, and point to the instance.
            &[2, 3, 11, 2, 13, 2, 6, 1, 0],
            live_is_ready,
            &[2, 4, 11, 2, 13, 2, 6, 1, 0],
            deleted_is_ready,
        ]
        .concat()
    }

    fn saved_graph() -> Vec<u8> {
        let queue_with_object_3 = [11, 3, 13, 2, 6, 3, 0, 6, 3, 0];
        graph(&queue_with_object_3, TRUE, NIL)
    }

    fn repaired_graph() -> Vec<u8> {
        graph(NIL, NIL, TRUE)
    }

    fn chunked(graph: &[u8], chunk_bytes: usize) -> Vec<u8> {
        let with_length = |chunk: &[u8]| [&(chunk.len() as u32).to_be_bytes(), chunk].concat();
        graph.chunks(chunk_bytes).flat_map(with_length).collect()
    }

    fn file_without_digest(body: &[u8]) -> Vec<u8> {
        [MAGIC, &2u64.to_be_bytes(), b"{}", body].concat()
    }

    fn file_with_digest(body: &[u8]) -> Vec<u8> {
        file_without_digest(&[&[7; DIGEST_BYTES], body].concat())
    }

    #[test]
    fn a_chunked_file_is_repaired_into_large_chunks() {
        let saved = file_with_digest(&chunked(&saved_graph(), 1));
        assert_eq!(repair_file(&saved), Some(file_with_digest(&chunked(&repaired_graph(), CHUNK_BYTES))));
    }

    #[test]
    fn a_file_with_a_digest_is_repaired() {
        assert_eq!(repair_file(&file_with_digest(&saved_graph())), Some(file_with_digest(&repaired_graph())));
    }

    #[test]
    fn a_file_without_a_digest_is_repaired() {
        assert_eq!(repair_file(&file_without_digest(&saved_graph())), Some(file_without_digest(&repaired_graph())));
    }

    #[test]
    fn a_second_repair_changes_nothing() {
        let graph = repaired_graph();
        let chunks = chunked(&graph, CHUNK_BYTES);
        for file in [file_with_digest(&chunks), file_with_digest(&graph), file_without_digest(&graph)] {
            assert_eq!(repair_file(&file).as_ref(), Some(&file));
        }
    }

    #[test]
    fn a_truncated_file_is_left_alone() {
        let file = file_without_digest(&saved_graph());
        for length in 0..file.len() {
            assert_eq!(repair_file(&file[..length]), None, "cut at {length}");
        }
    }

    #[test]
    fn no_changed_byte_causes_a_panic() {
        let file = file_without_digest(&saved_graph());
        for at in 0..file.len() {
            let mut damaged = file.clone();
            for byte in 0..=255 {
                damaged[at] = byte;
                repair_file(&damaged);
            }
        }
    }

    #[test]
    fn deep_nesting_cannot_exhaust_the_stack() {
        let nested_structs = [11, 1].repeat(1 << 20);
        let graph = [GRAPH_HEADER, &[2, 1], &nested_structs].concat();
        assert_eq!(repair_file(&file_without_digest(&graph)), None);
    }

    #[test]
    fn a_huge_array_of_empty_values_is_not_walked() {
        let length_of_u64_max = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1];
        let graph = [GRAPH_HEADER, &[2, 1, 9], &length_of_u64_max, NIL].concat();
        assert_eq!(repair_file(&file_without_digest(&graph)), None);
    }
}
