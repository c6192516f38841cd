//! The task that owns a sandbox, from its start to the removal of its last trace.

use std::future::pending;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, SystemTime};

use hearth_link::handshake::{self, Incarnation, Welcome};
use hearth_link::message::{Exit, Request};
use hearth_link::{Link, Violation};
use hearth_runtime::{Breach, Instance, Limits, Spec};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::egress::{self, Egress};
use super::output::{Recorder, Recording};
use super::{DYING, End, Hint, Phase, ask};
use crate::disk_share::DiskMeter;
use crate::{Host, Pinned};

/// For each step that needs only the guest, and not the user's program.
pub(super) const GUEST_DEADLINE: Duration = Duration::from_secs(30);

const EXAMINE_EVERY: Duration = Duration::from_millis(250);
/// A smaller change in memory is not worth telling.
const MEMORY_STEP: u64 = 1 << 20;
/// gVisor reports a process that the host has killed as having exited with 1, so only the time links the two.
const OOM_EXPLAINS_FOR: Duration = Duration::from_secs(2);

/// A guest with its own kernel has no other source of time, and drifts by up to seconds a day.
const SET_CLOCK_EVERY: Duration = Duration::from_secs(600);

pub(crate) enum Birth {
    Boot,
    Restore { image: Pinned, guest_version: u16 },
    Adopt(Box<dyn Instance>),
}

pub(super) enum Order {
    Supervise,
    Keep,
    Freeze,
    Thaw,
    Capture(PathBuf, oneshot::Sender<Result<(), String>>),
    /// Answered only if the sandbox goes on. All that were asked for before one look share it.
    Examine(Instant, oneshot::Sender<()>),
    /// For its number of processes, and whether one has just been killed for memory.
    Inspect(oneshot::Sender<(u64, bool)>),
    Retire,
}

pub(super) struct Owner {
    pub host: Arc<Host>,
    pub spec: Spec,
    pub _pinned: Vec<Pinned>,
    pub is_kept: bool,
    pub guest_version: Arc<AtomicU16>,
    pub link: Link,
    pub egress: Option<Arc<dyn Egress>>,
    pub recorder: Arc<Recorder>,
    pub inbox: mpsc::UnboundedReceiver<Order>,
    pub announcer: watch::Sender<Phase>,
    pub memory: watch::Sender<u64>,
    pub disk: DiskMeter,
    /// The most that were seen while memory was short.
    pub processes: u64,
    /// How many kills for memory have been seen, and when the last one was.
    pub oom_kills: Option<(u64, Instant)>,
}

/// The task that moves the link's bytes. Dropping `stop` makes it give the socket back.
struct Pump {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<UnixStream, Violation>>,
}

impl Owner {
    pub async fn run(mut self, birth: Birth) {
        let end = match self.start(birth).await {
            Ok(instance) => {
                let end = self.live(&*instance).await;
                self.link.close();
                let is_left = self.is_kept && end == End::Retired && self.host.is_closing();
                if let Err(error) = if is_left { instance.freeze().await } else { instance.destroy().await } {
                    tracing::warn!(sandbox = self.spec.identity.id, "a sandbox was not cleared: {error}");
                }
                end
            }
            Err(end) => end,
        };
        self.link.close();
        self.announcer.send_replace(Phase::Gone(end));
    }

    async fn start(&mut self, birth: Birth) -> Result<Box<dyn Instance>, End> {
        let image = match birth {
            Birth::Boot => None,
            Birth::Restore { image, .. } => Some(image),
            Birth::Adopt(instance) => {
                // If this fails, so does the handshake, and then the sandbox is cleared.
                let _ = instance.thaw().await;
                return Ok(instance);
            }
        };
        let _slot = tokio::select! {
            biased;
            () = self.host.closing.cancelled() => return Err(End::Retired),
            () = self.announcer.closed() => return Err(End::Retired),
            slot = self.host.starts.slot(&self.spec.identity.org) => slot,
        };
        let outcome = match &image {
            Some(image) => self.host.runtime.restore(&self.spec, (**image).as_ref()).await,
            None => self.host.runtime.boot(&self.spec).await,
        };
        outcome.map_err(|error| match error {
            hearth_runtime::Error::Breach(breach) => self.breached(breach),
            error => End::NotStarted(error.to_string()),
        })
    }

