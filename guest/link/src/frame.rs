//! A frame is its kind (1 byte), a stream (4), the payload's length (4), then the payload. Numbers are big-endian.

use bytes::{BufMut, BytesMut};

use crate::Violation;

const HEADER: usize = 9;
pub(crate) const MAX_PAYLOAD: usize = 512 << 10;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Open(u32, &'a [u8]),
    Data(u32, &'a [u8]),
    /// The sender will write no more on this stream, but still reads.
    Finish(u32),
    /// The sender will neither write nor read any more, for this reason.
    Reset(u32, &'a [u8]),
    /// The receiver may write this many more bytes.
    Credit(u32, u32),
    /// The sender has this many bytes of the receiver's journal.
    Ack(u64),
}

impl<'a> Frame<'a> {
    pub fn encode(&self, out: &mut BytesMut) {
        let mut put = |kind: u8, stream: u32, payload: &[u8]| {
            out.reserve(HEADER + payload.len());
            out.put_u8(kind);
            out.put_u32(stream);
            out.put_u32(payload.len() as u32);
            out.put_slice(payload);
        };
        match *self {
            Frame::Open(stream, purpose) => put(1, stream, purpose),
            Frame::Data(stream, bytes) => put(2, stream, bytes),
            Frame::Finish(stream) => put(3, stream, &[]),
            Frame::Reset(stream, reason) => put(4, stream, reason),
            Frame::Credit(stream, count) => put(5, stream, &count.to_be_bytes()),
            Frame::Ack(offset) => put(6, 0, &offset.to_be_bytes()),
        }
    }

    /// The first frame in `bytes` and its length, or `None` if it has not all arrived.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Violation> {
        let Some((&[kind, a, b, c, d, e, f, g, h], rest)) = bytes.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let stream = u32::from_be_bytes([a, b, c, d]);
        let length = u32::from_be_bytes([e, f, g, h]) as usize;
        if length > MAX_PAYLOAD {
            return Err(Violation("sent an oversized frame"));
        }
        let Some(payload) = rest.get(..length) else { return Ok(None) };
        let malformed = |_| Violation("sent a malformed frame");
        let frame = match kind {
            1 => Frame::Open(stream, payload),
            2 => Frame::Data(stream, payload),
            3 => Frame::Finish(stream),
            4 => Frame::Reset(stream, payload),
            5 => Frame::Credit(stream, u32::from_be_bytes(payload.try_into().map_err(malformed)?)),
            6 => Frame::Ack(u64::from_be_bytes(payload.try_into().map_err(malformed)?)),
            _ => return Err(Violation("sent an unknown kind of frame")),
        };
        Ok(Some((frame, HEADER + length)))
    }
}
