//! This module is the loop that a sandbox's task runs while the sandbox is live. The loop handles the messages from the
//! sandbox's handle, checks the limits regularly, and watches for anything that ends the sandbox.

use std::future::pending;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use hearth_link::Link;
use hearth_link::message::Request;
use hearth_runtime::{Instance, Limits, Placement};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until, timeout};

use super::link::Pump;
use super::memory::IMAGE_HEADROOM_TIME;
use super::{SandboxTask, TaskMessage};
use crate::core_plan::CoreClaim;
use crate::host_load::Running;
use crate::sandbox::egress;
use crate::sandbox::end_reason::{EXIT_NOTICE_DELAY, EndReason};
use crate::sandbox::guest::{self, GUEST_TIMEOUT};
use crate::sandbox::hint::FailureHint;
use crate::sandbox::output::Recording;
use crate::sandbox::phase::Phase;
use crate::sandbox::pinning::PinningPolicy;
use crate::sandbox::timer_slack::{CpuReading, SlackPolicy, USUAL_SLACK};

/// How often the limits of a running sandbox are checked.
const LIMIT_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How often a guest with its own kernel is told the time. It has no other source, and drifts by up to seconds a day.
const SET_CLOCK_INTERVAL: Duration = Duration::from_secs(600);

/// What the loop keeps from one message to the next.
struct LoopState {
    /// A future that completes when the guest's own kernel has killed a process for lack of memory.
    guest_oom_kill: BoxFuture<'static, EndReason>,
    /// A future that completes when the program exits. It stays pending unless the sandbox is to end with its program.
    program_exit: BoxFuture<'static, EndReason>,
    limit_timer: Interval,
    /// This is `None` while the sandbox is frozen.
    running: Option<Running>,
    clock_set_at: Instant,
    /// When the last check for a `TaskMessage::CheckLimits` began.
    requested_check_at: Instant,
    pinning: PinningPolicy,
    /// This exists while the sandbox should be pinned.
    core_claim: Option<CoreClaim>,
    /// Where the sandbox runs. This is `None` after a change has failed, so that the next check tries again.
    placement: Option<Placement>,
    slack_policy: SlackPolicy,
    /// The sandbox's timer slack. This is `None` after a change has failed, so that the next check tries again.
    slack: Option<Duration>,
}

impl LoopState {
    fn new(link: &Link, limits: Limits, running: Running) -> Self {
        let now = Instant::now();
        let mut limit_timer = interval_at(now + LIMIT_CHECK_INTERVAL, LIMIT_CHECK_INTERVAL);
        limit_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            guest_oom_kill: await_guest_oom_kill(link.clone(), limits).boxed(),
            program_exit: pending().boxed(),
            limit_timer,
            running: Some(running),
            clock_set_at: now,
            requested_check_at: now,
            pinning: PinningPolicy::new(now),
            core_claim: None,
            placement: Some(Placement::Anywhere),
            slack_policy: SlackPolicy::default(),
            slack: Some(USUAL_SLACK),
        }
    }

    fn is_frozen(&self) -> bool {
        self.running.is_none()
    }
}

