//! A server's life: claim the data dir, listen, get ready, serve, and leave nothing behind.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Context;
use hearth_pool::{Host, Pinned};
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::SetOnce;

use crate::cluster::{self, Cluster};
use crate::config::ServerSettings;
use crate::data_dir::{Claim, DataDir};
use crate::db::{self, Db};
use crate::egress::Egress;
use crate::functions::Functions;
use crate::http::{App, BodyMemory, Listeners};
use crate::keys::Keys;
use crate::logs::{self, LogReader};
use crate::orgs::Orgs;
use crate::sandboxes::Sandboxes;
use crate::secrets::Secrets;
use crate::services::Services;
use crate::setup::{CacheDir, Choice, install};
use crate::storage::{Storage, claim_store};
use crate::templates::Templates;
use crate::traces;
use crate::triggers::Triggers;

pub struct Server {
    pub data: DataDir,
    pub listeners: Listeners,
    services: Arc<Services>,
    sandboxes: Arc<Sandboxes>,
    triggers: Arc<Triggers>,
    _toolkit: Pinned,
    _claim: Claim,
}

/// SIGTERM, SIGINT and SIGHUP.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn listen() -> std::io::Result<Self> {
        let mut signals = vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        // Under nohup, a hang-up is meant to be ignored.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        if ignored.unwrap_or(0) & 1 == 0 {
            signals.push(signal(SignalKind::hangup())?);
        }
        Ok(Self(signals))
    }

    pub async fn next(&mut self) {
        use futures_util::FutureExt;
        futures_util::future::select_all(self.0.iter_mut().map(|signal| signal.recv().boxed())).await;
        // Signals that come together count as one, as when a service manager follows SIGTERM with SIGHUP.
        for signal in &mut self.0 {
            signal.recv().now_or_never();
        }
    }
}

impl Server {
    /// Returns once it can run a sandbox. If it is dropped before, the next start clears up or adopts what it had.
    pub async fn start(mut data: DataDir, mut settings: ServerSettings) -> anyhow::Result<Self> {
        // Whatever the server writes is for its own account alone.
        rustix::process::umask(0o077.into());
        crate::heap::keep_small();
        allow_many_files();

        let claim = data.claim()?;
        let cache = CacheDir::locate()?;
        let ready = Arc::new(SetOnce::new());
        anyhow::ensure!(
            settings.cluster.is_some() || !data.membership().exists(),
            "this data dir is a host of a cluster; give it `database` and `store.url`. To run it alone, on what it had \
             before it joined, delete {}",
            data.membership().display()
        );
        if let Some((traces, node)) = settings.traces.take().zip(Some(claim.node.clone())) {
            crate::blocking(move || traces::start(&traces, &node)).await.context("cannot use `traces.endpoint`")?;
        }
        let mut listeners = Listeners::start(&settings, &data, ready.clone())?;

        let url = settings.database.clone().unwrap_or_else(|| db::sqlite_url(&data.database()));
        let which = || {
            settings
                .database
                .as_ref()
                .map_or(data.database().display().to_string(), |_| "the setting `database`".into())
        };
        let db = match settings.cluster {
            Some(_) => Db::open_shared(&url, &claim.node, &settings.store.url()).await,
            None => Db::open(&url, &claim.node).await,
        };
        let db = db.with_context(which)?;
        let orgs = Orgs::open(db.clone()).await?;
        let secrets =
            Secrets::open(db.clone(), orgs.clone(), settings.master_key_file.as_deref(), &data.master_key()).await?;
        let keys = Keys::open(db.clone(), &data.api_key(), settings.cluster.as_ref().map(|_| secrets.clone())).await?;
        let owner = if settings.cluster.is_some() { db.cluster_id().await? } else { claim.node.clone() };
        match claim_store(&data, &settings.store, &owner, None).await {
            // An outage must not keep a host from adopting its sandboxes.
            Err(error) if error.is::<hearth_store::Error>() && db.store_url().await? == settings.store.url() => {
                tracing::warn!("{error:#}")
            }
            outcome => outcome?,
        }
        settings.gateway.policy.listeners = vec![listeners.front, listeners.admin];
        let mut host_tls = None;
        let mut address = String::new();
        if let Some(settings_of_cluster) = &settings.cluster {
            let listener;
            (listener, address) = cluster::address::listen(settings_of_cluster, &url).await?;
            let (server, client) = cluster::tls::configs(secrets.cluster_seed(), &claim.node)?;
            settings.gateway.policy.listeners.push(listener.local_addr()?);
            listeners.admit_hosts(listener, server)?;
            host_tls = Some(Arc::new(client));
            crate::data_dir::write_line(&data.membership(), &owner)?;
            tracing::info!("joining the cluster as {}, which other hosts reach at {address}", claim.node);
        }
        let egress = Egress::open(settings.gateway, orgs, secrets, data.logs()).await?;
        let cluster = match settings.cluster {
            Some(settings) => {
                Some(Cluster::join(db.clone(), &url, settings, (address, data.place()?), egress.tenure.clone()).await?)
            }
            None => None,
        };
        let kind = Choice::settle(&settings.runtime, &cache, &data).await?;
        let storage = Storage::open(&data, db.clone(), &settings.store, kind).await.context("cannot open the store")?;
        let (runtime, toolkit) =
            install::runtime((kind, &settings.runtime), &cache, &db, &storage, data.sandboxes()).await?;
        let host = Host::open(runtime, claim.node.clone(), settings.memory);
        let records = db.own_sandboxes().await?;
        let live: HashSet<&str> =
            records.iter().filter(|record| record.state.is_live()).map(|record| &*record.id).collect();
        let orphans = host.sweep(|id| live.contains(id)).await?;
        install::base(&cache, &db, &storage).await?;
        if let Some(gap) = unenforced(&host) {
            tracing::warn!("{gap}; `hearth doctor` says how to mend that");
        }

        let services = Arc::new(Services::new(db, storage, host, egress, cluster.clone()));
        let functions = Functions::open(services.clone(), Templates::new(services.clone(), cache), data.logs()).await?;
        let sandboxes = Sandboxes::open(functions.clone(), records, orphans).await?;
        let triggers = Triggers::open(functions.clone(), sandboxes.clone(), settings.backlog).await?;
        services.start_collecting();
        let _ = ready.set(App {
            functions,
            sandboxes: sandboxes.clone(),
            triggers: triggers.clone(),
            keys,
            body_memory: BodyMemory::new(),
            log_reader: LogReader::new(),
            host_tls,
        });
        if let Some(cluster) = cluster {
            let for_reports = ready.clone();
            cluster.begin_serving(move |report| for_reports.get().into_iter().for_each(|app| app.report(report)));
            let follow = async move { cluster::follow::run(&cluster, ready.wait().await).await };
            services.detach(services.closing.clone().run_until_cancelled_owned(Box::pin(follow)));
        }
        tracing::info!(
            "serving on {}://{}, with the dashboard and /metrics on http://{}/",
            listeners.scheme,
            listeners.front,
            listeners.admin
        );
        Ok(Self { data, listeners, services, sandboxes, triggers, _toolkit: toolkit, _claim: claim })
    }

