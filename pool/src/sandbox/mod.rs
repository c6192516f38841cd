//! The handle to one sandbox. One task, in `owner`, holds the sandbox itself:
//!
//! ```text
//! Starting ──▶ Live (running ⇄ frozen) ──▶ Ended ──▶ Gone
//!     ╰────────────────────────────────────▲
//! ```

mod capture;
mod driver;
mod egress;
mod end;
mod http;
mod lambda;
mod output;
mod owner;
mod paths;
mod stdio;
mod work;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::time::Duration;

use hearth_link::handshake::GUEST_VERSION;
use hearth_link::message::{self, Request};
use hearth_link::{Link, Side};
use hearth_runtime::{Identity, Limits, Liveness, Spec};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot, watch};

pub use self::capture::FILES;
pub use self::egress::{Carrier, Egress, Roots};
pub use self::end::{End, Hint, format_size};
pub(crate) use self::http::{Answer, Connection};
pub use self::http::{Body, SendError};
pub use self::lambda::MAX_LAMBDA_BODY;
use self::output::Recorder;
pub use self::output::{LogSink, Unheard};
pub(crate) use self::owner::Birth;
use self::owner::{Order, Owner};
pub use self::paths::Changes;
pub use self::work::{Events, Found, WorkError};
use crate::disk_share::DiskMeter;
use crate::{Blueprint, Host, Name, Protocol};

/// How long after a broken exchange the news of the program's death may take.
pub(crate) const DYING: Duration = Duration::from_millis(250);

/// So many processes can keep a guest from answering, although no limit is reached.
const SWARM: u64 = 64;

#[derive(Clone)]
enum Phase {
    Starting,
    Live(Liveness),
    Ended(End),
    Gone(End),
}

/// Dropping it destroys the sandbox.
pub struct Sandbox {
    id: String,
    pub(crate) host: Arc<Host>,
    revives: AtomicBool,
    guest_version: Arc<AtomicU16>,
    link: Link,
    protocol: Protocol,
    limits: Limits,
    memory: watch::Receiver<u64>,
    orders: mpsc::UnboundedSender<Order>,
    phase: watch::Receiver<Phase>,
    recorder: Arc<Recorder>,
    idle_connections: Mutex<Vec<Connection>>,
    keeps_alive: Arc<AtomicBool>,
    has_connected: Arc<AtomicBool>,
}

