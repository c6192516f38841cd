//! Holds what the multiplexer knows of one stream: its unread bytes, its flow control, and how far it has ended.
//!
//! Flow control works by credit. A writer starts with one window of credit, and spends it on the bytes that it writes.
//! The reader gives credit back as it reads, so it never has to buffer more than one window.

use std::task::Waker;

use bytes::BytesMut;

use crate::error::{StreamReset, Violation};

/// How many bytes may have been written to a stream and not yet read.
const WINDOW_BYTES: usize = 256 << 10;

/// A task that waits for something, if there is one.
#[derive(Default)]
pub(super) struct WakerSlot(Option<Waker>);

impl WakerSlot {
    pub fn set(&mut self, waker: &Waker) {
        self.0 = Some(waker.clone());
    }

    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }

    /// Wakes the task, and empties the slot.
    pub fn wake(&mut self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// One end of one stream.
#[derive(Default)]
pub(super) struct StreamState {
    /// The bytes that have arrived and have not been read.
    pub inbox: BytesMut,
    /// How many bytes have been read from `inbox`, and have not yet been given back to the peer as credit.
    credit_owed: usize,
    /// How many more bytes this end may write.
    pub send_credit: usize,
    /// Whether the peer has ended its writing.
    pub peer_finished: bool,
    /// Whether this end has ended its writing.
    pub finished: bool,
    /// The reason, if the peer has reset the stream or the link has been closed.
    pub reset: Option<StreamReset>,
    pub reader: WakerSlot,
    pub writer: WakerSlot,
    /// The task that waits in `StreamHandle::await_reset`.
    pub reset_watcher: WakerSlot,
}

impl StreamState {
    pub fn new() -> Self {
        Self { send_credit: WINDOW_BYTES, ..Self::default() }
    }

    /// Takes in bytes that the peer has written.
    pub fn on_data(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        if self.peer_finished || self.inbox.len() + self.credit_owed + bytes.len() > WINDOW_BYTES {
            return Err(Violation("wrote past a stream's window or end"));
        }
        self.inbox.extend_from_slice(bytes);
        self.reader.wake();
        Ok(())
    }

    pub fn on_finish(&mut self) {
        self.peer_finished = true;
        self.reader.wake();
    }

    pub fn on_credit(&mut self, count: u32) {
        self.send_credit = self.send_credit.saturating_add(count as usize).min(WINDOW_BYTES);
        self.writer.wake();
    }

    /// Ends the stream in both directions. If it was reset before, the first reason stays.
    pub fn on_reset(&mut self, reason: StreamReset) {
        self.reset.get_or_insert(reason);
        self.reader.wake();
        self.writer.wake();
        self.reset_watcher.wake();
    }

    /// Notes that `count` bytes have been read, and returns the credit that the peer should now be sent, if any. Credit
    /// is given half a window at a time, so that small reads cause no frames.
    pub fn on_read(&mut self, count: usize) -> Option<u32> {
        self.credit_owed += count;
        if self.credit_owed < WINDOW_BYTES / 2 || self.reset.is_some() {
            return None;
        }
        Some(std::mem::take(&mut self.credit_owed) as u32)
    }
}
