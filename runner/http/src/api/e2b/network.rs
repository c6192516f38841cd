//! Translates E2B's network options into egress lists and credentials. Where the two differ, the result allows less.

use std::collections::BTreeMap;
use std::fmt::Display;

use hearth_engine::Engine;
use hearth_engine::error::Code;
use hearth_gateway::{Credential, Pattern, Patterns};
use hearth_model::config::{ListsChange, RulesChange};
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result, refuse_option};

/// How E2B writes "every host".
const ALL_TRAFFIC: &str = "0.0.0.0/0";
/// The start of `${e2b.secrets.NAME}`, which stands for one of the org's secrets in a header's value.
const SECRET_PLACEHOLDER: &str = "${e2b.secrets.";
/// If a header's name contains one of these words, its value is hidden wherever a response echoes it.
const SENSITIVE_WORDS: [&str; 7] = ["auth", "cookie", "credential", "key", "pass", "secret", "token"];
const AUTH_SCHEMES: [&str; 3] = ["basic", "bearer", "token"];

/// A rule that sets headers on the sandbox's requests to one host.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    transform: Transform,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

/// A sandbox's network options, as the SDKs send them.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    /// The rules for each host.
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    /// Whether the sandbox's ports can be reached without its traffic token.
    pub allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    // Hearth cannot honour the remaining options. They are parsed so that the error can name them.
    expose_localhost_ports: Option<bool>,
    dns_servers: Option<Value>,
    egress_proxy: Option<Value>,
    mask_request_host: Option<Value>,
    https_ports: Option<Vec<Value>>,
}

impl Network {
    /// Returns rules that replace all of a sandbox's egress lists and credentials.
    pub fn into_rules(self, engine: &Engine, org: &str) -> Result<RulesChange> {
        self.refuse_unsupported_options()?;
        let (allow, deny) = self.allow_and_deny_lists()?;

        let mut credentials = Vec::new();
        let mut own_secrets = BTreeMap::new();
        for (host, rules) in self.rules.unwrap_or_default() {
            for (header, value) in merge_headers(rules) {
                let (template, secret_name) = match split_org_secret(&value)? {
                    Some(template_and_name) => template_and_name,
                    // A literal value is stored as a secret that belongs to this sandbox alone.
                    None => {
                        let name = format!("e2b:{host}:{header}");
                        let (template, secret) = split_auth_scheme(&value);
                        let is_hidden = SENSITIVE_WORDS.iter().any(|word| header.contains(word));
                        own_secrets
                            .insert(name.clone(), engine.secrets.seal_sandbox_secret(org, &name, secret, is_hidden)?);
                        (template, name)
                    }
                };
                let fields = json!({"host": host, "header": header, "value": template, "secret": secret_name});
                let credential = Credential::deserialize(fields).map_err(|cause| invalid_option("rules", cause))?;
                if is_host_allowed(&host, &credential, &allow)? {
                    credentials.push(credential);
                }
            }
        }

        let lists = ListsChange { allow: Some(allow), deny: Some(deny), no_intercept: Some(Patterns::default()) };
        Ok(RulesChange { lists, credentials: Some(credentials), own_secrets: Some(own_secrets) })
    }

    fn refuse_unsupported_options(&self) -> Result<()> {
        refuse_option("network.exposeLocalhostPorts: false", self.expose_localhost_ports == Some(false))?;
        refuse_option("network.dnsServers", self.dns_servers.is_some())?;
        refuse_option("network.egressProxy", self.egress_proxy.is_some())?;
        refuse_option("network.maskRequestHost", self.mask_request_host.is_some())?;
        refuse_option("network.httpsPorts", self.https_ports.as_ref().is_some_and(|ports| !ports.is_empty()))
    }

    /// Returns the hosts to allow and the hosts to deny.
    fn allow_and_deny_lists(&self) -> Result<(Patterns, Patterns)> {
        let mut deny = parse_patterns("denyOut", self.deny_out.as_deref().unwrap_or_default())?;
        let everything = Patterns::any();
        let denies_everything = deny.0.contains(&everything.0[0]);
        let has_internet = self.allow_internet_access.unwrap_or(true);
        let allow = match &self.allow_out {
            Some(hosts) => parse_patterns("allowOut", hosts)?,
            None if has_internet && !denies_everything => everything,
            None => Patterns::default(),
        };

        // In E2B an allow beats a deny, and in Hearth a deny beats an allow. A deny that would cancel an allow is
        // dropped, which opens nothing else, as Hearth refuses whatever is not allowed.
        deny.0.retain(|denied| !allow.0.iter().any(|allowed| denied.covers(allowed)));
        Ok((allow, deny))
    }
}

fn invalid_option(option: &str, cause: impl Display) -> E2bError {
    Code::Invalid.because(format!("`network.{option}`: {cause}")).into()
}

