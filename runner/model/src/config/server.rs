//! The server's settings. A flag beats an environment variable, which beats the file.

use std::path::{Path, PathBuf};

use hearth_templates::project::{ConfigError, Text};
use ipnet::IpNet;
use serde::Deserialize;

use super::cluster::{ClusterSettings, ClusterTable};
use super::egress::{GatewaySettings, GatewayTable};
use super::observability::{LogFormat, TraceSettings, TracesTable};
use super::values::{Count, List, Range, Size};
use super::variables::Variables;

#[derive(Debug, Default, clap::Args)]
pub struct ServerFlags {
    #[command(flatten)]
    pub runtime: RuntimeFlags,
    /// Where functions and /v1 are served [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Where the dashboard and /metrics are served [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR")]
    pub admin_listen: Option<String>,
}

#[derive(Debug, Default, clap::Args)]
pub struct RuntimeFlags {
    /// A TOML file of server settings [env: HEARTH_CONFIG]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// What isolates sandboxes [default: auto]
    #[arg(long, value_enum)]
    pub runtime: Option<RuntimeChoice>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RuntimeChoice {
    Auto,
    Gvisor,
    Firecracker,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuntimeSettings {
    pub choice: RuntimeChoice,
    pub gvisor: GvisorSettings,
    pub firecracker: FirecrackerSettings,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [gvisor] table")]
pub struct GvisorSettings {
    pub binary: Option<PathBuf>,
    pub release_url: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [firecracker] table")]
pub struct FirecrackerSettings {
    pub binary: Option<PathBuf>,
    pub jailer: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub modules: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    runtime: Option<RuntimeChoice>,
    database: Option<PostgresUrl>,
    listen: Option<String>,
    admin_listen: Option<String>,
    domain: Option<Domain>,
    trusted_proxies: Option<List<Range>>,
    master_key_file: Option<PathBuf>,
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
#[serde(deny_unknown_fields, expecting = "a [tls] table")]
struct TlsTable {
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] table")]
struct LimitsTable {
    body: Option<Size<1024>>,
    memory: Option<Size<{ 64 << 20 }>>,
    backlog: Option<Count<1, 100_000_000>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [store] table")]
struct StoreTable {
    url: Option<Bucket>,
    endpoint: Option<String>,
    cache: Option<Size<0>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Bucket {
    pub name: String,
    pub prefix: String,
}

impl TryFrom<String> for Bucket {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let place = url.trim().strip_prefix("s3://").map(|place| place.split_once('/').unwrap_or((place, "")));
        let (name, prefix) = place
            .filter(|(name, _)| !name.is_empty() && !name.contains(['@', ':']))
            .ok_or("`store.url` is s3://BUCKET or s3://BUCKET/PREFIX; a server's address goes in `store.endpoint`")?;
        Ok(Self { name: name.into(), prefix: prefix.trim_matches('/').into() })
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}/{}", self.name, self.prefix)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct StoreSettings {
    /// Without one, the store is a folder in the data dir.
    pub bucket: Option<Bucket>,
    pub endpoint: Option<String>,
    /// For unpacked snapshots.
    pub cache_bytes: u64,
}

impl StoreSettings {
    /// Empty for the data dir's own.
    pub fn url(&self) -> String {
        self.bucket.as_ref().map(ToString::to_string).unwrap_or_default()
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Domain(String);

impl TryFrom<String> for Domain {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let domain = text.trim().trim_end_matches('.').to_ascii_lowercase();
        let is_label =
            |label: &str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let is_name = domain.split('.').all(is_label) && domain.contains(|c: char| c.is_ascii_alphabetic());
        is_name
            .then_some(Self(domain))
            .ok_or("`domain` is a bare host name, such as \"fn.example.com\", with no scheme, port or `*`")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct PostgresUrl(String);

impl TryFrom<String> for PostgresUrl {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
        is_postgres
            .then_some(Self(url))
            .ok_or("`database` is a postgres:// URL; leave it out for SQLite in the data dir")
    }
}

#[derive(Debug, PartialEq)]
pub struct ServerSettings {
    pub runtime: RuntimeSettings,
    pub database: Option<String>,
    pub listen: String,
    pub admin_listen: String,
    pub tls: Option<TlsFiles>,
    pub door: RoutingConfig,
    pub store: StoreSettings,
    pub cluster: Option<ClusterSettings>,
    pub log_format: LogFormat,
    pub traces: Option<TraceSettings>,
    pub gateway: GatewaySettings,
    pub master_key_file: Option<PathBuf>,
    /// For all sandboxes together.
    pub memory: Option<u64>,
    /// Of one function's invocations that are unfinished or failed.
    pub backlog: i64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// How the front door reads requests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoutingConfig {
    /// In lower case.
    pub domain: String,
    pub trusted_proxies: Vec<IpNet>,
    pub max_body: u64,
}

impl ServerSettings {
    pub fn load(flags: ServerFlags) -> Result<Self, ConfigError> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self::from_sources(flags, variables)
    }

    /// For a command that takes none of the server's flags but `--config`.
    pub fn from_file(config: Option<PathBuf>) -> Result<Self, ConfigError> {
        Self::load(ServerFlags { runtime: RuntimeFlags { config, runtime: None }, ..ServerFlags::default() })
    }

    pub(super) fn from_sources(
        flags: ServerFlags,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let mut env =
            Variables(variables.filter(|(name, value)| name.starts_with("HEARTH_") && !value.is_empty()).collect());
        let config = flags.runtime.config.or(env.take("config")?);
        let file: File =
            config.as_ref().map_or(Ok(File::default()), |path| super::parse_toml(&Text::require(path)?))?;
        let beside_config =
            |path: PathBuf| config.as_deref().and_then(Path::parent).unwrap_or(Path::new("")).join(path);
        let cert = env.take("tls.cert")?.or(file.tls.cert.map(beside_config));
        let tls = match (cert, env.take("tls.key")?.or(file.tls.key.map(beside_config))) {
            (Some(cert), Some(key)) => Some(TlsFiles { cert, key }),
            (None, None) => None,
            _ => return Err(ConfigError("HTTPS needs both `tls.cert` and `tls.key`; they may name one file".into())),
        };
        let store = StoreSettings {
            bucket: env.take("store.url")?.or(file.store.url),
            endpoint: env.take("store.endpoint")?.or(file.store.endpoint),
            cache_bytes: env.take("store.cache")?.or(file.store.cache).map_or(10 << 30, |size| size.0),
        };
        if store
            .endpoint
            .as_ref()
            .is_some_and(|url| store.bucket.is_none() || !(url.starts_with("http://") || url.starts_with("https://")))
        {
            return Err(ConfigError(
                "`store.endpoint` is an http:// or https:// URL, and needs `store.url` beside it".into(),
            ));
        }
        let mut path = |key, in_file: Option<PathBuf>| {
            let path = env.take(key)?.or(in_file.map(beside_config));
            Ok::<_, ConfigError>(path.map(|path| std::path::absolute(&path).unwrap_or(path)))
        };
        let firecracker = FirecrackerSettings {
            binary: path("firecracker.binary", file.firecracker.binary)?,
            jailer: path("firecracker.jailer", file.firecracker.jailer)?,
            kernel: path("firecracker.kernel", file.firecracker.kernel)?,
            modules: path("firecracker.modules", file.firecracker.modules)?,
        };
        let master_key_file = path("master_key_file", file.master_key_file)?;
        let gvisor = GvisorSettings {
            binary: path("gvisor.binary", file.gvisor.binary)?,
            release_url: env.take("gvisor.release_url")?.or(file.gvisor.release_url),
        };
        if gvisor.release_url.as_ref().is_some_and(|url| !(url.starts_with("http://") || url.starts_with("https://"))) {
            return Err(ConfigError(
                "`gvisor.release_url` is an http:// or https:// URL; a file goes in `gvisor.binary`".into(),
            ));
        }
        if firecracker.modules.is_some() && firecracker.kernel.is_none() {
            return Err(ConfigError("`firecracker.modules` are those of `firecracker.kernel`; name that too".into()));
        }
        let choice = flags.runtime.runtime.or(env.take("runtime")?).or(file.runtime).unwrap_or(RuntimeChoice::Auto);
        let database = env.take("database")?.or(file.database).map(|url| url.0);
        let settings = Self {
            cluster: file.cluster.settle(&mut env, database.is_some() && store.bucket.is_some())?,
            runtime: RuntimeSettings { choice, gvisor, firecracker },
            database,
            listen: flags.listen.or(env.take("listen")?).or(file.listen).unwrap_or("127.0.0.1:8080".into()),
            admin_listen: flags
                .admin_listen
                .or(env.take("admin_listen")?)
                .or(file.admin_listen)
                .unwrap_or("127.0.0.1:8081".into()),
            log_format: env.take("log_format")?.or(file.log_format).unwrap_or_default(),
            traces: file.traces.settle(&mut env)?,
            tls,
            store,
            gateway: file.gateway.settle(&mut env, beside_config)?,
            master_key_file,
            door: RoutingConfig {
                domain: env.take("domain")?.or(file.domain).map_or("localhost".into(), |domain| domain.0),
                trusted_proxies: env
                    .take("trusted_proxies")?
                    .or(file.trusted_proxies)
                    .map(|ranges| ranges.0.into_iter().map(|range| range.0).collect())
                    .unwrap_or_default(),
                max_body: env.take("limits.body")?.or(file.limits.body).map_or(100 << 20, |size| size.0),
            },
            memory: env.take("limits.memory")?.or(file.limits.memory).map(|size| size.0),
            backlog: env
                .take_number("limits.backlog")?
                .or(file.limits.backlog)
                .map_or(1_000_000, |count| count.0 as i64),
        };
        env.refuse_the_rest().map(|()| settings)
    }
}
