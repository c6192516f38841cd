//! One read-only layer of a sandbox's root, made from an archive.

use std::fs;
use std::path::Path;

use crate::archive::{
    Bounds, Content, Error, Stamp, {self},
};
use crate::disk_image;

/// Where a layer has a function's code.
pub const CODE: &str = "app";

/// Makes the folder `layer`. With `image`, it holds the layer as a disk image of that name; code also stays unpacked.
pub fn make(archive: &Path, layer: &Path, content: Content, bounds: Bounds, image: Option<&str>) -> Result<(), Error> {
    let top = Path::new(if let Content::Code { .. } = content { CODE } else { "" });
    fs::create_dir(layer)?;
    let tree = if image.is_some() { layer.join("tree") } else { layer.into() };
    fs::create_dir_all(&tree)?;
    if let Content::Root = content {
        fs::remove_dir(&tree)?;
    }
    let stamps = archive::unpack(archive, &tree.join(top), content, bounds)?;
    let Some(image) = image else { return Ok(()) };
    let stamp_of = |path: &Path| path.strip_prefix(top).ok().and_then(|path| stamps.get(path).copied());
    let above_the_code = Stamp { owner: (0, 0), mode: 0o755, seconds: 0 };
    disk_image::write(&tree, |path| stamp_of(path).unwrap_or(above_the_code), &layer.join(image))?;
    if let Content::Code { .. } = content {
        fs::rename(tree.join(CODE), layer.join(CODE))?;
    }
    Ok(fs::remove_dir_all(tree)?)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tar::EntryType;

    use super::*;

    #[test]
    fn an_archive_always_makes_the_same_image_and_that_is_a_sound_filesystem() {
        let folder = tempfile::TempDir::new().unwrap();
        let [tar, layer, out] = ["tar", "layer", "out"].map(|name| folder.path().join(name));
        let mut builder = tar::Builder::new(fs::File::create(&tar).unwrap());
        let mut add = |path: &str, kind, text: &str| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(0o640);
            header.set_uid(7);
            header.set_gid(8);
            header.set_mtime(1_000_000);
            header.set_size(if kind == EntryType::Regular { text.len() as u64 } else { 0 });
            match kind {
                EntryType::Regular => builder.append_data(&mut header, path, text.as_bytes()).unwrap(),
                _ => builder.append_link(&mut header, path, text).unwrap(),
            }
        };
        // Enough for several blocks of entries, and some that sort before the dot.
        let files: Vec<_> =
            (0..400).map(|count| (format!("a/{}{count}", ["-", "name"][count % 2]), "x".repeat(count * 32))).collect();
        files.iter().for_each(|(path, text)| add(path, EntryType::Regular, text));
        add("hard", EntryType::Link, "a/name1");
        add("soft", EntryType::Symlink, "a/name3");
        builder.into_inner().unwrap();

        make(&tar, &layer, Content::Root, Bounds { bytes: 1 << 30, entries: 1000 }, Some("image")).unwrap();
        let mut check = Command::new("fsck.erofs");
        check.arg(format!("--extract={}", out.display())).arg(layer.join("image"));
        crate::tool::run(check, |_| {}).unwrap();
        for (path, text) in files.iter().chain(&[("hard".into(), "x".repeat(32)), ("soft".into(), "x".repeat(96))]) {
            assert_eq!(&fs::read_to_string(out.join(path)).unwrap(), text, "{path}");
        }
        // Stored snapshots of microVMs depend on these bytes. They must never change.
        let digest = blake3::hash(&fs::read(layer.join("image")).unwrap()).to_hex();
        assert_eq!(&digest[..32], "dbe1025b041802fe5bc64316a9ba3722");
    }
}
