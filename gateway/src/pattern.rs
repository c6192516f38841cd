//! Where a connection goes, and the patterns that settings match against that.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const MAX_NAME: usize = 253;
const MAX_PATTERNS: usize = 1000;

/// In one spelling: a name is in lower case and punycode, with no last dot. `2130706433` and `::ffff:127.0.0.1` are
/// `127.0.0.1`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    Name(String),
    Address(IpAddr),
}

impl Host {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Some(Self::Address(address.to_canonical()));
        }
        match url::Host::parse(Some(text).filter(|text| text.len() <= 2 * MAX_NAME)?).ok()? {
            url::Host::Ipv4(address) => Some(Self::Address(address.into())),
            url::Host::Ipv6(address) => Some(Self::Address(address.to_canonical())),
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let is_label = |label: &str| {
                    (1..64).contains(&label.len())
                        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
                };
                (name.len() <= MAX_NAME && name.split('.').all(is_label)).then(|| Self::Name(name.into()))
            }
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Destination {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

impl Destination {
    pub fn new(host: &str, port: u16) -> Option<Self> {
        Some(Self { host: Host::parse(host).filter(|_| port != 0)?, port })
    }

    /// From `HOST:PORT`, or `HOST` where there is a default.
    pub(crate) fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = split_port(text)?;
        Self::new(host, port.or(default_port)?)
    }

    /// With no brackets.
    pub(crate) fn bare_host(&self) -> String {
        match &self.host {
            Host::Name(name) => name.clone(),
            Host::Address(address) => address.to_string(),
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(text.trim(), None)
            .ok_or_else(|| format!("{text:?} is not a host and a port, such as \"api.test:443\""))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// An IPv6 address has a port only behind brackets, or behind a range's length.
fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') || host.contains('/') => {
            Some((host, Some(port.parse().ok().filter(|&port| port != 0)?)))
        }
        _ => Some((text, None)),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    Any,
    Name(String),
    /// With its first dot.
    Beneath(String),
    Range(IpNet),
}

/// `*`, a host, `*.domain` or a range, each with an optional `:port`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(with = "String", inline, description = "HOST, *.DOMAIN or a range, with an optional :PORT")]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    hosts: Hosts,
    pub(crate) port: Option<u16>,
}

impl Pattern {
    pub fn matches(&self, destination: &Destination) -> bool {
        self.port.is_none_or(|port| port == destination.port)
            && match (&self.hosts, &destination.host) {
                (Hosts::Any, _) => true,
                (Hosts::Name(wanted), Host::Name(name)) => name == wanted,
                (Hosts::Beneath(domain), Host::Name(name)) => name.ends_with(domain),
                (Hosts::Range(range), Host::Address(address)) => range.contains(address),
                _ => false,
            }
    }

    /// Whether it is a host or `*.domain`, and not `*` or a range.
    pub(crate) fn names_hosts(&self) -> bool {
        match &self.hosts {
            Hosts::Any => false,
            Hosts::Name(_) | Hosts::Beneath(_) => true,
            Hosts::Range(range) => range.prefix_len() == range.max_prefix_len(),
        }
    }

    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.port.is_none_or(|port| other.port == Some(port))
            && match (&self.hosts, &other.hosts) {
                (Hosts::Any, _) => true,
                (Hosts::Name(own), Hosts::Name(name)) => own == name,
                (Hosts::Beneath(domain), Hosts::Name(name) | Hosts::Beneath(name)) => name.ends_with(domain),
                (Hosts::Range(own), Hosts::Range(range)) => own.contains(range),
                _ => false,
            }
    }
}

