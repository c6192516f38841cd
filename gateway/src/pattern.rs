//! The patterns with which settings name destinations, such as `*.example.com:443` and `10.0.0.0/8`.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::destination::{Destination, Host, split_port};

const MAX_PATTERNS: usize = 1000;
/// The number of bits that come before the IPv4 address in `::ffff:1.2.3.4`.
const IPV4_MAPPED_PREFIX_BITS: u8 = 96;

/// The part of a pattern that matches hosts.
#[derive(Debug, Clone, PartialEq, Eq)]
enum HostPattern {
    Any,
    Name(String),
    /// Every name that ends with this suffix, which begins with a dot.
    Subdomains(String),
    /// A range of addresses, which may be a single address.
    Range(IpNet),
}

impl HostPattern {
    fn parse(text: &str) -> Option<Self> {
        // The command line uses this word for an empty list, so it cannot be a host.
        if text == "none" {
            return None;
        }
        if text == "*" {
            return Some(Self::Any);
        }
        if let Ok(range) = text.replace(['[', ']'], "").parse() {
            return canonical_range(range).map(Self::Range);
        }
        if let Some(domain) = text.strip_prefix("*.") {
            let Host::Name(name) = Host::parse(domain)? else { return None };
            return Some(Self::Subdomains(format!(".{name}")));
        }
        match Host::parse(text)? {
            Host::Name(name) => Some(Self::Name(name)),
            Host::Address(address) if text.contains(':') || text == address.to_string() => {
                Some(Self::Range(address.into()))
            }
            // Text such as "443" or "10.1" parses as an IPv4 address, but is almost certainly a mistake.
            Host::Address(_) => None,
        }
    }
}

/// Clears a range's host bits, and turns a range of IPv4-mapped addresses into the IPv4 range that it stands for.
fn canonical_range(range: IpNet) -> Option<IpNet> {
    let address = range.addr().to_canonical();
    let is_ipv4_mapped = address != range.addr() && range.prefix_len() >= IPV4_MAPPED_PREFIX_BITS;
    if !is_ipv4_mapped {
        return Some(range.trunc());
    }
    let ipv4_range = IpNet::new(address, range.prefix_len() - IPV4_MAPPED_PREFIX_BITS).ok()?;
    Some(ipv4_range.trunc())
}

fn is_single_address(range: &IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}

/// `*`, a host, `*.domain` or a range, each with an optional `:port`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(with = "String", inline, description = "HOST, *.DOMAIN or a range, with an optional :PORT")]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    hosts: HostPattern,
    pub(crate) port: Option<u16>,
}

impl Pattern {
    pub fn matches(&self, destination: &Destination) -> bool {
        if self.port.is_some_and(|port| port != destination.port) {
            return false;
        }
        match (&self.hosts, &destination.host) {
            (HostPattern::Any, _) => true,
            (HostPattern::Name(own), Host::Name(name)) => own == name,
            (HostPattern::Subdomains(suffix), Host::Name(name)) => name.ends_with(suffix),
            (HostPattern::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    /// Returns whether this pattern matches every destination that `other` matches.
    pub fn covers(&self, other: &Self) -> bool {
        if self.port.is_some() && self.port != other.port {
            return false;
        }
        match (&self.hosts, &other.hosts) {
            (HostPattern::Any, _) => true,
            (HostPattern::Name(own), HostPattern::Name(name)) => own == name,
            (HostPattern::Subdomains(suffix), HostPattern::Name(name) | HostPattern::Subdomains(name)) => {
                name.ends_with(suffix)
            }
            (HostPattern::Range(own), HostPattern::Range(range)) => own.contains(range),
            _ => false,
        }
    }

    /// Returns whether this pattern is one host or `*.domain`, and not `*` or a wider range.
    pub(crate) fn is_host_or_domain(&self) -> bool {
        match &self.hosts {
            HostPattern::Any => false,
            HostPattern::Name(_) | HostPattern::Subdomains(_) => true,
            HostPattern::Range(range) => is_single_address(range),
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((hosts, port)) = split_port(text.trim())
            && let Some(hosts) = HostPattern::parse(hosts)
        {
            return Ok(Self { hosts, port });
        }
        if let Ok(url) = url::Url::parse(text)
            && let Some(host) = url.host_str()
        {
            return Err(format!("this is a URL; give only its host, {host:?}"));
        }
        Err(format!(
            "{text:?} is not a host; write \"api.example.com\", \"*.example.com\" or \"10.0.0.0/8\", with \":443\" \
             for one port. An empty list is []"
        ))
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
            HostPattern::Any => f.write_str("*")?,
            HostPattern::Name(name) => f.write_str(name)?,
            HostPattern::Subdomains(suffix) => write!(f, "*{suffix}")?,
            HostPattern::Range(range) if is_single_address(range) => Host::Address(range.addr()).fmt(f)?,
            HostPattern::Range(range) => range.fmt(f)?,
        }
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

// A list of patterns. A doc comment here would become part of the API's description.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(with = "Vec<Pattern>", inline)]
#[serde(try_from = "Vec<Pattern>")]
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    /// Returns the list that matches every destination.
    pub fn any() -> Self {
        Self(vec![Pattern { hosts: HostPattern::Any, port: None }])
    }

    /// Returns the first pattern that matches a destination.
    pub fn find(&self, destination: &Destination) -> Option<&Pattern> {
        self.0.iter().find(|pattern| pattern.matches(destination))
    }
}

impl TryFrom<Vec<Pattern>> for Patterns {
    type Error = String;

    fn try_from(patterns: Vec<Pattern>) -> Result<Self, String> {
        if patterns.len() > MAX_PATTERNS {
            return Err(format!("a list has up to {MAX_PATTERNS} hosts; use `*.domain` or ranges"));
        }
        Ok(Self(patterns))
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
            assert!(matching.split(' ').all(matches), "{pattern}");
            assert!(!others.split(' ').any(matches), "{pattern}");
        }
    }

    #[test]
    fn what_is_not_a_host_is_refused_with_an_example() {
        for text in
            ["", "443", "a b", "a,b", "a.*", "*example.com", "a..b", "a:0", "a:https", "a/v1", "10.0.0.0/33", "u@a"]
        {
            assert!(text.parse::<Pattern>().unwrap_err().contains("is not a host"), "{text}");
        }
    }

    #[test]
    fn a_url_is_refused_with_the_host_to_write_instead() {
        assert!("https://u:pw@a.test/v1".parse::<Pattern>().unwrap_err().ends_with("its host, \"a.test\""));
    }

    proptest! {
        /// Patterns are stored in their displayed form, so that form must parse to the same pattern.
        #[test]
        fn a_pattern_is_read_back_as_itself(text in r"(\*\.)?[\[]?[0-9a-fx.:ü]{1,12}[\]]?(/[0-9]{1,3})?(:[0-9]{1,3})?") {
            if let Ok(pattern) = text.parse::<Pattern>() {
                prop_assert_eq!(pattern.to_string().parse(), Ok(pattern));
            }
        }
    }
}
