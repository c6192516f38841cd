//! The multiplexer, which holds the whole state of one end of a link.
//!
//! It turns operations on streams into frames, and incoming frames into changes to streams. It never waits for a
//! socket: the [`Link`](crate::Link)'s pump passes incoming bytes to [`Mux::receive`], and takes outgoing bytes from
//! the journal.

mod stream_state;

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, BytesMut};
use tokio::io::ReadBuf;

use self::stream_state::{StreamState, WakerSlot};
use crate::error::{StreamReset, Violation};
use crate::frame::{Frame, MAX_PAYLOAD_BYTES};
use crate::journal::Journal;

/// The most streams that are open at once on one link.
pub const MAX_STREAMS: usize = 2048;
/// How many of the open streams the guest may have opened. The rest are always available to the host.
const MAX_GUEST_STREAMS: usize = 512;
const MAX_GUEST_PURPOSE_BYTES: usize = 1024;
/// The most bytes in one `Data` frame.
const MAX_DATA_BYTES: usize = 64 << 10;
/// The reason for a reset is cut to this length.
const MAX_REASON_BYTES: usize = 256;
/// An acknowledgement is sent each time that this much has arrived.
const ACK_INTERVAL_BYTES: u64 = 32 << 10;
const TOO_MANY_STREAMS: &str = "too many streams";

/// One of the two ends of a link. Each accepts the streams that the other opens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

/// Returns the side that may open a stream with this id. The host's ids are odd, and the guest's are even.
fn opener_of(id: u32) -> Side {
    if id.is_multiple_of(2) { Side::Guest } else { Side::Host }
}

/// The state of one end of a link.
pub(crate) struct Mux {
    side: Side,
    pub journal: Journal,
    /// How many bytes of the peer's journal have arrived, including those in `partial_frame`.
    pub received: u64,
    /// The value of `received` in the last acknowledgement that was sent.
    last_ack: u64,
    /// The start of a frame whose rest has not arrived yet.
    partial_frame: BytesMut,
    streams: HashMap<u32, StreamState>,
    guest_stream_count: usize,
    next_id: u32,
    /// The streams that the peer has opened and that have not been accepted yet, each with its purpose.
    unaccepted: VecDeque<(u32, Vec<u8>)>,
    /// The task that waits in `poll_accept`.
    acceptor: WakerSlot,
    /// The pump's task, while the pump sleeps.
    sleeping_pump: WakerSlot,
    /// A second handle on the pump's socket, which any thread may write to without blocking.
    pub shortcut: Option<Box<dyn Write + Send>>,
    pub is_closed: bool,
    /// See [`Link::set_notice_check`](crate::Link::set_notice_check).
    pub is_notice_due: Option<Box<dyn Fn() -> bool + Send>>,
    pub notices_received: u64,
}

