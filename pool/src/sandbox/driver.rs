//! What moves the bytes of one of hyper's connections. Whoever waits for the response polls it too, since a task of its
//! own would be on another thread, and each exchange would wake that several times.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, Shared};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::task::AbortHandle;

use crate::Host;

type Work = Shared<BoxFuture<'static, ()>>;

pub(super) struct Driver {
    /// Only its clones are polled, so that nobody is woken who no longer waits.
    work: Work,
    task: Option<AbortHandle>,
}

impl Driver {
    pub fn new(connection: impl Future + Send + 'static) -> Self {
        Self { work: connection.map(drop).boxed().shared(), task: None }
    }

    /// Whether a task also drives it, for what must go on while nobody waits.
    pub fn run_apart(&mut self, host: &Host, is_needed: bool) {
        if is_needed {
            self.task.get_or_insert_with(|| host.spawn(self.work.clone()).abort_handle());
        } else if let Some(task) = self.task.take() {
            task.abort();
        }
    }

    pub fn ended(&self) -> impl Future<Output = ()> + use<> {
        self.work.clone()
    }

    pub async fn during<T>(&self, wait: impl Future<Output = T>) -> T {
        let mut work = self.work.clone().fuse();
        let mut wait = pin!(wait);
        poll_fn(|cx| {
            let _ = work.poll_unpin(cx);
            wait.as_mut().poll(cx)
        })
        .await
    }

    pub fn feed(&self, body: Incoming) -> Fed {
        Fed { body, work: self.work.clone().fuse() }
    }
}

pub(super) struct Fed {
    body: Incoming,
    work: Fuse<Work>,
}

impl Body for Fed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let _ = self.work.poll_unpin(cx);
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
