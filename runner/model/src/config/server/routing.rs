//! The server's settings for incoming requests: its domain, the proxies in front of it, and TLS.

use std::path::{Path, PathBuf};

use hearth_templates::project::ConfigError;
use ipnet::IpNet;
use serde::Deserialize;

use super::variables::Variables;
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
        let domain = text.trim().trim_end_matches('.').to_ascii_lowercase();
        let is_label =
            |label: &str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        // Without a letter, this would be an IP address, which has no subdomains.
        let has_letter = domain.contains(|c: char| c.is_ascii_alphabetic());
        if !domain.split('.').all(is_label) || !has_letter {
            return Err("`domain` is a bare host name, such as \"fn.example.com\", with no scheme, port or `*`");
        }
        Ok(Self(domain))
    }
}

/// The PEM files for HTTPS. Both may be the same file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls] table")]
pub struct TlsTable {
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl TlsTable {
    /// Returns `None` if the server is to speak plain HTTP.
    pub fn resolve(self, env: &mut Variables, config_folder: &Path) -> Result<Option<TlsFiles>, ConfigError> {
        let cert = env.take_path("tls.cert", self.cert, config_folder)?;
        let key = env.take_path("tls.key", self.key, config_folder)?;
        match (cert, key) {
            (Some(cert), Some(key)) => Ok(Some(TlsFiles { cert, key })),
            (None, None) => Ok(None),
            _ => Err(ConfigError("HTTPS needs both `tls.cert` and `tls.key`; they may name one file".into())),
        }
    }
}
