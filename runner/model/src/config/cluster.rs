//! The server's `[cluster]`.

use std::time::Duration;

use hearth_templates::project::ConfigError;
use serde::Deserialize;

use super::values::Span;
use super::variables::Variables;

const MIN_LEASE: Duration = Duration::from_secs(3);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [cluster] table")]
pub(super) struct ClusterTable {
    name: Option<String>,
    listen: Option<String>,
    advertise: Option<String>,
    lease: Option<Span>,
    grace: Option<Span>,
    linger: Option<Span>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterSettings {
    /// For people. The default is the machine's.
    pub name: Option<String>,
    pub listen: Option<String>,
    pub advertise: Option<String>,
    pub lease: Duration,
    /// How long a host that has lost its lease still serves stateless calls.
    pub grace: Duration,
    /// How long a host that stops still takes requests, for load balancers to notice.
    pub linger: Duration,
}

impl ClusterTable {
    /// `None` unless both the database and the store can be shared.
    pub(super) fn settle(self, env: &mut Variables, is_shared: bool) -> Result<Option<ClusterSettings>, ConfigError> {
        let texts = [("name", self.name), ("listen", self.listen), ("advertise", self.advertise)];
        let spans = [("lease", self.lease), ("grace", self.grace), ("linger", self.linger)];
        let [name, listen, advertise] = texts.map(|(key, in_file)| setting(env, key, in_file, is_shared));
        let [lease, grace, linger] = spans.map(|(key, in_file)| setting(env, key, in_file, is_shared));
        let or_seconds = |span: Option<Span>, seconds| span.map_or(Duration::from_secs(seconds), |span| span.0);
        let settings = ClusterSettings {
            name: name?,
            listen: listen?,
            advertise: advertise?,
            lease: or_seconds(lease?, 15),
            grace: or_seconds(grace?, 600),
            linger: or_seconds(linger?, 5),
        };
        if settings.lease < MIN_LEASE {
            return Err(ConfigError("`cluster.lease` is at least 3s".into()));
        }
        let is_address = |text: &str| text.parse::<hyper::http::uri::Authority>().is_ok() && !text.contains('@');
        if settings
            .advertise
            .as_ref()
            .is_some_and(|text| !is_address(text) && text.parse::<std::net::IpAddr>().is_err())
        {
            return Err(ConfigError("`cluster.advertise` is HOST or HOST:PORT, with no scheme".into()));
        }
        Ok(is_shared.then_some(settings))
    }
}

fn setting<T: serde::de::DeserializeOwned>(
    env: &mut Variables,
    key: &str,
    in_file: Option<T>,
    is_shared: bool,
) -> Result<Option<T>, ConfigError> {
    match env.take(&format!("cluster.{key}"))?.or(in_file) {
        Some(_) if !is_shared => Err(ConfigError(format!("`cluster.{key}` needs both `database` and `store.url`"))),
        value => Ok(value),
    }
}
