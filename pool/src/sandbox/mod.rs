//! This module has [`Sandbox`], the handle to one sandbox.
//!
//! The sandbox itself belongs to a background `task`, which publishes its `phase`. The handle sends messages to that
//! task, and talks to the `guest` inside the sandbox over the link. The handle's methods are grouped by subject:
//!
//! - `send` gives the program a request, through `http`, `stdio` or `lambda`. `direct` takes the guest out of the way.
//! - `crowding` closes connections that may be keeping the program from a new one.
//! - `ready_connection` pauses the sandbox with a connection open for its next request.
//! - `commands` and `files` work inside the sandbox.
//! - `save` writes the sandbox's memory and files to disk, and `delta` fetches the changes to its files.
//! - `work` tells whether the sandbox is busy between requests.
//! - `pinning` decides from the times of its calls whether the sandbox is pinned to cores.
//! - `diagnose` finds out why something failed, and `log_tail` collects what was printed during one request.

mod body;
mod commands;
mod connection;
mod crowding;
mod delta;
mod diagnose;
mod direct;
mod direct_stream;
mod driver;
mod egress;
mod end_reason;
mod files;
mod fine_timer;
mod guest;
mod hint;
mod http;
mod lambda;
mod log_tail;
mod output;
mod phase;
mod pinning;
mod read_batcher;
mod ready_connection;
mod save;
mod send;
mod source_ip;
mod stdio;
mod task;
mod timer_slack;
mod work;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};

use hearth_link::message::{Refusal, Request};
use hearth_link::{Link, Side, Stream};
use hearth_runtime::{CpuMeter, Limits};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

pub use self::body::{Body, SendError};
pub use self::commands::Events;
pub(crate) use self::connection::{Connection, ResponseAndConnection};
use self::crowding::Crowding;
pub use self::delta::IncomingDelta;
use self::direct::DirectConnections;
use self::egress::SharedConnections;
pub(crate) use self::end_reason::EXIT_NOTICE_DELAY;
pub use self::end_reason::EndReason;
pub use self::files::{Changes, FileOrFolder};
pub use self::guest::WorkError;
use self::guest::{GUEST_TIMEOUT, WorkResult};
pub use self::hint::FailureHint;
pub use self::lambda::{CLIENT_CONTEXT_HEADER, MAX_LAMBDA_BODY, RAW_EVENT_HEADER};
pub use self::log_tail::LogTail;
use self::output::Recorder;
use self::phase::{Phase, PhaseWatcher};
use self::pinning::CallMeter;
pub(crate) use self::ready_connection::IdleTolerance;
use self::ready_connection::ReadyConnection;
pub use self::save::{CHANGES, FILES};
pub(crate) use self::send::Target;
pub use self::source_ip::SOURCE_IP_HEADER;
pub(crate) use self::task::StartMode;
use self::task::{SandboxTask, TaskChannels, TaskMessage};
pub use self::work::{TERMINATION_GRACE, Work};
use crate::host::Host;
use crate::spec::{LaunchSpec, ProgramHabits, Protocol, SandboxName};

const FIRST_GUEST_WITH_DELTAS: u16 = 3;
/// How much of an upload is read and sent to the guest at a time.
const UPLOAD_PIECE_BYTES: usize = 128 << 10;

/// The handle to one sandbox. Dropping it destroys the sandbox.
pub struct Sandbox {
    id: String,
    pub(crate) host: Arc<Host>,
    protocol: Protocol,
    limits: Limits,
    link: Link,
    /// The version that the guest reported in its handshake, or 0 before that.
    guest_version: Arc<AtomicU16>,
    /// Whether a request starts the program again if the program has ended.
    restarts_program: AtomicBool,
    memory_bytes: watch::Receiver<u64>,
    to_task: mpsc::UnboundedSender<TaskMessage>,
    phase: watch::Receiver<Phase>,
    recorder: Arc<Recorder>,
    /// The HTTP connections to the program that may be reused, with the most recently used last.
    idle_connections: Mutex<Vec<Connection>>,
    /// The connection that was opened before the last pause, until it is used or closed.
    ready_connection: Arc<Mutex<Option<ReadyConnection>>>,
    crowding: Crowding,
    habits: Arc<ProgramHabits>,
    /// Whether an HTTP connection into the sandbox has ever been opened.
    has_connected: Arc<AtomicBool>,
    direct: DirectConnections,
    call_meter: Arc<CallMeter>,
    connections: SharedConnections,
}

