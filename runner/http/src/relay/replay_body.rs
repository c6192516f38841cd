//! A request's body, with a copy of what the handler has read, so that another host can still be given all of it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use actix_web::dev::Payload;
use actix_web::error::PayloadError;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

/// More than any route reads before it knows that its sandbox is here, but for a command with a large `stdin`.
const MAX_BYTES: usize = 1 << 20;

struct Reel {
    payload: Payload,
    /// `None` once it is no longer whole.
    copy: Option<VecDeque<Bytes>>,
    bytes: usize,
    is_over: bool,
}

#[derive(Clone)]
pub struct ReplayBody(Rc<RefCell<Reel>>);

impl ReplayBody {
    pub fn new(payload: Payload) -> Self {
        Self(Rc::new(RefCell::new(Reel { payload, copy: Some(VecDeque::new()), bytes: 0, is_over: false })))
    }

    pub fn stop_copying(&self) {
        self.0.borrow_mut().copy = None;
    }

    /// The body from its start.
    pub fn rewind(self) -> Option<impl Stream<Item = Result<Bytes, PayloadError>> + Unpin> {
        let copy = self.0.borrow_mut().copy.take()?;
        Some(futures_util::stream::iter(copy).map(Ok).chain(self))
    }
}

impl Stream for ReplayBody {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let reel = &mut *self.0.borrow_mut();
        let piece = if reel.is_over { None } else { ready!(reel.payload.poll_next_unpin(cx)) };
        match (&piece, &mut reel.copy) {
            (None, _) => reel.is_over = true,
            (Some(Ok(bytes)), Some(copy)) if reel.bytes + bytes.len() <= MAX_BYTES => {
                reel.bytes += bytes.len();
                copy.push_back(bytes.clone());
            }
            (Some(_), copy) => *copy = None,
        }
        Poll::Ready(piece)
    }
}
