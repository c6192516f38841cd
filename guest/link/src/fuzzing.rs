//! All that a host reads from a guest, for the fuzzer and for a seeded test.

use std::task::{Context, Waker};

use tokio::io::ReadBuf;

use crate::handshake::{self, Incarnation, Welcome};
use crate::message::{self, FileEntry, Outbound};
use crate::mux::{MAX_STREAMS, Mux, Side};

fn at_once<T>(work: impl Future<Output = T>) -> Option<T> {
    match std::pin::pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        std::task::Poll::Ready(outcome) => Some(outcome),
        std::task::Poll::Pending => None,
    }
}

/// What the host's end makes of `bytes` when they arrive in pieces of that size: whether it took them all, and what
/// each stream then holds.
fn receive(bytes: &[u8], piece: usize) -> (bool, Vec<Vec<u8>>) {
    let mut host = Mux::new(Side::Host);
    let cx = Context::from_waker(Waker::noop());
    let mut streams = Vec::from_iter((0..2).filter_map(|_| host.open(b"own").ok()));
    let is_taken = bytes.chunks(piece).try_for_each(|piece| host.receive(piece)).is_ok();
    while let std::task::Poll::Ready(Some((id, purpose))) = host.poll_accept(&cx) {
        let _ = Outbound::decode(&purpose);
        streams.push(id);
    }
    assert!(streams.len() <= MAX_STREAMS);
    let read = |id| {
        let mut room = vec![0; bytes.len() + 1];
        let mut held = ReadBuf::new(&mut room);
        let _ = (host.poll_read(id, &cx, &mut held), host.poll_write(id, &cx, b"reply"));
        host.release(id, "done");
        held.filled().to_vec()
    };
    (is_taken, streams.into_iter().map(read).collect())
}

/// Panics if the host would, or if the way that the bytes are cut up changes their meaning.
pub fn check(bytes: &[u8]) {
    let piece = bytes.last().map_or(1, |&last| usize::from(last) + 1);
    assert_eq!(receive(bytes, piece), receive(bytes, bytes.len().max(1)));
    let incarnation = Incarnation { sandbox: "sb".into(), epoch: 1 };
    let welcome = Welcome { incarnation, received: 0, time: std::time::UNIX_EPOCH, seed: [0; 32] };
    let opening = [b"HRTH\0\x01", bytes].concat();
    let _ = at_once(handshake::welcome(&mut tokio::io::join(&opening[..], tokio::io::sink()), &welcome));
    let _ = at_once(crate::exec::Event::read(&mut &bytes[..]));
    let _ = at_once(message::read::<Result<FileEntry, message::Refusal>>(&mut &bytes[..]));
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
        fn a_guests_bytes_mean_the_same_in_any_pieces(frames in prop::collection::vec(frame(), 0..12), tail: Vec<u8>) {
            super::check(&[frames.concat(), tail].concat());
        }
    }
}