    /// Lets requests in flight finish, suspends the kept sandboxes, and destroys the rest. Another signal cuts the step
    /// short that it comes in.
    pub async fn stop(self, signals: &mut StopSignals) {
        if let Some(cluster) = &self.services.cluster {
            tokio::select! {
                () = self.hand_over(cluster) => {}
                () = signals.next() => {}
            }
        }
        tracing::info!("stopping: requests in flight may finish; signal again to cut them off");
        tokio::select! {
            _ = futures_util::future::join(self.listeners.drain(), self.triggers.drain()) => {}
            () = signals.next() => {}
        }
        self.triggers.halt();
        tokio::select! {
            () = self.sandboxes.suspend_all() => {}
            () = signals.next() => {}
        }
        self.services.close().await;
        if let Some(cluster) = &self.services.cluster {
            cluster.leave().await;
        }
        let _ = self.data.control_socket().and_then(|socket| std::fs::remove_file(&socket.path));
        let _ = std::fs::remove_dir_all(self.data.cache().join("scratch"));
        logs::flush_all().await;
        crate::blocking(traces::flush).await;
        tracing::info!("stopped");
    }

    /// All the while it takes requests, and passes them on.
    async fn hand_over(&self, cluster: &Cluster) {
        cluster.begin_stopping();
        if cluster.host_for(None, 0).is_some() {
            tracing::info!("draining: sessions move to other hosts; signal again to skip that");
            let linger = tokio::time::sleep(cluster.settings.linger);
            tokio::join!(self.sandboxes.hand_over_all(cluster), self.triggers.drain(), linger);
        }
    }
}

pub fn allow_many_files() {
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// Which limits this host cannot enforce, in words.
pub fn unenforced(host: &Host) -> Option<String> {
    let can = host.runtime().enforcement();
    let limits = [
        ("`cpus`", can.cpus),
        ("the bound on host threads", can.tasks),
        ("`memory` more closely than by a check four times a second", can.memory),
    ];
    let missing: Vec<_> = limits.iter().filter(|(_, enforced)| !enforced).map(|(name, _)| *name).collect();
    (!missing.is_empty())
        .then(|| format!("with no cgroup of its own, the server cannot enforce {}", missing.join(", or ")))
}