impl SandboxTask {
    /// Connects to the guest, and runs until the sandbox ends. The end is published as soon as it is known, and the
    /// program's last output is collected after that if the guest can still answer.
    pub(super) async fn run_until_end(&mut self, instance: &dyn Instance) -> EndReason {
        let mut pump = match self.connect(instance).await {
            Ok(pump) => pump,
            Err(cause) => return self.publish_end(instance, EndReason::NotStarted(cause)),
        };
        self.go_live(instance);
        let mut recording = self.start_recording();
        let mut state = LoopState::new(&self.channels.link, self.runtime_spec.limits, self.host.load.count_running());

        let reason = loop {
            let message = match self.next_message(instance, &mut pump, &mut state).await {
                Ok(message) => message,
                Err(reason) => break reason,
            };
            let mut outcome = Ok(());
            match message {
                TaskMessage::EndWithProgram => {
                    let link = self.channels.link.clone();
                    state.program_exit = await_program_exit(link, self.runtime_spec.limits).boxed();
                }
                TaskMessage::OutliveProgram => state.program_exit = pending().boxed(),
                TaskMessage::MarkKept { has_old_guest } => {
                    self.is_kept = true;
                    self.kills_greedy_processes = !has_old_guest && !self.host.runtime.has_own_kernel();
                    if self.runtime_spec.headroom_bytes > 0 {
                        self.raise_headroom(instance, IMAGE_HEADROOM_TIME).await;
                    }
                    outcome = self.kill_greedy_processes(instance).await;
                    state.program_exit = pending().boxed();
                }
                TaskMessage::Freeze => outcome = self.freeze(instance, &mut state).await,
                TaskMessage::Thaw => outcome = self.thaw(instance, &mut state).await,
                TaskMessage::Capture { image, reply } => match self.capture(instance, pump, recording, &image).await {
                    Ok(captured) => {
                        pump = captured.pump;
                        recording = self.start_recording();
                        let _ = reply.send(captured.outcome);
                    }
                    Err(cause) => return self.publish_end(instance, EndReason::Lost(cause)),
                },
                TaskMessage::CheckLimits { asked_at, passed } => {
                    if asked_at > state.requested_check_at {
                        state.requested_check_at = Instant::now();
                        outcome = self.check_limits(instance);
                    }
                    if outcome.is_ok() {
                        let _ = passed.send(());
                    }
                }
                TaskMessage::FlushLog(flushed) => {
                    // A frozen guest could not answer, and a paused log would drop some of the output.
                    if !state.is_frozen() && !self.channels.recorder.is_paused() {
                        recording.finish().await;
                        recording = self.start_recording();
                    }
                    let _ = flushed.send(());
                }
                TaskMessage::ReportProcesses(reply) => {
                    let _ = reply.send(self.report_processes(instance));
                }
                TaskMessage::Retire => outcome = Err(EndReason::Retired),
            }
            if let Err(reason) = outcome {
                break reason;
            }
        };

        if reason != EndReason::Retired {
            // This counts the processes once more, for the message about a lack of memory.
            let _ = self.check_limits(instance);
        }
        let can_guest_answer = !state.is_frozen() && matches!(reason, EndReason::Exited(..) | EndReason::Retired);
        let reason = self.publish_end(instance, reason);
        if can_guest_answer {
            recording.finish().await;
        }
        reason
    }

    /// Starts to serve the sandbox's outgoing connections, and publishes that the sandbox is live.
    fn go_live(&mut self, instance: &dyn Instance) {
        if let Some(egress) = self.egress.clone() {
            let id = self.runtime_spec.identity.id.clone();
            self.host.spawn(egress::serve_connections(
                egress,
                id,
                self.channels.link.clone(),
                self.channels.connections.clone(),
            ));
        }
        // This publishes the sandbox's memory before anyone sees it live. A later check acts on an exceeded limit.
        let _ = self.check_limits(instance);
        self.channels.phase.send_replace(Phase::Live {
            liveness: instance.liveness(),
            cpu_meter: Box::new(instance.cpu_meter()),
            socket_folder: instance.socket_folder(),
        });
    }

    fn start_recording(&self) -> Recording {
        Recording::start(&self.host, &self.channels.link, &self.channels.recorder)
    }

    /// Waits for the handle's next message, and does the regular checks meanwhile. Fails if the sandbox ends first.
    async fn next_message(
        &mut self,
        instance: &dyn Instance,
        pump: &mut Pump,
        state: &mut LoopState,
    ) -> Result<TaskMessage, EndReason> {
        let has_own_kernel = self.host.runtime.has_own_kernel();
        loop {
            let memory_check = self.next_memory_check.filter(|_| !state.is_frozen()).map(sleep_until);
            // The branches that end the sandbox come first, with the most informative reason at the top.
            tokio::select! {
                biased;
                reason = &mut state.guest_oom_kill, if has_own_kernel && !self.is_kept => return Err(reason),
                reason = &mut state.program_exit => return Err(reason),
                () = instance.died() => return Err(EndReason::Lost("its process ended".into())),
                outcome = &mut pump.task => {
                    return Err(match outcome {
                        Ok(Err(violation)) => EndReason::Lost(violation.to_string()),
                        _ => explain_broken_link(instance).await,
                    });
                }
                message = self.channels.inbox.recv() => return message.ok_or(EndReason::Retired),
                () = self.host.closing.cancelled() => return Err(EndReason::Retired),
                _ = state.limit_timer.tick(), if !state.is_frozen() => {}
                Some(()) = OptionFuture::from(memory_check) => {
                    self.kill_greedy_processes(instance).await?;
                    continue;
                }
            }

            self.kill_greedy_processes(instance).await?;
            self.check_limits(instance)?;
            self.update_pinning(instance, state).await;
            self.choose_timer_slack(instance, state).await;
            if has_own_kernel && state.clock_set_at.elapsed() > SET_CLOCK_INTERVAL {
                state.clock_set_at = Instant::now();
                self.set_guest_clock();
            }
        }
    }

