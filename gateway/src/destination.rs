//! Where a connection goes: a host and a port. Parsing brings each host into one canonical spelling, so that a sandbox
//! cannot get round a rule by spelling a host differently.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::Deserialize;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
/// The longest text that is parsed as a host. A name in Unicode may be longer than its canonical form.
const MAX_INPUT_BYTES: usize = 2 * MAX_NAME_BYTES;

/// A host in its canonical spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    /// A name in lower case and punycode, with no trailing dot.
    Name(String),
    /// An address. Spellings such as `2130706433` and `::ffff:127.0.0.1` both become `127.0.0.1`.
    Address(IpAddr),
}

impl Host {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        // The URL parser accepts an IPv6 address only in brackets.
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Some(Self::Address(address.to_canonical()));
        }
        if text.len() > MAX_INPUT_BYTES {
            return None;
        }
        match url::Host::parse(text).ok()? {
            url::Host::Ipv4(address) => Some(Self::Address(address.into())),
            url::Host::Ipv6(address) => Some(Self::Address(address.to_canonical())),
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let is_valid = name.len() <= MAX_NAME_BYTES && name.split('.').all(is_valid_label);
                is_valid.then(|| Self::Name(name.into()))
            }
        }
    }
}

fn is_valid_label(label: &str) -> bool {
    (1..=MAX_LABEL_BYTES).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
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

/// A host and a port.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Destination {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

impl Destination {
    /// Returns `None` if the host is invalid or the port is 0.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        if port == 0 {
            return None;
        }
        Some(Self { host: Host::parse(host)?, port })
    }

    /// Parses `HOST:PORT`, or just `HOST` if there is a default port.
    pub(crate) fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = split_port(text)?;
        Self::new(host, port.or(default_port)?)
    }

    /// Returns the host as TLS names it, with no brackets round an IPv6 address.
    pub(crate) fn host_without_brackets(&self) -> String {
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

/// Splits an optional `:PORT` from the end of a host or a range. Returns `None` if the port is invalid.
pub(crate) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let Some((host, port)) = text.rsplit_once(':') else { return Some((text, None)) };

    // An IPv6 address has colons of its own. It has a port only after brackets, or after a range's prefix length.
    let is_bare_ipv6 = host.contains(':') && !host.ends_with(']') && !host.contains('/');
    if is_bare_ipv6 {
        return Some((text, None));
    }
    match port.parse() {
        Ok(0) | Err(_) => None,
        Ok(port) => Some((host, Some(port))),
    }
}

/// Whether the gateway speaks plain HTTP or HTTP over TLS to a destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scheme {
    Http,
    Https,
}

impl Scheme {
    /// Parses a URL's scheme. A WebSocket's scheme counts as that of its opening request.
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "http" | "ws" => Some(Self::Http),
            "https" | "wss" => Some(Self::Https),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}
