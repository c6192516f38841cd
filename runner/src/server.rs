//! Runs a server: claims the data dir, listens, starts the engine, and at the end leaves nothing behind.

use std::sync::Arc;

use futures_util::FutureExt;
use hearth_engine::data_dir::{Claim, DataDir};
use hearth_engine::setup::CacheDir;
use hearth_engine::storage::Reserve;
use hearth_engine::telemetry::{logs, traces};
use hearth_engine::{Engine, blocking, heap};
use hearth_http::Listeners;
use hearth_model::config::ServerSettings;
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::SetOnce;

/// A running server.
pub struct Server {
    pub data: DataDir,
    pub listeners: Listeners,
    engine: Arc<Engine>,
    /// Holding this keeps other servers out of the data dir.
    _claim: Claim,
}

impl Server {
    /// Returns once the server can run a sandbox. It listens from the start, and early requests wait for the engine.
    pub async fn start(mut data: DataDir, mut settings: ServerSettings) -> anyhow::Result<Self> {
        // Whatever the server writes is for its own account alone.
        rustix::process::umask(0o077.into());
        heap::keep_small();
        allow_many_files();

        let claim = data.claim()?;
        Reserve::of(&data).draw_if_needed();
        crate::logging::start(settings.log_format, settings.traces.take(), &claim.node).await?;
        let cache = CacheDir::locate()?;
        anyhow::ensure!(
            settings.cluster.is_some() || !data.membership().exists(),
            "this data dir is a host of a cluster; give it `database` and `store.url`. To run it alone, on what it had \
             before it joined, delete {}",
            data.membership().display()
        );

        let engine_slot = Arc::new(SetOnce::new());
        let mut listeners = Listeners::start(&settings, &data, engine_slot.clone())?;
        let own_addresses = vec![listeners.front, listeners.admin];
        let serve_hosts = |listener, tls| Ok(listeners.admit_hosts(listener, tls)?);
        let engine = Engine::start(&data, cache, &claim.node, settings, own_addresses, serve_hosts).await?;
        let _ = engine_slot.set(engine.clone());
        engine.announce_ready();

        tracing::info!(
            "serving on {}://{}, with the dashboard and /metrics on http://{}/",
            listeners.scheme,
            listeners.front,
            listeners.admin
        );
        Ok(Self { data, listeners, engine, _claim: claim })
    }

    /// Stops the server. In a cluster, the kept sandboxes first move to other hosts. Then requests in flight may
    /// finish, the remaining kept sandboxes are suspended, and the pooled ones finish their work. Each further signal
    /// cuts one step short, but the destruction and the cleanup always run to their end.
    pub async fn stop(self, signals: &mut StopSignals) {
        signals.interrupt(self.engine.hand_over()).await;
        tracing::info!("stopping: requests in flight may finish; signal again to cut them off");
        signals.interrupt(futures_util::future::join(self.listeners.drain(), self.engine.drain_queue())).await;
        signals.interrupt(futures_util::future::join(self.engine.save_sandboxes(), self.engine.end_pools())).await;
        self.listeners.stop_internal().await;
        self.engine.close().await;

        for socket in [self.data.control_socket(), self.data.internal_socket()].into_iter().flatten() {
            let _ = std::fs::remove_file(&socket.path);
        }
        let _ = std::fs::remove_dir_all(self.data.cache().join("scratch"));
        logs::flush_all().await;
        blocking(traces::shut_down).await;
        tracing::info!("stopped");
    }
}

/// The signals that ask the server to stop: SIGTERM, SIGINT and SIGHUP.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    /// Starts catching the signals. SIGHUP is left alone if the process was started with it ignored.
    pub fn listen() -> std::io::Result<Self> {
        let mut signals = vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        if !is_hangup_ignored() {
            signals.push(signal(SignalKind::hangup())?);
        }
        Ok(Self(signals))
    }

    /// Waits for a signal. Signals that come together count as one, as when a service manager follows SIGTERM with
    /// SIGHUP.
    pub async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| signal.recv().boxed())).await;
        for signal in &mut self.0 {
            signal.recv().now_or_never();
        }
    }

    /// Runs `step` until it ends or a signal comes.
    async fn interrupt(&mut self, step: impl Future) {
        tokio::select! {
            biased;
            _ = step => {}
            () = self.next() => {}
        }
    }
}

/// Returns whether this process was started with SIGHUP ignored, as `nohup` does.
fn is_hangup_ignored() -> bool {
    const HANGUP_BIT: u64 = 1;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap_or_default();
    u64::from_str_radix(mask.trim(), 16).is_ok_and(|ignored| ignored & HANGUP_BIT != 0)
}

/// Raises the limit on open files as far as this process may, since each sandbox and each connection needs some.
pub fn allow_many_files() {
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}
