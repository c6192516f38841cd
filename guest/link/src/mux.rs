//! The state of one end of a link. It does no I/O: bytes go in through `receive` and out through the journal.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, BytesMut};
use tokio::io::ReadBuf;

use crate::frame::{Frame, MAX_PAYLOAD};
use crate::journal::Journal;
use crate::{StreamReset, Violation};

/// Streams open at once on one link.
pub const MAX_STREAMS: usize = 2048;
/// Of those, the guest's. The host so always has room for its own.
const MAX_GUEST_STREAMS: usize = 512;
const MAX_GUEST_PURPOSE: usize = 1024;
/// Bytes that may be written to a stream and not yet read.
const WINDOW: usize = 256 << 10;
const MAX_DATA: usize = 64 << 10;
const MAX_REASON: usize = 256;
const ACK_EVERY: u64 = 32 << 10;

/// Which end this is. Each accepts the streams that the other opens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

#[derive(Default)]
struct Channel {
    inbox: BytesMut,
    /// Read from `inbox`, and not yet given back to the peer as credit.
    consumed: usize,
    credit: usize,
    peer_finished: bool,
    finished: bool,
    reset: Option<StreamReset>,
    reader: Option<Waker>,
    writer: Option<Waker>,
    onlooker: Option<Waker>,
}

impl Channel {
    fn new() -> Self {
        Self { credit: WINDOW, ..Self::default() }
    }

    fn end(&mut self, reason: StreamReset) {
        self.reset.get_or_insert(reason);
        wake(&mut self.reader);
        wake(&mut self.writer);
        wake(&mut self.onlooker);
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

pub(crate) struct Mux {
    side: Side,
    pub journal: Journal,
    /// Bytes of the peer's journal that have arrived, the start of a frame in `partial` included.
    pub received: u64,
    last_ack: u64,
    partial: BytesMut,
    channels: HashMap<u32, Channel>,
    guest_streams: usize,
    /// The host's streams are odd, which leaves the even ones to the guest.
    next_id: u32,
    incoming: VecDeque<(u32, Vec<u8>)>,
    acceptor: Option<Waker>,
    /// While the pump sleeps.
    pub pump: Option<Waker>,
    /// The pump's socket, if it may be written to from any thread.
    pub shortcut: Option<Box<dyn Write + Send>>,
    pub closed: bool,
}

impl Mux {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            journal: Journal::default(),
            received: 0,
            last_ack: 0,
            partial: BytesMut::new(),
            channels: HashMap::new(),
            guest_streams: 0,
            next_id: if side == Side::Host { 1 } else { 2 },
            incoming: VecDeque::new(),
            acceptor: None,
            pump: None,
            shortcut: None,
            closed: false,
        }
    }

    fn send(&mut self, frame: &Frame<'_>) {
        if self.closed {
            return;
        }
        let is_idle = self.pump.is_some() && self.journal.unsent().is_empty();
        self.journal.append(frame);
        if let Some(socket) = self.shortcut.as_mut().filter(|_| is_idle) {
            // The pump will meet any failure itself.
            self.journal.mark_sent(socket.write(self.journal.unsent()).unwrap_or(0));
        }
        if !self.journal.unsent().is_empty() {
            wake(&mut self.pump);
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.channels.values_mut().for_each(|channel| channel.end(StreamReset::link_closed()));
        wake(&mut self.acceptor);
        wake(&mut self.pump);
    }

    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        self.received += bytes.len() as u64;
        let mut pending = std::mem::take(&mut self.partial);
        pending.extend_from_slice(bytes);
        while let Some((frame, length)) = Frame::decode(&pending)? {
            self.apply(frame)?;
            pending.advance(length);
        }
        self.partial = pending;
        if self.received - self.last_ack >= ACK_EVERY {
            self.last_ack = self.received;
            self.send(&Frame::Ack(self.received));
        }
        if self.journal.is_overflowing() {
            return Err(Violation("does not acknowledge what it is sent"));
        }
        Ok(())
    }

    /// Frames for an unknown stream are dropped: they crossed this end's reset.
    fn apply(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        match frame {
            Frame::Open(id, purpose) => self.admit(id, purpose)?,
            Frame::Data(id, bytes) => {
                let Some(channel) = self.channels.get_mut(&id) else { return Ok(()) };
                if channel.peer_finished || channel.inbox.len() + channel.consumed + bytes.len() > WINDOW {
                    return Err(Violation("wrote past a stream's window or end"));
                }
                channel.inbox.extend_from_slice(bytes);
                wake(&mut channel.reader);
            }
            Frame::Finish(id) => {
                let Some(channel) = self.channels.get_mut(&id) else { return Ok(()) };
                channel.peer_finished = true;
                wake(&mut channel.reader);
            }
            Frame::Reset(id, reason) => {
                let Some(channel) = self.channels.get_mut(&id) else { return Ok(()) };
                channel.end(StreamReset(String::from_utf8_lossy(&reason[..reason.len().min(MAX_REASON)]).into()));
            }
            Frame::Credit(id, count) => {
                let Some(channel) = self.channels.get_mut(&id) else { return Ok(()) };
                channel.credit = channel.credit.saturating_add(count as usize).min(WINDOW);
                wake(&mut channel.writer);
            }
            Frame::Ack(offset) => self.change_journal(|journal| journal.acknowledge(offset))?,
        }
        Ok(())
    }

