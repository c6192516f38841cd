//! The one path by which a request reaches a function: lease a sandbox, send, and try again if nothing arrived.
//!
//! The front door, Lambda's Invoke API and the queue all use it. They differ only in how a request is sent and its
//! response is read, which each supplies as an [`Exchange`].

use std::sync::Arc;
use std::time::Duration;

use hearth_model::config::Repository;
use hearth_pool::{FailureProbe, Lease, LeaseError, StartError, StartKind, format_size};
use humantime::format_duration;
use hyper::HeaderMap;
use tokio::time::Instant;
use tracing::Span;

use crate::calls::{Chain, OpenCall, PoolWait, PoolWaits, WaitGuard};
use crate::error::{Code, Error, Result};
use crate::functions::{Function, Version};
use crate::sandboxes::{OutputGate, SandboxHandle, Sandboxes};
use crate::services::Services;
use crate::telemetry::traces;

/// A request may wait at least this long for a sandbox. A short `timeout` is meant to bound the function's own work,
/// and not the start of its sandbox.
const MIN_LEASE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many sandboxes are tried for a request that none of them has received.
const MAX_TRIES: usize = 3;

/// Says where a request should go.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// The invocation's id.
    pub id: &'a str,
    pub chain: &'a Chain,
    pub function: &'a Function,
    /// The session's sandbox, or `None` for any sandbox of the function's pool.
    pub session: Option<&'a Arc<SandboxHandle>>,
    /// Whether an error may describe the host's own problems. A caller without a key is not told of them.
    pub is_trusted: bool,
    /// When the request arrived, for the function's metrics.
    pub began: Instant,
}

/// Sends one request to a sandbox, and reads the head of the response.
pub trait Exchange {
    type Response;

    /// Checks that the request may go to this version, which may have been deployed while the request waited.
    fn admit(&self, _version: &Version) -> Result<()> {
        Ok(())
    }

    /// Sends the request over the lease. The response counts only once it has passed `gate`. This is called again only
    /// after it has returned [`SendFailure::Retry`].
    fn send(
        &mut self,
        lease: Lease,
        gate: OutputGate,
        placement: &Placement,
    ) -> impl Future<Output = std::result::Result<Self::Response, SendFailure>>;

    /// Returns the `traceparent` and `tracestate` that the request has for the sandbox. See [`trace_headers`].
    fn trace_headers(&self) -> HeaderMap;

    /// Returns the response's HTTP status.
    fn status(response: &Self::Response) -> u16;
}

/// Returns the trace headers that a sandbox gets for a request with this span. `header` looks up the request's own.
pub fn trace_headers<'a>(span: &Span, header: impl Fn(&'static str) -> Option<&'a [u8]>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for name in traces::TRACE_HEADERS {
        if let Some(Ok(value)) = header(name).map(TryInto::try_into) {
            headers.insert(name, value);
        }
    }
    traces::inject(span, &mut headers);
    headers
}

pub enum SendFailure {
    /// The program saw nothing of the request, and the request can be sent again.
    Retry(Error),
    /// The request may have run, or its body is used up.
    Final(Error),
}

impl From<Error> for SendFailure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// The sandbox that a request was sent to.
pub struct Placement {
    pub version: Arc<Version>,
    pub sandbox: String,
    pub start: StartKind,
    pub sent_at: Instant,
}

/// What came of a request.
pub struct Invoked<R> {
    /// This is `None` if the request failed before it was sent.
    pub placement: Option<Placement>,
    pub outcome: Result<R>,
}

/// A sandbox that is ready for one request.
struct Leased {
    lease: Lease,
    gate: OutputGate,
    version: Arc<Version>,
}

pub(crate) struct Invoker {
    services: Arc<Services>,
    sandboxes: Arc<Sandboxes>,
    pool_waits: PoolWaits,
}

impl Invoker {
    pub fn new(services: Arc<Services>, sandboxes: Arc<Sandboxes>) -> Self {
        Self { services, sandboxes, pool_waits: PoolWaits::default() }
    }

