//! What a sandbox may reach. These are pure decisions: nothing here resolves a name or opens a socket.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::address::{self, Class};
use crate::pattern::Host;
use crate::refusal::Refusal;
use crate::{Credential, Destination, Patterns, Settings};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Egress")]
#[serde(default, deny_unknown_fields, expecting = "a table with `allow`, `deny` or `no_intercept`")]
pub struct Lists {
    pub allow: Patterns,
    pub deny: Patterns,
    pub no_intercept: Patterns,
}

impl Default for Lists {
    fn default() -> Self {
        Self { allow: Patterns::any(), deny: Patterns::default(), no_intercept: Patterns::default() }
    }
}

/// An org's, a function's or a sandbox's. They are stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    pub egress: Lists,
    pub credentials: Vec<Credential>,
}

impl Rules {
    /// Fails for a credential that could never be injected.
    pub fn check(&self, credential: &Credential) -> Result<(), String> {
        let hosts = credential.hosts();
        if self.credentials.iter().any(|other| !std::ptr::eq(other, credential) && other.ties_with(credential)) {
            return Err(format!(
                "two credentials for {hosts} have the same header, path and method; narrow or remove one"
            ));
        }
        match self.egress.no_intercept.0.iter().find(|pattern| pattern.covers(&hosts)) {
            Some(pattern) => Err(format!(
                "`no_intercept` has \"{pattern}\", so the credential for {hosts} could never be injected; remove one of them"
            )),
            None => Ok(()),
        }
    }
}

/// A destination must pass each set of rules, so a later one can only narrow an earlier.
#[derive(Debug, Clone, Default)]
pub struct Policy {
    pub org: Option<Arc<Rules>>,
    pub function: Option<Arc<Rules>>,
    pub sandbox: Option<Arc<Rules>>,
    /// What `{session}` stands for in a secret's name.
    pub session: Option<String>,
    /// As if `allow_private` had every range.
    pub reaches_private: bool,
    /// Why nothing at all may be reached just now.
    pub barred: Option<&'static str>,
}

/// Whose rules, and where they are changed.
struct Layer<'a> {
    rules: &'a Rules,
    owner: &'static str,
    place: &'static str,
}

