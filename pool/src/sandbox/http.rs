//! HTTP/1.1 to the program in a sandbox.

use std::error::Error;
use std::io;
use std::iter::successors;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hearth_link::Handle;
use hearth_link::message::{self, NOT_CONNECTED};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout, timeout_at};

use super::driver::Driver;
use super::owner::GUEST_DEADLINE;
use super::{DYING, Sandbox, ask};
use crate::Protocol;

/// A connection that has rested longer is not used again: the program might close it just as the request goes out, and
/// then nobody could tell whether that request ran.
const REUSE_WITHIN: Duration = Duration::from_millis(500);
/// Some programs close each connection after its response, and do not say so. Until one of a version's connections has
/// served twice, each gets this long to be closed.
const CLOSED_WITHIN: Duration = Duration::from_millis(100);
const REHEARSE_AFTER: Duration = Duration::from_millis(50);
const MAX_RESPONSE_HEADERS: usize = 500;
/// A connection is ready again at once, unless its last request was answered before it was all sent.
const READY_WITHIN: Duration = Duration::from_millis(50);

/// A longer body may still be on its way when nobody waits for the response any more.
const SENT_AT_ONCE_BYTES: u64 = 16 << 10;

/// A program may answer although the kernel has killed one of its processes for memory. That is this request's failure,
/// and must not become the next one's. A quicker request cannot have eaten much, and is spared the look.
const EXAMINE_AFTER: Duration = Duration::from_millis(20);

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// No byte of the request reached the program, so it is safe to send it again.
    #[error("{0}")]
    Unreached(String),
    #[error("{0}")]
    MayHaveRun(String),
    /// A handler, or a program that is run for each request, has failed. The sandbox is as good as before.
    #[error("{0}")]
    RunFailed(String),
}

pub(crate) struct Connection {
    sender: http1::SendRequest<Body>,
    driver: Driver,
    stream: Handle,
    last_used: Instant,
    is_reusable: bool,
}

impl Connection {
    /// The program reads the end of its input, as when a client leaves. What it then does can still be seen.
    pub fn hang_up(&mut self) {
        self.is_reusable = false;
        self.stream.finish();
    }
}

/// A response's head and body, and the connection to `keep` once that body has been read.
pub(crate) type Answer = (Response<Body>, Option<Connection>);

impl Sandbox {
    /// To the program, or to whatever listens on `port`.
    pub(crate) async fn send(&self, request: Request<Body>, port: Option<u16>) -> Result<Answer, SendError> {
        let began = Instant::now();
        let answer = self.deliver(request, port).await?;
        if began.elapsed() >= EXAMINE_AFTER
            && let Some(end) = self.examine().await
        {
            return Err(SendError::MayHaveRun(end.to_string()));
        }
        Ok(answer)
    }

