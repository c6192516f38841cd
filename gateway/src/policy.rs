//! Decides what a sandbox may reach, from the operator's settings and the rules of its org, its function and itself.
//! The decisions are pure: nothing here resolves a name or opens a socket.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::address::{self, AddressClass};
use crate::credential::Credential;
use crate::destination::{Destination, Host};
use crate::front_door;
use crate::pattern::Patterns;
use crate::refusal::Refusal;
use crate::rules::Rules;
use crate::settings::Settings;

/// All rules that apply to one sandbox. A destination must pass each set of rules, so a function can only narrow what
/// its org allows, and a sandbox what its function allows.
#[derive(Debug, Clone, Default)]
pub struct Policy {
    pub org: Option<Arc<Rules>>,
    pub function: Option<Arc<Rules>>,
    pub sandbox: Option<Arc<Rules>>,
    /// The text that `{session}` stands for in a secret's name.
    pub session: Option<String>,
    /// Whether every private address may be reached, whatever `gateway.allow_private` says.
    pub reaches_private: bool,
    /// If this is set, every destination is denied, with this text as the reason.
    pub deny_all_reason: Option<&'static str>,
}

/// One set of rules, with the words that a refusal uses to point the user to it.
struct RuleSet<'a> {
    rules: &'a Rules,
    owner: &'static str,
    how_to_change: &'static str,
}

impl Policy {
    /// Checks a destination as the sandbox named it, and returns a description of the narrowest rule that allows it.
    /// That is empty if the policy has no rules at all. Call this before resolving a name, because even a DNS query can
    /// carry data out.
    pub(crate) fn admit(&self, settings: &Settings, destination: &Destination) -> Result<String, Refusal> {
        // A sandbox that is denied everything gets that refusal from the check below.
        if destination.is_front_door() && self.deny_all_reason.is_none() {
            return front_door::admit(destination);
        }
        if front_door::is_beneath(destination) {
            return Err(front_door::wrong_url());
        }
        self.check_deny_lists(settings, destination, destination)?;
        if is_name_of_this_machine(&destination.host) && !settings.hosts.contains_key(destination) {
            return Err(Refusal::denied(format!(
                "{destination} is the host itself, which no sandbox may reach; the operator can route another name \
                 to it in `gateway.hosts`"
            )));
        }

        let mut allowed_by = String::new();
        for RuleSet { rules, owner, how_to_change } in self.rule_sets() {
            let mut credential_hosts = rules.credentials.iter().map(Credential::hosts);
            if let Some(pattern) = rules.egress.allow.find(destination) {
                // A list that allows everything says less than the rule of an earlier set.
                if allowed_by.is_empty() || rules.egress.allow != Patterns::any() {
                    allowed_by = format!("\"{pattern}\" in the {owner}'s `egress.allow`");
                }
            } else if let Some(hosts) = credential_hosts.find(|hosts| hosts.matches(destination)) {
                allowed_by = format!("the {owner}'s credential for {hosts}");
            } else {
                return Err(Refusal::denied(format!(
                    "{destination} is not allowed; add \"{destination}\" to the {owner}'s `egress.allow`, {how_to_change}"
                )));
            }
        }
        Ok(allowed_by)
    }

    /// Checks one address of an admitted destination. `is_local` says whether this machine has a given address.
    ///
    /// A refusal never names the address, because that would let a sandbox map the host's network.
    pub(crate) fn admit_address(
        &self,
        settings: &Settings,
        destination: &Destination,
        address: SocketAddr,
        is_local: impl Fn(IpAddr) -> bool,
    ) -> Result<(), Refusal> {
        let effective_ip = address::effective_address(address.ip());
        for ip in [address.ip().to_canonical(), effective_ip] {
            let resolved = Destination { host: Host::Address(ip), port: address.port() };
            self.check_deny_lists(settings, destination, &resolved)?;
        }
        // The operator has chosen this address, so its class does not matter.
        if settings.hosts.contains_key(destination) {
            return Ok(());
        }

        let forbidden = |description: &str| {
            Refusal::denied(format!(
                "{destination} is {description}, which no sandbox may reach but through the server's `gateway.hosts`"
            ))
        };
        let class = address::classify(effective_ip);
        if let AddressClass::Forbidden(description) = class {
            return Err(forbidden(description));
        }
        if address::is_listener(address, &settings.listeners, is_local) {
            return Err(forbidden("Hearth's own listener"));
        }
        if class == AddressClass::Private && !self.allows_private(settings, effective_ip) {
            return Err(Refusal::denied(format!(
                "{destination} is a private address; the operator can add it to `gateway.allow_private`"
            )));
        }
        Ok(())
    }

