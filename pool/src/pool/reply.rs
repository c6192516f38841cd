//! This module sends a lease's request, and holds the lease until the response has been read.
//!
//! If the caller leaves early, the rest of the response is read in the background for a moment. When it arrives in
//! time, the lease still ends cleanly, and the sandbox can be reused.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Body as _;
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response, StatusCode};
use tokio::runtime::Handle;

use super::lease::Lease;
use crate::sandbox::{Body, Connection, ResponseAndConnection, SendError, Target};

/// How long a request whose caller has left may take to finish.
const ABANDONED_GRACE: Duration = Duration::from_millis(250);

/// How often an endless stream checks whether it keeps other requests waiting.
const EVICTION_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How many of those checks in a row must find that it does before the stream is evicted.
const CHECKS_BEFORE_EVICTION: usize = 3;

/// What became of a request whose caller had left.
enum Abandoned {
    /// The request is over. Its connection, if it had one, may be reused.
    Finished(Option<Connection>),
    MayStillRun,
}

impl Lease {
    /// Sends the request, and returns when the head of the response has arrived. The lease lasts until the end of the
    /// response's body.
    pub async fn send(mut self, request: Request<Body>) -> Result<Response<Reply>, SendError> {
        // From here on the request may be running, so the lease is unclean until something shows that it is over.
        self.is_clean = false;
        let sandbox = self.sandbox.clone();
        let target = match self.port {
            Some(port) => Target::Port(port),
            None if self.lender.allows_direct_connections() => Target::PooledProgram(Handle::current()),
            None => Target::Program,
        };
        let response = self.sandbox.host.with_own_timers(async move { sandbox.send(request, target).await });

        let mut in_flight = InFlight { lease: Some(self), response: Some(response.boxed()) };
        let outcome = match &mut in_flight.response {
            Some(response) => response.await,
            // Only `drop` takes the future out, so this cannot happen.
            None => std::future::pending().await,
        };
        // Taking the lease out keeps `InFlight` from treating the request as abandoned.
        let mut lease = in_flight.lease.take();

        match outcome {
            Ok((response, connection)) => Ok(Reply::wrap(response, connection, lease)),
            Err(error) => {
                if let Some(lease) = &mut lease {
                    lease.is_clean = matches!(error, SendError::RunFailed(_));
                }
                Err(error)
            }
        }
    }

    /// Holds the lease of an abandoned request a little longer, and ends it cleanly if `rest` finishes the request. If
    /// the lender has no use for a clean end, the lease ends at once.
    fn finish_in_background(self, rest: impl Future<Output = Abandoned> + Send + 'static) {
        if !self.lender.needs_clean_release() {
            return;
        }
        let host = self.sandbox.host.clone();
        host.spawn(async move {
            match tokio::time::timeout(ABANDONED_GRACE, rest).await {
                Ok(Abandoned::Finished(connection)) => self.finish(connection),
                Ok(Abandoned::MayStillRun) | Err(_) => drop(self),
            }
        });
    }
}

/// A request whose response has not begun. If this is dropped with its lease still in it, the caller has left.
struct InFlight {
    lease: Option<Lease>,
    response: Option<BoxFuture<'static, Result<ResponseAndConnection, SendError>>>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Some(lease) = self.lease.take() else { return };
        let Some(response) = self.response.take() else { return };
        lease.finish_in_background(async {
            let Ok((response, connection)) = response.await else { return Abandoned::MayStillRun };
            // After an upgrade, the end of the body does not mean that the request is over.
            if response.status().is_informational() {
                return Abandoned::MayStillRun;
            }
            match discard(response.into_body()).await {
                Ok(()) => Abandoned::Finished(connection),
                Err(_) => Abandoned::MayStillRun,
            }
        });
    }
}

/// The body of a response, which holds the request's lease. After a `101` status the body is empty, and it holds the
/// lease until it is completed or dropped.
pub struct Reply {
    body: Body,
    connection: Option<Connection>,
    /// The lease, until the request is over.
    lease: Option<Lease>,
    /// Whether reading the rest of the body could show that the request is over.
    can_finish_in_background: bool,
    /// Whether the response is a WebSocket or an event stream, which need never end.
    is_endless: bool,
}

