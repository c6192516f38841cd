//! Tests that a guest which breaks the protocol is cut off, and cannot exhaust the host's memory or streams.

use std::task::{Context, Waker};

use bytes::BytesMut;
use proptest::prelude::*;
use tokio::io::ReadBuf;

use crate::frame::Frame;
use crate::mux::Mux;
use crate::{Side, Violation};

/// Sends `frame` over and over to a host that has opened stream 1, and returns the first violation.
fn violation_from_repeating(frame: Frame<'_>) -> Violation {
    let mut host = Mux::new(Side::Host);
    host.open(b"").unwrap();
    let mut bytes = BytesMut::new();
    frame.encode(&mut bytes);
    (0..100_000).find_map(|_| host.receive(&bytes).err()).expect("the guest was not cut off")
}

#[test]
fn a_guest_may_not_open_a_stream_twice() {
    assert_eq!(violation_from_repeating(Frame::Open(2, b"")), Violation("opened a stream that it may not open"));
}

#[test]
fn a_guest_may_not_open_a_stream_with_an_id_of_the_host() {
    assert_eq!(violation_from_repeating(Frame::Open(3, b"")), Violation("opened a stream that it may not open"));
}

#[test]
fn a_guest_may_not_acknowledge_unsent_bytes() {
    assert_eq!(violation_from_repeating(Frame::Ack(1)), Violation("acknowledged bytes that were never sent"));
}

#[test]
fn a_guest_may_not_write_past_the_window() {
    assert_eq!(violation_from_repeating(Frame::Data(1, &[0; 1000])), Violation("wrote past a stream's window or end"));
}

#[test]
fn a_guest_may_not_send_an_oversized_frame() {
    assert_eq!(violation_from_repeating(Frame::Data(1, &vec![0; 1 << 20])), Violation("sent an oversized frame"));
}

#[test]
fn a_guest_cannot_take_the_hosts_room_for_streams() {
    let mut host = Mux::new(Side::Host);
    let mut bytes = BytesMut::new();
    for number in 1..5000 {
        Frame::Open(number * 2, b"").encode(&mut bytes);
    }
    host.receive(&bytes).unwrap();

    let mut accepted = 0;
    while host.poll_accept(&Context::from_waker(Waker::noop())).is_ready() {
        accepted += 1;
    }
    assert_eq!(accepted, 512);
    host.open(b"").unwrap();
}

/// Generates the bytes of a frame of any kind, valid or not.
fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    let length = prop_oneof![Just(0usize), Just(4), Just(8), 0..300_000usize];
    (0..8u8, 0..6u32, length, any::<u8>()).prop_map(|(kind, stream, length, fill)| {
        [&[kind][..], &stream.to_be_bytes(), &(length as u32).to_be_bytes(), &vec![fill; length]].concat()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn no_frames_make_the_host_hold_more_than_a_window(frames in prop::collection::vec(any_frame(), 0..30)) {
        let mut host = Mux::new(Side::Host);
        let id = host.open(b"").unwrap();
        for frame in &frames {
            if host.receive(frame).is_err() {
                break;
            }
        }

        let mut buffer = vec![0; 1 << 20];
        let mut held = ReadBuf::new(&mut buffer);
        let _ = host.poll_read(id, &Context::from_waker(Waker::noop()), &mut held);
        prop_assert!(held.filled().len() <= 256 << 10);
    }
}
