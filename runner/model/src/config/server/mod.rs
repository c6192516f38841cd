//! The server's settings. A flag overrides an environment variable, which overrides the file.
//!
//! A relative path in the file is relative to the file's folder. `docs/server.md` describes each setting for users.

mod cluster;
mod flags;
mod gateway;
mod observability;
mod routing;
mod runtime;
mod storage;
#[cfg(test)]
mod tests;
mod tls;
mod variables;

use std::path::{Path, PathBuf};

use hearth_templates::project::{ConfigError, Text};
use serde::Deserialize;

pub use self::cluster::ClusterSettings;
use self::cluster::ClusterTable;
pub use self::flags::{RuntimeChoice, RuntimeFlags, ServerFlags};
pub use self::gateway::GatewaySettings;
use self::gateway::GatewayTable;
use self::observability::TracesTable;
pub use self::observability::{LogFormat, TraceSettings};
use self::routing::Domain;
pub use self::routing::RoutingConfig;
pub use self::runtime::{FirecrackerSettings, GvisorSettings, RuntimeSettings};
pub use self::storage::{Bucket, StoreSettings};
use self::storage::{PostgresUrl, StoreTable};
use self::tls::TlsTable;
pub use self::tls::{AcmeSettings, CertificateSource, TlsFiles};
use self::variables::Variables;
use super::toml_file::parse_toml;
use super::values::{Count, IpRange, List, Size};

const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
const DEFAULT_ADMIN_LISTEN: &str = "127.0.0.1:8081";
const DEFAULT_BACKLOG: i64 = 1_000_000;

/// All of the server's settings, with every default filled in.
#[derive(Debug, PartialEq)]
pub struct ServerSettings {
    pub runtime: RuntimeSettings,
    /// A PostgreSQL URL. Without one, the server uses SQLite in the data dir.
    pub database: Option<String>,
    pub listen: String,
    pub admin_listen: String,
    pub tls: Option<CertificateSource>,
    pub routing: RoutingConfig,
    pub store: StoreSettings,
    /// `None` unless both the database and the store can be shared with other hosts.
    pub cluster: Option<ClusterSettings>,
    pub log_format: LogFormat,
    pub traces: Option<TraceSettings>,
    pub gateway: GatewaySettings,
    pub master_key_file: Option<PathBuf>,
    /// The bytes of memory that all sandboxes may use together. With `None`, the limit is a share of the host's
    /// available memory.
    pub memory: Option<u64>,
    /// The most unfinished or failed invocations that one function may have.
    pub backlog: i64,
}

/// The file of settings as it is written.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ServerFile {
    runtime: Option<RuntimeChoice>,
    database: Option<PostgresUrl>,
    listen: Option<String>,
    admin_listen: Option<String>,
    domain: Option<Domain>,
    trusted_proxies: Option<List<IpRange>>,
    master_key_file: Option<PathBuf>,
    cgroup: Option<PathBuf>,
    log_format: Option<LogFormat>,
    #[serde(default)]
    traces: TracesTable,
    #[serde(default)]
    cluster: ClusterTable,
    #[serde(default)]
    gateway: GatewayTable,
    #[serde(default)]
    tls: TlsTable,
    #[serde(default)]
    store: StoreTable,
    #[serde(default)]
    limits: LimitsTable,
    #[serde(default)]
    gvisor: GvisorSettings,
    #[serde(default)]
    firecracker: FirecrackerSettings,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] table")]
struct LimitsTable {
    body: Option<Size<1024>>,
    memory: Option<Size<{ 64 << 20 }>>,
    backlog: Option<Count<1, 100_000_000>>,
}

impl ServerSettings {
    /// Reads the settings from `flags`, this process's environment, and the file that either of them names.
    pub fn load(flags: ServerFlags) -> Result<Self, ConfigError> {
        Self::from_sources(flags, Variables::of_this_process())
    }

    /// Like [`Self::load`], for a command that takes none of the server's flags but `--config`.
    pub fn from_file(config: Option<PathBuf>) -> Result<Self, ConfigError> {
        Self::load(ServerFlags { runtime: RuntimeFlags { config, runtime: None }, ..ServerFlags::default() })
    }

    fn from_sources(flags: ServerFlags, mut env: Variables) -> Result<Self, ConfigError> {
        let config_path = flags.runtime.config.or(env.take("config")?);
        let file: ServerFile = match &config_path {
            Some(path) => parse_toml(&Text::require(path)?)?,
            None => ServerFile::default(),
        };
        let config_folder = config_path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));

        let tls = file.tls.resolve(&mut env, config_folder)?;
        let store = file.store.resolve(&mut env)?;
        let master_key_file = env.take_absolute_path("master_key_file", file.master_key_file, config_folder)?;
        let runtime = RuntimeSettings {
            gvisor: file.gvisor.resolve(&mut env, config_folder)?,
            firecracker: file.firecracker.resolve(&mut env, config_folder)?,
            cgroup: env.take("cgroup")?.or(file.cgroup),
            choice: flags.runtime.runtime.or(env.take("runtime")?).or(file.runtime).unwrap_or(RuntimeChoice::Auto),
        };

        let database = env.take("database")?.or(file.database).map(|url| url.0);
        let is_storage_shared = database.is_some() && store.bucket.is_some();
        let cluster = file.cluster.resolve(&mut env, is_storage_shared)?;
        if cluster.is_some() && matches!(tls, Some(CertificateSource::Acme(_))) {
            return Err(ConfigError(
                "`[tls.acme]` is for a host that runs alone, because the authority's check could reach another host; \
                 in a cluster, give the certificate to the load balancer, or name it in `tls.cert`"
                    .into(),
            ));
        }

        let listen = flags.listen.or(env.take("listen")?).or(file.listen);
        let admin_listen = flags.admin_listen.or(env.take("admin_listen")?).or(file.admin_listen);
        let log_format = env.take("log_format")?.or(file.log_format);
        let traces = file.traces.resolve(&mut env)?;
        let gateway = file.gateway.resolve(&mut env, config_folder)?;

        let domain = env.take("domain")?.or(file.domain);
        let trusted_proxies = env.take("trusted_proxies")?.or(file.trusted_proxies);
        let max_body = env.take("limits.body")?.or(file.limits.body);
        let memory = env.take("limits.memory")?.or(file.limits.memory);
        let backlog = env.take_number("limits.backlog")?.or(file.limits.backlog);
        env.refuse_unused()?;

        Ok(Self {
            runtime,
            database,
            listen: listen.unwrap_or(DEFAULT_LISTEN.into()),
            admin_listen: admin_listen.unwrap_or(DEFAULT_ADMIN_LISTEN.into()),
            tls,
            routing: RoutingConfig::with_defaults(domain, trusted_proxies, max_body.map(|size| size.0)),
            store,
            cluster,
            log_format: log_format.unwrap_or_default(),
            traces,
            gateway,
            master_key_file,
            memory: memory.map(|size| size.0),
            backlog: backlog.map_or(DEFAULT_BACKLOG, |count| count.0 as i64),
        })
    }
}