impl Mux {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            journal: Journal::default(),
            received: 0,
            last_ack: 0,
            partial_frame: BytesMut::new(),
            streams: HashMap::new(),
            guest_stream_count: 0,
            next_id: if side == Side::Host { 1 } else { 2 },
            unaccepted: VecDeque::new(),
            acceptor: WakerSlot::default(),
            sleeping_pump: WakerSlot::default(),
            shortcut: None,
            is_closed: false,
            is_notice_due: None,
            notices_received: 0,
        }
    }

    /// Resets every stream, and refuses new ones.
    pub fn close(&mut self) {
        self.is_closed = true;
        for stream in self.streams.values_mut() {
            stream.on_reset(StreamReset::link_closed());
        }
        self.acceptor.wake();
        self.sleeping_pump.wake();
    }

    /// Notes that the pump sleeps, and must be woken when there is something to send.
    pub fn mark_pump_asleep(&mut self, waker: &Waker) {
        self.sleeping_pump.set(waker);
    }

    /// Notes that no pump sleeps. Until one does, the shortcut is not used.
    pub fn mark_pump_awake(&mut self) {
        self.sleeping_pump.clear();
    }

    /// Prepares for a new socket, on which the peer needs the journal from `offset` on.
    pub fn rewind(&mut self, offset: u64) -> Result<(), Violation> {
        self.shrink_journal(|journal| journal.rewind(offset))
    }

    /// Takes in bytes from the socket. They may end in the middle of a frame. This also sends an acknowledgement if one
    /// is due.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        self.received += bytes.len() as u64;
        let mut pending = std::mem::take(&mut self.partial_frame);
        pending.extend_from_slice(bytes);
        while let Some((frame, length)) = Frame::decode(&pending)? {
            self.apply(frame)?;
            pending.advance(length);
        }
        self.partial_frame = pending;

        if self.received - self.last_ack >= ACK_INTERVAL_BYTES {
            self.last_ack = self.received;
            self.send(&Frame::Ack(self.received));
        }
        if self.journal.is_overflowing() {
            return Err(Violation("does not acknowledge what it is sent"));
        }
        Ok(())
    }

    /// Acts on one incoming frame. A frame for an unknown stream is ignored, because the peer may have sent it before
    /// this end's reset reached the peer.
    fn apply(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        match frame {
            Frame::Open(id, purpose) => self.on_open(id, purpose)?,
            Frame::Data(id, bytes) => {
                if let Some(stream) = self.streams.get_mut(&id) {
                    stream.on_data(bytes)?;
                }
            }
            Frame::Finish(id) => {
                if let Some(stream) = self.streams.get_mut(&id) {
                    stream.on_finish();
                }
            }
            Frame::Reset(id, reason) => {
                if let Some(stream) = self.streams.get_mut(&id) {
                    stream.on_reset(StreamReset(String::from_utf8_lossy(truncate_reason(reason)).into()));
                }
            }
            Frame::Credit(id, count) => {
                if let Some(stream) = self.streams.get_mut(&id) {
                    stream.on_credit(count);
                }
            }
            Frame::Ack(offset) => self.shrink_journal(|journal| journal.acknowledge(offset))?,
            Frame::Notice => self.notices_received += 1,
        }
        Ok(())
    }

    /// Queues a stream that the peer has opened, or resets it if too many streams are open.
    fn on_open(&mut self, id: u32, purpose: &[u8]) -> Result<(), Violation> {
        let opener = opener_of(id);
        let is_purpose_too_long = opener == Side::Guest && purpose.len() > MAX_GUEST_PURPOSE_BYTES;
        if opener == self.side || self.streams.contains_key(&id) || is_purpose_too_long {
            return Err(Violation("opened a stream that it may not open"));
        }

        if self.has_room_for_stream_of(opener) {
            self.add_stream(id);
            self.unaccepted.push_back((id, purpose.to_vec()));
            self.acceptor.wake();
        } else {
            self.send(&Frame::Reset(id, TOO_MANY_STREAMS.as_bytes()));
        }
        Ok(())
    }

    fn has_room_for_stream_of(&self, opener: Side) -> bool {
        self.streams.len() < MAX_STREAMS && (opener == Side::Host || self.guest_stream_count < MAX_GUEST_STREAMS)
    }

    fn add_stream(&mut self, id: u32) {
        if opener_of(id) == Side::Guest {
            self.guest_stream_count += 1;
        }
        self.streams.insert(id, StreamState::new());
    }

    /// Applies a change that may free space in the journal, and wakes the writers that were waiting for space.
    fn shrink_journal(&mut self, change: impl FnOnce(&mut Journal) -> Result<(), Violation>) -> Result<(), Violation> {
        let was_full = self.journal.is_full();
        change(&mut self.journal)?;
        if was_full {
            for stream in self.streams.values_mut() {
                stream.writer.wake();
            }
        }
        Ok(())
    }

    /// Appends a frame to the journal, and either writes it through the shortcut or wakes the pump to write it. On a
    /// closed link, the frame is dropped.
    fn send(&mut self, frame: &Frame<'_>) {
        if self.is_closed {
            return;
        }
        let is_pump_idle = self.sleeping_pump.is_set() && self.journal.unsent().is_empty();
        self.journal.append(frame);

        if is_pump_idle && let Some(socket) = &mut self.shortcut {
            // A failure is ignored here, because the pump is woken next and will run into it too.
            let written = socket.write(self.journal.unsent()).unwrap_or(0);
            self.journal.mark_sent(written);
        }
        if !self.journal.unsent().is_empty() {
            self.sleeping_pump.wake();
        }
    }

    /// Opens a stream, and returns its id.
    pub fn open(&mut self, purpose: &[u8]) -> Result<u32, StreamReset> {
        if self.is_closed {
            return Err(StreamReset::link_closed());
        }
        if purpose.len() > MAX_PAYLOAD_BYTES {
            return Err(StreamReset(format!("the request is longer than {MAX_PAYLOAD_BYTES} bytes")));
        }
        if !self.has_room_for_stream_of(self.side) || self.journal.is_overflowing() {
            return Err(StreamReset(TOO_MANY_STREAMS.into()));
        }

        // Ids wrap around, so a very old stream may still have the next one.
        while self.streams.contains_key(&self.next_id) {
            self.next_id = self.next_id.wrapping_add(2);
        }
        let id = self.next_id;
        self.next_id = id.wrapping_add(2);

        self.add_stream(id);
        self.send(&Frame::Open(id, purpose));
        Ok(id)
    }

    /// Polls for the id and the purpose of the next stream that the peer opens. Gives `None` once the link is closed.
    pub fn poll_accept(&mut self, cx: &Context<'_>) -> Poll<Option<(u32, Vec<u8>)>> {
        if self.is_closed {
            return Poll::Ready(None);
        }
        if let Some(stream) = self.unaccepted.pop_front() {
            return Poll::Ready(Some(stream));
        }
        self.acceptor.set(cx.waker());
        Poll::Pending
    }

    /// Reads from a stream. Bytes that arrived before a reset are still delivered, and so is a clean end.
    pub fn poll_read(&mut self, id: u32, cx: &Context<'_>, out: &mut ReadBuf<'_>) -> Poll<Result<(), StreamReset>> {
        let Some(stream) = self.streams.get_mut(&id) else { return Poll::Ready(Err(StreamReset::link_closed())) };
        if stream.inbox.is_empty() {
            if stream.peer_finished {
                return Poll::Ready(Ok(()));
            }
            if let Some(reset) = &stream.reset {
                return Poll::Ready(Err(reset.clone()));
            }
            stream.reader.set(cx.waker());
            return Poll::Pending;
        }

        let count = stream.inbox.len().min(out.remaining());
        out.put_slice(&stream.inbox[..count]);
        stream.inbox.advance(count);
        if let Some(credit) = stream.on_read(count) {
            self.send(&Frame::Credit(id, credit));
        }
        Poll::Ready(Ok(()))
    }

    /// Writes to a stream. The writer waits while the stream has no credit, or while the journal is full.
    pub fn poll_write(&mut self, id: u32, cx: &Context<'_>, bytes: &[u8]) -> Poll<Result<usize, StreamReset>> {
        let Some(stream) = self.streams.get_mut(&id) else { return Poll::Ready(Err(StreamReset::link_closed())) };
        if let Some(reset) = &stream.reset {
            return Poll::Ready(Err(reset.clone()));
        }
        if stream.finished {
            return Poll::Ready(Err(StreamReset("written to after its end".into())));
        }
        if stream.send_credit == 0 || self.journal.is_full() {
            stream.writer.set(cx.waker());
            return Poll::Pending;
        }

        let count = bytes.len().min(stream.send_credit).min(MAX_DATA_BYTES);
        stream.send_credit -= count;
        self.send_notice_if_due();
        self.send(&Frame::Data(id, &bytes[..count]));
        Poll::Ready(Ok(count))
    }

    /// Polls for a stream's reset. This is never ready if the peer ended its writing cleanly before the reset, because
    /// the stream's reader must still get to handle that complete input.
    pub fn poll_reset(&mut self, id: u32, cx: &Context<'_>) -> Poll<()> {
        let Some(stream) = self.streams.get_mut(&id) else { return Poll::Ready(()) };
        if stream.reset.is_some() && !stream.peer_finished {
            return Poll::Ready(());
        }
        stream.reset_watcher.set(cx.waker());
        Poll::Pending
    }

    /// Ends this end's writing on a stream. A second call does nothing.
    pub fn finish(&mut self, id: u32) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let was_finished = std::mem::replace(&mut stream.finished, true);
        if !was_finished && stream.reset.is_none() {
            self.send_notice_if_due();
            self.send(&Frame::Finish(id));
        }
    }

    fn send_notice_if_due(&mut self) {
        if self.is_notice_due.as_ref().is_some_and(|is_notice_due| is_notice_due()) {
            self.send(&Frame::Notice);
        }
    }

    /// Forgets a stream, and resets it with `reason` unless the peer already knows that the stream is over.
    pub fn release(&mut self, id: u32, reason: &str) {
        let Some(stream) = self.streams.remove(&id) else { return };
        if opener_of(id) == Side::Guest {
            self.guest_stream_count -= 1;
        }
        let has_ended_cleanly = stream.finished && stream.peer_finished;
        if stream.reset.is_none() && !has_ended_cleanly {
            self.send(&Frame::Reset(id, truncate_reason(reason.as_bytes())));
        }
    }
}

fn truncate_reason(reason: &[u8]) -> &[u8] {
    &reason[..reason.len().min(MAX_REASON_BYTES)]
}
