//! Tests of unpacking, with ordinary and with hostile archives.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use tar::EntryType;
use tar::EntryType::{Char, Directory, GNULongName, Link, Regular, Symlink};
use tempfile::TempDir;

use super::*;

const BOUNDS: Bounds = Bounds { bytes: 1000, entries: 10 };

/// Builds a tar. Each entry is a kind, a path, and the content or the link's target. The names are written raw, because
/// `tar::Builder` refuses bad ones.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, path, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let is_link = kind.is_symlink() || kind.is_hard_link();
        if is_link {
            header.set_link_name_literal(text).unwrap();
        }
        let content = if is_link { "" } else { text };
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o4700);
        header.set_mtime(1_000_000);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn unpack_code(folder: &TempDir, archive: &[u8]) -> Result<PathBuf, Error> {
    let file = folder.path().join("archive");
    let target = folder.path().join("target");
    fs::write(&file, archive).unwrap();
    unpack(&file, &target, Content::Code { owner: 1000 }, BOUNDS).map(|_| target)
}

#[track_caller]
fn assert_refused(archive: &[u8], cause: &str) {
    let folder = TempDir::new().unwrap();
    let error = unpack_code(&folder, archive).unwrap_err().to_string();
    assert!(error.contains(cause), "expected {cause:?} in {error:?}");
    assert!(!folder.path().join("out").exists());
}

/// A folder outside the target, with a file that no archive may change.
struct Outside {
    folder: TempDir,
    victim: String,
}

impl Outside {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let victim = folder.path().join("victim").to_str().unwrap().to_owned();
        fs::write(&victim, "intact").unwrap();
        Self { folder, victim }
    }

    #[track_caller]
    fn assert_intact(&self) {
        assert_eq!(fs::read_to_string(&self.victim).unwrap(), "intact");
    }
}

#[test]
fn a_tar_and_a_tar_gz_unpack_to_the_same_tree() {
    let plain = tar(&[
        (Directory, "./", ""),
        (Regular, "./deep/er/run", "old"),
        (Regular, "./deep/er/run", "new"),
        (Link, "same", "deep/er/run"),
        (Symlink, "deep/up", "../same"),
        (Symlink, "python", "/usr/bin/python3"),
    ]);
    for archive in [gzip(&plain), plain] {
        let folder = TempDir::new().unwrap();
        let target = unpack_code(&folder, &archive).unwrap();
        assert_eq!(fs::read_to_string(target.join("deep/up")).unwrap(), "new");
        let metadata = fs::metadata(target.join("deep/er/run")).unwrap();
        assert_eq!(metadata.permissions().mode() & 0o7777, 0o755);
        assert_eq!(metadata.modified().unwrap(), SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000));
    }
}

#[test]
fn a_path_or_link_that_climbs_out_is_refused() {
    let outside = Outside::new();
    assert_refused(&tar(&[(Regular, "../out", "x")]), "climbs out");
    assert_refused(&tar(&[(Regular, "a/../../out", "x")]), "climbs out");
    assert_refused(&tar(&[(Regular, &outside.victim, "x")]), "climbs out");
    assert_refused(&tar(&[(Symlink, "a/up", "../..")]), "climbs out");
    assert_refused(&tar(&[(Link, "hard", &outside.victim)]), "climbs out");
    outside.assert_intact();
}

#[test]
fn a_symlink_is_never_used_as_a_folder() {
    let outside = Outside::new();
    let link = (Symlink, "link", outside.folder.path().to_str().unwrap());
    assert_refused(&tar(&[link, (Regular, "link/victim", "x")]), "also used as a folder");
    assert_refused(&tar(&[link, (Directory, "link", "")]), "also used as a folder");
    assert_refused(&tar(&[link, (Link, "hard", "link/victim")]), "hard link");
    assert_refused(&tar(&[(Directory, "link", ""), link]), "both a folder and a file");
    outside.assert_intact();
}

#[test]
fn a_file_replaces_a_symlink_without_writing_through_it() {
    let outside = Outside::new();
    unpack_code(&TempDir::new().unwrap(), &tar(&[(Symlink, "a", &outside.victim), (Regular, "a", "x")])).unwrap();
    outside.assert_intact();
}

#[test]
fn code_cannot_hold_a_device() {
    assert_refused(&tar(&[(Char, "null", "")]), "not a file, a folder or a link");
}

#[test]
fn the_unpacked_size_is_bounded() {
    assert_refused(&gzip(&tar(&[(Regular, "big", &"x".repeat(1001))])), "more than 1000 B");
}

#[test]
fn the_number_of_entries_is_bounded() {
    assert_refused(&tar(&[(Regular, "a", ""); 11]), "more than 10 files");
    assert_refused(&tar(&[(Regular, "1/2/3/4/5/6/7/8/9/10/11/12", "")]), "more than 10 files");
}

#[test]
fn the_size_of_a_header_is_bounded() {
    assert_refused(&gzip(&tar(&[(GNULongName, "././@LongLink", &"x".repeat(2 << 20))])), "longer than 1 MiB");
}

#[test]
fn a_truncated_archive_is_refused() {
    let whole = gzip(&tar(&[(Regular, "a", "text")]));
    assert_refused(&whole[..whole.len() - 3], "not a whole tar");
    assert_refused(&tar(&[(Regular, "cut", &"x".repeat(900))])[..1000], "not a whole tar");
    assert_refused(&tar(&[(Regular, "a", "x"), (Regular, "b", "x")])[..1024], "breaks off after an entry");
    assert_refused(b"", "it is empty");
}

#[test]
fn a_zip_is_refused_with_advice() {
    assert_refused(b"PK\x03\x04 a zip", "make it with `tar -cz`");
}

/// This pins the tar crate's wording, which `Error::from_header_error` matches.
#[test]
fn the_bytes_of_a_bad_header_are_not_quoted() {
    for byte in [0xee, b'x'] {
        let error = unpack_code(&TempDir::new().unwrap(), &[byte; 2000]).unwrap_err();
        assert_eq!(error.to_string(), "the archive is not a whole tar or tar.gz: it has a header that is not a tar's");
    }
}
