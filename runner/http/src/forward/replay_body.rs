//! Keeps a copy of what a handler reads of a request's body, so that all of the body can still be forwarded afterwards.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use actix_web::dev::Payload;
use actix_web::error::PayloadError;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

/// The most of a body that is copied. This is more than any route reads before it knows that its sandbox is here,
/// except a command with a large `stdin`.
const MAX_COPIED_BYTES: usize = 1 << 20;

/// A request's body that can be rewound once. Its clones share one read position.
#[derive(Clone)]
pub struct ReplayBody(Rc<RefCell<ReplayState>>);

struct ReplayState {
    payload: Payload,
    /// Every chunk that has been read so far. This is `None` once copying has stopped, for whatever reason.
    copy: Option<VecDeque<Bytes>>,
    copied_bytes: usize,
    has_ended: bool,
}

impl ReplayBody {
    pub fn new(payload: Payload) -> Self {
        let state = ReplayState { payload, copy: Some(VecDeque::new()), copied_bytes: 0, has_ended: false };
        Self(Rc::new(RefCell::new(state)))
    }

    /// Frees the copy. The rest of the body can still be read.
    pub fn stop_copying(&self) {
        self.0.borrow_mut().copy = None;
    }

    /// Returns the body from its start. Returns `None` if too much of it has been read, if reading has failed, or if
    /// the copy has been freed.
    pub fn rewind(self) -> Option<impl Stream<Item = Result<Bytes, PayloadError>> + Unpin> {
        let copy = self.0.borrow_mut().copy.take()?;
        Some(futures_util::stream::iter(copy).map(Ok).chain(self))
    }
}

impl Stream for ReplayBody {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let state = &mut *self.0.borrow_mut();
        if state.has_ended {
            return Poll::Ready(None);
        }

        let chunk = ready!(state.payload.poll_next_unpin(cx));
        match &chunk {
            None => state.has_ended = true,
            Some(Ok(bytes)) if state.copied_bytes + bytes.len() <= MAX_COPIED_BYTES => {
                if let Some(copy) = &mut state.copy {
                    state.copied_bytes += bytes.len();
                    copy.push_back(bytes.clone());
                }
            }
            Some(_) => state.copy = None,
        }
        Poll::Ready(chunk)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, TryStreamExt, stream};

    use super::*;

    /// Returns a body of these chunks, of which the first has been read.
    fn partly_read(chunks: Vec<Bytes>) -> ReplayBody {
        let mut body = ReplayBody::new(Payload::Stream { payload: Box::pin(stream::iter(chunks).map(Ok)) });
        body.next().now_or_never().unwrap().unwrap().unwrap();
        body
    }

    #[test]
    fn a_rewound_body_has_both_the_read_and_the_unread_chunks() {
        let rewound = partly_read(vec!["read".into(), "unread".into()]).rewind().unwrap();
        let chunks: Vec<Bytes> = rewound.try_collect().now_or_never().unwrap().unwrap();
        assert_eq!(chunks, ["read", "unread"]);
    }

    #[test]
    fn a_body_that_was_read_past_the_limit_cannot_be_rewound() {
        assert!(partly_read(vec![vec![0; MAX_COPIED_BYTES + 1].into()]).rewind().is_none());
    }
}
