//! The cache of decrypted secrets, and how long each kind of entry stays in it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hearth_gateway::Secret;
use moka::future::Cache;

/// How long a value from AWS is cached, and so how long a rotation there can go unnoticed.
pub const AWS_VALUE_LIFETIME: Duration = Duration::from_secs(60);
/// Failures are cached too, so that a sandbox cannot cause a query to the database or to AWS with every request.
const FAILURE_LIFETIME: Duration = Duration::from_secs(5);
const MAX_CACHED_BYTES: u64 = 32 << 20;
/// What each entry is assumed to take, in addition to its value.
const ENTRY_OVERHEAD_BYTES: u32 = 1024;

/// A secret, or the reason why it cannot be used. The reason may be shown to a sandbox.
pub(super) type Lookup = Result<Arc<Secret>, String>;
pub(super) type SecretCache = Cache<CacheKey, Lookup>;

/// Identifies a cached secret.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CacheKey {
    org: String,
    name: String,
    /// The role under which a secret in AWS was read. A change of the org's role therefore takes effect at once.
    aws_role: Option<String>,
}

impl CacheKey {
    /// Returns the key of a secret that is in Hearth's database.
    pub fn stored(org: &str, name: &str) -> Self {
        Self { org: org.into(), name: name.into(), aws_role: None }
    }

    pub fn in_aws(org: &str, name: &str, role: &str) -> Self {
        Self { org: org.into(), name: name.into(), aws_role: Some(role.into()) }
    }
}

pub(super) fn new() -> SecretCache {
    let size = |_: &CacheKey, lookup: &Lookup| match lookup {
        Ok(secret) => ENTRY_OVERHEAD_BYTES + secret.value.len() as u32,
        Err(_) => ENTRY_OVERHEAD_BYTES,
    };
    Cache::builder().max_capacity(MAX_CACHED_BYTES).weigher(size).expire_after(Lifetimes).build()
}

/// Tells the cache when each entry expires.
struct Lifetimes;

impl moka::Expiry<CacheKey, Lookup> for Lifetimes {
    fn expire_after_create(&self, key: &CacheKey, lookup: &Lookup, _created_at: Instant) -> Option<Duration> {
        match lookup {
            Err(_) => Some(FAILURE_LIFETIME),
            Ok(_) if key.aws_role.is_some() => Some(AWS_VALUE_LIFETIME),
            // Hearth's own secrets stay until they change, so they can still be used while the database is down.
            Ok(_) => None,
        }
    }
}
