//! Tests that streams deliver their bytes, also over sockets that are cut at any point.
//!
//! The clock is paused, so a timeout fires at once when nothing can move: it detects deadlocks, not slowness.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use bytes::BytesMut;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::timeout;

use crate::frame::Frame;
use crate::{Link, Side, Stream};

const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(60);

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { timeout(DEADLOCK_TIMEOUT * 10, work).await.expect("the link is stuck") })
}

/// How many bytes a socket carries in each direction before it is cut.
#[derive(Debug, Clone, Copy)]
struct Cut {
    from_host: u64,
    from_guest: u64,
}

const NEVER_CUT: Cut = Cut { from_host: u64::MAX, from_guest: u64::MAX };

/// Joins the two ends until one direction reaches its cut. Whatever is in flight then is lost.
async fn join_until_cut(host: &Link, guest: &Link, cut: Cut, buffer: usize) {
    let (mut host_socket, host_wire) = duplex(buffer);
    let (mut guest_socket, guest_wire) = duplex(buffer);
    let split = tokio::io::split::<DuplexStream>;
    let (from_host, mut to_host) = split(host_wire);
    let (from_guest, mut to_guest) = split(guest_wire);
    let mut from_host = from_host.take(cut.from_host);
    let mut from_guest = from_guest.take(cut.from_guest);
    let host_received = host.received();
    let guest_received = guest.received();
    let wire = async move {
        tokio::select! {
            biased;
            _ = tokio::io::copy(&mut from_host, &mut to_guest) => {}
            _ = tokio::io::copy(&mut from_guest, &mut to_host) => {}
        }
    };
    let (at_host, at_guest, ()) =
        tokio::join!(host.pump(&mut host_socket, guest_received), guest.pump(&mut guest_socket, host_received), wire);
    assert_eq!(at_host, Ok(()));
    assert_eq!(at_guest, Ok(()));
}

/// Runs `work` over sockets that are cut after each of `cuts`, and then over one that lasts.
fn over_cut_sockets<T>(cuts: &[Cut], buffer: usize, work: impl AsyncFnOnce(&Link, &Link) -> T) -> T {
    let host = Link::new(Side::Host);
    let guest = Link::new(Side::Guest);
    let sockets = async {
        for &cut in cuts.iter().chain([&NEVER_CUT]) {
            join_until_cut(&host, &guest, cut, buffer).await;
        }
    };
    block_on(async {
        tokio::select! {
            biased;
            outcome = work(&host, &guest) => outcome,
            () = sockets => panic!("the last socket ended"),
        }
    })
}

/// Returns bytes in which a lost, repeated or misplaced part would show.
fn pattern(seed: u8, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at ^ (at >> 8) ^ (at >> 16)) as u8 ^ seed).collect()
}

/// Writes `outgoing` in chunks of `chunk_size` while it reads the stream to its end, and returns what it has read.
async fn exchange(stream: Stream, outgoing: Vec<u8>, chunk_size: usize) -> Vec<u8> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut incoming = Vec::new();
    let write = async {
        for chunk in outgoing.chunks(chunk_size) {
            writer.write_all(chunk).await?;
        }
        writer.shutdown().await
    };
    tokio::try_join!(write, reader.read_to_end(&mut incoming)).unwrap();
    incoming
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![0..40usize, 0..20_000usize, 200_000..600_000usize]
}

fn any_cut() -> impl Strategy<Value = Cut> {
    let bytes = || prop_oneof![0..30u64, 0..5_000u64, 0..400_000u64];
    (bytes(), bytes()).prop_map(|(from_host, from_guest)| Cut { from_host, from_guest })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn streams_lose_and_repeat_nothing_wherever_the_socket_is_cut(
        streams in prop::collection::vec((size(), size(), 500..100_000usize), 1..8),
        cuts in prop::collection::vec(any_cut(), 0..40),
        buffer in 500..100_000usize,
    ) {
        over_cut_sockets(&cuts, buffer, async |host, guest| {
            let mut ends = Vec::new();
            for (seed, &(down, up, chunk_size)) in (0..).zip(&streams) {
                let stream = host.open(&[seed]).unwrap();
                ends.push((tokio::spawn(exchange(stream, pattern(seed, down), chunk_size)), pattern(!seed, up)));
            }
            for (seed, &(down, up, chunk_size)) in (0..).zip(&streams) {
                let (stream, purpose) = guest.accept().await.unwrap();
                assert_eq!(purpose, [seed]);
                ends.push((tokio::spawn(exchange(stream, pattern(!seed, up), chunk_size)), pattern(seed, down)));
            }
            for (end, expected) in ends {
                assert!(end.await.unwrap() == expected, "a stream's bytes were changed");
            }
        });
    }
}

