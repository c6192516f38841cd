//! This module sends HTTP/1.1 requests to a server in a sandbox, and decides when a connection may be used again.
//!
//! Reuse is cautious. If a program closes a connection just as a request goes out on it, nobody can tell whether that
//! request ran, so it cannot be retried.

use std::error::Error;
use std::io;
use std::iter::successors;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use hearth_link::{ResetKind, StreamReset, message};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, HeaderValue, TRANSFER_ENCODING};
use hyper::{Method, Request, Response, StatusCode};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout, timeout_at};

use super::Sandbox;
use super::body::{Body, SendError};
use super::connection::{Connection, ResponseAndConnection};
use super::guest::{self, GUEST_TIMEOUT};
use crate::spec::Protocol;

/// A connection that has been idle for longer is not used again, as the program's own keep-alive timer might close it.
pub(super) const MAX_IDLE_TIME: Duration = Duration::from_millis(500);
/// Some programs close each connection after its response, and do not say so. Until a program is known to keep
/// connections alive, it gets this long after each response to close the connection.
const SILENT_CLOSE_WAIT: Duration = Duration::from_millis(100);
/// How long an idle connection gets to become ready. It is ready at once, unless its last request was answered before
/// all of that request had been sent.
const READY_TIMEOUT: Duration = Duration::from_millis(50);
/// A request body of more than this may still be on its way when nobody waits for the response any more.
const MAX_SHORT_BODY_BYTES: u64 = 16 << 10;
/// How long a restored sandbox waits for a real request before it opens a connection of its own.
const PREFAULT_DELAY: Duration = Duration::from_millis(50);

/// The server inside a sandbox that a request is for.
#[derive(Clone, Copy)]
pub(super) enum HttpTarget<'a> {
    /// The sandbox's program, which listens on this port.
    Program(u16),
    /// The same, where a direct connection is allowed, for a caller on this runtime.
    PooledProgram(u16, &'a Handle),
    /// Whatever listens on this port. Connections to such a server are never reused.
    OtherPort(u16),
}

impl HttpTarget<'_> {
    fn allows_reuse(self) -> bool {
        !matches!(self, Self::OtherPort(_))
    }
}

impl Sandbox {
    /// Sends a request, and returns once the response's head has arrived.
    pub(super) async fn send_http(
        &self,
        mut request: Request<Body>,
        target: HttpTarget<'_>,
    ) -> Result<ResponseAndConnection, SendError> {
        // A program that leaves a body unread takes it for the next request, and the answer to that would go to the
        // next caller. Programs seldom read the body of a method such as GET or DELETE.
        let has_body = !request.body().is_end_stream();
        if has_body && request.method().is_idempotent() && request.method() != Method::PUT {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }

        let (response, mut connection) = self.exchange(request, target).await?;

        // After an exception, uvicorn and others answer 500 and then close without warning. And a program that
        // redirects or rejects a request has probably not read its body.
        let first_unsafe_status =
            if has_body { StatusCode::MULTIPLE_CHOICES } else { StatusCode::INTERNAL_SERVER_ERROR };
        connection.is_reusable = target.allows_reuse() && response.status() < first_unsafe_status;
        check_transfer_encoding(&response)?;
        // An upgrade has no body whose reader would drive the connection.
        if response.status().is_informational() {
            connection.driver.start_background_task(&self.host);
        }

        let cut_short =
            |_| io::Error::other("the program closed the connection, or broke its framing, before the body's end");
        let response = response.map(|body| connection.driver.wrap_body(body).map_err(cut_short).boxed_unsync());
        Ok((response, Some(connection)))
    }