    /// Leases a sandbox and sends the request. A request that never arrived is tried up to [`MAX_TRIES`] times.
    pub async fn invoke<E: Exchange>(&self, call: Call<'_>, mut exchange: E) -> Invoked<E::Response> {
        let mut tries = 1;
        loop {
            let is_retry = tries > 1;
            let leased = match call.session {
                Some(session) => self.lease_session(call.function, session).await,
                None => self.lease_pooled(call, is_retry).await,
            };
            let Leased { mut lease, gate, version } = match leased {
                Ok(leased) => leased,
                Err(error) => return Invoked { placement: None, outcome: Err(error) },
            };
            if let Err(error) = exchange.admit(&version) {
                return Invoked { placement: None, outcome: Err(error) };
            }

            let sandbox = lease.sandbox_id().to_owned();
            if !call.function.current_version().record.settings.permissions.invoke.is_empty() {
                let open = OpenCall {
                    id: call.id.into(),
                    chain: call.chain.clone(),
                    trace_headers: exchange.trace_headers(),
                    memory_bytes: version.record.settings.limits.memory_bytes,
                };
                lease.hold(self.services.egress.open_calls.open(&sandbox, open));
            }
            let placement = Placement { version, sandbox, start: lease.start(), sent_at: Instant::now() };
            let outcome = match exchange.send(lease, gate, &placement).await {
                Ok(response) => {
                    let metrics = &call.function.telemetry.metrics;
                    metrics.count_response(placement.start, E::status(&response), call.began.elapsed());
                    Ok(response)
                }
                Err(SendFailure::Retry(_)) if tries < MAX_TRIES => {
                    tries += 1;
                    continue;
                }
                Err(SendFailure::Retry(error) | SendFailure::Final(error)) => Err(error),
            };
            return Invoked { placement: Some(placement), outcome };
        }
    }

    /// Waits for a sandbox of the function's pool. A retry goes to the front of the queue, as it has waited once
    /// already.
    async fn lease_pooled(&self, call: Call<'_>, is_retry: bool) -> Result<Leased> {
        let function = call.function;
        let timeout = {
            let version = function.current_version();
            self.services.check_fits_quota(&function.key.org, version.record.settings.limits.memory_bytes)?;
            lease_timeout(&version)
        };
        let wait = if call.chain.has_waiting_calls() { Some(self.check_for_deadlock(call)?) } else { None };
        // Behind other requests, a call would wait for the very place in the pool that its own chain holds.
        let goes_first = is_retry || wait.as_ref().is_some_and(WaitGuard::holds_a_place);
        match tokio::time::timeout(timeout, function.pool.lease(goes_first)).await {
            Ok(Ok((lease, version))) => Ok(Leased { lease, gate: OutputGate::default(), version }),
            Ok(Err(error)) => Err(explain_lease_error(error, call.is_trusted)),
            Err(_) => Err(self.explain_lease_timeout(function, timeout)),
        }
    }

