//! Mends `checkpoint.img`, the state of gVisor's kernel, as soon as runsc has written it.

mod epoll;
mod wire;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

const MAGIC: &[u8] = b"gVisorSF";
const DIGEST_BYTES: usize = 32;
/// A kernel with a thousand threads has under a tenth of this.
const MAX_BYTES: u64 = 512 << 20;
const PIECE_BYTES: usize = 1 << 20;

/// Returns false, and changes nothing, if the format is another than those known. Blocks.
pub fn mend(image: &Path) -> io::Result<bool> {
    let path = image.join("checkpoint.img");
    let mut file = Vec::new();
    File::open(&path)?.take(MAX_BYTES).read_to_end(&mut file)?;
    match mended(&file).filter(|_| (file.len() as u64) < MAX_BYTES) {
        Some(mended) => fs::write(path, mended).map(|()| true),
        None => Ok(false),
    }
}

fn mended(file: &[u8]) -> Option<Vec<u8>> {
    let (length, rest) = file.strip_prefix(MAGIC)?.split_first_chunk()?;
    let rest = rest.get(usize::try_from(u64::from_be_bytes(*length)).ok()?..)?;
    // The metadata has had no digest since March 2026.
    let body = if wire::begins_with_graph(rest) { rest } else { rest.get(DIGEST_BYTES..)? };
    let mut mended = file[..file.len() - body.len()].to_vec();
    if wire::begins_with_graph(body) {
        mended.extend(epoll::mend(body)?);
        return Some(mended);
    }
    // Until September 2024, nearly every byte was a piece with a length of its own. Large pieces restore sooner.
    for piece in epoll::mend(&join_pieces(body)?)?.chunks(PIECE_BYTES) {
        mended.extend((piece.len() as u32).to_be_bytes());
        mended.extend_from_slice(piece);
    }
    Some(mended)
}

fn join_pieces(mut pieces: &[u8]) -> Option<Vec<u8>> {
    let mut joined = Vec::with_capacity(pieces.len() / 4);
    while !pieces.is_empty() {
        let (length, rest) = pieces.split_first_chunk()?;
        let (piece, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        joined.extend_from_slice(piece);
        pieces = rest;
    }
    Some(joined)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An instance with the interest 3, which is marked ready, and the interest 4, which was deleted.
    fn graph(is_mended: bool) -> Vec<u8> {
        let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let kind = |name: &str, fields: [&str; 2]| [vec![17], text(name), vec![2], fields.map(text).concat()].concat();
        let nil = &[5][..];
        let yes = &[0, 1][..];
        let list = &[11, 3, 13, 2, 6, 3, 0, 6, 3, 0][..];
        let [list, live, deleted] = if is_mended { [nil, nil, yes] } else { [list, yes, nil] };
        [
            &[0x84, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1][..],
            &kind("pkg/sentry/vfs.EpollInstance", ["interest", "ready"]),
            &kind("pkg/sentry/vfs.epollInterest", ["epoll", "ready"]),
            &kind("pkg/sentry/vfs.epollInterestList", ["head", "tail"]),
            &[2, 1, 11, 1, 13, 2, 6, 2, 0],
            list,
            &[2, 2, 10, 1, 1, 8, 6, 3, 0],
            &[2, 3, 11, 2, 13, 2, 6, 1, 0],
            live,
            &[2, 4, 11, 2, 13, 2, 6, 1, 0],
            deleted,
        ]
        .concat()
    }

    fn file(digest_bytes: usize, piece_bytes: Option<usize>, graph: &[u8]) -> Vec<u8> {
        let piece = |piece: &[u8]| [&(piece.len() as u32).to_be_bytes(), piece].concat();
        let body = piece_bytes.map_or(graph.to_vec(), |bytes| graph.chunks(bytes).flat_map(piece).collect());
        [MAGIC, &2u64.to_be_bytes(), b"{}", &vec![7; digest_bytes], &body].concat()
    }

    #[test]
    fn each_generation_of_the_file_is_mended_and_keeps_its_framing() {
        for (digest, pieces) in [(32, Some(1)), (32, None), (0, None)] {
            let expected = file(digest, pieces.map(|_| PIECE_BYTES), &graph(true));
            assert_eq!(mended(&file(digest, pieces, &graph(false))).as_ref(), Some(&expected));
            assert_eq!(mended(&expected).as_ref(), Some(&expected));
        }
    }

    #[test]
    fn a_damaged_file_is_left_alone_and_nothing_in_it_can_exhaust_the_stack_or_the_time() {
        let whole = file(0, None, &graph(false));
        let header = &graph(false)[..10];
        for at in 0..whole.len() {
            assert_eq!(mended(&whole[..at]), None, "cut at {at}");
            for byte in 0..=255 {
                mended(&[&whole[..at], &[byte], &whole[at + 1..]].concat());
            }
        }
        let endless_array_of_nil = [&[2, 1, 9][..], &[0xff; 9], &[1, 5]].concat();
        for objects in [[&[2, 1][..], &[11, 1].repeat(1 << 20)].concat(), endless_array_of_nil] {
            assert_eq!(mended(&file(0, None, &[header, &objects].concat())), None);
        }
    }
}