    /// Sends a request on an idle connection if one is usable, and otherwise on a new connection.
    async fn exchange(
        &self,
        mut request: Request<Body>,
        target: HttpTarget<'_>,
    ) -> Result<(Response<Incoming>, Connection), SendError> {
        let has_long_body = request.body().size_hint().upper().is_none_or(|bytes| bytes > MAX_SHORT_BODY_BYTES);

        while target.allows_reuse()
            && let Some(mut connection) = self.take_idle_connection(target).await
        {
            if !self.await_usable(&mut connection).await {
                continue;
            }
            if has_long_body {
                connection.driver.start_background_task(&self.host);
            } else {
                connection.driver.stop_background_task();
            }
            match connection.driver.drive_until(connection.sender.try_send_request(request)).await {
                Ok(response) => {
                    // A second response on one connection shows that the program supports keep-alive.
                    self.habits.keeps_alive.store(true, Ordering::Relaxed);
                    return Ok((response, connection));
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(self.classify_http_error(&error.into_error()).await),
                },
            }
        }

        // Some servers count the time for a request's body from the connection's start, so a long body needs a new one.
        let may_use_ready = matches!(target, HttpTarget::Program(_)) && !has_long_body;
        let ready = if may_use_ready { self.take_ready_connection() } else { None };
        let is_ready_connection = ready.is_some();
        let connected = match ready {
            Some(stream) => Connection::relayed(stream).await,
            None => self.connect(target).await,
        };
        let mut connection = connected.map_err(|error| SendError::Unreached(error.to_string()))?;
        // The request is queued before anything drives the connection. Otherwise the guest's reset could end the
        // connection first, and the request would fail without the reason.
        let response = connection.sender.send_request(request);
        // A program that closes each connection may wait until this end has closed it too.
        let may_be_closed = !target.allows_reuse() || !self.habits.keeps_alive.load(Ordering::Relaxed);
        if has_long_body || may_be_closed {
            connection.driver.start_background_task(&self.host);
        }
        let outcome = self.await_first_response(connection.driver.drive_until(response)).await;
        let was_served = outcome.as_ref().is_ok_and(|response| response.status() != StatusCode::REQUEST_TIMEOUT);
        if is_ready_connection && !was_served {
            self.habits.idle_tolerance.withdraw();
        }
        match outcome {
            Ok(response) => Ok((response, connection)),
            Err(error) => Err(self.classify_http_error(&error).await),
        }
    }

    /// Waits briefly to see whether an idle connection is still open and can take a request.
    async fn await_usable(&self, connection: &mut Connection) -> bool {
        if !self.habits.keeps_alive.load(Ordering::Relaxed) {
            let deadline = connection.last_used + SILENT_CLOSE_WAIT;
            let was_closed = timeout_at(deadline, connection.driver.closed()).await.is_ok();
            if was_closed {
                return false;
            }
        }
        let ready = connection.driver.drive_until(connection.sender.ready());
        matches!(timeout(READY_TIMEOUT, ready).await, Ok(Ok(())))
    }

    /// Keeps a connection for the next request, if it can be reused. Call this once its response has been read.
    pub(crate) fn return_connection(&self, mut connection: Connection) {
        connection.last_used = Instant::now();
        connection.request_count = connection.request_count.saturating_add(1);
        let is_open = connection.is_reusable && connection.driver.closed().now_or_never().is_none();
        if is_open && !self.crowding.take_pending_close() {
            self.idle_connections.lock().push(connection);
        }
    }

    /// Takes an idle connection, or a direct one in its place.
    async fn take_idle_connection(&self, target: HttpTarget<'_>) -> Option<Connection> {
        let HttpTarget::PooledProgram(port, runtime) = target else { return self.pop_idle_connection(|_| true) };
        let idle = self.pop_idle_connection(|connection| connection.is_on(runtime))?;
        idle.reuse_on(runtime);
        self.replace_if_busy(idle, port, runtime).await
    }

    /// Takes the most recently used of the preferred connections, or else of all. Closes those that have been idle for
    /// too long.
    fn pop_idle_connection(&self, is_preferred: impl Fn(&Connection) -> bool) -> Option<Connection> {
        let mut idle = self.idle_connections.lock();
        close_expired(&mut idle);
        let position = idle.iter().rposition(is_preferred).or(idle.len().checked_sub(1))?;
        Some(idle.remove(position))
    }

