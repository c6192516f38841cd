//! Turns an archive into one read-only layer of a sandbox's root.

use std::fs;
use std::path::Path;

use crate::archive::{Attributes, Bounds, Content, Error};
use crate::{archive, disk_image};

/// The folder of a layer that holds a function's code.
pub const CODE: &str = "app";

/// Creates the folder `layer` from `archive`.
///
/// Without `image`, the folder holds the layer's files. With `image`, it holds them as a disk image of that name, and
/// a function's code also stays unpacked beside the image.
pub fn make(archive: &Path, layer: &Path, content: Content, bounds: Bounds, image: Option<&str>) -> Result<(), Error> {
    let is_code = matches!(content, Content::Code { .. });
    // A function's code goes into a subfolder of the layer, and a root filesystem at its top.
    let prefix = Path::new(if is_code { CODE } else { "" });
    let tree = if image.is_some() { layer.join("tree") } else { layer.into() };

    fs::create_dir(layer)?;
    fs::create_dir_all(&tree)?;
    if !is_code {
        // A root filesystem is unpacked as `tree` itself, and `unpack` must be the one to create its target.
        fs::remove_dir(&tree)?;
    }
    let attributes = archive::unpack(archive, &tree.join(prefix), content, bounds)?;
    let Some(image) = image else { return Ok(()) };

    let attributes_of = |path: &Path| match path.strip_prefix(prefix).ok().and_then(|path| attributes.get(path)) {
        Some(found) => *found,
        // This is the folder above the code, which is the sandbox's `/`.
        None => Attributes::of_implied_folder(Content::Root),
    };
    disk_image::write(&tree, attributes_of, &layer.join(image))?;

    if is_code {
        fs::rename(tree.join(CODE), layer.join(CODE))?;
    }
    Ok(fs::remove_dir_all(tree)?)
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::process::Command;

    use tar::EntryType;
    use tempfile::TempDir;

    use super::*;
    use crate::tar_header::HeaderFields;

    /// Returns paths and contents: enough for several blocks of folder entries, with names that sort before `.`.
    fn sample_files() -> Vec<(String, String)> {
        (0..400).map(|count| (format!("a/{}{count}", ["-", "name"][count % 2]), "x".repeat(count * 32))).collect()
    }

    fn make_sample_image(folder: &TempDir) -> PathBuf {
        let tar = folder.path().join("tar");
        let mut builder = tar::Builder::new(fs::File::create(&tar).unwrap());
        let fields = HeaderFields { mode: 0o640, uid: 7, gid: 8, mtime: 1_000_000 };
        for (path, text) in sample_files() {
            let mut header = fields.header(EntryType::Regular, text.len() as u64);
            builder.append_data(&mut header, path, text.as_bytes()).unwrap();
        }
        builder.append_link(&mut fields.header(EntryType::Link, 0), "hard", "a/name1").unwrap();
        builder.append_link(&mut fields.header(EntryType::Symlink, 0), "soft", "a/name3").unwrap();
        builder.into_inner().unwrap();

        let layer = folder.path().join("layer");
        make(&tar, &layer, Content::Root, Bounds { bytes: 1 << 30, entries: 1000 }, Some("image")).unwrap();
        layer.join("image")
    }

    #[test]
    fn an_image_is_a_sound_filesystem_with_the_archives_files() {
        // The quick tier does not install `fsck.erofs`.
        if std::env::var_os("TEST_QUICK").is_some() {
            return;
        }
        let folder = TempDir::new().unwrap();
        let extracted = folder.path().join("extracted");
        let mut fsck = Command::new("fsck.erofs");
        fsck.arg(format!("--extract={}", extracted.display())).arg(make_sample_image(&folder));
        crate::tool::run(fsck, |_| {}).unwrap();

        let links = [("hard".into(), "x".repeat(32)), ("soft".into(), "x".repeat(96))];
        for (path, text) in sample_files().into_iter().chain(links) {
            assert_eq!(fs::read_to_string(extracted.join(&path)).unwrap(), text, "{path}");
        }
    }

    /// Stored snapshots of microVMs depend on these bytes, so the digest must never change.
    #[test]
    fn an_archive_always_makes_the_same_image() {
        let folder = TempDir::new().unwrap();
        let digest = blake3::hash(&fs::read(make_sample_image(&folder)).unwrap()).to_hex();
        assert_eq!(&digest[..32], "dbe1025b041802fe5bc64316a9ba3722");
    }
}