    /// Pins a busy sandbox, or unpins it. A sandbox whose `cpus` allow its programs more than one core is left alone.
    async fn update_pinning(&self, instance: &dyn Instance, state: &mut LoopState) {
        if self.runtime_spec.limits.cpus > 1.0 {
            return;
        }
        state.pinning.step(&self.channels.call_meter, Instant::now());
        if state.pinning.should_pin() && !state.is_frozen() {
            state.core_claim.get_or_insert_with(|| self.host.core_plan.claim());
        } else {
            state.core_claim = None;
        }

        let wanted = state.core_claim.as_ref().map_or(Placement::Anywhere, CoreClaim::placement);
        if state.placement == Some(wanted) {
            return;
        }
        state.placement = match instance.place(wanted).await {
            Ok(()) => Some(wanted),
            Err(error) => {
                tracing::debug!(sandbox = self.runtime_spec.identity.id, "a sandbox was not moved: {error}");
                None
            }
        };
    }

    /// Lets an idle sandbox wake less often while the host is saturated. The usual slack is restored before a freeze,
    /// so that the request that thaws the sandbox is not delayed.
    async fn choose_timer_slack(&self, instance: &dyn Instance, state: &mut LoopState) {
        let now = Instant::now();
        let may_raise_slack = !state.is_frozen() && self.host.load.is_saturated(now, hearth_runtime::idle_cpu_time);
        let reading = may_raise_slack.then(|| CpuReading { at: now, used: instance.cpu_meter().used() });
        let wanted = state.slack_policy.step(reading);
        if state.slack == Some(wanted) {
            return;
        }
        state.slack = match instance.set_timer_slack(wanted).await {
            Ok(()) => Some(wanted),
            Err(error) => {
                tracing::debug!(sandbox = self.runtime_spec.identity.id, "a sandbox's slack was not changed: {error}");
                None
            }
        };
    }

    async fn freeze(&mut self, instance: &dyn Instance, state: &mut LoopState) -> Result<(), EndReason> {
        state.running = None;
        self.update_pinning(instance, state).await;
        self.choose_timer_slack(instance, state).await;
        instance.freeze().await.map_err(|error| EndReason::Lost(error.to_string()))?;
        // No check runs while the sandbox is frozen, so this measurement stands until the thaw.
        self.check_limits(instance)
    }

    async fn thaw(&mut self, instance: &dyn Instance, state: &mut LoopState) -> Result<(), EndReason> {
        state.running = Some(self.host.load.count_running());
        instance.thaw().await.map_err(|error| EndReason::Lost(error.to_string()))?;
        // A check is overdue, but it must not run now, while a request is waiting for the sandbox.
        state.limit_timer.reset();
        state.pinning.resume(Instant::now());
        self.postpone_memory_check();
        Ok(())
    }

    /// Tells the guest the time, without waiting for its reply.
    fn set_guest_clock(&self) {
        let link = self.channels.link.clone();
        let request = Request::SetClock(SystemTime::now());
        self.host.spawn(async move { timeout(GUEST_TIMEOUT, guest::ask::<()>(&link, &request)).await });
    }
}

/// Distinguishes a link that broke by itself from a link that broke because the sandbox is dying.
async fn explain_broken_link(instance: &dyn Instance) -> EndReason {
    match timeout(EXIT_NOTICE_DELAY, instance.died()).await {
        Ok(()) => EndReason::Lost("its process ended".into()),
        Err(_) => EndReason::Lost("its link broke".into()),
    }
}

/// Waits until the program exits. If the link breaks, this never returns, as the loop learns of that from the pump.
async fn await_program_exit(link: Link, limits: Limits) -> EndReason {
    let Ok(exit) = guest::ask(&link, &Request::AwaitExit).await else { return pending().await };
    match FailureHint::from_guest(&link, &limits).await {
        // This hint would only repeat the exit.
        FailureHint::Exited(_) => EndReason::Exited(exit, FailureHint::None),
        hint => EndReason::Exited(exit, hint),
    }
}

/// Waits until the guest's own kernel has killed a process for lack of memory. If the link breaks, this never returns.
async fn await_guest_oom_kill(link: Link, limits: Limits) -> EndReason {
    match guest::ask(&link, &Request::AwaitOutOfMemory).await {
        Ok(processes) => EndReason::OutOfMemory { limit: limits.memory_bytes, processes },
        Err(_) => pending().await,
    }
}
