//! This module is the task that owns a sandbox, from its start to the removal of its last trace.
//!
//! The runtime's operations are not cancel safe, so they all run here, where no caller can interrupt them. This file
//! starts and cleans up the sandbox. `live` is the loop in between, `link` connects to the guest, `limits` measures the
//! sandbox and enforces its limits, and `memory` spares a kept sandbox from the host's out-of-memory killer.

mod limits;
mod link;
mod live;
mod memory;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;

use hearth_link::Link;
use hearth_link::handshake::GUEST_VERSION;
use hearth_runtime::{Breach, Identity, Instance, Spec};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use super::FIRST_GUEST_WITH_DELTAS;
use super::egress::SharedConnections;
use super::end_reason::EndReason;
use super::hint::FailureHint;
use super::output::Recorder;
use super::phase::Phase;
use super::pinning::CallMeter;
use super::timer_slack::USUAL_SLACK;
use crate::disk_share::DiskMeter;
use crate::egress::Egress;
use crate::host::Host;
use crate::spec::{LaunchSpec, Pinned, SandboxName, path_of};

/// How the task gets its sandbox.
pub(crate) enum StartMode {
    Boot,
    /// The task restores a base snapshot.
    Restore(Pinned),
    /// The task restores a kept sandbox's image, which holds a guest of this version.
    Wake {
        image: Pinned,
        guest_version: u16,
    },
    /// The task takes over a kept sandbox that an earlier server left.
    Adopt(Box<dyn Instance>),
}

/// What a sandbox's handle asks of its task.
pub(super) enum TaskMessage {
    /// End the sandbox when its program exits.
    EndWithProgram,
    /// Undo `EndWithProgram`.
    OutliveProgram,
    /// Treat the sandbox as a kept sandbox from now on.
    MarkKept {
        has_old_guest: bool,
    },
    Freeze,
    Thaw,
    /// Write the sandbox's memory and disk into the folder `image`.
    Capture {
        image: PathBuf,
        reply: oneshot::Sender<Result<(), String>>,
    },
    /// Check the limits, unless such a check has begun since `asked_at`. `passed` is sent only if the sandbox lives on.
    CheckLimits {
        asked_at: Instant,
        passed: oneshot::Sender<()>,
    },
    /// Log what the program has printed so far, unless the log is paused or the sandbox is frozen, and then reply.
    FlushLog(oneshot::Sender<()>),
    ReportProcesses(oneshot::Sender<ProcessReport>),
    /// End the sandbox.
    Retire,
}

/// What the host sees of a sandbox's processes.
#[derive(Default)]
pub(super) struct ProcessReport {
    pub processes: u64,
    /// Whether the host has just killed one of the processes for lack of memory.
    pub has_recent_oom_kill: bool,
}

/// The task's ends of everything that it shares with the sandbox's handle.
pub(super) struct TaskChannels {
    pub link: Link,
    pub connections: SharedConnections,
    pub call_meter: Arc<CallMeter>,
    pub recorder: Arc<Recorder>,
    pub guest_version: Arc<AtomicU16>,
    /// The handle's messages. The channel closes when the handle is dropped, and that ends the sandbox.
    pub inbox: mpsc::UnboundedReceiver<TaskMessage>,
    pub phase: watch::Sender<Phase>,
    pub memory_bytes: watch::Sender<u64>,
}

/// The state of the task that owns one sandbox.
pub(super) struct SandboxTask {
    host: Arc<Host>,
    runtime_spec: Spec,
    /// The layers and the toolkit, which must stay on disk until the sandbox is gone.
    _pinned: Vec<Pinned>,
    is_kept: bool,
    egress: Option<Arc<dyn Egress>>,
    channels: TaskChannels,
    disk: DiskMeter,
    /// The most processes that were counted while the sandbox was short of memory.
    peak_processes: u64,
    /// How many of the sandbox's processes the host is known to have killed for lack of memory.
    oom_kills: u64,
    /// When the latest of those kills was noticed.
    last_oom_kill_at: Option<Instant>,
    /// Whether the guest kills a process for taking too much memory, instead of the host's kernel.
    kills_greedy_processes: bool,
    /// When the sandbox should get its usual headroom above `memory`. This is `None` while it has that.
    usual_headroom_at: Option<Instant>,
    /// When the sandbox could have filled its headroom. This is `None` if it may safely do so.
    next_memory_check: Option<Instant>,
}

