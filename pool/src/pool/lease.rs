//! Room for one request in a sandbox.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper::{Request, Response};

use super::ledger::Found;
use crate::sandbox::{Answer, Connection};
use crate::{Body, Hint, Origin, Sandbox, SendError};

/// A request whose caller has left gets this long to finish. Only a whole response proves that it is over; without one,
/// the sandbox is not used again.
const GRACE: Duration = Duration::from_millis(250);

const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOKS_BEFORE_EVICTION: usize = 3;

/// How the sandbox came to be ready for a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Reuse,
    Warm,
    Restore,
    Boot,
    Resume,
    Wake,
}

impl Start {
    pub(super) fn of(found: Found, origin: Origin) -> Self {
        match (found, origin) {
            (Found::Serving, _) => Start::Reuse,
            (_, Origin::Boot) => Start::Boot,
            (Found::OnShelf, Origin::Restore) => Start::Warm,
            (Found::JustStarted, Origin::Restore) => Start::Restore,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Start::Reuse => "reuse",
            Start::Warm => "warm",
            Start::Restore => "restore",
            Start::Boot => "boot",
            Start::Resume => "resume",
            Start::Wake => "wake",
        }
    }
}

/// Whose room a lease takes.
pub(super) trait Holder: Send + Sync {
    /// `clean` is false if the request may still be running.
    fn release(&self, _clean: bool) {}

    /// Whether it matters that an abandoned request is over.
    fn wants_proof(&self) -> bool {
        false
    }

    fn is_in_the_way(&self) -> bool {
        false
    }
}

struct Guarded<G>(G);

impl<G: Send + Sync> Holder for Guarded<G> {}

/// Dropping it frees the room. If its request may still be running, a pooled sandbox is not used again.
pub struct Lease {
    sandbox: Arc<Sandbox>,
    holder: Arc<dyn Holder>,
    /// In place of the program's own.
    port: Option<u16>,
    start: Start,
    clean: bool,
}

impl Lease {
    pub(super) fn new(sandbox: Arc<Sandbox>, start: Start, holder: Arc<dyn Holder>) -> Self {
        Self { sandbox, holder, port: None, start, clean: true }
    }

    /// For a kept sandbox: its program, or another `port`. `guard` is held until the exchange is over.
    pub fn of_kept(sandbox: Arc<Sandbox>, start: Start, port: Option<u16>, guard: impl Send + Sync + 'static) -> Self {
        Self { sandbox, holder: Arc::new(Guarded(guard)), port, start, clean: true }
    }

    pub fn start(&self) -> Start {
        self.start
    }

    pub fn sandbox_id(&self) -> &str {
        self.sandbox.id()
    }

    /// A dead sandbox is let go for good.
    pub(super) fn unless_dead(mut self) -> Option<Self> {
        self.clean = self.sandbox.is_alive();
        self.clean.then_some(self)
    }

    pub fn inquiry(&self) -> Inquiry {
        Inquiry(self.sandbox.clone())
    }

    /// Returns at the response's head. The lease lasts until the end of its body.
    pub async fn send(mut self, request: Request<Body>) -> Result<Response<Reply>, SendError> {
        self.clean = false;
        let sandbox = self.sandbox.clone();
        let port = self.port;
        let answer = self.sandbox.host.with_own_timers(async move { sandbox.send(request, port).await });
        let mut sent = Sent { lease: Some(self), answer: Some(answer.boxed()) };
        let outcome = match &mut sent.answer {
            Some(answer) => answer.await,
            None => std::future::pending().await,
        };
        let mut lease = sent.lease.take();
        let (response, connection) = outcome.inspect_err(|error| {
            lease.iter_mut().for_each(|lease| lease.clean = matches!(error, SendError::RunFailed(_)));
        })?;
        let is_upgrade = response.status() == hyper::StatusCode::SWITCHING_PROTOCOLS;
        let kind =
            response.headers().get("content-type").and_then(|kind| kind.as_bytes().split(|&byte| byte == b';').next());
        let is_endless =
            is_upgrade || kind.is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"));
        Ok(response.map(|body| {
            let mut reply = Reply {
                body,
                connection: connection.filter(|_| !is_upgrade),
                lease,
                may_linger: !is_upgrade,
                is_endless,
            };
            if reply.body.is_end_stream() && !is_upgrade {
                reply.complete();
            }
            reply
        }))
    }