    async fn deliver(&self, mut request: Request<Body>, port: Option<u16>) -> Result<Answer, SendError> {
        let purpose = match (port, &self.protocol) {
            (Some(port), _) => message::Request::Connect(port),
            (None, &Protocol::Http { port }) if self.revives.load(Ordering::Relaxed) => message::Request::Serve(port),
            (None, &Protocol::Http { port }) => message::Request::Connect(port),
            (None, Protocol::Lambda { name, timeout }) => {
                return Ok((self.invoke(request, name, *timeout).await?, None));
            }
            (None, Protocol::Stdio | Protocol::None) => return Ok((self.run(request).await?, None)),
        };
        // A program that leaves a body unread takes it for the next request, and its answer would go to the next caller.
        let has_body = !request.body().is_end_stream();
        if has_body && request.method().is_idempotent() && request.method() != Method::PUT {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let (response, mut connection) = self.exchange(&purpose, port.is_none(), request).await?;
        // After an exception, uvicorn and others answer 500 and then close without warning.
        connection.is_reusable = port.is_none() && response.status().as_u16() < if has_body { 300 } else { 500 };
        if response
            .headers()
            .get_all("transfer-encoding")
            .iter()
            .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
        {
            return Err(SendError::MayHaveRun(
                "the program's answer has a `Transfer-Encoding` other than chunked; use `Content-Encoding`".into(),
            ));
        }
        if response.status().is_informational() {
            connection.driver.run_apart(&self.host, true);
        }
        Ok((
            response.map(|body| {
                connection
                    .driver
                    .feed(body)
                    .map_err(|_| {
                        io::Error::other(
                            "the program closed the connection, or broke its framing, before the body's end",
                        )
                    })
                    .boxed_unsync()
            }),
            Some(connection),
        ))
    }

    async fn exchange(
        &self,
        purpose: &message::Request,
        may_reuse: bool,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Connection), SendError> {
        let is_long = request.body().size_hint().upper().is_none_or(|bytes| bytes > SENT_AT_ONCE_BYTES);
        while may_reuse && let Some(mut connection) = self.take_idle_connection() {
            let Connection { sender, driver, last_used, .. } = &mut connection;
            let is_closed = !self.keeps_alive.load(Ordering::Relaxed)
                && timeout_at(*last_used + CLOSED_WITHIN, driver.ended()).await.is_ok();
            if is_closed || !matches!(timeout(READY_WITHIN, driver.during(sender.ready())).await, Ok(Ok(()))) {
                continue;
            }
            driver.run_apart(&self.host, is_long);
            match driver.during(sender.try_send_request(request)).await {
                Ok(response) => {
                    self.keeps_alive.store(true, Ordering::Relaxed);
                    return Ok((response, connection));
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(self.explain(&error.into_error()).await),
                },
            }
        }
        let mut connection = self.connect(purpose).await.map_err(|error| SendError::Unreached(error.to_string()))?;
        // A program that closes each connection may wait until this end has closed it too.
        let may_close = !may_reuse || !self.keeps_alive.load(Ordering::Relaxed);
        connection.driver.run_apart(&self.host, is_long || may_close);
        match connection.driver.during(connection.sender.send_request(request)).await {
            Ok(response) => Ok((response, connection)),
            Err(error) => Err(self.explain(&error).await),
        }
    }

    /// Unless a request comes first, opens a connection and closes it, so that a copy has touched the pages for that.
    pub(crate) fn rehearse(&self) {
        let Protocol::Http { port } = self.protocol else { return };
        let link = self.link.clone();
        let has_connected = self.has_connected.clone();
        self.host.spawn(async move {
            tokio::time::sleep(REHEARSE_AFTER).await;
            if !has_connected.load(Ordering::Relaxed) {
                let _ = timeout(GUEST_DEADLINE, ask::<()>(&link, &message::Request::AwaitPort(port))).await;
            }
        });
    }

    pub(crate) fn keep(&self, mut connection: Connection) {
        connection.last_used = Instant::now();
        if connection.is_reusable && connection.driver.ended().now_or_never().is_none() {
            self.idle_connections.lock().push(connection);
        }
    }

    fn take_idle_connection(&self) -> Option<Connection> {
        let mut idle = self.idle_connections.lock();
        idle.retain(|connection| connection.last_used.elapsed() < REUSE_WITHIN);
        idle.pop()
    }

    async fn connect(&self, purpose: &message::Request) -> io::Result<Connection> {
        self.has_connected.store(true, Ordering::Relaxed);
        let stream = self.link.open(&purpose.encode()?)?;
        let handle = stream.handle();
        let mut builder = http1::Builder::new();
        let handshake =
            builder.title_case_headers(true).max_headers(MAX_RESPONSE_HEADERS).handshake(TokioIo::new(stream)).await;
        let (sender, driver) = handshake.map_err(io::Error::other)?;
        let driver = Driver::new(driver.with_upgrades());
        Ok(Connection { sender, driver, stream: handle, last_used: Instant::now(), is_reusable: true })
    }

    async fn explain(&self, error: &hyper::Error) -> SendError {
        if successors(error.source(), |&cause| cause.source()).any(|cause| cause.to_string() == NOT_CONNECTED) {
            return SendError::Unreached(self.cause_or(NOT_CONNECTED).await);
        }
        SendError::MayHaveRun(match error.is_parse() {
            true => format!("the program's answer is not valid HTTP ({error})"),
            false => self.cause_or("the program closed the connection without an answer").await,
        })
    }

    /// The sandbox's end if it is ending, or else what was `seen`, with any limit that it is at.
    pub async fn cause_or(&self, seen: &str) -> String {
        let explained = async {
            tokio::time::sleep(DYING).await;
            let hint = self.hint().await;
            // The question fails at once if the sandbox has just died, and its owner is then about to say why.
            if !self.is_alive() {
                tokio::time::sleep(DYING * 8).await;
            }
            format!("{seen}{hint}")
        };
        let mut watch = self.watch();
        tokio::select! {
            biased;
            end = watch.ended() => end.to_string(),
            explained = explained => explained,
        }
    }
}
