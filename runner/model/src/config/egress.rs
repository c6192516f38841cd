//! The server's `[gateway]`, and changes to a sandbox's rules.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use hearth_gateway::{Credential, Destination, MAX_CREDENTIALS, Patterns, UpstreamProxy, check_private_range};
use hearth_templates::project::ConfigError;
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::SandboxSettings;
use super::values::{List, Range};
use super::variables::Variables;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GatewaySettings {
    pub policy: hearth_gateway::Settings,
    pub extra_roots: Vec<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [gateway] table")]
pub(super) struct GatewayTable {
    deny: Option<Patterns>,
    allow_private: Option<List<PrivateRange>>,
    extra_roots: Option<List<PathBuf>>,
    upstream_proxy: Option<UpstreamProxy>,
    upstream_proxy_resolves: Option<bool>,
    hosts: Option<HashMap<Destination, Destination>>,
}

#[derive(Deserialize)]
#[serde(try_from = "Range")]
struct PrivateRange(IpNet);

impl TryFrom<Range> for PrivateRange {
    type Error = String;

    fn try_from(Range(range): Range) -> Result<Self, String> {
        check_private_range(&range).map(|()| Self(range))
    }
}

/// `FROM=TO`, as a variable has it.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Route(Destination, Destination);

impl TryFrom<String> for Route {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (from, to) = text.split_once('=').ok_or("a route is written as api.test:443=127.0.0.1:9443")?;
        Ok(Self(from.to_owned().try_into()?, to.to_owned().try_into()?))
    }
}

impl GatewayTable {
    pub(super) fn settle(
        self,
        env: &mut Variables,
        beside_config: impl Fn(PathBuf) -> PathBuf,
    ) -> Result<GatewaySettings, ConfigError> {
        fn list<T: DeserializeOwned>(env: &mut Variables, key: &str) -> Result<Option<Vec<T>>, ConfigError> {
            Ok(env.take::<List<T>>(key)?.map(|list| list.0))
        }
        let not_a_switch = |_| ConfigError("HEARTH_GATEWAY__UPSTREAM_PROXY_RESOLVES is true or false".into());
        let resolves =
            env.take::<String>("gateway.upstream_proxy_resolves")?.map(|text| text.parse().map_err(not_a_switch));
        let private = list(env, "gateway.allow_private")?.or(self.allow_private.map(|list| list.0)).unwrap_or_default();
        let routes =
            list(env, "gateway.hosts")?.map(|routes| routes.into_iter().map(|Route(from, to)| (from, to)).collect());
        let policy = hearth_gateway::Settings {
            deny: list(env, "gateway.deny")?.map(Patterns).or(self.deny).unwrap_or_default(),
            allow_private: private.into_iter().map(|PrivateRange(range)| range).collect(),
            upstream_proxy: env.take("gateway.upstream_proxy")?.or(self.upstream_proxy),
            upstream_proxy_resolves: resolves.transpose()?.or(self.upstream_proxy_resolves).unwrap_or(false),
            hosts: routes.or(self.hosts).unwrap_or_default(),
            listeners: Vec::new(),
        };
        if policy.upstream_proxy_resolves && policy.upstream_proxy.is_none() {
            return Err(ConfigError(
                "`gateway.upstream_proxy_resolves` needs `gateway.upstream_proxy` beside it".into(),
            ));
        }
        let in_file = self.extra_roots.map(|list| list.0.into_iter().map(beside_config).collect());
        Ok(GatewaySettings { policy, extra_roots: list(env, "gateway.extra_roots")?.or(in_file).unwrap_or_default() })
    }
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `allow`, `deny` or `no_intercept`")]
pub struct ListsChange {
    pub allow: Option<Patterns>,
    pub deny: Option<Patterns>,
    pub no_intercept: Option<Patterns>,
}

/// Each list that is given replaces the old one.
#[derive(Default)]
pub struct RulesChange {
    pub lists: ListsChange,
    pub credentials: Option<Vec<Credential>>,
    pub own_secrets: Option<BTreeMap<String, String>>,
}

impl RulesChange {
    pub fn apply(self, settings: &mut SandboxSettings) -> Result<(), String> {
        let SandboxSettings { rules, own_secrets: secrets, .. } = settings;
        let Self { lists: ListsChange { allow, deny, no_intercept }, credentials, own_secrets } = self;
        let old = &mut rules.egress;
        own_secrets.into_iter().for_each(|new| *secrets = new);
        for (list, new) in [(&mut old.allow, allow), (&mut old.deny, deny), (&mut old.no_intercept, no_intercept)] {
            new.into_iter().for_each(|new| *list = new);
        }
        credentials.into_iter().for_each(|new| rules.credentials = new);
        if rules.credentials.len() > MAX_CREDENTIALS {
            return Err(format!("there may be up to {MAX_CREDENTIALS} credentials"));
        }
        rules.credentials.iter().try_for_each(|credential| rules.check(credential))
    }
}
