//! This module has the lease, which is the right to send one request to a sandbox. `reply` sends that request.
//!
//! A lease ends *cleanly* if its request is known to be over. That is so if the request was never sent, if its response
//! is complete, or if it failed with `SendError::RunFailed`. After any other end, the request may still be running, so
//! a pool does not use the sandbox again.

use std::sync::Arc;

use super::factory::Origin;
use super::state::GrantSource;
use crate::sandbox::{Connection, FailureHint, LogTail, Sandbox};

/// How a sandbox came to be ready for a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartKind {
    /// The sandbox had been used before.
    Reuse,
    /// An unused copy of the base snapshot was ready.
    Warm,
    /// A copy of the base snapshot was restored while the request waited.
    Restore,
    /// The sandbox was booted, with no snapshot of its memory.
    Boot,
    /// A paused kept sandbox was thawed.
    Resume,
    /// A suspended kept sandbox was restored from its own snapshot.
    Wake,
}

impl StartKind {
    pub(super) fn of_pooled(source: GrantSource, origin: Origin) -> Self {
        match (source, origin) {
            (GrantSource::Reused, _) => Self::Reuse,
            (_, Origin::Boot) => Self::Boot,
            (GrantSource::Warm, Origin::Restore) => Self::Warm,
            (GrantSource::JustStarted, Origin::Restore) => Self::Restore,
        }
    }

    /// Returns the name that users see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reuse => "reuse",
            Self::Warm => "warm",
            Self::Restore => "restore",
            Self::Boot => "boot",
            Self::Resume => "resume",
            Self::Wake => "wake",
        }
    }
}

/// The party that has lent a sandbox. The default methods suit a kept sandbox, which is reused in any case.
pub(super) trait Lender: Send + Sync {
    /// Ends the lease. `is_clean` is false if the request may still be running.
    fn release(&self, _is_clean: bool) {}

    /// Returns whether a clean end would let the sandbox be reused, so that an abandoned request is worth waiting for.
    fn needs_clean_release(&self) -> bool {
        false
    }

    /// Returns whether the sandbox is never captured, and its answers pass no gate. Both need the link.
    fn allows_direct_connections(&self) -> bool {
        false
    }

    /// Returns whether other requests cannot be served until this sandbox ends.
    fn is_blocking_requests(&self) -> bool {
        false
    }
}

/// The lender of a kept sandbox. It only holds the caller's guard until the lease ends.
struct KeptLender<G> {
    _guard: G,
}

impl<G: Send + Sync> Lender for KeptLender<G> {}

/// The right to send one request to a sandbox. Dropping the lease lets another request take its place.
pub struct Lease {
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) lender: Arc<dyn Lender>,
    /// The port to send the request to, if it is not meant for the sandbox's program.
    pub(super) port: Option<u16>,
    start: StartKind,
    /// Whether no request of this lease can still be running in the sandbox.
    pub(super) is_clean: bool,
    /// What [`Self::hold`] was given.
    held: Option<Box<dyn Send + Sync>>,
}

impl Lease {
    pub(super) fn new(sandbox: Arc<Sandbox>, start: StartKind, lender: Arc<dyn Lender>) -> Self {
        Self { sandbox, lender, port: None, start, is_clean: true, held: None }
    }

    /// Returns a lease on a kept sandbox, for a request to its program or to another `port`. `guard` is held until the
    /// lease ends.
    pub fn of_kept(
        sandbox: Arc<Sandbox>,
        start: StartKind,
        port: Option<u16>,
        guard: impl Send + Sync + 'static,
    ) -> Self {
        Self { sandbox, lender: Arc::new(KeptLender { _guard: guard }), port, start, is_clean: true, held: None }
    }

    /// Keeps `guard` until the lease ends. It is dropped before the sandbox can be lent again.
    pub fn hold(&mut self, guard: impl Send + Sync + 'static) {
        self.held = Some(Box::new(guard));
    }

    pub fn start(&self) -> StartKind {
        self.start
    }

    pub fn sandbox_id(&self) -> &str {
        self.sandbox.id()
    }

    /// Returns a probe that can still explain a failure after `send` has consumed the lease.
    pub fn failure_probe(&self) -> FailureProbe {
        FailureProbe { sandbox: self.sandbox.clone() }
    }

    /// Begins to collect what the program prints. Call this before `send`.
    pub async fn begin_log_tail(&self) -> LogTail {
        LogTail::begin(self.sandbox.clone()).await
    }

    /// Returns the lease if its sandbox is alive. Otherwise the lease ends uncleanly, so the sandbox is not lent again.
    pub(super) fn into_alive(mut self) -> Option<Self> {
        if self.sandbox.is_alive() {
            return Some(self);
        }
        self.is_clean = false;
        None
    }

    /// Ends the lease cleanly, and keeps the request's connection for reuse. Dropping `self` then gives the sandbox
    /// back to its pool.
    pub(super) fn finish(mut self, connection: Option<Connection>) {
        if let Some(connection) = connection {
            self.sandbox.return_connection(connection);
        }
        self.is_clean = true;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.held = None;
        self.lender.release(self.is_clean);
    }
}

/// A handle for asking a sandbox why a request went wrong. Ask before dropping the request, as that may destroy the
/// sandbox.
pub struct FailureProbe {
    sandbox: Arc<Sandbox>,
}

impl FailureProbe {
    /// Returns a likely cause of a failure that the program did not explain.
    pub async fn hint(&self) -> FailureHint {
        self.sandbox.hint().await
    }

    /// Returns the best explanation of a failure. See [`Sandbox::explain_failure`].
    pub async fn explain_failure(&self, symptom: &str) -> String {
        self.sandbox.explain_failure(symptom).await
    }
}