impl SandboxTask {
    pub fn new(
        host: &Arc<Host>,
        spec: &LaunchSpec,
        name: SandboxName,
        mode: &StartMode,
        channels: TaskChannels,
    ) -> Self {
        let guest_version =
            if let StartMode::Wake { guest_version, .. } = mode { *guest_version } else { GUEST_VERSION };
        let wakes_with_headroom = matches!(mode, StartMode::Wake { .. }) && guest_version >= FIRST_GUEST_WITH_DELTAS;
        let runtime_spec = Spec {
            identity: Identity { id: name.id, org: spec.org.clone(), owner: host.node.clone(), epoch: name.epoch },
            layers: spec.layers.iter().map(|layer| path_of(layer).to_owned()).collect(),
            limits: spec.limits,
            toolkit: spec.toolkit.as_ref().map(|toolkit| path_of(toolkit).to_owned()),
            guest_version,
            headroom_bytes: if wakes_with_headroom { memory::OVERRUN_BYTES } else { 0 },
        };
        Self {
            host: host.clone(),
            runtime_spec,
            _pinned: spec.layers.iter().chain(&spec.toolkit).cloned().collect(),
            is_kept: matches!(mode, StartMode::Adopt(_)),
            egress: spec.egress.clone(),
            channels,
            disk: DiskMeter::new(host.disk_shares.clone(), &spec.org),
            peak_processes: 0,
            oom_kills: 0,
            last_oom_kill_at: None,
            kills_greedy_processes: false,
            usual_headroom_at: Some(Instant::now()),
            next_memory_check: None,
        }
    }

    /// Starts the sandbox, runs it until it ends, and cleans it up.
    pub async fn run(mut self, mode: StartMode) {
        let reason = match self.start(mode).await {
            Ok(instance) => {
                let reason = self.run_until_end(&*instance).await;
                self.channels.link.close();
                self.clean_up(instance, &reason).await;
                reason
            }
            Err(reason) => {
                self.channels.link.close();
                reason
            }
        };
        self.channels.phase.send_replace(Phase::Gone(reason));
    }

    /// Gets the sandbox from the runtime. A boot or a restore first waits for a permit, and an adopted sandbox is
    /// thawed.
    async fn start(&self, mode: StartMode) -> Result<Box<dyn Instance>, EndReason> {
        let image = match mode {
            StartMode::Boot => None,
            StartMode::Restore(image) | StartMode::Wake { image, .. } => Some(image),
            StartMode::Adopt(instance) => {
                // If the thaw fails, the handshake will fail too, and the sandbox is then cleaned up.
                let _ = instance.thaw().await;
                // The earlier server may have died during a capture, which lifts this limit.
                let _ = instance.limit_cpu(self.runtime_spec.limits.cpus);
                // It may also have left the timer slack raised.
                let _ = instance.set_timer_slack(USUAL_SLACK).await;
                return Ok(instance);
            }
        };

        let _permit = tokio::select! {
            biased;
            () = self.host.closing.cancelled() => return Err(EndReason::Retired),
            // The handle has been dropped, so nobody wants the sandbox any more.
            () = self.channels.phase.closed() => return Err(EndReason::Retired),
            permit = self.host.start_queue.runtime_permit(&self.runtime_spec.identity.org) => permit,
        };
        let outcome = match &image {
            Some(image) => self.host.runtime.restore(&self.runtime_spec, path_of(image)).await,
            None => self.host.runtime.boot(&self.runtime_spec).await,
        };
        outcome.map_err(|error| match error {
            hearth_runtime::Error::Breach(breach) => self.reason_for_breach(breach),
            error => EndReason::NotStarted(error.to_string()),
        })
    }

    /// Destroys the sandbox. A kept sandbox that ends because the host is closing is only frozen, for the next server.
    async fn clean_up(&self, instance: Box<dyn Instance>, reason: &EndReason) {
        let is_left_for_next_server = self.is_kept && *reason == EndReason::Retired && self.host.is_closing();
        let outcome = if is_left_for_next_server { instance.freeze().await } else { instance.destroy().await };
        if let Err(error) = outcome {
            tracing::warn!(sandbox = self.runtime_spec.identity.id, "a sandbox was not cleaned up: {error}");
        }
    }

    /// Publishes that the sandbox has ended, and returns the published reason. That is `observed`, unless the runtime
    /// knows more: an exceeded limit explains any failure that followed it.
    fn publish_end(&self, instance: &dyn Instance, observed: EndReason) -> EndReason {
        let reason = match observed {
            EndReason::Retired => EndReason::Retired,
            _ if let Some(breach) = instance.breach() => self.reason_for_breach(breach),
            EndReason::Exited(_, FailureHint::OutOfMemory { .. }) => self.reason_for_breach(Breach::Memory),
            EndReason::NotStarted(cause) => EndReason::NotStarted(with_diagnostics(cause, instance)),
            EndReason::Lost(cause) => EndReason::Lost(with_diagnostics(cause, instance)),
            other => other,
        };
        self.channels.phase.send_replace(Phase::Ended(reason.clone()));
        reason
    }
}

/// Appends to `cause` what the runtime and the guest have said about their own failures.
fn with_diagnostics(cause: String, instance: &dyn Instance) -> String {
    let diagnostics = instance.diagnostics();
    if diagnostics.is_empty() { cause } else { format!("{cause}: {diagnostics}") }
}
