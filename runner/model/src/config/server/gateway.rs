//! The server's `[gateway]` table: the operator's policy for the outgoing traffic of all sandboxes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use hearth_gateway::{Destination, Patterns, UpstreamProxy, check_private_range};
use hearth_templates::project::ConfigError;
use ipnet::IpNet;
use serde::Deserialize;

use super::variables::Variables;
use crate::config::values::{IpRange, List};

/// The settings of the gateway that all outgoing traffic passes through.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct GatewaySettings {
    pub policy: hearth_gateway::Settings,
    /// PEM files of certificate authorities that the gateway trusts in addition to the host's.
    pub extra_roots: Vec<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [gateway] table")]
pub struct GatewayTable {
    deny: Option<Patterns>,
    allow_private: Option<List<PrivateRange>>,
    extra_roots: Option<List<PathBuf>>,
    upstream_proxy: Option<UpstreamProxy>,
    upstream_proxy_resolves: Option<bool>,
    hosts: Option<HashMap<Destination, Destination>>,
}

impl GatewayTable {
    pub fn resolve(self, env: &mut Variables, config_folder: &Path) -> Result<GatewaySettings, ConfigError> {
        let allow_private = env.take("gateway.allow_private")?.or(self.allow_private).unwrap_or_default();
        let hosts = match env.take("gateway.hosts")? {
            Some(List::<HostOverride>(overrides)) => overrides.into_iter().map(|host| (host.from, host.to)).collect(),
            None => self.hosts.unwrap_or_default(),
        };
        let deny = match env.take("gateway.deny")? {
            Some(List(patterns)) => Patterns(patterns),
            None => self.deny.unwrap_or_default(),
        };

        let upstream_proxy = env.take("gateway.upstream_proxy")?.or(self.upstream_proxy);
        let upstream_proxy_resolves = match env.take::<String>("gateway.upstream_proxy_resolves")? {
            Some(text) => text
                .parse()
                .map_err(|_| ConfigError("HEARTH_GATEWAY__UPSTREAM_PROXY_RESOLVES is true or false".into()))?,
            None => self.upstream_proxy_resolves.unwrap_or(false),
        };
        if upstream_proxy_resolves && upstream_proxy.is_none() {
            return Err(ConfigError(
                "`gateway.upstream_proxy_resolves` needs `gateway.upstream_proxy` beside it".into(),
            ));
        }

        let extra_roots = match env.take("gateway.extra_roots")? {
            Some(List(paths)) => paths,
            None => self.extra_roots.unwrap_or_default().0.iter().map(|path| config_folder.join(path)).collect(),
        };
        let policy = hearth_gateway::Settings {
            deny,
            allow_private: allow_private.0.into_iter().map(|range| range.0).collect(),
            upstream_proxy,
            upstream_proxy_resolves,
            hosts,
            // The engine fills these in once the server's sockets are bound.
            listeners: Vec::new(),
            front_door_socket: Default::default(),
        };
        Ok(GatewaySettings { policy, extra_roots })
    }
}

/// A range of private addresses that the operator may open to sandboxes.
#[derive(Deserialize)]
#[serde(try_from = "IpRange")]
struct PrivateRange(IpNet);

impl TryFrom<IpRange> for PrivateRange {
    type Error = String;

    fn try_from(IpRange(range): IpRange) -> Result<Self, String> {
        check_private_range(&range)?;
        Ok(Self(range))
    }
}

/// An entry of `gateway.hosts` as an environment variable spells it: `FROM=TO`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct HostOverride {
    from: Destination,
    to: Destination,
}

impl TryFrom<String> for HostOverride {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (from, to) = text.split_once('=').ok_or("a route is written as api.test:443=127.0.0.1:9443")?;
        Ok(Self { from: from.to_owned().try_into()?, to: to.to_owned().try_into()? })
    }
}