    /// Announces the end as soon as it is known, and then collects the last output.
    async fn live(&mut self, instance: &dyn Instance) -> End {
        let mut pump = match self.link_up(instance, true).await {
            Ok(pump) => pump,
            Err(cause) => return self.announce(instance, End::NotStarted(cause)),
        };
        if let Some(egress) = self.egress.clone() {
            self.host.spawn(egress::carry_all(egress, self.spec.identity.id.clone(), self.link.clone()));
        }
        self.examine(instance);
        self.announcer.send_replace(Phase::Live(instance.liveness()));
        let mut examination = tokio::time::interval_at(Instant::now() + EXAMINE_EVERY, EXAMINE_EVERY);
        examination.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut recording = Recording::start(&self.host, &self.link, &self.recorder);
        let mut exit: Pin<Box<dyn Future<Output = (Exit, Hint)> + Send>> = Box::pin(pending());
        let has_own_kernel = self.host.runtime.has_own_kernel();
        let mut starvation = Box::pin(await_starvation(self.link.clone()));
        let mut frozen = false;
        let mut clock_set_at = Instant::now();
        let mut examined_at = Instant::now();
        let end = loop {
            let order = tokio::select! {
                biased;
                processes = &mut starvation, if has_own_kernel && !self.is_kept => {
                    break End::OutOfMemory { limit: self.spec.limits.memory_bytes, processes };
                }
                (exit, strain) = &mut exit => break End::Exited(exit, strain),
                () = instance.died() => break End::Lost("its process ended".into()),
                pumped = &mut pump.task => break End::Lost(match pumped {
                    Ok(Err(violation)) => violation.to_string(),
                    _ => timeout(DYING, instance.died()).await.map_or("its link broke", |()| "its process ended").into(),
                }),
                order = self.inbox.recv() => order.unwrap_or(Order::Retire),
                () = self.host.closing.cancelled() => Order::Retire,
                _ = examination.tick(), if !frozen => match self.examine(instance) {
                    Some(end) => break end,
                    None if has_own_kernel && clock_set_at.elapsed() > SET_CLOCK_EVERY => {
                        clock_set_at = Instant::now();
                        let link = self.link.clone();
                        let request = Request::SetClock(SystemTime::now());
                        self.host.spawn(async move { timeout(GUEST_DEADLINE, ask::<()>(&link, &request)).await });
                        continue;
                    }
                    None => continue,
                },
            };
            match order {
                Order::Supervise => exit = Box::pin(await_exit(self.link.clone(), self.spec.limits)),
                Order::Freeze | Order::Thaw => {
                    frozen = matches!(order, Order::Freeze);
                    if let Err(error) = if frozen { instance.freeze().await } else { instance.thaw().await } {
                        break End::Lost(error.to_string());
                    }
                    if frozen && let Some(end) = self.examine(instance) {
                        break end;
                    }
                    // Not now, while a request waits for it.
                    examination.reset();
                }
                Order::Capture(image, done) => match self.capture(instance, pump, recording, &image).await {
                    Ok((relinked, outcome)) => {
                        (pump, recording) = (relinked, Recording::start(&self.host, &self.link, &self.recorder));
                        let _ = done.send(outcome);
                    }
                    Err(cause) => return self.announce(instance, End::Lost(cause)),
                },
                Order::Examine(asked_at, is_well) => {
                    if asked_at > examined_at {
                        examined_at = Instant::now();
                        if let Some(end) = self.examine(instance) {
                            break end;
                        }
                    }
                    let _ = is_well.send(());
                }
                Order::Inspect(report) => {
                    let _ = report.send((instance.processes(), self.is_just_out_of_memory(instance)));
                }
                Order::Keep => (self.is_kept, exit) = (true, Box::pin(pending())),
                Order::Retire => break End::Retired,
            }
        };
        if !matches!(end, End::Retired) {
            self.examine(instance);
        }
        let can_speak = !frozen && matches!(end, End::Exited(..) | End::Retired);
        let end = self.announce(instance, end);
        if can_speak {
            recording.finish().await;
        }
        end
    }

    fn announce(&self, instance: &dyn Instance, end: End) -> End {
        let explained = |cause: String| match instance.diagnostics() {
            said if said.is_empty() => cause,
            said => format!("{cause}: {said}"),
        };
        let end = match end {
            End::Retired => End::Retired,
            _ if let Some(breach) = instance.breach() => self.breached(breach),
            End::Exited(_, Hint::OutOfMemory { .. }) => self.breached(Breach::Memory),
            End::NotStarted(cause) => End::NotStarted(explained(cause)),
            End::Lost(cause) => End::Lost(explained(cause)),
            end => end,
        };
        self.announcer.send_replace(Phase::Ended(end.clone()));
        end
    }

    fn breached(&self, breach: Breach) -> End {
        match breach {
            Breach::Memory => End::OutOfMemory { limit: self.spec.limits.memory_bytes, processes: self.processes },
            Breach::Threads => End::TooManyProcesses,
        }
    }

    fn is_just_out_of_memory(&mut self, instance: &dyn Instance) -> bool {
        let count = instance.oom_kills();
        if count > self.oom_kills.map_or(0, |(seen, _)| seen) {
            self.oom_kills = Some((count, Instant::now()));
        }
        self.oom_kills.is_some_and(|(_, at)| at.elapsed() < OOM_EXPLAINS_FOR)
    }

