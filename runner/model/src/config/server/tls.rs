//! The server's `[tls]` table, which says where the front door's certificate comes from.

use std::path::{Path, PathBuf};

use hearth_templates::project::ConfigError;
use serde::Deserialize;

use super::routing::parse_host_name;
use super::variables::Variables;
use crate::config::values::{List, is_http_url};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
/// Let's Encrypt puts no more names on one certificate.
const MAX_NAMES: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CertificateSource {
    Files(TlsFiles),
    Acme(AcmeSettings),
}

/// The PEM files for HTTPS. Both may be the same file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// How to get a certificate from an ACME authority.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AcmeSettings {
    /// The certificate's host names, in lower case and sorted.
    pub names: Vec<String>,
    pub email: Option<String>,
    /// The URL of the authority's directory.
    pub directory: String,
    /// The root certificate of the directory's own HTTPS, if that is not a public one.
    pub ca: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls] table")]
pub struct TlsTable {
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    acme: Option<AcmeTable>,
}

impl TlsTable {
    /// Returns `None` if the server is to speak plain HTTP.
    pub fn resolve(self, env: &mut Variables, config_folder: &Path) -> Result<Option<CertificateSource>, ConfigError> {
        let cert = env.take_path("tls.cert", self.cert, config_folder)?;
        let key = env.take_path("tls.key", self.key, config_folder)?;
        let acme = AcmeTable::resolve(self.acme, env, config_folder)?;
        match (cert, key, acme) {
            (None, None, acme) => Ok(acme.map(CertificateSource::Acme)),
            (_, _, Some(_)) => Err(ConfigError("set `[tls.acme]`, or `tls.cert` and `tls.key`, and not both".into())),
            (Some(cert), Some(key), None) => Ok(Some(CertificateSource::Files(TlsFiles { cert, key }))),
            _ => Err(ConfigError("HTTPS needs both `tls.cert` and `tls.key`; they may name one file".into())),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls.acme] table")]
struct AcmeTable {
    names: Option<List<CertificateName>>,
    email: Option<String>,
    directory: Option<String>,
    ca: Option<PathBuf>,
}

impl AcmeTable {
    fn resolve(table: Option<Self>, env: &mut Variables, folder: &Path) -> Result<Option<AcmeSettings>, ConfigError> {
        let has_table = table.is_some();
        let table = table.unwrap_or_default();
        let names = env.take("tls.acme.names")?.or(table.names);
        let email = env.take("tls.acme.email")?.or(table.email);
        let directory = env.take("tls.acme.directory")?.or(table.directory);
        let ca = env.take_path("tls.acme.ca", table.ca, folder)?;
        if !has_table && names.is_none() && email.is_none() && directory.is_none() && ca.is_none() {
            return Ok(None);
        }

        let mut names: Vec<_> = names.unwrap_or_default().0.into_iter().map(|name| name.0).collect();
        names.sort();
        names.dedup();
        if !(1..=MAX_NAMES).contains(&names.len()) {
            return Err(ConfigError(format!(
                "`tls.acme.names` lists the certificate's 1 to {MAX_NAMES} host names, such as [\"api.example.com\"]"
            )));
        }
        let directory = directory.unwrap_or(LETS_ENCRYPT.into());
        if !is_http_url(&directory) || !directory.starts_with("https://") {
            return Err(ConfigError(format!("`tls.acme.directory` is an https:// URL, such as {LETS_ENCRYPT}")));
        }
        Ok(Some(AcmeSettings { names, email, directory, ca }))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct CertificateName(String);

impl TryFrom<String> for CertificateName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.contains('*') {
            return Err("a wildcard needs a DNS challenge, which Hearth does not make; list each name, or get that \
                        certificate with another ACME client and name it in `tls.cert`");
        }
        parse_host_name(&text)
            .map(Self)
            .ok_or("a certificate's name is a bare host name: no IP address, scheme or port")
    }
}
