//! What one end has said and the other has not yet acknowledged.

use bytes::{Buf, BytesMut};

use crate::Violation;
use crate::frame::Frame;

/// Streams wait before they write while this much is unacknowledged.
const FULL: usize = 1 << 20;
/// Frames other than data never wait, so a peer that provokes them and acknowledges nothing is cut off here.
const OVERFLOWING: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Journal {
    kept: BytesMut,
    /// The offset of `kept[0]` in all that was ever appended.
    acknowledged: u64,
    /// How much of `kept` went out on the current socket.
    sent: usize,
}

impl Journal {
    pub fn append(&mut self, frame: &Frame<'_>) {
        frame.encode(&mut self.kept);
    }

    pub fn unsent(&self) -> &[u8] {
        &self.kept[self.sent..]
    }

    pub fn mark_sent(&mut self, count: usize) {
        self.sent += count;
    }

    pub fn is_full(&self) -> bool {
        self.kept.len() >= FULL
    }

    pub fn is_overflowing(&self) -> bool {
        self.kept.len() >= OVERFLOWING
    }

    /// Forgets what lies before `offset`. An old offset is harmless: it was overtaken by a handshake.
    pub fn acknowledge(&mut self, offset: u64) -> Result<(), Violation> {
        let count = offset.saturating_sub(self.acknowledged);
        if count > self.sent as u64 {
            return Err(Violation("acknowledged bytes that were never sent"));
        }
        self.kept.advance(count as usize);
        self.sent -= count as usize;
        self.acknowledged += count;
        Ok(())
    }

    /// Starts a new socket at the first byte that the peer lacks.
    pub fn rewind(&mut self, offset: u64) -> Result<(), Violation> {
        if offset < self.acknowledged {
            return Err(Violation("asked again for bytes that it had acknowledged"));
        }
        self.acknowledge(offset)?;
        self.sent = 0;
        Ok(())
    }
}
