//! Remembers which sandbox each idempotency key has created, so that a repeated request does not create a second.

use std::collections::HashMap;
use std::time::Duration;

use moka::future::Cache;
use parking_lot::Mutex;

const KEPT_FOR: Duration = Duration::from_secs(3600);

/// Maps the digest of a key to the id of the sandbox that it created.
type Ids = Cache<blake3::Hash, String>;

/// Each org has its own cache, so that no org can push out another's keys.
pub(super) struct IdempotencyKeys {
    max_per_org: u64,
    by_org: Mutex<HashMap<String, Ids>>,
}

impl IdempotencyKeys {
    pub fn new(max_per_org: u64) -> Self {
        Self { max_per_org, by_org: Mutex::default() }
    }

    /// Returns the org's cache.
    pub fn of(&self, org: &str) -> Ids {
        let new = || Cache::builder().max_capacity(self.max_per_org).time_to_live(KEPT_FOR).build();
        self.by_org.lock().entry(org.into()).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_orgs_keys_leave_room_for_another_orgs() {
        let keys = IdempotencyKeys::new(4);
        let remember = async |org, key: u8| {
            keys.of(org).insert(blake3::hash(&[key]), "sb".into()).await;
            keys.of(org).run_pending_tasks().await;
        };
        for key in 1..20 {
            remember("busy", key).await;
        }
        remember("quiet", 0).await;
        assert!(keys.of("quiet").contains_key(&blake3::hash(&[0])));
    }
}