impl Sandbox {
    /// Spawns the task that starts and owns a sandbox, and returns the handle at once.
    pub(crate) fn spawn(host: &Arc<Host>, spec: &LaunchSpec, name: SandboxName, mode: StartMode) -> Self {
        let id = name.id.clone();
        let link = Link::new(Side::Host);
        let recorder = Arc::new(Recorder::new(id.clone(), spec.logs.clone()));
        let guest_version = Arc::new(AtomicU16::new(0));
        let (to_task, inbox) = mpsc::unbounded_channel();
        let (phase_sender, phase) = watch::channel(Phase::Starting);
        let (memory_sender, memory_bytes) = watch::channel(0);
        let connections = SharedConnections::default();
        let call_meter = Arc::new(CallMeter::default());

        let channels = TaskChannels {
            connections: connections.clone(),
            call_meter: call_meter.clone(),
            link: link.clone(),
            recorder: recorder.clone(),
            guest_version: guest_version.clone(),
            inbox,
            phase: phase_sender,
            memory_bytes: memory_sender,
        };
        let task = SandboxTask::new(host, spec, name, &mode, channels);
        host.spawn(task.run(mode));

        Self {
            id,
            host: host.clone(),
            protocol: spec.protocol.clone(),
            limits: spec.limits,
            link,
            guest_version,
            restarts_program: AtomicBool::new(false),
            memory_bytes,
            to_task,
            phase,
            recorder,
            idle_connections: Mutex::default(),
            ready_connection: Arc::default(),
            crowding: Crowding::default(),
            habits: spec.habits.clone(),
            has_connected: Arc::default(),
            direct: DirectConnections::new(spec.connection, &host.executor),
            call_meter,
            connections,
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Returns the version of the sandbox's guest, or 0 until the guest has connected.
    pub fn guest_version(&self) -> u16 {
        self.guest_version.load(Ordering::Relaxed)
    }

    /// Returns whether the guest is a released one from before deltas. Such a guest lives on in the memory of a kept
    /// sandbox. It also cannot kill a process for its memory, measure CPU time, or terminate its processes.
    pub fn has_old_guest(&self) -> bool {
        self.guest_version() < FIRST_GUEST_WITH_DELTAS
    }

    /// Returns whether the sandbox is running or frozen. The kernel is asked too, so this is false as soon as the
    /// sandbox has been killed, even before its task has noticed.
    pub fn is_alive(&self) -> bool {
        matches!(&*self.phase.borrow(), Phase::Live { liveness, .. } if liveness.is_alive())
    }

    /// Returns `None` unless the sandbox is live.
    pub(crate) fn cpu_meter(&self) -> Option<CpuMeter> {
        if let Phase::Live { cpu_meter, .. } = &*self.phase.borrow() { Some((**cpu_meter).clone()) } else { None }
    }

    /// Returns whether the sandbox has ended because it was told to, and not by a failure.
    pub fn was_retired(&self) -> bool {
        self.watch_phases().end_reason() == Some(EndReason::Retired)
    }

    /// Returns a future that completes when the sandbox ends. The future does not keep the sandbox alive.
    pub fn ended(&self) -> impl Future<Output = EndReason> + use<> {
        let mut phases = self.watch_phases();
        async move { phases.ended().await }
    }

    pub(crate) fn watch_phases(&self) -> PhaseWatcher {
        PhaseWatcher::new(self.phase.clone())
    }

    /// Returns a channel with the bytes of the host's memory that the sandbox held when it was last measured. The value
    /// is 0 at first, and small changes are not published.
    pub(crate) fn watch_memory(&self) -> watch::Receiver<u64> {
        self.memory_bytes.clone()
    }

    /// Returns the end of what the program has printed.
    pub(crate) fn last_output(&self) -> String {
        self.recorder.tail()
    }

    /// Makes this a kept sandbox. It then survives the exit of its program, the kernel's killing of a process for
    /// memory, and [`Host::close`].
    pub fn mark_kept(&self) {
        self.restart_program_on_demand();
        self.send_to_task(TaskMessage::MarkKept { has_old_guest: self.has_old_guest() });
    }

    /// Makes each later request start the program again if the program has ended.
    pub(crate) fn restart_program_on_demand(&self) {
        self.restarts_program.store(true, Ordering::Relaxed);
    }

    /// Makes the sandbox end when its program does. This has no effect unless the program is meant to keep running.
    pub(crate) fn end_with_program(&self) {
        if self.protocol.is_long_running() {
            self.send_to_task(TaskMessage::EndWithProgram);
        }
    }

    /// Takes the sandbox off the CPU, and keeps its memory. Its unused connections are closed. This returns without
    /// waiting.
    pub fn freeze(&self) {
        self.close_unused_connections();
        self.send_to_task(TaskMessage::Freeze);
    }

    /// Lets a frozen sandbox run again. A request may be sent at once, as it waits in the socket until the thaw is
    /// done.
    pub fn thaw(&self) {
        self.send_to_task(TaskMessage::Thaw);
        self.watch_ready_connection();
    }

    /// Begins to destroy the sandbox, and returns without waiting.
    pub(crate) fn retire(&self) {
        self.send_to_task(TaskMessage::Retire);
    }

    /// Destroys the sandbox, and returns once it is gone.
    pub async fn destroy(&self) {
        self.retire();
        self.watch_phases().gone().await;
    }

    /// Queues a message for the task, which handles messages in order. After the sandbox's end, messages are ignored.
    fn send_to_task(&self, message: TaskMessage) {
        let _ = self.to_task.send(message);
    }

    /// Sends the guest a request, and waits for the reply with no timeout.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        guest::ask(&self.link, request).await
    }

    /// Sends the guest a request that does not depend on the user's program, and waits up to `GUEST_TIMEOUT`.
    pub(crate) async fn ask_with_timeout<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        match timeout(GUEST_TIMEOUT, self.ask(request)).await {
            Ok(reply) => reply.map_err(|error| error.to_string()),
            Err(_) => Err("the guest did not answer in time".into()),
        }
    }

