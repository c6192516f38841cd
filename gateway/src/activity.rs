//! Tells whether a sandbox has a request in flight, so that the server does not take it for idle.
//!
//! That is known exactly for a request that the gateway reads. In a tunnel it is judged from the sizes of what each
//! side sends, and doubt counts as a request in flight.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::io::Io;

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;
/// Fewer bytes than this from a TLS client are not a request, but something like HTTP/2's acknowledgement.
const MIN_TLS_REQUEST_BYTES: usize = 48;
/// Fewer bytes than this from a TLS server are not an answer, for the same reason.
const MIN_TLS_ANSWER_BYTES: usize = 128;
/// A TLS 1.3 server sends session tickets just as the first request goes out. They take less than this.
const MAX_TICKET_BYTES: usize = 2048;
/// A TLS client's first turn is its hello, and its second may hold its first request.
const FIRST_REQUEST_TURN: u32 = 2;

/// The outgoing requests of one sandbox.
#[derive(Default)]
pub struct Activity {
    in_flight: AtomicUsize,
    progress: AtomicU64,
}

impl Activity {
    pub fn has_request_in_flight(&self) -> bool {
        self.in_flight.load(Ordering::Relaxed) > 0
    }

    /// Returns a number that rises whenever a request begins, and whenever a tunnel gets more of an answer.
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    /// Counts a request as in flight until the result is dropped.
    pub(crate) fn begin_request(self: &Arc<Self>) -> InFlight {
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        self.progress.fetch_add(1, Ordering::Relaxed);
        InFlight(self.clone())
    }
}

/// One request that is in flight.
pub(crate) struct InFlight(Arc<Activity>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Follows the turns that the two ends of a tunnel take.
struct Dialogue {
    activity: Arc<Activity>,
    is_tls: bool,
    /// How many times the client has begun to send.
    turns: u32,
    /// What the server has sent since the client's last request.
    answer_bytes: usize,
    request: Option<InFlight>,
}

impl Dialogue {
    fn new(activity: Arc<Activity>) -> Self {
        Self { activity, is_tls: false, turns: 0, answer_bytes: 0, request: None }
    }

    fn on_client_bytes(&mut self, bytes: &[u8]) {
        if self.turns == 0 {
            self.is_tls = bytes.first() == Some(&TLS_HANDSHAKE);
        }
        let min_request_bytes = if self.is_tls { MIN_TLS_REQUEST_BYTES } else { 1 };
        if bytes.len() < min_request_bytes {
            return;
        }
        if self.turns == 0 || self.answer_bytes > 0 {
            self.turns = self.turns.saturating_add(1);
        }
        self.answer_bytes = 0;
        self.request.get_or_insert_with(|| self.activity.begin_request());
    }

    fn on_server_bytes(&mut self, count: usize) {
        let (min_piece_bytes, min_answer_bytes) = match (self.is_tls, self.turns) {
            (false, _) => (1, 1),
            (true, ..=FIRST_REQUEST_TURN) => (MIN_TLS_REQUEST_BYTES, MAX_TICKET_BYTES),
            (true, _) => (MIN_TLS_REQUEST_BYTES, MIN_TLS_ANSWER_BYTES),
        };
        if count >= min_piece_bytes {
            self.activity.progress.fetch_add(1, Ordering::Relaxed);
        }
        self.answer_bytes = self.answer_bytes.saturating_add(count);
        if self.answer_bytes >= min_answer_bytes {
            self.request = None;
        }
    }
}

/// The client's end of a tunnel, which reports its requests to the sandbox's [`Activity`].
pub(crate) struct TunnelClient<S> {
    stream: S,
    dialogue: Dialogue,
}

impl<S> TunnelClient<S> {
    pub fn new(stream: S, activity: Arc<Activity>) -> Self {
        Self { stream, dialogue: Dialogue::new(activity) }
    }
}

impl<S: Io> AsyncRead for TunnelClient<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.dialogue.on_client_bytes(&buffer.filled()[start..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: Io> AsyncWrite for TunnelClient<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        self.dialogue.on_server_bytes(count);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The server has closed its end, so no answer can come any more.
        self.dialogue.request = None;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a tunnel in which the client and the server take turns to send this many bytes. Returns whether a request
    /// is in flight at the end.
    fn is_in_flight_after(first_byte: u8, sizes: &[usize]) -> bool {
        let activity = Arc::<Activity>::default();
        let mut dialogue = Dialogue::new(activity.clone());
        for turn in sizes.chunks(2) {
            dialogue.on_client_bytes(&vec![first_byte; turn[0]]);
            if let Some(&count) = turn.get(1) {
                dialogue.on_server_bytes(count);
            }
        }
        activity.has_request_in_flight()
    }

    #[test]
    fn a_query_is_in_flight_until_the_server_sends_anything() {
        assert!(is_in_flight_after(b'Q', &[20]));
        assert!(!is_in_flight_after(b'Q', &[20, 5]));
    }

    #[test]
    fn session_tickets_are_not_taken_for_the_first_answer() {
        assert!(is_in_flight_after(TLS_HANDSHAKE, &[500, 4000, 300, 550]));
    }

    #[test]
    fn a_later_tls_request_ends_with_a_short_answer() {
        assert!(!is_in_flight_after(TLS_HANDSHAKE, &[500, 4000, 300, 900, 200, 200]));
    }

    #[test]
    fn an_acknowledgement_after_an_answer_is_not_a_request() {
        assert!(!is_in_flight_after(TLS_HANDSHAKE, &[500, 4000, 300, 9000, 35]));
    }
}
