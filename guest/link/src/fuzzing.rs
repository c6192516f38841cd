//! Feeds arbitrary bytes to everything with which a host reads from a guest. The fuzzer and a seeded test both call it.

use std::task::{Context, Poll, Waker};

use tokio::io::ReadBuf;

use crate::handshake::{self, Incarnation, Welcome};
use crate::message::{self, FileEntry, Outbound};
use crate::mux::{MAX_STREAMS, Mux, Side};

/// Panics if `bytes` would make the host panic, or if their meaning depends on how they are split into reads.
pub fn check(bytes: &[u8]) {
    let small_chunk_size = bytes.last().map_or(1, |&last| usize::from(last) + 1);
    assert_eq!(receive_as_frames(bytes, small_chunk_size), receive_as_frames(bytes, bytes.len().max(1)));

    let incarnation = Incarnation { sandbox: "sb".into(), epoch: 1 };
    let welcome = Welcome { incarnation, received: 0, time: std::time::UNIX_EPOCH, seed: [0; 32] };
    // A valid magic and version come first, so that `bytes` is parsed as the guest's `Hello`.
    let opening = [b"HRTH\0\x01", bytes].concat();
    poll_once(handshake::welcome(&mut tokio::io::join(&opening[..], tokio::io::sink()), &welcome));

    poll_once(crate::exec::Event::read(&mut &bytes[..]));
    poll_once(message::read::<Result<FileEntry, message::Refusal>>(&mut &bytes[..]));
}

/// Polls `work` once and ignores its result. That is enough, because all of its input is in memory.
fn poll_once(work: impl Future) {
    let _ = std::pin::pin!(work).poll(&mut Context::from_waker(Waker::noop()));
}

/// What the host's end of a link has made of some bytes.
#[derive(Debug, PartialEq)]
struct Received {
    is_valid: bool,
    stream_contents: Vec<Vec<u8>>,
}

/// Gives `bytes`, in chunks of `chunk_size`, to a host that has two streams open, and then uses each of its streams.
fn receive_as_frames(bytes: &[u8], chunk_size: usize) -> Received {
    let mut host = Mux::new(Side::Host);
    let cx = Context::from_waker(Waker::noop());
    let mut stream_ids: Vec<u32> = (0..2).filter_map(|_| host.open(b"own").ok()).collect();
    let is_valid = bytes.chunks(chunk_size).all(|chunk| host.receive(chunk).is_ok());

    while let Poll::Ready(Some((id, purpose))) = host.poll_accept(&cx) {
        let _ = Outbound::decode(&purpose);
        stream_ids.push(id);
    }
    assert!(stream_ids.len() <= MAX_STREAMS);

    let mut stream_contents = Vec::new();
    for id in stream_ids {
        let mut buffer = vec![0; bytes.len() + 1];
        let mut content = ReadBuf::new(&mut buffer);
        let _ = host.poll_read(id, &cx, &mut content);
        let _ = host.poll_write(id, &cx, b"reply");
        host.release(id, "done");
        stream_contents.push(content.filled().to_vec());
    }
    Received { is_valid, stream_contents }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    fn frame() -> impl Strategy<Value = Vec<u8>> {
        let payload = prop_oneof![Just(0), Just(4), Just(8), 0..40usize]
            .prop_flat_map(|length| prop::collection::vec(0..4u8, length));
        (1..7u8, 0..7u32, payload).prop_map(|(kind, stream, payload)| {
            [&[kind][..], &stream.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), &payload].concat()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_guests_bytes_mean_the_same_however_they_are_split(frames in prop::collection::vec(frame(), 0..12), tail: Vec<u8>) {
            super::check(&[frames.concat(), tail].concat());
        }
    }
}