    fn admit(&mut self, id: u32, purpose: &[u8]) -> Result<(), Violation> {
        let is_guests = id.is_multiple_of(2);
        if is_guests != (self.side == Side::Host)
            || self.channels.contains_key(&id)
            || is_guests && purpose.len() > MAX_GUEST_PURPOSE
        {
            return Err(Violation("opened a stream that it may not open"));
        }
        if !self.has_room_for(id) {
            self.send(&Frame::Reset(id, b"too many streams"));
        } else {
            self.add_channel(id);
            self.incoming.push_back((id, purpose.to_vec()));
            wake(&mut self.acceptor);
        }
        Ok(())
    }

    fn has_room_for(&self, id: u32) -> bool {
        self.channels.len() < MAX_STREAMS && (!id.is_multiple_of(2) || self.guest_streams < MAX_GUEST_STREAMS)
    }

    fn add_channel(&mut self, id: u32) {
        self.guest_streams += usize::from(id.is_multiple_of(2));
        self.channels.insert(id, Channel::new());
    }

    pub fn rewind(&mut self, offset: u64) -> Result<(), Violation> {
        self.change_journal(|journal| journal.rewind(offset))
    }

    fn change_journal(&mut self, change: impl FnOnce(&mut Journal) -> Result<(), Violation>) -> Result<(), Violation> {
        let was_full = self.journal.is_full();
        change(&mut self.journal)?;
        if was_full {
            self.channels.values_mut().for_each(|channel| wake(&mut channel.writer));
        }
        Ok(())
    }

    pub fn open(&mut self, purpose: &[u8]) -> Result<u32, StreamReset> {
        if self.closed {
            return Err(StreamReset::link_closed());
        }
        if purpose.len() > MAX_PAYLOAD {
            return Err(StreamReset(format!("the request is longer than {MAX_PAYLOAD} bytes")));
        }
        if !self.has_room_for(self.next_id) || self.journal.is_overflowing() {
            return Err(StreamReset("too many streams".into()));
        }
        while self.channels.contains_key(&self.next_id) {
            self.next_id = self.next_id.wrapping_add(2);
        }
        let id = self.next_id;
        self.next_id = id.wrapping_add(2);
        self.add_channel(id);
        self.send(&Frame::Open(id, purpose));
        Ok(id)
    }

    pub fn poll_accept(&mut self, cx: &Context<'_>) -> Poll<Option<(u32, Vec<u8>)>> {
        if self.closed {
            return Poll::Ready(None);
        }
        if let Some(stream) = self.incoming.pop_front() {
            return Poll::Ready(Some(stream));
        }
        self.acceptor = Some(cx.waker().clone());
        Poll::Pending
    }

    /// What arrived before a reset is still delivered, and so is a clean end.
    pub fn poll_read(&mut self, id: u32, cx: &Context<'_>, out: &mut ReadBuf<'_>) -> Poll<Result<(), StreamReset>> {
        let Some(channel) = self.channels.get_mut(&id) else { return Poll::Ready(Err(StreamReset::link_closed())) };
        if channel.inbox.is_empty() {
            if channel.peer_finished {
                return Poll::Ready(Ok(()));
            }
            if let Some(reset) = &channel.reset {
                return Poll::Ready(Err(reset.clone()));
            }
            channel.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let count = channel.inbox.len().min(out.remaining());
        out.put_slice(&channel.inbox[..count]);
        channel.inbox.advance(count);
        channel.consumed += count;
        if channel.consumed >= WINDOW / 2 && channel.reset.is_none() {
            let credit = std::mem::take(&mut channel.consumed) as u32;
            self.send(&Frame::Credit(id, credit));
        }
        Poll::Ready(Ok(()))
    }

    pub fn poll_write(&mut self, id: u32, cx: &Context<'_>, bytes: &[u8]) -> Poll<Result<usize, StreamReset>> {
        let Some(channel) = self.channels.get_mut(&id) else { return Poll::Ready(Err(StreamReset::link_closed())) };
        if let Some(reset) = &channel.reset {
            return Poll::Ready(Err(reset.clone()));
        }
        if channel.finished {
            return Poll::Ready(Err(StreamReset("written to after its end".into())));
        }
        if channel.credit == 0 || self.journal.is_full() {
            channel.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let count = bytes.len().min(channel.credit).min(MAX_DATA);
        channel.credit -= count;
        self.send(&Frame::Data(id, &bytes[..count]));
        Poll::Ready(Ok(count))
    }

    /// Never ready for a stream whose input ended cleanly first: that input is still owed to its reader.
    pub fn poll_reset(&mut self, id: u32, cx: &Context<'_>) -> Poll<()> {
        match self.channels.get_mut(&id) {
            Some(channel) if channel.reset.is_none() || channel.peer_finished => {
                channel.onlooker = Some(cx.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    pub fn finish(&mut self, id: u32) {
        if let Some(channel) = self.channels.get_mut(&id)
            && !std::mem::replace(&mut channel.finished, true)
            && channel.reset.is_none()
        {
            self.send(&Frame::Finish(id));
        }
    }

    /// Forgets a stream, and tells the peer unless it knows that the stream is over.
    pub fn release(&mut self, id: u32, reason: &str) {
        let Some(channel) = self.channels.remove(&id) else { return };
        self.guest_streams -= usize::from(id.is_multiple_of(2));
        if channel.reset.is_none() && !(channel.finished && channel.peer_finished) {
            self.send(&Frame::Reset(id, &reason.as_bytes()[..reason.len().min(MAX_REASON)]));
        }
    }
}