    /// Returns whether any set of rules has the destination in `no_intercept`.
    pub(crate) fn forbids_interception(&self, destination: &Destination) -> bool {
        self.rule_sets().any(|set| set.rules.egress.no_intercept.find(destination).is_some())
    }

    /// Returns the credentials for a destination, with the sandbox's own first and the org's last. There are none if
    /// the destination may not be intercepted.
    pub(crate) fn credentials<'a>(&'a self, destination: &'a Destination) -> impl Iterator<Item = &'a Credential> {
        let may_intercept = !self.forbids_interception(destination);
        let credentials = self.rule_sets().rev().flat_map(|set| &set.rules.credentials);
        credentials.filter(move |credential| may_intercept && credential.matches_destination(destination))
    }

    /// Returns the credentials for all destinations.
    pub(crate) fn all_credentials(&self) -> impl Iterator<Item = &Credential> {
        self.rule_sets().flat_map(|set| &set.rules.credentials)
    }

    /// Returns the sets of rules that are present, from the org's to the sandbox's.
    fn rule_sets(&self) -> impl DoubleEndedIterator<Item = RuleSet<'_>> {
        let sets = [
            (&self.org, "org", "which the operator sets with `hearth org set`"),
            (&self.function, "function", "in its hearth.toml"),
            (&self.sandbox, "sandbox", "with `hearth sandbox set` or PATCH"),
        ];
        sets.into_iter().filter_map(|(rules, owner, how_to_change)| {
            Some(RuleSet { rules: rules.as_deref()?, owner, how_to_change })
        })
    }

    /// Fails if any deny list matches `checked`, which is either `requested` or one of its addresses. The refusal names
    /// only `requested`.
    fn check_deny_lists(
        &self,
        settings: &Settings,
        requested: &Destination,
        checked: &Destination,
    ) -> Result<(), Refusal> {
        if let Some(reason) = self.deny_all_reason {
            return Err(Refusal::denied(format!("{requested} is denied: {reason}")));
        }
        if let Some(pattern) = settings.deny.find(checked) {
            return Err(Refusal::denied(format!(
                "{requested} is denied by \"{pattern}\" in the server's `gateway.deny`, which only its operator can change"
            )));
        }
        for RuleSet { rules, owner, how_to_change } in self.rule_sets() {
            if let Some(pattern) = rules.egress.deny.find(checked) {
                return Err(Refusal::denied(format!(
                    "{requested} is denied by \"{pattern}\"; remove that from the {owner}'s `egress.deny`, {how_to_change}"
                )));
            }
        }
        Ok(())
    }

    fn allows_private(&self, settings: &Settings, address: IpAddr) -> bool {
        self.reaches_private || settings.allow_private.iter().any(|range| range.contains(&address))
    }
}

