//! This module polls the future that moves the bytes of one of hyper's connections.
//!
//! That future usually gets a task of its own. But such a task would run on another thread, and each request would have
//! to wake that thread several times. So whoever waits for the response polls the connection's future too.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, Shared};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::task::AbortHandle;

use crate::host::Host;

/// The future of a hyper connection, which completes when the connection closes. Polling any clone drives it.
type ConnectionFuture = Shared<BoxFuture<'static, ()>>;

/// The owner of one connection's future.
pub(super) struct Driver {
    /// Only clones of this future are polled. Dropping a clone drops its waker, so a task that no longer waits is not
    /// woken.
    connection: ConnectionFuture,
    background_task: Option<AbortHandle>,
}

impl Driver {
    pub fn new(connection: impl Future + Send + 'static) -> Self {
        Self { connection: connection.map(drop).boxed().shared(), background_task: None }
    }

    /// Makes a task drive the connection too, for I/O that must go on while nobody waits for the response.
    pub fn start_background_task(&mut self, host: &Host) {
        if self.background_task.is_none() {
            self.background_task = Some(host.spawn(self.connection.clone()).abort_handle());
        }
    }

    /// Leaves the driving to whoever waits for the response, which saves waking another thread. The connection stays
    /// open.
    pub fn stop_background_task(&mut self) {
        if let Some(task) = self.background_task.take() {
            task.abort();
        }
    }

    /// Returns a future that drives the connection until it closes.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.connection.clone()
    }

    /// Drives the connection until `future` completes, and returns that future's output.
    pub async fn drive_until<T>(&self, future: impl Future<Output = T>) -> T {
        let mut connection = self.connection.clone().fuse();
        let mut future = pin!(future);
        poll_fn(|context| {
            let _ = connection.poll_unpin(context);
            future.as_mut().poll(context)
        })
        .await
    }

    /// Wraps a response's body so that reading it drives the connection.
    pub fn wrap_body(&self, body: Incoming) -> DrivingBody {
        DrivingBody { body, connection: self.connection.clone().fuse() }
    }
}

/// A response's body that polls its connection each time that it is polled itself.
pub(super) struct DrivingBody {
    body: Incoming,
    connection: Fuse<ConnectionFuture>,
}

impl Body for DrivingBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let _ = self.connection.poll_unpin(context);
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
