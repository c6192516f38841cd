//! Encodes and decodes frames, which are the units that a link sends.
//!
//! A frame consists of its kind (1 byte), a stream id (4 bytes), the payload's length (4 bytes), and the payload. All
//! numbers are big-endian.

use bytes::{Buf, BufMut, BytesMut};

use crate::error::Violation;

const HEADER_BYTES: usize = 9;
pub(crate) const MAX_PAYLOAD_BYTES: usize = 512 << 10;

// These are the kinds of frame.
const OPEN: u8 = 1;
const DATA: u8 = 2;
const FINISH: u8 = 3;
const RESET: u8 = 4;
const CREDIT: u8 = 5;
const ACK: u8 = 6;
const NOTICE: u8 = 7;

/// One frame. Except in `Ack` and `Notice`, the first field is the id of a stream.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// The sender opens a stream for this purpose.
    Open(u32, &'a [u8]),
    /// The sender writes these bytes to the stream.
    Data(u32, &'a [u8]),
    /// The sender will write no more on this stream, but still reads.
    Finish(u32),
    /// The sender will neither write nor read any more, for this reason.
    Reset(u32, &'a [u8]),
    /// The receiver may write this many more bytes.
    Credit(u32, u32),
    /// The sender has this many bytes of the receiver's journal.
    Ack(u64),
    /// The guest's files may have changed before whatever follows this frame. Guests send it from version 3 on.
    Notice,
}

impl<'a> Frame<'a> {
    pub fn encode(&self, out: &mut BytesMut) {
        let mut put = |kind: u8, stream: u32, payload: &[u8]| {
            out.reserve(HEADER_BYTES + payload.len());
            out.put_u8(kind);
            out.put_u32(stream);
            out.put_u32(payload.len() as u32);
            out.put_slice(payload);
        };
        match *self {
            Frame::Open(stream, purpose) => put(OPEN, stream, purpose),
            Frame::Data(stream, bytes) => put(DATA, stream, bytes),
            Frame::Finish(stream) => put(FINISH, stream, &[]),
            Frame::Reset(stream, reason) => put(RESET, stream, reason),
            Frame::Credit(stream, count) => put(CREDIT, stream, &count.to_be_bytes()),
            Frame::Ack(offset) => put(ACK, 0, &offset.to_be_bytes()),
            Frame::Notice => put(NOTICE, 0, &[]),
        }
    }

    /// Returns the first frame in `bytes` and its length, or `None` if that frame has not fully arrived.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Violation> {
        let Some((mut header, rest)) = bytes.split_at_checked(HEADER_BYTES) else { return Ok(None) };
        let kind = header.get_u8();
        let stream = header.get_u32();
        let length = header.get_u32() as usize;
        if length > MAX_PAYLOAD_BYTES {
            return Err(Violation("sent an oversized frame"));
        }
        let Some(payload) = rest.get(..length) else { return Ok(None) };

        let malformed = |_| Violation("sent a malformed frame");
        let frame = match kind {
            OPEN => Frame::Open(stream, payload),
            DATA => Frame::Data(stream, payload),
            FINISH => Frame::Finish(stream),
            RESET => Frame::Reset(stream, payload),
            CREDIT => Frame::Credit(stream, u32::from_be_bytes(payload.try_into().map_err(malformed)?)),
            ACK => Frame::Ack(u64::from_be_bytes(payload.try_into().map_err(malformed)?)),
            NOTICE => Frame::Notice,
            _ => return Err(Violation("sent an unknown kind of frame")),
        };
        Ok(Some((frame, HEADER_BYTES + length)))
    }
}
