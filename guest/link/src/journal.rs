//! The journal holds the bytes that this end has produced and the peer has not yet acknowledged.
//!
//! When a socket is lost, these bytes are sent again on the next one. An offset counts from the first byte of the link.

use bytes::{Buf, BytesMut};

use crate::error::Violation;
use crate::frame::Frame;

/// Streams wait before they write while this much is unacknowledged.
const FULL_BYTES: usize = 1 << 20;
/// Frames other than data are appended even to a full journal. A peer that provokes such frames and acknowledges
/// nothing is cut off once this much is unacknowledged.
const OVERFLOW_BYTES: usize = 4 << 20;

/// The outgoing bytes of one end of a link.
#[derive(Default)]
pub(crate) struct Journal {
    unacknowledged: BytesMut,
    /// The offset of `unacknowledged[0]`.
    acknowledged: u64,
    /// How much of `unacknowledged` went out on the current socket.
    sent: usize,
}

impl Journal {
    pub fn append(&mut self, frame: &Frame<'_>) {
        frame.encode(&mut self.unacknowledged);
    }

    /// Returns the bytes that have yet to be written to the current socket.
    pub fn unsent(&self) -> &[u8] {
        &self.unacknowledged[self.sent..]
    }

    /// Notes that the first `count` bytes of `unsent` have been written. They are kept until they are acknowledged.
    pub fn mark_sent(&mut self, count: usize) {
        self.sent += count;
    }

    pub fn is_full(&self) -> bool {
        self.unacknowledged.len() >= FULL_BYTES
    }

    pub fn is_overflowing(&self) -> bool {
        self.unacknowledged.len() >= OVERFLOW_BYTES
    }

    /// Forgets the bytes before `offset`. An offset that was passed already is harmless, because a handshake can
    /// overtake an acknowledgement.
    pub fn acknowledge(&mut self, offset: u64) -> Result<(), Violation> {
        let count = offset.saturating_sub(self.acknowledged);
        if count > self.sent as u64 {
            return Err(Violation("acknowledged bytes that were never sent"));
        }
        self.unacknowledged.advance(count as usize);
        self.sent -= count as usize;
        self.acknowledged += count;
        Ok(())
    }

    /// Prepares to send on a new socket, starting at `offset`, which is the first byte that the peer lacks.
    pub fn rewind(&mut self, offset: u64) -> Result<(), Violation> {
        if offset < self.acknowledged {
            return Err(Violation("asked again for bytes that it had acknowledged"));
        }
        self.acknowledge(offset)?;
        self.sent = 0;
        Ok(())
    }
}