impl Sandbox {
    pub(crate) fn spawn(host: &Arc<Host>, blueprint: &Blueprint, name: Name, birth: Birth) -> Self {
        let Name { id, epoch } = name;
        let identity = Identity { id: id.clone(), org: blueprint.org.clone(), owner: host.node.clone(), epoch };
        let toolkit = blueprint.toolkit.as_ref().map(|toolkit| (**toolkit).as_ref().to_owned());
        let layers = blueprint.layers.iter().map(|layer| (**layer).as_ref().to_owned()).collect();
        let link = Link::new(Side::Host);
        let recorder = Arc::new(Recorder::new(id.clone(), blueprint.logs.clone()));
        let (orders, inbox) = mpsc::unbounded_channel();
        let (announcer, phase) = watch::channel(Phase::Starting);
        let (meter, memory) = watch::channel(0);
        let expected_guest = match birth {
            Birth::Restore { guest_version, .. } => guest_version,
            Birth::Boot | Birth::Adopt(_) => GUEST_VERSION,
        };
        let guest_version = Arc::<AtomicU16>::default();
        let owner = Owner {
            guest_version: guest_version.clone(),
            host: host.clone(),
            spec: Spec { identity, layers, limits: blueprint.limits, toolkit, guest_version: expected_guest },
            _pinned: blueprint.layers.iter().chain(&blueprint.toolkit).cloned().collect(),
            is_kept: matches!(birth, Birth::Adopt(_)),
            link: link.clone(),
            egress: blueprint.egress.clone(),
            recorder: recorder.clone(),
            inbox,
            announcer,
            memory: meter,
            disk: DiskMeter::new(host.disk_shares.clone(), &blueprint.org),
            processes: 0,
            oom_kills: None,
        };
        host.spawn(owner.run(birth));
        let idle_connections = Mutex::default();
        let keeps_alive = blueprint.keeps_alive.clone();
        let protocol = blueprint.protocol.clone();
        let limits = blueprint.limits;
        Self {
            id,
            host: host.clone(),
            revives: false.into(),
            guest_version,
            link,
            protocol,
            limits,
            memory,
            orders,
            phase,
            recorder,
            idle_connections,
            keeps_alive,
            has_connected: Arc::default(),
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// From now on it outlives its program, the kernel's killing of a process, and the host's `close`.
    pub fn mark_kept(&self) {
        self.revive_program();
        self.order(Order::Keep);
    }

    /// From now on, a request starts the program again if it has ended.
    pub(crate) fn revive_program(&self) {
        self.revives.store(true, Ordering::Relaxed);
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn guest_version(&self) -> u16 {
        self.guest_version.load(Ordering::Relaxed)
    }

    pub fn ended(&self) -> impl Future<Output = End> + use<> {
        let mut watch = self.watch();
        async move { watch.ended().await }
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch(self.phase.clone())
    }

    /// The host's memory that it holds, as last measured.
    pub(crate) fn memory(&self) -> watch::Receiver<u64> {
        self.memory.clone()
    }

    pub fn is_alive(&self) -> bool {
        matches!(&*self.phase.borrow(), Phase::Live(liveness) if liveness.is_alive())
    }

    /// What may lie behind a failure that the program did not explain.
    pub(crate) async fn hint(&self) -> Hint {
        let (counter, count) = oneshot::channel();
        self.order(Order::Inspect(counter));
        match (Hint::ask(&self.link, &self.limits).await, count.await) {
            (Hint::Exited(_), Ok((_, true))) => Hint::OutOfMemory { bytes: self.limits.memory_bytes },
            (Hint::None, Ok((processes @ SWARM.., _))) => Hint::Swarm { processes },
            (Hint::None, _) if self.recorder.is_flooded() => Hint::LogFlood,
            (hint, _) => hint,
        }
    }

    /// Whether one of its processes has just been killed for memory.
    pub async fn is_just_out_of_memory(&self) -> bool {
        if self.host.runtime.has_own_kernel() {
            return matches!(Hint::ask(&self.link, &self.limits).await, Hint::OutOfMemory { .. });
        }
        let (report, answer) = oneshot::channel();
        self.order(Order::Inspect(report));
        answer.await.is_ok_and(|(_, is)| is)
    }

    /// The sandbox's end, if it has passed a limit.
    async fn examine(&self) -> Option<End> {
        let (is_well, verdict) = oneshot::channel();
        self.order(Order::Examine(tokio::time::Instant::now(), is_well));
        verdict.await.err()?;
        Some(self.watch().ended().await).filter(End::is_for_a_limit)
    }

    /// Orders are carried out in turn. One that comes after the end needs no doing.
    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    /// From now on, the sandbox ends when its server does.
    pub(crate) fn supervise(&self) {
        if let Protocol::Http { .. } | Protocol::Lambda { .. } = self.protocol {
            self.order(Order::Supervise);
        }
    }

    pub fn freeze(&self) {
        self.idle_connections.lock().clear();
        self.order(Order::Freeze);
    }

    /// There is no need to wait: what is sent meanwhile lies in the socket.
    pub fn thaw(&self) {
        self.order(Order::Thaw);
    }

    pub(crate) fn retire(&self) {
        self.order(Order::Retire);
    }

    /// Returns once it is gone.
    pub async fn destroy(&self) {
        self.retire();
        self.watch().gone().await;
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        ask(&self.link, request).await
    }

    pub(crate) fn last_output(&self) -> String {
        self.recorder.tail()
    }
}

async fn ask<T: DeserializeOwned>(link: &Link, request: &Request) -> io::Result<T> {
    message::read(&mut link.open(&request.encode()?)?).await
}

/// Follows a sandbox's phases without keeping it alive.
pub(crate) struct Watch(watch::Receiver<Phase>);

impl Watch {
    async fn until(&mut self, reached: impl FnMut(&Phase) -> bool) -> Phase {
        let lost = || Phase::Gone(End::Lost("its task failed".into()));
        self.0.wait_for(reached).await.map_or_else(|_| lost(), |phase| phase.clone())
    }

    pub async fn started(&mut self) {
        self.until(|phase| !matches!(phase, Phase::Starting)).await;
    }

    pub async fn ended(&mut self) -> End {
        match self.until(|phase| matches!(phase, Phase::Ended(_) | Phase::Gone(_))).await {
            Phase::Ended(end) | Phase::Gone(end) => end,
            Phase::Starting | Phase::Live(_) => End::Retired,
        }
    }

    pub fn end(&self) -> Option<End> {
        match &*self.0.borrow() {
            Phase::Ended(end) | Phase::Gone(end) => Some(end.clone()),
            _ => self.0.has_changed().err().map(|_| End::Lost("its task failed".into())),
        }
    }

    pub async fn gone(&mut self) {
        self.until(|phase| matches!(phase, Phase::Gone(_))).await;
    }
}