    /// Fails if the sandboxes that wait for this call leave it no room, in its function's pool or in its org's quotas.
    /// Otherwise the call counts as waiting for the pool until the result is dropped.
    fn check_for_deadlock(&self, call: Call<'_>) -> Result<WaitGuard<'_>> {
        let function = call.function;
        let settings = &function.current_version().record.settings;
        let wait = self.pool_waits.begin(PoolWait {
            function: function.key.clone(),
            places: settings.max * settings.concurrency,
            holders: self.services.egress.open_calls.holders_of_places(call.chain),
        });
        if function.pool.counts().busy >= settings.max && wait.is_deadlocked() {
            return Err(Code::Conflict.because(format!(
                "every sandbox of {:?} is waiting for a call that cannot start either, so this call would wait for its own \
                 sandbox; raise `pool.max`, or queue it with `Prefer: respond-async`",
                function.key.name
            )));
        }

        let may_share_a_sandbox = wait.holds_a_place() && settings.concurrency > 1;
        if !may_share_a_sandbox {
            self.check_quota_left_by(call.chain, function)?;
        }
        Ok(wait)
    }

    /// Fails if the sandboxes that wait in the chain hold so much of the org's quotas that no sandbox of `function`
    /// fits.
    fn check_quota_left_by(&self, chain: &Chain, function: &Function) -> Result<()> {
        let held = self.services.egress.open_calls.memory_of_waiting_sandboxes(chain);
        let needed = function.current_version().record.settings.limits.memory_bytes;
        let quotas = self.services.orgs.quotas(&function.key.org);
        let is_over_quota = quotas.sandboxes.is_some_and(|quota| held.len() as u64 >= quota)
            || quotas.memory.is_some_and(|quota| held.iter().sum::<u64>() + needed > quota);
        if held.is_empty() || !is_over_quota {
            return Ok(());
        }
        Err(Code::Conflict.because(
            "the sandboxes that wait for this call hold the org's whole quota, so it would wait for its own sandbox; \
             queue it with `Prefer: respond-async`, or ask the operator",
        ))
    }

    /// Returns the session that a call with this chain is for, and creates it if this is its first use. Fails if the
    /// call would then wait for its own chain.
    pub async fn session_for(
        &self,
        chain: &Chain,
        function: &Function,
        name: &str,
        repository: Option<Repository>,
    ) -> Result<Arc<SandboxHandle>> {
        if chain.has_waiting_calls() {
            chain.check_can_wait_for(&function.key.name, name)?;
            if !self.sandboxes.is_session_live(&function.key, name).await? {
                self.check_quota_left_by(chain, function)?;
            }
        }
        self.sandboxes.session(&function.key, name, repository).await
    }

    fn explain_lease_timeout(&self, function: &Function, timeout: Duration) -> Error {
        let waited = format_duration(timeout);
        if function.pool.is_over_quota() {
            self.services.quota_error(&function.key.org)
        } else if function.pool.is_short_of_memory() {
            Code::Overloaded.because(format!(
                "no sandbox came free in {waited}, and the host has no memory for another within {}; raise the \
                 server's `limits.memory`",
                format_size(self.services.memory_limit())
            ))
        } else {
            Code::Overloaded.because(format!("no sandbox came free in {waited}; raise `pool.max`"))
        }
    }

    /// Waits until the session can take one more request, and wakes it if it is not running.
    async fn lease_session(&self, function: &Function, session: &Arc<SandboxHandle>) -> Result<Leased> {
        self.sandboxes.upgrade_before_request(function, session).await?;
        let version = self.version_of(session).await?;
        let slot = session.slot(&version.record.settings, lease_timeout(&version)).await?;
        let guard = session.enter().await?;
        let other_port = None;
        let gate = guard.gate();
        let lease = Lease::of_kept(guard.sandbox.clone(), guard.start, other_port, (guard, slot));
        // The session may have been upgraded during the wait.
        Ok(Leased { lease, gate, version: self.version_of(session).await? })
    }

    async fn version_of(&self, session: &SandboxHandle) -> Result<Arc<Version>> {
        self.sandboxes.version_of(session).await?.ok_or_else(|| Code::NotFound.because("the function is gone"))
    }
}

/// Returns the error for a function that was too slow. The sandbox is asked for a likely cause.
pub async fn timeout_error(what_happened: &str, timeout: Duration, probe: &FailureProbe) -> Error {
    let waited = format_duration(timeout);
    let advice = probe.hint().await.or_else("; raise `timeout`");
    Code::Timeout.because(format!("the function {what_happened} {waited}{advice}"))
}

fn lease_timeout(version: &Version) -> Duration {
    version.record.settings.timeout().max(MIN_LEASE_TIMEOUT)
}

/// Says why a request got no sandbox. The caller may be a stranger, so the result never quotes the program's output.
/// That stays in the function's log.
fn explain_lease_error(error: LeaseError, is_trusted: bool) -> Error {
    match error {
        LeaseError::QueueFull => Code::Overloaded
            .because("every sandbox is busy and the queue is full; raise `pool.max`, `concurrency` or `pool.queue`"),
        LeaseError::Closed => Code::NotFound.because("the function has been removed"),
        LeaseError::Start(StartError::Host(cause)) if is_trusted => Code::Unavailable.because(cause),
        LeaseError::Start(StartError::Host(_)) => {
            Code::Unavailable.because("no sandbox could be started; the function's log says why")
        }
        LeaseError::Start(error) => Code::FunctionFailed.because(format!("the function did not start: {error}")),
    }
}
