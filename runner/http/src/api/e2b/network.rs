//! E2B's network options, as egress lists and credentials. Where the two differ, the result allows less.

use std::collections::BTreeMap;

use hearth_engine::Engine;
use hearth_engine::error::{Code, Error};
use hearth_gateway::{Credential, Pattern, Patterns};
use hearth_model::config::{ListsChange, RulesChange};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Result, refuse};

const ALL_TRAFFIC: &str = "0.0.0.0/0";
const SECRET_PLACEHOLDER: &str = "${e2b.secrets.";
/// The value of a header with one of these in its name is hidden where a response echoes it.
const SECRET_WORDS: [&str; 7] = ["auth", "cookie", "credential", "key", "pass", "secret", "token"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    transform: Transform,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    pub allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    expose_localhost_ports: Option<bool>,
    dns_servers: Option<Value>,
    egress_proxy: Option<Value>,
    mask_request_host: Option<Value>,
    https_ports: Option<Vec<Value>>,
}

fn wrong(option: &str, cause: impl std::fmt::Display) -> Error {
    Code::Invalid.because(format!("`network.{option}`: {cause}"))
}

fn patterns(option: &str, hosts: &[String]) -> Result<Patterns> {
    let parsed = hosts.iter().map(|host| if host == ALL_TRAFFIC { "*" } else { host }.parse::<Pattern>());
    Ok(parsed
        .collect::<std::result::Result<Vec<_>, _>>()
        .and_then(Patterns::try_from)
        .map_err(|cause| wrong(option, cause))?)
}

impl Network {
    /// What is allowed, and what is denied. To E2B an allow beats a deny, and to Hearth a deny beats an allow.
    fn lists(&self, has_internet: bool) -> Result<(Patterns, Patterns)> {
        let mut deny = patterns("denyOut", self.deny_out.as_deref().unwrap_or_default())?;
        let everything = Patterns::any();
        let allow = match &self.allow_out {
            Some(hosts) => patterns("allowOut", hosts)?,
            None if has_internet && !deny.0.contains(&everything.0[0]) => everything,
            None => Patterns::default(),
        };
        deny.0.retain(|denied| !allow.0.iter().any(|allowed| denied.covers(allowed)));
        Ok((allow, deny))
    }

    /// They replace all that the sandbox had.
    pub fn into_rules(self, has_internet: Option<bool>, engine: &Engine, org: &str) -> Result<RulesChange> {
        refuse([
            ("network.exposeLocalhostPorts: false", self.expose_localhost_ports == Some(false)),
            ("network.dnsServers", self.dns_servers.is_some()),
            ("network.egressProxy", self.egress_proxy.is_some()),
            ("network.maskRequestHost", self.mask_request_host.is_some()),
            ("network.httpsPorts", self.https_ports.as_ref().is_some_and(|ports| !ports.is_empty())),
        ])?;
        let (allow, deny) = self.lists(![has_internet, self.allow_internet_access].contains(&Some(false)))?;
        let mut credentials = Vec::new();
        let mut own_secrets = BTreeMap::new();
        for (host, rules) in self.rules.unwrap_or_default() {
            let headers = rules.into_iter().flat_map(|rule| rule.transform.headers);
            // A later rule has the last word.
            for (header, value) in headers.map(|(name, value)| (name.to_lowercase(), value)).collect::<BTreeMap<_, _>>()
            {
                let (template, secret) = match org_secret_in(&value)? {
                    Some(found) => found,
                    None => {
                        let name = format!("e2b:{host}:{header}");
                        let (template, secret) = split_scheme(&value);
                        let is_hidden = SECRET_WORDS.iter().any(|word| header.contains(word));
                        own_secrets.insert(name.clone(), engine.secrets.seal_own(org, &name, secret, is_hidden)?);
                        (template, name)
                    }
                };
                let fields = json!({"host": host, "header": header, "value": template, "secret": secret});
                let credential = Credential::deserialize(fields).map_err(|cause| wrong("rules", cause))?;
                // A credential would also allow its host, and a rule does not.
                let hosts = credential.hosts();
                if allow.0.iter().any(|allowed| allowed.covers(&hosts)) {
                    credentials.push(credential);
                } else if allow.0.iter().any(|allowed| host.parse().is_ok_and(|all: Pattern| all.covers(allowed))) {
                    return Err(
                        wrong("rules", format!("{host} is allowed only in part; give a rule for each host")).into()
                    );
                }
            }
        }
        let lists = ListsChange { allow: Some(allow), deny: Some(deny), no_intercept: Some(Patterns::default()) };
        Ok(RulesChange { lists, credentials: Some(credentials), own_secrets: Some(own_secrets) })
    }
}

/// The value with `{secret}` in place of a placeholder, and the name in that.
fn org_secret_in(value: &str) -> Result<Option<(String, String)>> {
    let parts = value.split_once(SECRET_PLACEHOLDER).and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let found = parts.map(|(before, (name, after))| (format!("{before}{{secret}}{after}"), name.to_owned()));
    if found.as_ref().map_or(value, |(template, _)| template).contains("${e2b.") {
        return Err(wrong("rules", "a header may have one placeholder, of the form ${e2b.secrets.NAME}").into());
    }
    Ok(found)
}

/// So that the token is also hidden where it is echoed alone.
fn split_scheme(value: &str) -> (String, &str) {
    match value.split_once(' ').filter(|(scheme, _)| ["basic", "bearer", "token"].contains(&&*scheme.to_lowercase())) {
        Some((scheme, token)) => (format!("{scheme} {{secret}}"), token),
        None => ("{secret}".into(), value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allow_beats_a_deny_and_nothing_else_gets_through() {
        for (options, has_internet, expected) in [
            (json!({}), true, json!([["*"], []])),
            (json!({}), false, json!([[], []])),
            (json!({"denyOut": ["0.0.0.0/0"]}), true, json!([[], ["*"]])),
            (json!({"denyOut": ["8.8.8.0/24"]}), true, json!([["*"], ["8.8.8.0/24"]])),
            (json!({"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}), false, json!([["a.test"], []])),
            (
                json!({"allowOut": ["8.8.8.8"], "denyOut": ["8.0.0.0/8", "9.9.9.9"]}),
                true,
                json!([["8.8.8.8"], ["9.9.9.9"]]),
            ),
        ] {
            assert_eq!(
                json!(Network::deserialize(&options).unwrap().lists(has_internet).unwrap()),
                expected,
                "{options}"
            );
        }
    }
}
