//! Tests that a change log is replayed into the files that the guest had.

use hearth_link::changes::{self, Record, Summary, digest};
use hearth_link::disk::{FileAttributes, PAGE, RawPath, batch_head};
use proptest::prelude::*;

use super::*;

const STAMP: FileAttributes = FileAttributes { mode: 0o644, uid: 1, gid: 1, seconds: 2, nanos: 3 };

fn path(text: &str) -> RawPath {
    RawPath::new(text.as_bytes())
}

/// Returns a delta of these records. Each byte of `pages` fills one page of its content.
fn delta(mut records: Vec<Record>, pages: &[u8]) -> Vec<u8> {
    records.push(Record::End);
    let mut bytes = batch_head(changes::MAGIC, &records).unwrap();
    bytes.extend(pages.iter().flat_map(|&byte| [byte; PAGE]));
    bytes
}

/// Returns a delta that writes the file `id` under `name`, with one page for each byte of `pages`.
fn new_file(id: FileId, name: &str, pages: &[u8]) -> Vec<u8> {
    let bytes = pages.len() * PAGE;
    let heading = Record::File { file: id, stamp: STAMP, bytes: bytes as u64 };
    delta(vec![heading, Record::Data { offset: 0, bytes }, Record::Name { path: path(name), file: id }], pages)
}

fn resize(id: FileId, pages: usize) -> Record {
    Record::File { file: id, stamp: STAMP, bytes: (pages * PAGE) as u64 }
}

fn read(log: &[u8]) -> io::Result<SavedFiles> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, log).unwrap();
    SavedFiles::read(file.path())
}

/// Replays the deltas, writes the result as an archive, and reads that back.
fn replay(deltas: &[Vec<u8>]) -> SavedFiles {
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("archive");
    read(&deltas.concat()).unwrap().write_archive(&archive).unwrap();
    SavedFiles::read(&archive).unwrap()
}

fn paths(saved: &SavedFiles) -> Vec<&str> {
    saved.entries.keys().map(|path| path.to_str().unwrap()).collect()
}

fn id_of(saved: &SavedFiles, name: &str) -> FileId {
    let Entry::File(id) = saved.entries[Path::new(name)] else { panic!("{name} is not a file") };
    id
}

/// Returns the first byte of each page of a file.
fn pages_of(saved: &SavedFiles, name: &str) -> Vec<u8> {
    let content = &saved.files[&id_of(saved, name)];
    let first_byte = |number| {
        let mut byte = [0];
        if let Some(&offset) = content.pages.get(&number) {
            saved.source.read_exact_at(&mut byte, offset).unwrap();
        }
        byte[0]
    };
    (0..content.bytes.div_ceil(PAGE as u64)).map(first_byte).collect()
}

#[test]
fn a_later_page_replaces_only_that_page() {
    let change = delta(vec![resize(1, 3), Record::Data { offset: PAGE as u64, bytes: PAGE }], &[9]);
    assert_eq!(pages_of(&replay(&[new_file(1, "a", &[1, 2, 3]), change]), "a"), [1, 9, 3]);
}

#[test]
fn a_file_that_shrinks_and_grows_again_has_zeros_there() {
    let saved = replay(&[new_file(1, "a", &[1, 2]), delta(vec![resize(1, 1)], &[]), delta(vec![resize(1, 2)], &[])]);
    assert_eq!(pages_of(&saved, "a"), [1, 0]);
}

#[test]
fn a_renamed_file_keeps_its_content() {
    let rename = delta(vec![Record::Forget { path: path("a") }, Record::Name { path: path("b"), file: 1 }], &[]);
    assert_eq!(pages_of(&replay(&[new_file(1, "a", &[7]), rename]), "b"), [7]);
}

#[test]
fn two_names_of_one_file_become_hard_links() {
    let saved = replay(&[new_file(1, "a", &[7]), delta(vec![Record::Name { path: path("b"), file: 1 }], &[])]);
    assert_eq!(id_of(&saved, "a"), id_of(&saved, "b"));
}

#[test]
fn forgetting_a_folder_spares_a_neighbour_with_a_longer_name() {
    let forget = delta(vec![Record::Forget { path: path("a") }], &[]);
    assert_eq!(paths(&replay(&[new_file(1, "a/x", &[1]), new_file(2, "a.b", &[2]), forget])), ["a.b"]);
}

#[test]
fn nothing_from_before_a_whole_delta_is_left() {
    let saved = replay(&[new_file(1, "a", &[1]), delta(vec![Record::Reset], &[]), new_file(1, "b", &[2])]);
    assert_eq!(paths(&saved), ["b"]);
}

#[test]
fn a_log_that_ends_within_a_delta_is_refused() {
    assert!(read(&batch_head(changes::MAGIC, &[Record::Reset]).unwrap()).is_err());
}

#[test]
fn a_replaced_database_takes_its_write_ahead_log_with_it() {
    let mut saved = replay(&[new_file(1, "app/db", &[1]), new_file(2, "app/db-wal", &[2])]);
    let written = saved.prepare_merge();
    let old = [Summary::File(digest(&[1; PAGE][..]).unwrap()), Summary::Missing];
    let conflicts = saved.merge_code(&written, &old, &[Summary::File(0), Summary::Missing]).unwrap();
    assert_eq!((conflicts, paths(&saved)), (vec!["app/db".into()], vec![]));
}

#[test]
fn an_upgrade_drops_pythons_bytecode_only_in_the_code_folder() {
    let mut saved = replay(&[new_file(1, "app/__pycache__/a.pyc", &[1]), new_file(2, "home/__pycache__/a.pyc", &[1])]);
    saved.prepare_merge();
    assert_eq!(paths(&saved), ["home/__pycache__/a.pyc"]);
}

proptest! {
    #[test]
    fn no_sizes_or_offsets_cause_a_panic(
        bytes in prop_oneof![0..20_000u64, Just(u64::MAX)],
        offset in prop_oneof![0..3u64, Just(u64::MAX / PAGE as u64)],
        count in prop_oneof![0..20_000usize, Just(usize::MAX)],
    ) {
        let records = vec![
            Record::File { file: 1, stamp: STAMP, bytes },
            Record::Data { offset: offset * PAGE as u64, bytes: count },
            Record::Name { path: path("a"), file: 1 },
        ];
        if let Ok(saved) = read(&delta(records, &[1, 2])) {
            let folder = tempfile::tempdir().unwrap();
            prop_assert!(saved.write_archive(&folder.path().join("archive")).is_ok());
        }
    }
}

#[test]
fn a_path_that_no_sandbox_can_have_is_refused() {
    assert!(read(&new_file(1, &"a".repeat(4096), b"x")).is_ok());
    assert!(read(&new_file(1, &"a".repeat(4097), b"x")).is_err());
}

#[test]
fn a_database_whose_changes_are_all_in_its_log_outlives_its_removal_from_the_code() {
    let mut saved = replay(&[new_file(1, "app/db", b"x"), new_file(2, "app/db-wal", b"y")]);
    let deployed = Summary::File(digest(&[b'x'; PAGE][..]).unwrap());
    let changed = saved.prepare_merge();
    saved.merge_code(&changed, &[deployed, Summary::Missing], &[Summary::Missing; 2]).unwrap();
    assert_eq!(paths(&saved), ["app/db", "app/db-wal"]);
}
