//! Starts the engine: opens the database and the store, joins the cluster, and takes up what an earlier server left.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::Context;
use hearth_db::Db;
use hearth_fair::{FairSemaphore, Share};
use hearth_model::RuntimeKind;
use hearth_model::config::ServerSettings;
use hearth_pool::Host;
use prometheus::Registry;

use super::{Engine, unenforced_limits};
use crate::audit::AuditLog;
use crate::builds::{Builds, install};
use crate::cluster::{self, Cluster, HostLease};
use crate::data_dir::{self, DataDir};
use crate::egress::Egress;
use crate::functions::Functions;
use crate::history::{History, Recorder};
use crate::invoke::Invoker;
use crate::keys::Keys;
use crate::minting::Minter;
use crate::orgs::Orgs;
use crate::sandboxes::Sandboxes;
use crate::secrets::{KeyFile, Secrets};
use crate::services::Services;
use crate::setup::{CacheDir, Choice};
use crate::storage::{Storage, claim_store};
use crate::tasks::Tasks;
use crate::telemetry::logs::LogReader;
use crate::telemetry::metrics::HostMetrics;
use crate::triggers::Triggers;

/// How many base snapshots may be rebuilt at once. One org gets at most half of these.
const MAX_REBUILDS: usize = 8;

impl Engine {
    /// Starts the engine, and returns once a sandbox can run. If the future is dropped before that, the next start
    /// clears up or adopts whatever this one had.
    ///
    /// `node` is this host's id. `own_addresses` are the server's listeners, which no sandbox may reach. In a cluster,
    /// `serve_hosts` is called once, to serve the other hosts' requests on the given listener.
    pub async fn start(
        data: &DataDir,
        cache: CacheDir,
        node: &str,
        mut settings: ServerSettings,
        own_addresses: Vec<SocketAddr>,
        serve_hosts: impl FnOnce(TcpListener, rustls::ServerConfig) -> anyhow::Result<()>,
    ) -> anyhow::Result<Arc<Self>> {
        let database_url = settings.database.clone().unwrap_or_else(|| hearth_db::sqlite_url(&data.database()));
        let db = open_database(data, node, &settings, &database_url).await?;
        let orgs = Orgs::open(db.clone()).await?;
        // A wrong master key is refused here, before anything in the data dir or the store is cleared away.
        let key_file = KeyFile::of(data, settings.master_key_file.as_deref());
        let secrets = Secrets::open(db.clone(), orgs.clone(), &key_file).await?;
        let keys = Keys::open(db.clone(), &data.api_key(), settings.cluster.as_ref().map(|_| secrets.clone())).await?;
        let store_owner = if settings.cluster.is_some() { db.cluster_id().await? } else { node.to_owned() };
        claim_store_unless_down(data, &db, &settings, &store_owner).await?;

        settings.gateway.policy.listeners = own_addresses;
        let internal_socket = data.internal_socket()?;
        settings.gateway.policy.front_door_socket = internal_socket.path.clone();
        let mut host_tls = None;
        // This stays empty, and unused, on a host that runs alone.
        let mut advertised_address = String::new();
        if let Some(cluster_settings) = &settings.cluster {
            let (listener, address) = cluster::address::listen(cluster_settings, &database_url).await?;
            let (server_tls, client_tls) = cluster::tls::configs(secrets.cluster_seed(), node)?;
            settings.gateway.policy.listeners.push(listener.local_addr()?);
            serve_hosts(listener, server_tls)?;
            data_dir::write_line(&data.membership(), &store_owner)?;
            tracing::info!("joining the cluster as {node}, which other hosts reach at {address}");
            host_tls = Some(Arc::new(client_tls));
            advertised_address = address;
        }

        let registry = Registry::new();
        let host_metrics = HostMetrics::register(&registry)?;
        let host_lease = Arc::new(HostLease::endless());
        let tasks = Tasks::new();
        let minter = Minter::open(db.clone(), orgs.clone(), secrets.clone(), tasks.clone()).await?;
        let egress = Egress::open(
            settings.gateway,
            orgs.clone(),
            secrets.clone(),
            minter,
            host_lease.clone(),
            data.logs(),
            &registry,
        )
        .await?;
        let mut cluster = None;
        if let Some(cluster_settings) = settings.cluster {
            let data_dir_id = data.place()?;
            cluster = Some(
                Cluster::join(
                    db.clone(),
                    &database_url,
                    cluster_settings,
                    advertised_address,
                    data_dir_id,
                    host_lease.clone(),
                )
                .await?,
            );
        }

        let cluster_uses_only_gvisor = cluster.is_some() && other_hosts_use_only_gvisor(&db).await?;
        let kind = Choice::for_data_dir(&settings.runtime, &cache, data, cluster_uses_only_gvisor).await?;
        let storage = Storage::open(data, db.clone(), &settings.store, kind).await.context("cannot open the store")?;
        let (runtime, toolkit) =
            install::runtime(kind, &settings.runtime, &cache, &db, &storage, data.sandboxes()).await?;
        let host = Host::open(runtime, node.to_owned(), settings.memory);

        // An earlier server may have left sandboxes running. The kept ones are adopted, and the rest are destroyed.
        let records = db.own_sandboxes().await?;
        let live: HashSet<&str> =
            records.iter().filter(|record| record.state.is_live()).map(|record| &*record.id).collect();
        let orphans = host.sweep(|id| live.contains(id)).await?;
        install::base(&cache, &db, &storage).await?;
        if let Some(warning) = unenforced_limits(&host) {
            tracing::warn!("{warning}; `hearth doctor` says how to fix that");
        }

        let rebuilds = FairSemaphore::new(MAX_REBUILDS, Share::Half);
        let services =
            Arc::new(Services { db, storage, host, egress, orgs, secrets, cluster, host_lease, tasks, rebuilds });
        services.enforce_quotas();
        let builds = Builds::new(services.clone(), cache);
        let functions = Functions::open(services.clone(), builds.clone(), data.logs(), registry.clone()).await?;
        let sandboxes =
            Sandboxes::open(services.clone(), functions.clone(), builds.clone(), data.logs(), records, orphans).await?;
        let invoker = Arc::new(Invoker::new(services.clone(), sandboxes.clone()));
        let triggers =
            Triggers::open(&services, functions.clone(), sandboxes.clone(), invoker.clone(), settings.backlog).await?;

        let for_collector = services.clone();
        services.tasks.spawn_until_closing(async move { for_collector.storage.run_collector().await });
        let for_encryption = services.clone();
        services.tasks.spawn_until_closing(async move { for_encryption.storage.encrypt_old_data().await });
        let audit = AuditLog::new(services.db.clone());
        services.tasks.spawn_until_closing(audit.clone().run_pruning());
        let recorder = Recorder::new(services.db.clone(), functions.clone());
        services.tasks.spawn(recorder.run(services.tasks.closing.clone()));
        Ok(Arc::new(Self {
            functions,
            sandboxes,
            triggers,
            builds,
            orgs: services.orgs.clone(),
            secrets: services.secrets.clone(),
            keys,
            audit,
            history: History::new(services.db.clone()),
            log_reader: LogReader::new(),
            invoker,
            services,
            registry,
            host_metrics,
            host_tls,
            _toolkit: toolkit,
            _internal_socket: internal_socket,
        }))
    }