fn parse_hosts(text: &str) -> Option<Hosts> {
    // The command line's word for an empty list.
    if text == "none" {
        return None;
    }
    if text == "*" {
        return Some(Hosts::Any);
    }
    if let Ok(range) = text.replace(['[', ']'], "").parse::<IpNet>() {
        let length = range.prefix_len();
        let mapped = Some(range.addr().to_canonical()).filter(|address| *address != range.addr() && length >= 96);
        return Some(Hosts::Range(mapped.map_or(Ok(range), |address| IpNet::new(address, length - 96)).ok()?.trunc()));
    }
    match text.strip_prefix("*.").map_or((Host::parse(text), false), |domain| (Host::parse(domain), true)) {
        (Some(Host::Name(name)), false) => Some(Hosts::Name(name)),
        (Some(Host::Name(name)), true) => Some(Hosts::Beneath(format!(".{name}"))),
        // "443" or "10.1" would be read as an address, and was hardly meant as one.
        (Some(Host::Address(address)), false) if text.contains(':') || text == address.to_string() => {
            Some(Hosts::Range(address.into()))
        }
        _ => None,
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = split_port(text.trim()).and_then(|(hosts, port)| Some(Self { hosts: parse_hosts(hosts)?, port }));
        parsed.ok_or_else(|| match url::Url::parse(text).ok().as_ref().and_then(url::Url::host_str) {
            Some(host) => format!("this is a URL; give only its host, {host:?}"),
            None => format!(
                "{text:?} is not a host; write \"api.example.com\", \"*.example.com\" or \"10.0.0.0/8\", with \":443\" \
                 for one port. An empty list is []"
            ),
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Name(name) => f.write_str(name),
            Hosts::Beneath(domain) => write!(f, "*{domain}"),
            Hosts::Range(range) if self.names_hosts() => Host::Address(range.addr()).fmt(f),
            Hosts::Range(range) => range.fmt(f),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(with = "Vec<Pattern>", inline)]
#[serde(try_from = "Vec<Pattern>")]
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    pub fn any() -> Self {
        Self(vec![Pattern { hosts: Hosts::Any, port: None }])
    }

    pub fn find(&self, destination: &Destination) -> Option<&Pattern> {
        self.0.iter().find(|pattern| pattern.matches(destination))
    }
}

impl TryFrom<Vec<Pattern>> for Patterns {
    type Error = String;

    fn try_from(patterns: Vec<Pattern>) -> Result<Self, String> {
        match patterns.len() {
            0..=MAX_PATTERNS => Ok(Self(patterns)),
            _ => Err(format!("a list has up to {MAX_PATTERNS} hosts; use `*.domain` or ranges")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_pattern_matches_every_spelling_of_its_hosts_and_no_other() {
        for (pattern, matching, others) in [
            ("API.example.com.", "api.example.com:1 Api.Example.COM.:443", "x.api.example.com:1 api.example.com.x:1"),
            (
                "*.example.com:443",
                "a.example.com:443 a.b.example.com:443",
                "example.com:443 xexample.com:443 a.example.com:80",
            ),
            ("bücher.example", "xn--bcher-kva.example:1", "bucher.example:1"),
            (
                "10.0.0.0/8:5432",
                "10.1.2.3:5432 167772161:5432 0xa.1:5432 [::ffff:10.0.0.1]:5432",
                "10.1.2.3:1 ten.example:5432",
            ),
            ("::ffff:1.2.3.0/120", "1.2.3.4:1", "1.2.4.4:1"),
            ("2001:db8::/32:443", "[2001:db8::1]:443", "[2001:db8::1]:80 [2001:db9::1]:443"),
            ("2001:db8::1", "[2001:DB8:0::1]:9", "[2001:db8::2]:9"),
            ("*:443", "a:443 1.1.1.1:443", "a:80"),
        ] {
            let pattern: Pattern = pattern.parse().unwrap();
            let matches = |text| pattern.matches(&Destination::parse(text, None).unwrap());
            assert!(matching.split(' ').all(matches) && !others.split(' ').any(matches), "{pattern}");
        }
    }

    #[test]
    fn what_is_not_a_host_is_refused_with_an_example() {
        for text in
            ["", "443", "a b", "a,b", "a.*", "*example.com", "a..b", "a:0", "a:https", "a/v1", "10.0.0.0/33", "u@a"]
        {
            assert!(text.parse::<Pattern>().unwrap_err().contains("is not a host"), "{text}");
        }
        assert!("https://u:pw@a.test/v1".parse::<Pattern>().unwrap_err().ends_with("its host, \"a.test\""));
    }

    proptest! {
        /// Settings are stored as they are shown.
        #[test]
        fn a_pattern_is_read_back_as_itself(text in r"(\*\.)?[\[]?[0-9a-fx.:ü]{1,12}[\]]?(/[0-9]{1,3})?(:[0-9]{1,3})?") {
            if let Ok(pattern) = text.parse::<Pattern>() {
                prop_assert_eq!(pattern.to_string().parse(), Ok(pattern));
            }
        }
    }
}