/// Returns whether a name always means this machine or its cloud's metadata service.
fn is_name_of_this_machine(host: &Host) -> bool {
    match host {
        Host::Name(name) => name == "localhost" || name.ends_with(".localhost") || name == "metadata.google.internal",
        Host::Address(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rules(value: Value) -> Option<Arc<Rules>> {
        Some(Arc::new(serde_json::from_value(value).unwrap()))
    }

    fn destination(text: &str) -> Destination {
        Destination::parse(text, Some(443)).unwrap()
    }

    /// Returns the refusal for a name that has resolved to `address`, or "" if it is allowed. The host's own address
    /// is 8.8.4.4.
    fn refusal_for(policy: &Policy, settings: &Settings, address: &str) -> String {
        let address = SocketAddr::new(address.parse().unwrap(), 443);
        let is_local = |ip: IpAddr| ip.to_string() == "8.8.4.4";
        match policy.admit_address(settings, &destination("name.test"), address, is_local) {
            Ok(()) => String::new(),
            Err(refusal) => refusal.detail,
        }
    }

    fn allowing_private(ranges: &[&str]) -> Settings {
        Settings { allow_private: ranges.iter().map(|range| range.parse().unwrap()).collect(), ..Settings::default() }
    }

    #[test]
    fn no_setting_opens_loopback_link_local_metadata_or_multicast_in_any_form() {
        let settings = allowing_private(&["0.0.0.0/0", "::/0"]);
        let policy = Policy { reaches_private: true, ..Policy::default() };
        let closed = "127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 \
                      192.0.0.192 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 \
                      ::ffff:0:7f00:1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1 fe80::1 fec0::1 ff02::1 \
                      fd00:ec2::254 fd20:ce::254";
        for address in closed.split_whitespace() {
            assert!(refusal_for(&policy, &settings, address).contains("no sandbox may reach"), "{address}");
        }
    }

    #[test]
    fn names_of_the_host_itself_are_refused_before_any_look_up() {
        let settings = allowing_private(&["0.0.0.0/0", "::/0"]);
        for name in ["localhost", "a.LOCALHOST.", "metadata.google.internal"] {
            assert!(Policy::default().admit(&settings, &destination(name)).is_err(), "{name}");
        }
    }

    #[test]
    fn private_addresses_outside_the_opened_ranges_are_refused() {
        let settings = allowing_private(&["10.1.0.0/16"]);
        let closed = "10.2.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 100.127.0.1 198.18.0.1 192.0.2.1 fc00::1 \
                      fd12::1 ::ffff:10.2.0.1 64:ff9b::10.2.0.1 2002:a02:1::";
        for address in closed.split_whitespace() {
            let refusal = refusal_for(&Policy::default(), &settings, address);
            assert!(refusal.contains("`gateway.allow_private`"), "{address}");
        }
    }

    #[test]
    fn public_and_opened_addresses_are_allowed() {
        let settings = allowing_private(&["10.1.0.0/16"]);
        let open = "10.1.2.3 ::ffff:10.1.2.3 172.32.0.1 100.128.0.1 8.8.8.8 2606:4700::1 64:ff9b::8.8.8.8";
        for address in open.split_whitespace() {
            assert_eq!(refusal_for(&Policy::default(), &settings, address), "", "{address}");
        }
    }

    #[test]
    fn hearths_listeners_are_closed_on_every_address_of_the_host() {
        let is_closed = |listener: &str, address| {
            let settings = Settings { listeners: vec![listener.parse().unwrap()], ..Settings::default() };
            refusal_for(&Policy::default(), &settings, address).contains("own listener")
        };
        assert!(is_closed("[::]:443", "8.8.4.4"));
        assert!(is_closed("8.8.8.8:443", "::ffff:8.8.8.8"));
        assert!(!is_closed("0.0.0.0:443", "8.8.8.8"));
        assert!(!is_closed("0.0.0.0:444", "8.8.4.4"));
    }

    /// Returns a policy in which the org, the function and the sandbox all have rules.
    fn full_policy() -> Policy {
        let credentials =
            ["a.test", "org-denied.test", "outside.example"].map(|host| json!({"host": host, "secret": "s"}));
        Policy {
            org: rules(json!({"egress": {"allow": ["*.test"], "deny": ["org-denied.test", "8.8.8.0/24"]}})),
            function: rules(
                json!({"egress": {"allow": ["b.test", "c.test", "banned.test"]}, "credentials": credentials}),
            ),
            sandbox: rules(json!({"egress": {"deny": ["c.test"]}})),
            ..Policy::default()
        }
    }

    fn admit(host: &str) -> Result<String, String> {
        let settings = Settings { deny: Patterns(vec!["banned.test".parse().unwrap()]), ..Settings::default() };
        full_policy().admit(&settings, &destination(host)).map_err(|refusal| refusal.detail)
    }

    #[test]
    fn a_credential_allows_only_its_own_host_and_port() {
        assert!(admit("a.test").is_ok());
        assert!(admit("a.test:80").unwrap_err().contains("add \"a.test:80\" to the function's `egress.allow`"));
    }

    #[test]
    fn the_narrowest_rule_that_allows_a_destination_is_reported() {
        assert_eq!(admit("b.test:1").unwrap(), "\"b.test\" in the function's `egress.allow`");
    }

    #[test]
    fn a_deny_beats_every_allow() {
        for (host, setting) in [
            ("banned.test", "server's `gateway.deny`"),
            ("org-denied.test", "org's `egress.deny`"),
            ("c.test", "sandbox's `egress.deny`"),
        ] {
            assert!(admit(host).unwrap_err().contains(setting), "{host}");
        }
    }

    #[test]
    fn a_function_cannot_widen_what_its_org_allows() {
        assert!(admit("outside.example").unwrap_err().contains("org's `egress.allow`"));
    }

    #[test]
    fn a_denied_range_applies_to_every_form_of_a_names_address() {
        for address in ["8.8.8.8", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"] {
            let refusal = refusal_for(&full_policy(), &Settings::default(), address);
            assert!(refusal.contains("denied by \"8.8.8.0/24\""), "{address}");
        }
    }
}
