//! Checks how logs are written, bounded and read.

use std::fs::{self, OpenOptions};
use std::io::Write;

use std::sync::Arc;

use hearth_pool::Channel;

use super::log::MAX_BUFFERED_BYTES;
use super::segments::SEGMENT_BYTES;
use super::*;

fn open(folder: &tempfile::TempDir) -> Arc<Log> {
    Arc::new(Log::open(folder.path().into()))
}

fn texts(page: &Page) -> Vec<&str> {
    page.items.iter().map(|entry| entry.text.trim_end()).collect()
}

#[test]
fn a_line_that_is_not_utf8_keeps_its_bytes_in_base64() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = open(&folder);
    log.write(1, "sb", Stream::Stdout, &[b"\xff\n"]);
    assert_eq!(log.read(Position::Newest, 1, |_| true).unwrap().items[0].base64.as_deref(), Some("/wo="));
}

#[test]
fn a_cursor_goes_on_after_a_crash_has_cut_a_line_short() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = open(&folder);
    log.write(1, "sb", Stream::Stdout, &[b"one\n", b"two\n", b"\xff\n"]);
    let first = log.read(Position::After(0), 2, |_| true).unwrap();
    assert_eq!(texts(&first), ["one", "two"]);

    OpenOptions::new().append(true).open(folder.path().join("0")).unwrap().write_all(b"{\"ti").unwrap();
    let log = open(&folder);
    log.write(2, "sb", Stream::Stderr, &[b"four\n"]);
    assert_eq!(
        texts(&log.read(Position::After(first.next.parse().unwrap()), 10, |_| true).unwrap()),
        ["\u{fffd}", "four"]
    );
}

#[test]
fn a_write_does_not_wait_for_the_disk() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = open(&folder);
    let stalled_disk = log.segments.lock();
    log.write(1, "sb", Stream::Hearth, &[b"one\n"]);
    drop(stalled_disk);
    assert_eq!(texts(&log.read(Position::Newest, 10, |_| true).unwrap()), ["one"]);
}

#[test]
fn entries_beyond_the_buffer_are_dropped_and_counted() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = open(&folder);
    let stalled_disk = log.segments.lock();
    for _ in 0..5 {
        log.write(1, "sb", Stream::Hearth, &[&vec![b'x'; MAX_BUFFERED_BYTES / 4]]);
    }
    drop(stalled_disk);
    let newest = log.read(Position::Newest, 1, |_| true).unwrap();
    assert_eq!(texts(&newest), ["2 entries were dropped here: the server's disk did not keep up"]);
}

#[tokio::test]
async fn a_line_reaches_its_file_without_being_read() {
    let folder = tempfile::TempDir::new().unwrap();
    open(&folder).write(1, "sb", Stream::Hearth, &[b"one\n"]);
    flush_all().await;
    assert!(fs::read_to_string(folder.path().join("0")).unwrap().contains("one"));
}

#[tokio::test]
async fn one_orgs_reads_leave_a_thread_for_another_orgs() {
    let folder = tempfile::TempDir::new().unwrap();
    let reader = LogReader::new();
    let _busy = Vec::from_iter(std::iter::from_fn(|| reader.threads.try_acquire("busy")));
    assert!(reader.read("other", open(&folder), Position::Newest, 1, |_| true).await.is_ok());
}

#[test]
fn a_flood_keeps_two_segments_and_the_newest_lines_in_order() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = open(&folder);
    for number in 0..2000 {
        log.sink(1).append("sb", Channel::Stdout, 0, &[format!("{number:<10000}\n").as_bytes()]);
    }
    let on_disk: u64 = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
    assert!((SEGMENT_BYTES..=2 * SEGMENT_BYTES).contains(&on_disk), "{on_disk}");
    let mut seen = Vec::new();
    let mut cursor = 0;
    while let page = log.read(Position::After(cursor), 77, |_| true).unwrap()
        && !page.items.is_empty()
    {
        seen.extend(texts(&page).iter().map(|text| text.parse::<usize>().unwrap()));
        cursor = page.next.parse().unwrap();
    }
    assert_eq!(seen, (seen[0]..2000).collect::<Vec<_>>());
}

#[test]
fn paging_back_returns_each_wanted_entry_once() {
    let folder = tempfile::TempDir::new().unwrap();
    let log = open(&folder);
    log.write(1, "sb", Stream::Stdout, &[b"a1\n", b"b\n", b"a2\n", b"b\n", b"a3\n"]);
    let is_wanted = |entry: &Entry| entry.text.starts_with('a');

    let newest = log.read(Position::Newest, 2, is_wanted).unwrap();
    let cursor = newest.previous.as_ref().unwrap().parse().unwrap();
    let older = log.read(Position::Before(cursor), 2, is_wanted).unwrap();

    assert_eq!([texts(&older), texts(&newest)].concat(), ["a1", "a2", "a3"]);
    assert_eq!(older.previous, None);
}
