//! Where the server keeps its data: the `database` setting, and the `[store]` table for snapshots and other large
//! files.

use hearth_templates::project::ConfigError;
use serde::Deserialize;

use super::variables::Variables;
use crate::config::values::{Size, is_http_url};

const DEFAULT_CACHE_BYTES: u64 = 10 << 30;

/// The value of `database`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct PostgresUrl(pub String);

impl TryFrom<String> for PostgresUrl {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err("`database` is a postgres:// URL; leave it out for SQLite in the data dir");
        }
        Ok(Self(url))
    }
}

/// Where the store is, and how much of it a host caches.
#[derive(Debug, PartialEq, Eq)]
pub struct StoreSettings {
    /// Without a bucket, the store is a folder in the data dir.
    pub bucket: Option<Bucket>,
    /// The URL of an S3 server other than Amazon's.
    pub endpoint: Option<String>,
    /// The disk space for unpacked snapshots.
    pub cache_bytes: u64,
}

impl StoreSettings {
    /// Returns the bucket's URL, or an empty string if the store is in the data dir.
    pub fn url(&self) -> String {
        self.bucket.as_ref().map(ToString::to_string).unwrap_or_default()
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [store] table")]
pub struct StoreTable {
    url: Option<Bucket>,
    endpoint: Option<String>,
    cache: Option<Size<0>>,
}

impl StoreTable {
    pub fn resolve(self, env: &mut Variables) -> Result<StoreSettings, ConfigError> {
        let bucket = env.take("store.url")?.or(self.url);
        let endpoint = env.take("store.endpoint")?.or(self.endpoint);
        let cache = env.take("store.cache")?.or(self.cache);

        if let Some(endpoint) = &endpoint
            && (bucket.is_none() || !is_http_url(endpoint))
        {
            return Err(ConfigError(
                "`store.endpoint` is an http:// or https:// URL, and needs `store.url` beside it".into(),
            ));
        }
        Ok(StoreSettings { bucket, endpoint, cache_bytes: cache.map_or(DEFAULT_CACHE_BYTES, |size| size.0) })
    }
}

/// A place in S3, written as `s3://BUCKET/PREFIX`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Bucket {
    pub name: String,
    /// The prefix has no slash at either end, and may be empty.
    pub prefix: String,
}

impl TryFrom<String> for Bucket {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        const INVALID: &str =
            "`store.url` is s3://BUCKET or s3://BUCKET/PREFIX; a server's address goes in `store.endpoint`";

        let location = url.trim().strip_prefix("s3://").ok_or(INVALID)?;
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        if name.is_empty() || name.contains(['@', ':']) {
            return Err(INVALID);
        }
        Ok(Self { name: name.into(), prefix: prefix.trim_matches('/').into() })
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}/{}", self.name, self.prefix)
    }
}