    /// Tells the other hosts that this one takes work, and starts to follow their changes. Call this once the listeners
    /// can reach the engine.
    pub fn announce_ready(self: &Arc<Self>) {
        let Some(cluster) = self.services.cluster.clone() else { return };
        let for_reports = self.clone();
        cluster.begin_serving(move |report| for_reports.fill_report(report));
        let engine = self.clone();
        self.services.tasks.spawn_until_closing(async move { engine.follow_cluster(&cluster).await });
    }
}

async fn open_database(data: &DataDir, node: &str, settings: &ServerSettings, url: &str) -> anyhow::Result<Db> {
    let opened = match settings.cluster {
        Some(_) => Db::open_shared(url, node, &settings.store.url()).await,
        None => Db::open(url, node).await,
    };
    // The URL may hold a password, so an error names the setting instead.
    opened.with_context(|| match settings.database {
        Some(_) => "the setting `database`".into(),
        None => data.database().display().to_string(),
    })
}

/// Returns whether the cluster has had other hosts, and all of them that are on record use gVisor.
async fn other_hosts_use_only_gvisor(db: &Db) -> anyhow::Result<bool> {
    let others = db.nodes().await?.into_iter().filter(|node| node.id != db.node);
    let runtimes: Vec<_> = others.filter_map(|node| Some(node.report.fingerprint?.runtime)).collect();
    Ok(!runtimes.is_empty() && runtimes.iter().all(|runtime| runtime == RuntimeKind::Gvisor.name()))
}

/// Marks the store as `owner`'s. If the store that was used before is down, this only warns, because an outage must not
/// keep a host from adopting its sandboxes.
async fn claim_store_unless_down(
    data: &DataDir,
    db: &Db,
    settings: &ServerSettings,
    owner: &str,
) -> anyhow::Result<()> {
    let former_owner = None;
    match claim_store(data, db, &settings.store, owner, former_owner).await {
        Err(error) if error.is::<hearth_store::Error>() && db.store_url().await? == settings.store.url() => {
            tracing::warn!("{error:#}");
            Ok(())
        }
        outcome => outcome,
    }
}
