//! The server's settings for incoming requests: its domain, and the proxies in front of it.

use ipnet::IpNet;
use serde::Deserialize;

use crate::config::values::{IpRange, List};

const DEFAULT_DOMAIN: &str = "localhost";
const DEFAULT_MAX_BODY: u64 = 100 << 20;

/// How the front door reads requests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoutingConfig {
    /// The domain whose subdomains name functions, in lower case.
    pub domain: String,
    /// The peers whose forwarding headers are believed.
    pub trusted_proxies: Vec<IpNet>,
    /// The largest body of a request, in bytes.
    pub max_body: u64,
}

impl RoutingConfig {
    pub(super) fn with_defaults(
        domain: Option<Domain>,
        trusted_proxies: Option<List<IpRange>>,
        max_body: Option<u64>,
    ) -> Self {
        Self {
            domain: domain.map_or(DEFAULT_DOMAIN.into(), |domain| domain.0),
            trusted_proxies: trusted_proxies.unwrap_or_default().0.into_iter().map(|range| range.0).collect(),
            max_body: max_body.unwrap_or(DEFAULT_MAX_BODY),
        }
    }
}

/// The value of `domain`, in lower case and with no final dot.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(String);

impl TryFrom<String> for Domain {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let advice = "`domain` is a bare host name, such as \"fn.example.com\", with no scheme, port or `*`";
        parse_host_name(&text).map(Self).ok_or(advice)
    }
}

/// Returns the name in lower case and with no final dot, or `None` if `text` is not a bare host name.
pub(super) fn parse_host_name(text: &str) -> Option<String> {
    let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
    let is_label =
        |label: &str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    // Without a letter, this would be an IP address.
    let has_letter = name.contains(|c: char| c.is_ascii_alphabetic());
    (name.split('.').all(is_label) && has_letter).then_some(name)
}
