//! The clock is paused, so a timeout fires at once when nothing can move: it detects deadlocks, not slowness.

mod wire_format;

use std::time::Duration;

use bytes::BytesMut;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::timeout;

use crate::frame::Frame;
use crate::mux::Mux;
use crate::{Link, Side, Stream, Violation};

const STUCK: Duration = Duration::from_secs(60);

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { timeout(STUCK * 10, work).await.expect("the link is stuck") })
}

/// Joins the two ends until one direction has carried its budget. Whatever is in flight then is lost.
async fn join_until_cut(host: &Link, guest: &Link, budgets: (u64, u64), buffer: usize) {
    let (mut host_socket, host_wire) = duplex(buffer);
    let (mut guest_socket, guest_wire) = duplex(buffer);
    let split = tokio::io::split::<DuplexStream>;
    let (from_host, mut to_host) = split(host_wire);
    let (from_guest, mut to_guest) = split(guest_wire);
    let mut from_host = from_host.take(budgets.0);
    let mut from_guest = from_guest.take(budgets.1);
    let host_has = host.received();
    let guest_has = guest.received();
    let wire = async move {
        tokio::select! {
            biased;
            _ = tokio::io::copy(&mut from_host, &mut to_guest) => {}
            _ = tokio::io::copy(&mut from_guest, &mut to_host) => {}
        }
    };
    let (at_host, at_guest, ()) =
        tokio::join!(host.pump(&mut host_socket, guest_has), guest.pump(&mut guest_socket, host_has), wire);
    assert_eq!((at_host, at_guest), (Ok(()), Ok(())));
}

/// Runs `work` over sockets that are cut after each of `cuts`, and then over one that lasts.
fn over_cut_sockets<T>(cuts: &[(u64, u64)], buffer: usize, work: impl AsyncFnOnce(&Link, &Link) -> T) -> T {
    let host = Link::new(Side::Host);
    let guest = Link::new(Side::Guest);
    let sockets = async {
        for &budgets in cuts.iter().chain([&(u64::MAX, u64::MAX)]) {
            join_until_cut(&host, &guest, budgets, buffer).await;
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

fn pattern(seed: u8, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at ^ (at >> 8) ^ (at >> 16)) as u8 ^ seed).collect()
}

async fn exchange(stream: Stream, outgoing: Vec<u8>, piece: usize) -> Vec<u8> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut incoming = Vec::new();
    let write = async {
        for piece in outgoing.chunks(piece) {
            writer.write_all(piece).await?;
        }
        writer.shutdown().await
    };
    tokio::try_join!(write, reader.read_to_end(&mut incoming)).unwrap();
    incoming
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![0..40usize, 0..20_000usize, 200_000..600_000usize]
}

fn budget() -> impl Strategy<Value = u64> {
    prop_oneof![0..30u64, 0..5_000u64, 0..400_000u64]
}

fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    (0..8u8, 0..6u32, prop_oneof![Just(0usize), Just(4), Just(8), 0..300_000usize], any::<u8>()).prop_map(
        |(kind, stream, length, fill)| {
            [&[kind][..], &stream.to_be_bytes(), &(length as u32).to_be_bytes(), &vec![fill; length]].concat()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn streams_lose_and_repeat_nothing_wherever_the_socket_is_cut(
        streams in prop::collection::vec((size(), size(), 500..100_000usize), 1..8),
        cuts in prop::collection::vec((budget(), budget()), 0..40),
        buffer in 500..100_000usize,
    ) {
        over_cut_sockets(&cuts, buffer, async |host, guest| {
            let mut ends = Vec::new();
            for (seed, &(down, up, piece)) in (0..).zip(&streams) {
                let stream = host.open(&[seed]).unwrap();
                ends.push((tokio::spawn(exchange(stream, pattern(seed, down), piece)), pattern(!seed, up)));
            }
            for (seed, &(down, up, piece)) in (0..).zip(&streams) {
                let (stream, purpose) = guest.accept().await.unwrap();
                assert_eq!(purpose, [seed]);
                ends.push((tokio::spawn(exchange(stream, pattern(!seed, up), piece)), pattern(seed, down)));
            }
            for (end, expected) in ends {
                assert!(end.await.unwrap() == expected, "a stream's bytes were changed");
            }
        });
    }

    #[test]
    fn no_frames_make_the_host_hold_more_than_a_window(frames in prop::collection::vec(any_frame(), 0..30)) {
        let mut host = Mux::new(Side::Host);
        let id = host.open(b"").unwrap();
        let _ = frames.iter().try_for_each(|frame| host.receive(frame));
        let mut space = vec![0; 1 << 20];
        let mut held = tokio::io::ReadBuf::new(&mut space);
        let _ = host.poll_read(id, &std::task::Context::from_waker(std::task::Waker::noop()), &mut held);
        prop_assert!(held.filled().len() <= 256 << 10);
    }
}

#[test]
fn a_stream_that_is_not_read_stops_its_writer_and_no_other() {
    over_cut_sockets(&[], 4096, async |host, guest| {
        let mut stalled = host.open(b"").unwrap();
        let lively = host.open(b"").unwrap();
        assert!(timeout(STUCK, stalled.write_all(&pattern(0, 300 << 10))).await.is_err());
        let _unread = guest.accept().await;
        let (other, _) = guest.accept().await.unwrap();
        let (_, heard) = tokio::join!(exchange(lively, pattern(1, 2 << 20), 9999), exchange(other, vec![], 1));
        assert!(heard == pattern(1, 2 << 20));
    });
}

#[test]
fn a_reset_arrives_after_the_data_with_its_reason() {
    over_cut_sockets(&[(12, 3), (9, 11)], 4096, async |host, guest| {
        let mut asking = host.open(b"why").unwrap();
        let (mut answering, _) = guest.accept().await.unwrap();
        answering.write_all(b"last words").await.unwrap();
        answering.reset("no such port");
        let mut heard = Vec::new();
        assert_eq!(asking.read_to_end(&mut heard).await.unwrap_err().to_string(), "no such port");
        assert_eq!(heard, b"last words");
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
        assert!(host.open(b"").is_err());
    });
}

#[test]
fn a_guest_that_breaks_the_rules_is_cut_off() {
    let verdict = |frame: Frame<'_>| {
        let mut host = Mux::new(Side::Host);
        let mut bytes = BytesMut::new();
        host.open(b"").unwrap();
        frame.encode(&mut bytes);
        (0..100_000).try_for_each(|_| host.receive(&bytes))
    };
    for forbidden in [Frame::Open(2, b""), Frame::Open(3, b"")] {
        assert_eq!(verdict(forbidden), Err(Violation("opened a stream that it may not open")));
    }
    assert_eq!(verdict(Frame::Ack(1)), Err(Violation("acknowledged bytes that were never sent")));
    assert_eq!(verdict(Frame::Data(1, &[0; 1000])), Err(Violation("wrote past a stream's window or end")));
    assert_eq!(verdict(Frame::Data(1, &vec![0; 1 << 20])), Err(Violation("sent an oversized frame")));
}

#[test]
fn a_guest_cannot_take_the_hosts_room_for_streams() {
    let mut host = Mux::new(Side::Host);
    let mut bytes = BytesMut::new();
    (1..5000).for_each(|number| Frame::Open(number * 2, b"").encode(&mut bytes));
    host.receive(&bytes).unwrap();
    let context = std::task::Context::from_waker(std::task::Waker::noop());
    assert_eq!(std::iter::from_fn(|| host.poll_accept(&context).is_ready().then_some(())).count(), 512);
    host.open(b"").unwrap();
}

#[test]
fn what_a_shortcut_does_not_take_is_left_to_the_pump_and_an_old_one_is_not_used() {
    /// Takes a few bytes at a time.
    struct Narrow(std::sync::mpsc::Sender<Vec<u8>>);
    impl std::io::Write for Narrow {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.send(bytes[..4].into()).map(|()| 4).map_err(std::io::Error::other)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let host = Link::new(Side::Host);
    let (mut socket, mut wire) = duplex(99);
    let (sender, taken) = std::sync::mpsc::channel();
    let mut rest = [0; 9];
    let mut expected = BytesMut::new();
    let _stream = block_on(async {
        tokio::select! {
            biased;
            _ = host.pump_with_shortcut(&mut socket, Narrow(sender), 0) => panic!("the pump ended"),
            stream = async { (host.open(b"some").unwrap(), wire.read_exact(&mut rest).await.unwrap()) } => stream,
        }
    });
    host.open(b"more").unwrap();
    Frame::Open(1, b"some").encode(&mut expected);
    assert_eq!([taken.iter().flatten().collect(), rest.to_vec()].concat(), expected);
}
