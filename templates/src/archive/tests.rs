use std::io::Write;

use tempfile::TempDir;

use super::*;

const BOUNDS: Bounds = Bounds { bytes: 1000, entries: 10 };

/// Each entry is its kind, its path, and its content or target. Names go in raw, as `tar::Builder` refuses bad ones.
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

#[test]
fn files_links_and_times_arrive_from_a_tar_and_a_tar_gz() {
    let plain = tar(&[
        (EntryType::Directory, "./", ""),
        (EntryType::Regular, "./deep/er/run", "old"),
        (EntryType::Regular, "./deep/er/run", "new"),
        (EntryType::Link, "same", "deep/er/run"),
        (EntryType::Symlink, "deep/up", "../same"),
        (EntryType::Symlink, "python", "/usr/bin/python3"),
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
fn nothing_gets_out_and_no_bound_is_passed() {
    use EntryType::*;
    let outside = TempDir::new().unwrap();
    let away = outside.path().to_str().unwrap();
    let victim = outside.path().join("victim");
    fs::write(&victim, "intact").unwrap();
    let victim = victim.to_str().unwrap();
    let whole = gzip(&tar(&[(Regular, "a", "text")]));
    let cases = [
        (tar(&[(Regular, "../out", "x")]), "climbs out"),
        (tar(&[(Regular, "a/../../out", "x")]), "climbs out"),
        (tar(&[(Regular, victim, "x")]), "climbs out"),
        (tar(&[(Symlink, "a/up", "../..")]), "climbs out"),
        (tar(&[(Link, "hard", victim)]), "climbs out"),
        (tar(&[(Symlink, "door", away), (Regular, "door/victim", "x")]), "also used as a folder"),
        (tar(&[(Symlink, "door", away), (Directory, "door", "")]), "also used as a folder"),
        (tar(&[(Symlink, "door", away), (Link, "hard", "door/victim")]), "hard link"),
        (tar(&[(Directory, "door", ""), (Symlink, "door", away)]), "both a folder and a file"),
        (tar(&[(Char, "null", "")]), "not a file, a folder or a link"),
        (gzip(&tar(&[(Regular, "big", &"x".repeat(1001))])), "more than 1000 B"),
        (tar(&[(Regular, "a", ""); 11]), "more than 10 files"),
        (tar(&[(Regular, "1/2/3/4/5/6/7/8/9/10/11/12", "")]), "more than 10 files"),
        (gzip(&tar(&[(GNULongName, "././@LongLink", &"x".repeat(2 << 20))])), "longer than 1 MiB"),
        (tar(&[(Regular, "cut", &"x".repeat(900))])[..1000].to_vec(), "not a whole tar"),
        (whole[..whole.len() - 3].to_vec(), "not a whole tar"),
        (tar(&[(Regular, "a", "x"), (Regular, "b", "x")])[..1024].to_vec(), "breaks off after an entry"),
        (b"PK\x03\x04 a zip".to_vec(), "make it with `tar -cz`"),
        (vec![0xee; 2000], "a header that is not a tar's"),
        (Vec::new(), "it is empty"),
    ];
    for (archive, cause) in cases {
        let folder = TempDir::new().unwrap();
        let error = unpack_code(&folder, &archive).unwrap_err().to_string();
        assert!(error.contains(cause), "expected {cause:?} in {error:?}");
        assert!(!folder.path().join("out").exists());
    }
    unpack_code(&TempDir::new().unwrap(), &tar(&[(Symlink, "a", victim), (Regular, "a", "x")])).unwrap();
    assert_eq!(fs::read_to_string(victim).unwrap(), "intact");
}
