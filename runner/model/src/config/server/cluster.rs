//! The server's `[cluster]` table, which applies when several hosts share a database and a store.

use std::net::IpAddr;
use std::time::Duration;

use hearth_templates::project::ConfigError;
use hyper::http::uri::Authority;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::variables::Variables;
use crate::config::values::DurationSetting;

const MIN_LEASE: Duration = Duration::from_secs(3);
const DEFAULT_LEASE: Duration = Duration::from_secs(15);
const DEFAULT_GRACE: Duration = Duration::from_secs(600);
const DEFAULT_LINGER: Duration = Duration::from_secs(5);

/// How this host takes part in a cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterSettings {
    /// The name that people see for this host. The default is the machine's name.
    pub name: Option<String>,
    /// The address on which this host accepts requests from other hosts.
    pub listen: Option<String>,
    /// The address at which other hosts reach this one.
    pub advertise: Option<String>,
    /// How long this host keeps its sandboxes without renewing its lease in the database.
    pub lease: Duration,
    /// How long a host that has lost its lease still serves stateless calls.
    pub grace: Duration,
    /// How long a stopping host still takes requests, so that load balancers have time to notice.
    pub linger: Duration,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [cluster] table")]
pub struct ClusterTable {
    name: Option<String>,
    listen: Option<String>,
    advertise: Option<String>,
    lease: Option<DurationSetting>,
    grace: Option<DurationSetting>,
    linger: Option<DurationSetting>,
}

impl ClusterTable {
    /// Returns `None` unless `is_storage_shared`, which says that other hosts can reach the database and the store.
    pub fn resolve(self, env: &mut Variables, is_storage_shared: bool) -> Result<Option<ClusterSettings>, ConfigError> {
        let mut keys = ClusterKeys { env, is_storage_shared };
        let settings = ClusterSettings {
            name: keys.take("name", self.name)?,
            listen: keys.take("listen", self.listen)?,
            advertise: keys.take("advertise", self.advertise)?,
            lease: keys.take("lease", self.lease)?.map_or(DEFAULT_LEASE, |lease| lease.0),
            grace: keys.take("grace", self.grace)?.map_or(DEFAULT_GRACE, |grace| grace.0),
            linger: keys.take("linger", self.linger)?.map_or(DEFAULT_LINGER, |linger| linger.0),
        };

        if settings.lease < MIN_LEASE {
            return Err(ConfigError("`cluster.lease` is at least 3s".into()));
        }
        if settings.advertise.as_deref().is_some_and(|address| !is_host_and_optional_port(address)) {
            return Err(ConfigError("`cluster.advertise` is HOST or HOST:PORT, with no scheme".into()));
        }
        Ok(is_storage_shared.then_some(settings))
    }
}

/// Reads the keys of `[cluster]`, and refuses each one if the server cannot be in a cluster.
struct ClusterKeys<'a> {
    env: &'a mut Variables,
    is_storage_shared: bool,
}

impl ClusterKeys<'_> {
    fn take<T: DeserializeOwned>(&mut self, key: &str, in_file: Option<T>) -> Result<Option<T>, ConfigError> {
        let value = self.env.take(&format!("cluster.{key}"))?.or(in_file);
        if value.is_some() && !self.is_storage_shared {
            return Err(ConfigError(format!("`cluster.{key}` needs both `database` and `store.url`")));
        }
        Ok(value)
    }
}

fn is_host_and_optional_port(text: &str) -> bool {
    // An IPv6 address without brackets is not an `Authority`.
    text.parse::<IpAddr>().is_ok() || (text.parse::<Authority>().is_ok() && !text.contains('@'))
}