    /// Publishes the sandbox's memory, and enforces the limits that no cgroup does.
    fn examine(&mut self, instance: &dyn Instance) -> Option<End> {
        let bytes = instance.memory_bytes();
        self.memory
            .send_if_modified(|known| known.abs_diff(bytes) >= MEMORY_STEP && std::mem::replace(known, bytes) != bytes);
        let limit = self.spec.limits.memory_bytes;
        let is_enforced = self.host.runtime.enforcement().memory;
        let mut breach = instance.breach();
        if self.is_kept && breach.take_if(|breach| *breach == Breach::Memory).is_some() {
            self.is_just_out_of_memory(instance);
        }
        let breach = breach.or((!is_enforced && bytes > limit).then_some(Breach::Memory));
        // The kernel may leave none to count afterwards. Without a cgroup, counting is dear, and can wait for the end.
        if breach.is_some() || is_enforced && bytes > limit / 4 {
            self.processes = self.processes.max(instance.processes());
        }
        match breach {
            Some(breach) => Some(self.breached(breach)),
            None => self.disk.has_outgrown_share(|| instance.disk_bytes()).then_some(End::OutOfDiskShare),
        }
    }

    async fn link_up(&self, instance: &dyn Instance, is_first: bool) -> Result<Pump, String> {
        let identity = &self.spec.identity;
        let incarnation = Incarnation { sandbox: identity.id.clone(), epoch: identity.epoch };
        let greet = async {
            let mut socket = instance.connect().await.map_err(|error| error.to_string())?;
            let welcome =
                Welcome { incarnation, received: self.link.received(), time: SystemTime::now(), seed: rand::random() };
            let (version, hello) =
                handshake::welcome(&mut socket, &welcome).await.map_err(|error| error.to_string())?;
            self.guest_version.store(version, Ordering::Relaxed);
            // A restored guest reports on the link of the sandbox that it is a copy of.
            Ok((socket, if is_first { 0 } else { hello.received }, hello.roots))
        };
        let (mut socket, offset, trusted) = tokio::select! {
            () = instance.died() => Err("its process ended".to_owned()),
            greeted = timeout(GUEST_DEADLINE, greet) => greeted.unwrap_or_else(|_| Err("the guest did not answer".into())),
        }?;
        let shortcut = socket.as_fd().try_clone_to_owned().map_err(|error| format!("cannot use the link: {error}"))?;
        let link = self.link.clone();
        let (stop, stopped) = oneshot::channel();
        let task = self.host.spawn(async move {
            tokio::select! {
                biased;
                pumped = link.pump_with_shortcut(&mut socket, std::os::unix::net::UnixStream::from(shortcut), offset) => pumped?,
                _ = stopped => {}
            }
            Ok(socket)
        });
        if let Some(roots) =
            self.egress.as_ref().map(|egress| egress.roots()).filter(|roots| is_first && roots.digest != trusted)
        {
            let sent = timeout(GUEST_DEADLINE, egress::send_roots(&self.link, roots))
                .await
                .unwrap_or_else(|late| Err(late.into()));
            sent.map_err(|error| format!("the guest did not take its certificates: {error}"))?;
        }
        Ok(Pump { stop, task })
    }

    /// The outer error means that the sandbox is lost; the inner one, that it goes on with no image taken.
    async fn capture(
        &self,
        instance: &dyn Instance,
        pump: Pump,
        recording: Recording,
        image: &Path,
    ) -> Result<(Pump, Result<(), String>), String> {
        let unlink = async {
            // Output that stayed in a pipe would be logged again by every copy.
            recording.finish().await;
            drop(pump.stop);
            let mut socket = pump.task.await?.map_err(std::io::Error::other)?;
            // The guest closes its end when it sees ours closed. What it sends until then, it will send again.
            socket.shutdown().await?;
            match tokio::io::copy(&mut socket, &mut tokio::io::sink()).await {
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => Ok(0),
                outcome => outcome,
            }
        };
        let unlinked = timeout(GUEST_DEADLINE, unlink).await.unwrap_or_else(|late| Err(late.into()));
        unlinked.map_err(|error| format!("the guest did not stop for a snapshot: {error}"))?;
        let outcome = instance.capture(image).await.map_err(|error| error.to_string());
        Ok((self.link_up(instance, false).await?, outcome))
    }
}

/// If the question fails, the link has broken, and the owner learns that from the pump.
async fn await_exit(link: Link, limits: Limits) -> (Exit, Hint) {
    match ask(&link, &Request::AwaitExit).await {
        Ok(exit) => match Hint::ask(&link, &limits).await {
            Hint::Exited(_) => (exit, Hint::None),
            hint => (exit, hint),
        },
        Err(_) => pending().await,
    }
}

/// Returns the number of processes, once the guest's own kernel has killed one for memory.
async fn await_starvation(link: Link) -> u64 {
    match ask(&link, &Request::AwaitOutOfMemory).await {
        Ok(processes) => processes,
        Err(_) => pending().await,
    }
}