#[test]
fn a_stream_that_is_not_read_stops_its_writer_and_no_other() {
    over_cut_sockets(&[], 4096, async |host, guest| {
        let mut stalled = host.open(b"").unwrap();
        let active = host.open(b"").unwrap();
        assert!(timeout(DEADLOCK_TIMEOUT, stalled.write_all(&pattern(0, 300 << 10))).await.is_err());
        let _unread = guest.accept().await;
        let (other, _) = guest.accept().await.unwrap();
        let (_, received) = tokio::join!(exchange(active, pattern(1, 2 << 20), 9999), exchange(other, vec![], 1));
        assert!(received == pattern(1, 2 << 20));
    });
}

#[test]
fn a_reset_arrives_after_the_data_with_its_reason() {
    let cuts = [Cut { from_host: 12, from_guest: 3 }, Cut { from_host: 9, from_guest: 11 }];
    over_cut_sockets(&cuts, 4096, async |host, guest| {
        let mut asking = host.open(b"why").unwrap();
        let (mut answering, _) = guest.accept().await.unwrap();
        answering.write_all(b"last words").await.unwrap();
        answering.reset("no such port");
        let mut received = Vec::new();
        assert_eq!(asking.read_to_end(&mut received).await.unwrap_err().to_string(), "no such port");
        assert_eq!(received, b"last words");
        assert!(asking.write_all(b"more").await.is_err());
    });
}

#[test]
fn closing_a_link_fails_its_streams_at_once() {
    block_on(async {
        let host = Link::new(Side::Host);
        let mut stream = host.open(b"").unwrap();
        let mut byte = [0];
        let (read, ()) = tokio::join!(stream.read(&mut byte), async { host.close() });
        assert!(read.unwrap_err().to_string().contains("closed"));
    });
}

#[test]
fn a_closed_link_opens_no_stream() {
    let host = Link::new(Side::Host);
    host.close();
    assert!(host.open(b"").is_err());
}

/// A shortcut that takes only four bytes at a time, and passes them to a channel.
struct NarrowShortcut(mpsc::Sender<Vec<u8>>);

impl io::Write for NarrowShortcut {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes[..4].into()).map_err(io::Error::other)?;
        Ok(4)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Opens a stream while a pump with a narrow shortcut runs, and then cancels the pump. Returns the bytes that went
/// through the socket, and the channel of those that went through the shortcut.
fn open_with_narrow_shortcut(host: &Link) -> ([u8; 9], mpsc::Receiver<Vec<u8>>) {
    let (mut socket, mut wire) = duplex(99);
    let (sender, through_shortcut) = mpsc::channel();
    let mut through_socket = [0; 9];
    let open_and_read = async {
        let stream = host.open(b"some").unwrap();
        wire.read_exact(&mut through_socket).await.unwrap();
        stream
    };
    let _stream = block_on(async {
        tokio::select! {
            biased;
            _ = host.pump_with_shortcut(&mut socket, NarrowShortcut(sender), 0) => panic!("the pump ended"),
            stream = open_and_read => stream,
        }
    });
    (through_socket, through_shortcut)
}

#[test]
fn the_pump_sends_what_a_shortcut_does_not_take() {
    let (through_socket, through_shortcut) = open_with_narrow_shortcut(&Link::new(Side::Host));
    let mut sent: Vec<u8> = through_shortcut.try_iter().flatten().collect();
    sent.extend(through_socket);

    let mut expected = BytesMut::new();
    Frame::Open(1, b"some").encode(&mut expected);
    assert_eq!(sent, expected);
}

#[test]
fn a_shortcut_is_not_used_after_its_pump_has_ended() {
    let host = Link::new(Side::Host);
    let (_, through_shortcut) = open_with_narrow_shortcut(&host);
    through_shortcut.try_recv().unwrap();

    host.open(b"more").unwrap();
    assert_eq!(through_shortcut.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}