    /// Opens a stream to the guest for a request that the guest may refuse.
    fn open_stream(&self, request: &Request) -> WorkResult<Stream> {
        match self.link.open(&request.encode()?) {
            Ok(stream) => Ok(stream),
            // The sandbox is healthy, so it was this request that the link could not take.
            Err(reset) if self.is_alive() => Err(WorkError::Refused(Refusal::Invalid(reset.0))),
            Err(reset) => Err(WorkError::Broken(reset.into())),
        }
    }

    /// Sends the guest a request that it may refuse, and reads the reply.
    async fn ask_refusable<T: DeserializeOwned>(&self, request: &Request) -> WorkResult<T> {
        guest::read_refusable(&mut self.open_stream(request)?).await
    }

    /// Sends the guest a request and then all of `input`, unless the guest refuses sooner, and reads the reply. If
    /// reading `input` fails, the stream is reset, so the guest cannot mistake a part of the input for all of it.
    async fn upload<T: DeserializeOwned>(&self, request: &Request, mut input: impl AsyncRead + Unpin) -> WorkResult<T> {
        let mut stream = self.open_stream(request)?;
        let mut piece = Vec::with_capacity(UPLOAD_PIECE_BYTES);
        while input.read_buf(&mut piece).await.map_err(WorkError::Input)? > 0 {
            if stream.write_all(&piece).await.is_err() {
                // The guest has stopped reading, and its reply says why.
                break;
            }
            piece.clear();
        }
        stream.shutdown().await?;
        guest::read_refusable(&mut stream).await
    }
}