    /// Closes the connections that have been idle for too long to be used again. Otherwise the program would have to
    /// handle their end just when the next request comes.
    pub(super) fn close_expired_connections(&self) {
        self.note_if_left_open();
        close_expired(&mut self.idle_connections.lock());
    }

    /// Closes the idle connections and the ready one.
    pub(super) fn close_unused_connections(&self) {
        self.idle_connections.lock().clear();
        self.ready_connection.lock().take();
    }

    /// Records that the program leaves connections open, if it has had the time to close the oldest idle one. Call
    /// this only while the program runs.
    pub(super) fn note_if_left_open(&self) {
        if let Some(oldest) = self.idle_connections.lock().first()
            && oldest.last_used.elapsed() >= SILENT_CLOSE_WAIT
            && oldest.driver.closed().now_or_never().is_none()
        {
            self.habits.leaves_connections_open.store(true, Ordering::Relaxed);
        }
    }

    /// Opens a new connection. The relay does not wait for the guest, so a closed port shows only when a request is sent.
    async fn connect(&self, target: HttpTarget<'_>) -> io::Result<Connection> {
        self.has_connected.store(true, Ordering::Relaxed);
        let request = match target {
            HttpTarget::PooledProgram(port, runtime) => match self.connect_directly_if_set(port, runtime).await {
                Some(direct) => return Ok(direct),
                None => message::Request::Connect(port),
            },
            HttpTarget::Program(port) if self.restarts_program.load(Ordering::Relaxed) => message::Request::Serve(port),
            HttpTarget::Program(port) | HttpTarget::OtherPort(port) => message::Request::Connect(port),
        };
        Connection::relayed(self.link.open(&request.encode()?)?).await
    }

    /// Has the guest open and close a connection to the program, unless a request comes first. A restored sandbox
    /// thereby faults in the pages that a connection needs, so that its first request does not wait for them.
    pub(crate) fn prefault_connection(&self) {
        let Protocol::Http { port } = self.protocol else { return };
        let link = self.link.clone();
        let has_connected = self.has_connected.clone();
        self.host.spawn(async move {
            tokio::time::sleep(PREFAULT_DELAY).await;
            if !has_connected.load(Ordering::Relaxed) {
                let _ = timeout(GUEST_TIMEOUT, guest::ask::<()>(&link, &message::Request::AwaitPort(port))).await;
            }
        });
    }

    /// Decides whether a request that hyper has failed may have reached the program, and explains the failure.
    async fn classify_http_error(&self, error: &hyper::Error) -> SendError {
        if was_never_connected(error) {
            SendError::Unreached(self.explain_failure(&StreamReset::not_connected().to_string()).await)
        } else if error.is_parse() {
            SendError::MayHaveRun(format!("the program's answer is not valid HTTP ({error})"))
        } else {
            SendError::MayHaveRun(self.explain_failure("the program closed the connection without an answer").await)
        }
    }
}

/// Closes the connections that have been idle for [`MAX_IDLE_TIME`]. `idle` is in the order of last use.
fn close_expired(idle: &mut Vec<Connection>) {
    let now = Instant::now();
    let expired = idle.partition_point(|connection| now - connection.last_used >= MAX_IDLE_TIME);
    idle.drain(..expired);
}

/// Rejects any transfer coding but `chunked`. hyper decodes no other, so the caller would get a body it cannot read.
fn check_transfer_encoding(response: &Response<Incoming>) -> Result<(), SendError> {
    for coding in response.headers().get_all(TRANSFER_ENCODING) {
        if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") {
            return Err(SendError::MayHaveRun(
                "the program's answer has a `Transfer-Encoding` other than chunked; use `Content-Encoding`".into(),
            ));
        }
    }
    Ok(())
}

/// Returns whether the guest reset the stream because nothing accepted its connection.
fn was_never_connected(error: &hyper::Error) -> bool {
    let mut causes = successors(error.source(), |&cause| cause.source());
    causes.any(|cause| ResetKind::of(&cause.to_string()) == ResetKind::NotConnected)
}