impl Reply {
    /// Puts the lease and the connection into the response's body.
    fn wrap(response: Response<Body>, connection: Option<Connection>, lease: Option<Lease>) -> Response<Self> {
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let is_endless = is_upgrade || is_event_stream(&response);
        // An upgraded connection no longer speaks HTTP, so it cannot be reused.
        let connection = if is_upgrade { None } else { connection };

        let mut response =
            response.map(|body| Self { body, connection, lease, can_finish_in_background: !is_upgrade, is_endless });
        let reply = response.body_mut();
        if reply.body.is_end_stream() && !is_upgrade {
            reply.complete();
        }
        response
    }

    /// Returns the next piece of the body, or `None` at its end. This is cancel safe. Do not call it after an error.
    ///
    /// If the body's length is known, the lease ends before the last piece is returned, so that the same caller's next
    /// request finds the sandbox free.
    pub async fn next_piece(&mut self) -> io::Result<Option<Bytes>> {
        while !self.is_over() {
            let frame = match self.body.frame().await {
                Some(Ok(frame)) => frame,
                Some(Err(error)) => {
                    self.can_finish_in_background = false;
                    return Err(error);
                }
                None => {
                    self.complete();
                    break;
                }
            };
            if self.body.is_end_stream() {
                self.complete();
            }
            if let Ok(piece) = frame.into_data()
                && !piece.is_empty()
            {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// Returns a future that completes when the caller must cut this response off. That happens only to an endless
    /// stream that has kept its pool from serving anyone for some time: its sandbox takes no more requests, and the
    /// pool may not start another.
    pub fn eviction(&self) -> impl Future<Output = ()> + use<> {
        let lender = match &self.lease {
            Some(lease) if self.is_endless => Some(lease.lender.clone()),
            _ => None,
        };
        async move {
            let Some(lender) = lender else { return std::future::pending().await };
            let mut blocking_checks = 0;
            while blocking_checks < CHECKS_BEFORE_EVICTION {
                tokio::time::sleep(EVICTION_CHECK_INTERVAL).await;
                blocking_checks = if lender.is_blocking_requests() { blocking_checks + 1 } else { 0 };
            }
        }
    }

    /// Makes the body's end wait for `work`, so that the lease is still held while that runs.
    pub fn await_before_end(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        let frames = BodyStream::new(std::mem::take(&mut self.body));
        let no_frames = work.map(|()| stream::empty()).flatten_stream();
        self.body = StreamBody::new(frames.chain(no_frames)).boxed_unsync();
    }

    /// Returns whether no piece of the body is left.
    pub fn is_over(&self) -> bool {
        self.lease.is_none()
    }

    /// Declares that the request is over, so that the sandbox may serve another.
    pub fn complete(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.finish(self.connection.take());
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let Some(lease) = self.lease.take() else { return };
        if !self.can_finish_in_background {
            return;
        }

        let body = std::mem::take(&mut self.body);
        let mut connection = self.connection.take();
        let is_endless = self.is_endless;
        // An event stream normally ends with its caller leaving. The request is over once the program has closed its
        // side too, even if that cuts the body short.
        if is_endless && let Some(connection) = &mut connection {
            connection.hang_up();
        }
        lease.finish_in_background(async move {
            let is_complete = discard(body).await.is_ok();
            if is_complete || is_endless { Abandoned::Finished(connection) } else { Abandoned::MayStillRun }
        });
    }
}

fn is_event_stream(response: &Response<Body>) -> bool {
    let Some(content_type) = response.headers().get(CONTENT_TYPE) else { return false };
    let media_type = content_type.as_bytes().split(|&byte| byte == b';').next().unwrap_or_default();
    media_type.trim_ascii().eq_ignore_ascii_case(b"text/event-stream")
}

/// Reads a body to its end, and throws its content away.
async fn discard(mut body: Body) -> io::Result<()> {
    while let Some(frame) = body.frame().await {
        frame?;
    }
    Ok(())
}