    /// Holds the room a little longer, in case the exchange completes. `rest` gives what is left of it if it does.
    fn linger(self, rest: impl Future<Output = Option<Option<Connection>>> + Send + 'static) {
        if !self.holder.wants_proof() {
            return;
        }
        let host = self.sandbox.host.clone();
        let mut lease = self;
        host.spawn(async move {
            if let Ok(Some(connection)) = tokio::time::timeout(GRACE, rest).await {
                connection.into_iter().for_each(|connection| lease.sandbox.keep(connection));
                lease.clean = true;
            }
            drop(lease);
        });
    }
}

async fn discard(mut body: Body) -> Option<()> {
    while let Some(frame) = body.frame().await {
        frame.ok()?;
    }
    Some(())
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.holder.release(self.clean);
    }
}

/// Asks a sandbox why a request went wrong. Ask before the request is dropped, while the sandbox is still there.
pub struct Inquiry(Arc<Sandbox>);

impl Inquiry {
    pub async fn hint(&self) -> Hint {
        self.0.hint().await
    }

    pub async fn cause_or(&self, seen: &str) -> String {
        self.0.cause_or(seen).await
    }
}

/// A request whose response has not begun.
struct Sent {
    lease: Option<Lease>,
    answer: Option<BoxFuture<'static, Result<Answer, SendError>>>,
}

impl Drop for Sent {
    fn drop(&mut self) {
        if let (Some(lease), Some(answer)) = (self.lease.take(), self.answer.take()) {
            lease.linger(async {
                let (response, connection) =
                    answer.await.ok().filter(|(response, _)| !response.status().is_informational())?;
                discard(response.into_body()).await.map(|()| connection)
            });
        }
    }
}

/// A response's body. After a `101` it is empty, and holds the lease until `complete` or its drop.
pub struct Reply {
    body: Body,
    connection: Option<Connection>,
    lease: Option<Lease>,
    /// Whether reading on could show that the request is over.
    may_linger: bool,
    /// A WebSocket or an event stream.
    is_endless: bool,
}

impl Reply {
    /// The lease ends before the last piece is handed on, so that the same caller's next request finds the room free.
    /// Cancel safe. After an error, ask for no more.
    pub async fn next_piece(&mut self) -> io::Result<Option<Bytes>> {
        while self.lease.is_some() {
            let frame = self.body.frame().await.transpose().inspect_err(|_| self.may_linger = false)?;
            if frame.is_none() || self.body.is_end_stream() {
                self.complete();
            }
            if let Some(piece) = frame.and_then(|frame| frame.into_data().ok()).filter(|piece| !piece.is_empty()) {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// Returns if this is an endless stream that has for some time kept its pool from serving anyone: its sandbox takes
    /// no more requests, and there is no room for another.
    pub fn eviction(&self) -> impl Future<Output = ()> + use<> {
        let place = self.lease.as_ref().filter(|_| self.is_endless).map(|lease| lease.holder.clone());
        async move {
            let Some(holder) = place else { return std::future::pending().await };
            let mut looks = 0;
            while looks < LOOKS_BEFORE_EVICTION {
                tokio::time::sleep(LOOK_EVERY).await;
                looks = if holder.is_in_the_way() { looks + 1 } else { 0 };
            }
        }
    }

    /// Whether no piece is left.
    pub fn is_over(&self) -> bool {
        self.lease.is_none()
    }

    /// The request is over, and the sandbox may serve another.
    pub fn complete(&mut self) {
        if let Some(mut lease) = self.lease.take() {
            self.connection.take().into_iter().for_each(|connection| lease.sandbox.keep(connection));
            lease.clean = true;
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take().filter(|_| self.may_linger) {
            let body = std::mem::take(&mut self.body);
            let mut connection = self.connection.take();
            let is_endless = self.is_endless;
            // Leaving is how an event stream ends. It is over once the program has closed its side too.
            connection.iter_mut().filter(|_| is_endless).for_each(Connection::hang_up);
            lease.linger(async move { (discard(body).await.is_some() || is_endless).then_some(connection) });
        }
    }
}