impl Policy {
    fn layers(&self) -> impl DoubleEndedIterator<Item = Layer<'_>> {
        let all = [
            (&self.org, "org", "which the operator sets with `hearth org set`"),
            (&self.function, "function", "in its hearth.toml"),
            (&self.sandbox, "sandbox", "with `hearth sandbox set` or PATCH"),
        ];
        all.into_iter().filter_map(|(rules, owner, place)| Some(Layer { rules: rules.as_deref()?, owner, place }))
    }

    fn check_denies(&self, settings: &Settings, asked: &Destination, judged: &Destination) -> Result<(), Refusal> {
        if let Some(cause) = self.barred {
            return Err(Refusal::denied(format!("{asked} is denied: {cause}")));
        } else if let Some(pattern) = settings.deny.find(judged) {
            return Err(Refusal::denied(format!(
                "{asked} is denied by \"{pattern}\" in the server's `gateway.deny`, which only its operator can change"
            )));
        }
        match self.layers().find_map(|layer| Some((layer.rules.egress.deny.find(judged)?, layer))) {
            Some((pattern, Layer { owner, place, .. })) => Err(Refusal::denied(format!(
                "{asked} is denied by \"{pattern}\"; remove that from the {owner}'s `egress.deny`, {place}"
            ))),
            None => Ok(()),
        }
    }

    /// Comes before any look-up, which would itself carry a name out. Returns the narrowest rule that allows it.
    pub(crate) fn admit(&self, settings: &Settings, destination: &Destination) -> Result<String, Refusal> {
        self.check_denies(settings, destination, destination)?;
        if let Host::Name(name) = &destination.host
            && (["localhost", "metadata.google.internal"].contains(&&**name) || name.ends_with(".localhost"))
            && !settings.hosts.contains_key(destination)
        {
            return Err(Refusal::denied(format!("{destination} is the host itself, which no sandbox may reach")));
        }
        let mut rule = String::new();
        for Layer { rules, owner, place } in self.layers() {
            let by_credential =
                || rules.credentials.iter().map(Credential::hosts).find(|hosts| hosts.matches(destination));
            rule = match rules.egress.allow.find(destination) {
                Some(_) if !rule.is_empty() && rules.egress.allow == Patterns::any() => continue,
                Some(pattern) => format!("\"{pattern}\" in the {owner}'s `egress.allow`"),
                None if let Some(hosts) = by_credential() => format!("the {owner}'s credential for {hosts}"),
                None => {
                    return Err(Refusal::denied(format!(
                        "{destination} is not allowed; add \"{destination}\" to the {owner}'s `egress.allow`, {place}"
                    )));
                }
            };
        }
        Ok(rule)
    }

    /// For each address that an admitted destination has. A refusal does not name it: that would map the host's network.
    pub(crate) fn admit_address(
        &self,
        settings: &Settings,
        destination: &Destination,
        address: SocketAddr,
        is_local: impl Fn(IpAddr) -> bool,
    ) -> Result<(), Refusal> {
        let ip = address::unwrapped(address.ip());
        for ip in [address.ip().to_canonical(), ip] {
            self.check_denies(settings, destination, &Destination { host: Host::Address(ip), port: address.port() })?;
        }
        let never = |what| {
            Err(Refusal::denied(format!(
                "{destination} is {what}, which no sandbox may reach but through the server's `gateway.hosts`"
            )))
        };
        match address::classify(ip) {
            _ if settings.hosts.contains_key(destination) => Ok(()),
            Class::Forbidden(what) => never(what),
            _ if address::is_listener(address, &settings.listeners, is_local) => never("Hearth's own listener"),
            Class::Private
                if !self.reaches_private && !settings.allow_private.iter().any(|range| range.contains(&ip)) =>
            {
                Err(Refusal::denied(format!(
                    "{destination} is a private address; the operator can add it to `gateway.allow_private`"
                )))
            }
            Class::Private | Class::Public => Ok(()),
        }
    }

    pub(crate) fn must_not_read(&self, destination: &Destination) -> bool {
        self.layers().any(|layer| layer.rules.egress.no_intercept.find(destination).is_some())
    }

    /// Those for this host and port; a sandbox's own come first.
    pub(crate) fn credentials<'a>(&'a self, destination: &'a Destination) -> impl Iterator<Item = &'a Credential> {
        let layers = self.layers().rev().filter(|_| !self.must_not_read(destination));
        layers.flat_map(|layer| &layer.rules.credentials).filter(|credential| credential.serves(destination))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rules(value: Value) -> Option<Arc<Rules>> {
        Some(Arc::new(serde_json::from_value(value).unwrap()))
    }

    fn at(text: &str) -> Destination {
        Destination::parse(text, Some(443)).unwrap()
    }

    /// As if a name had resolved to `address`.
    fn verdict(policy: &Policy, settings: &Settings, address: &str) -> String {
        let address = SocketAddr::new(address.parse().unwrap(), 443);
        let outcome = policy.admit_address(settings, &at("name.test"), address, |ip| ip.to_string() == "8.8.4.4");
        outcome.err().map(|refusal| refusal.detail).unwrap_or_default()
    }

    #[test]
    fn no_setting_opens_loopback_link_local_metadata_or_multicast_in_any_form() {
        let settings = Settings {
            allow_private: ["0.0.0.0/0", "::/0"].map(|all| all.parse().unwrap()).into(),
            ..Settings::default()
        };
        let closed = "127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 \
                      192.0.0.192 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 \
                      ::ffff:0:7f00:1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1 fe80::1 fec0::1 ff02::1 \
                      fd00:ec2::254 fd20:ce::254";
        for address in closed.split_whitespace() {
            let widest = Policy { reaches_private: true, ..Policy::default() };
            assert!(verdict(&widest, &settings, address).contains("no sandbox may reach"), "{address}");
        }
        for name in ["localhost", "a.LOCALHOST.", "metadata.google.internal"] {
            assert!(Policy::default().admit(&settings, &at(name)).is_err(), "{name}");
        }
    }

    #[test]
    fn private_ranges_are_the_operators_to_open() {
        let opened = Settings { allow_private: vec!["10.1.0.0/16".parse().unwrap()], ..Settings::default() };
        let closed = "10.2.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 100.127.0.1 198.18.0.1 192.0.2.1 fc00::1 \
                      fd12::1 ::ffff:10.2.0.1 64:ff9b::10.2.0.1 2002:a02:1::";
        for address in closed.split_whitespace() {
            assert!(verdict(&Policy::default(), &opened, address).contains("`gateway.allow_private`"), "{address}");
        }
        for address in
            ["10.1.2.3", "::ffff:10.1.2.3", "172.32.0.1", "100.128.0.1", "8.8.8.8", "2606:4700::1", "64:ff9b::8.8.8.8"]
        {
            assert_eq!(verdict(&Policy::default(), &opened, address), "", "{address}");
        }
    }

    #[test]
    fn hearths_listeners_are_closed_on_every_address_of_the_host() {
        let listening = |on: &str| Settings { listeners: vec![on.parse().unwrap()], ..Settings::default() };
        let is_closed = |on, address| verdict(&Policy::default(), &listening(on), address).contains("own listener");
        assert!(is_closed("[::]:443", "8.8.4.4") && is_closed("8.8.8.8:443", "::ffff:8.8.8.8"));
        assert!(!is_closed("0.0.0.0:443", "8.8.8.8") && !is_closed("0.0.0.0:444", "8.8.4.4"));
    }

    #[test]
    fn a_deny_beats_every_allow_and_a_later_layer_only_narrows() {
        let credentials =
            ["a.test", "org-denied.test", "outside.example"].map(|host| json!({"host": host, "secret": "s"}));
        let policy = Policy {
            org: rules(json!({"egress": {"allow": ["*.test"], "deny": ["org-denied.test", "8.8.8.0/24"]}})),
            function: rules(
                json!({"egress": {"allow": ["b.test", "c.test", "banned.test"]}, "credentials": credentials}),
            ),
            sandbox: rules(json!({"egress": {"deny": ["c.test"]}})),
            ..Policy::default()
        };
        let settings = Settings { deny: Patterns(vec!["banned.test".parse().unwrap()]), ..Settings::default() };
        assert!(policy.admit(&settings, &at("a.test")).is_ok());
        assert_eq!(policy.admit(&settings, &at("b.test:1")).unwrap(), "\"b.test\" in the function's `egress.allow`");
        for (host, setting) in [
            ("banned.test", "server's `gateway.deny`"),
            ("org-denied.test", "org's `egress.deny`"),
            ("outside.example", "org's `egress.allow`"),
            ("a.test:80", "add \"a.test:80\" to the function's `egress.allow`"),
            ("c.test", "sandbox's `egress.deny`"),
        ] {
            assert!(policy.admit(&settings, &at(host)).unwrap_err().detail.contains(setting), "{host}");
        }
        for address in ["8.8.8.8", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"] {
            assert!(verdict(&policy, &settings, address).contains("denied by \"8.8.8.0/24\""), "{address}");
        }
    }
}
