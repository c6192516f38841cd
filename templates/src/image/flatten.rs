//! Joins the layers of an image into one tar of its root filesystem.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::digest::{HashingReader, mismatch};
use super::platform::{elf_architecture, wrong_platform};
use super::tree::Tree;
use crate::archive::ROOT_BOUNDS;

/// Enough zeros to complete a tar's last block, and to mark the tar's end.
const END_PADDING_BYTES: u64 = 2048;

/// Joins `layers`, lowest first, into a tar in `scratch`, and returns that tar's path.
///
/// Each layer is the path of a tar, compressed or not, with the digest of the uncompressed tar if that is known. One
/// layer with no digest is a plain root filesystem.
pub fn flatten(layers: &[(PathBuf, Option<String>)], scratch: &Path, architecture: &str) -> io::Result<PathBuf> {
    flatten_within(layers, scratch, architecture, u64::MAX)
}

/// Does the same as [`flatten`], but fails once the uncompressed layers have `max_bytes` together.
pub(super) fn flatten_within(
    layers: &[(PathBuf, Option<String>)],
    scratch: &Path,
    architecture: &str,
    max_bytes: u64,
) -> io::Result<PathBuf> {
    let mut tree = Tree::new(scratch)?;
    let mut bytes_left = max_bytes;
    for (index, (file, digest)) in layers.iter().enumerate() {
        let mut layer = open_decompressed(file)?.take(bytes_left);
        let outcome = apply_layer(&mut tree, index, &mut layer, digest.as_deref());
        bytes_left = layer.limit();
        if bytes_left == 0 {
            return Err(super::too_large(max_bytes));
        }
        outcome?;
    }

    let is_plain_filesystem = matches!(layers, [(_, None)]);
    if is_plain_filesystem && looks_like_saved_image(&tree) {
        return Err(io::Error::other("it is a saved image, and not a root filesystem; use `archive`"));
    }
    check_architecture(&tree, architecture)?;

    let root = scratch.join("root.tar");
    tree.write_tar(&root)?;
    Ok(root)
}

/// Adds the entries of an uncompressed layer to `tree`, and checks the layer against `digest` if there is one.
fn apply_layer(tree: &mut Tree, index: usize, layer: impl Read, digest: Option<&str>) -> io::Result<()> {
    let unreadable =
        |_| io::Error::other("it holds something that is not a whole tar, plain or packed with gzip, xz or zstd");
    let mut source = HashingReader::new(layer.take(ROOT_BOUNDS.bytes));

    // Some tools leave the last entry unpadded. Padding is safe to add if a digest will show whether all is there.
    let padding = io::repeat(0).take(if digest.is_some() { END_PADDING_BYTES } else { 0 });
    for entry in tar::Archive::new(source.by_ref().chain(padding)).entries()? {
        tree.add(&mut entry.map_err(unreadable)?, index)?;
    }

    // The digest also covers whatever follows the last entry.
    io::copy(&mut source, &mut io::sink()).map_err(unreadable)?;
    match digest {
        Some(expected) if source.into_digest() != expected => Err(mismatch(expected)),
        _ => Ok(()),
    }
}

/// Opens a file that is plain, or compressed with gzip, zstd or xz.
fn open_decompressed(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    let allow_multiple_streams = true;
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(file, allow_multiple_streams)),
        _ => Box::new(file),
    })
}

fn looks_like_saved_image(tree: &Tree) -> bool {
    tree.has("oci-layout") || (tree.has("manifest.json") && tree.has("repositories"))
}

/// Checks the architecture of `/bin/sh`. A plain filesystem states its architecture nowhere else, and an image may
/// state it wrongly.
fn check_architecture(tree: &Tree, wanted: &str) -> io::Result<()> {
    let Some(header) = tree.read_start("bin/sh")? else { return Ok(()) };
    match elf_architecture(&header) {
        Some(found) if found != wanted => Err(wrong_platform(&format!("linux/{found}"), wanted)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use tar::EntryType;

    use super::*;
    use crate::tar_header::HeaderFields;

    /// Writes a layer from entries with spaces between them. An entry is `folder/`, `file=text`, `symlink->target` or
    /// `hard_link=>target`.
    fn write_layer(file: &Path, entries: &str) {
        let mut tar = tar::Builder::new(File::create(file).unwrap());
        for entry in entries.split(' ') {
            let kinds = [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
            let (sign, kind) =
                kinds.into_iter().find(|(sign, _)| entry.contains(sign)).unwrap_or((" ", EntryType::Directory));
            let (path, text) = entry.split_once(sign).unwrap_or((entry, ""));
            let content = if kind == EntryType::Regular { text } else { "" };

            let mut header = HeaderFields { mode: 0o755, ..HeaderFields::default() }.header(kind, content.len() as u64);
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(if content.is_empty() { text } else { "" }).unwrap();
            header.set_cksum();
            tar.append(&header, content.as_bytes()).unwrap();
        }
        tar.finish().unwrap();
    }

    /// Joins layers, and describes each entry of the result as `path:content` or `path:target`.
    fn joined(layers: &[&str]) -> io::Result<String> {
        let scratch = tempfile::TempDir::new().unwrap();
        let mut files = Vec::new();
        for (index, entries) in layers.iter().enumerate() {
            let file = scratch.path().join(index.to_string());
            write_layer(&file, entries);
            files.push((file, None));
        }

        let root = flatten(&files, scratch.path(), "amd64")?;
        let mut descriptions = Vec::new();
        for entry in tar::Archive::new(File::open(root)?).entries()? {
            let mut entry = entry?;
            let content = io::read_to_string(&mut entry)?;
            let target = entry.link_name()?.unwrap_or_default();
            descriptions.push(format!("{}:{}{content}", entry.path()?.display(), target.display()));
        }
        Ok(descriptions.join(" "))
    }

    fn error_for(layer: &str) -> String {
        joined(&[layer]).unwrap_err().to_string()
    }

    #[test]
    fn later_layers_replace_remove_and_hide_what_earlier_ones_have() {
        let lower = "a/ a/x=1 a/y=2 b/ b/x=3 c/ c/x=4 d=5 e=6 f=>e g=>e";
        assert_eq!(
            joined(&[lower, "a/.wh.x= b/new=7 b/.wh..wh..opq= c=8 d/x=9 e=0"]).unwrap(),
            "a: a/y:2 b: b/new:7 c:8 d/x:9 e:0 f:6 g:f"
        );
    }

    #[test]
    fn links_are_resolved_inside_the_root() {
        let root = joined(&["up->../../.. abs->/tmp lib->usr/lib", "up/a=1 abs/b=2 /lib/c=3 up/.wh.up="]).unwrap();
        assert_eq!(root, "a:1 abs:/tmp lib:usr/lib tmp/b:2 usr/lib/c:3");
    }

    #[test]
    fn a_path_that_climbs_out_is_refused() {
        assert!(error_for("../a=1").contains("climbs out"));
    }

    #[test]
    fn a_hard_link_cannot_reach_a_file_of_the_host() {
        assert!(error_for("a=>/etc/passwd").contains("hard link to something"));
    }

    #[test]
    fn a_loop_of_links_is_refused() {
        assert!(error_for("a->b b->a a/x=1").contains("loop of links"));
    }

    #[test]
    fn a_shell_for_another_architecture_is_refused() {
        assert!(error_for("bin/sh=\x7fELF..............(\0").contains("it is for linux/arm,"));
    }
}