fn parse_patterns(option: &str, hosts: &[String]) -> Result<Patterns> {
    let mut patterns = Vec::new();
    for host in hosts {
        let text = if host == ALL_TRAFFIC { "*" } else { host };
        patterns.push(text.parse::<Pattern>().map_err(|cause| invalid_option(option, cause))?);
    }
    Patterns::try_from(patterns).map_err(|cause| invalid_option(option, cause))
}

/// Returns the headers that a host's rules set, by their lower-case names. A later rule overrides an earlier rule.
fn merge_headers(rules: Vec<Rule>) -> BTreeMap<String, String> {
    let headers = rules.into_iter().flat_map(|rule| rule.transform.headers);
    headers.map(|(name, value)| (name.to_lowercase(), value)).collect()
}

/// Returns whether the allow list covers all the hosts of a rule's credential, and fails if it covers only some of
/// them.
///
/// A credential in Hearth also allows its host, and a rule in E2B does not. A credential for a host that is not allowed
/// anyway therefore has to be left out.
fn is_host_allowed(host: &str, credential: &Credential, allow: &Patterns) -> Result<bool> {
    let credential_hosts = credential.hosts();
    if allow.0.iter().any(|allowed| allowed.covers(&credential_hosts)) {
        return Ok(true);
    }
    if let Ok(rule_hosts) = host.parse::<Pattern>()
        && allow.0.iter().any(|allowed| rule_hosts.covers(allowed))
    {
        return Err(invalid_option("rules", format!("{host} is allowed only in part; give a rule for each host")));
    }
    Ok(false)
}

/// Looks for the placeholder of an org's secret in a header's value. Returns the value with `{secret}` in place of the
/// placeholder, and the secret's name.
fn split_org_secret(value: &str) -> Result<Option<(String, String)>> {
    if let Some((before, rest)) = value.split_once(SECRET_PLACEHOLDER)
        && let Some((name, after)) = rest.split_once('}')
    {
        let template = format!("{before}{{secret}}{after}");
        refuse_placeholders(&template)?;
        return Ok(Some((template, name.into())));
    }
    refuse_placeholders(value)?;
    Ok(None)
}

/// Fails if `text` holds one of E2B's placeholders, which would otherwise be sent to the host as it stands.
fn refuse_placeholders(text: &str) -> Result<()> {
    if text.contains("${e2b.") {
        return Err(invalid_option("rules", "a header may have one placeholder, of the form ${e2b.secrets.NAME}"));
    }
    Ok(())
}

/// Splits a value such as `Bearer abc` into the template `Bearer {secret}` and the secret `abc`. The token is then also
/// hidden where a response echoes it without its scheme.
fn split_auth_scheme(value: &str) -> (String, &str) {
    match value.split_once(' ') {
        Some((scheme, token)) if AUTH_SCHEMES.contains(&scheme.to_lowercase().as_str()) => {
            (format!("{scheme} {{secret}}"), token)
        }
        _ => ("{secret}".into(), value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the allow list and the deny list for `options`.
    fn lists(options: Value) -> Value {
        json!(Network::deserialize(options).unwrap().allow_and_deny_lists().unwrap())
    }

    #[test]
    fn everything_is_allowed_by_default() {
        assert_eq!(lists(json!({})), json!([["*"], []]));
    }

    #[test]
    fn nothing_is_allowed_without_internet_access() {
        assert_eq!(lists(json!({"allow_internet_access": false})), json!([[], []]));
    }

    #[test]
    fn denying_all_traffic_allows_nothing() {
        assert_eq!(lists(json!({"denyOut": ["0.0.0.0/0"]})), json!([[], ["*"]]));
    }

    #[test]
    fn denying_one_network_leaves_the_rest_allowed() {
        assert_eq!(lists(json!({"denyOut": ["8.8.8.0/24"]})), json!([["*"], ["8.8.8.0/24"]]));
    }

    #[test]
    fn an_allow_beats_denying_all_traffic() {
        let options = json!({"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"], "allow_internet_access": false});
        assert_eq!(lists(options), json!([["a.test"], []]));
    }

    #[test]
    fn only_the_denies_that_cover_an_allow_are_dropped() {
        let options = json!({"allowOut": ["8.8.8.8"], "denyOut": ["8.0.0.0/8", "9.9.9.9"]});
        assert_eq!(lists(options), json!([["8.8.8.8"], ["9.9.9.9"]]));
    }

    #[test]
    fn a_header_has_at_most_one_placeholder() {
        let split = split_org_secret("Bearer ${e2b.secrets.A}").unwrap();
        assert_eq!(split, Some(("Bearer {secret}".into(), "A".into())));
        assert!(split_org_secret("${e2b.secrets.A}:${e2b.secrets.B}").is_err());
    }

    #[test]
    fn an_auth_scheme_is_not_part_of_the_secret() {
        assert_eq!(split_auth_scheme("Bearer abc"), ("Bearer {secret}".into(), "abc"));
        assert_eq!(split_auth_scheme("two words"), ("{secret}".into(), "two words"));
    }
}
