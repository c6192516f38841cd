//! Holds the settings that the operator has given each org, and enforces each org's request rate.
//!
//! All settings are kept in memory, so that checking egress or a quota needs no query.

use std::collections::HashMap;
use std::sync::Arc;

use hearth_db::{Db, OrgSettings, Quotas};
use hearth_gateway::Rules;
use parking_lot::RwLock;

use crate::allowance::Allowance;
use crate::error::{Code, Result};

/// The API allows at least this many requests a second, because one command or the dashboard makes several at once.
const MIN_API_RATE: u64 = 20;

/// A kind of request. Each kind gets the org's whole `request_rate`, so a flood of one kind cannot shut out the others.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// Calls with a key, and webhook deliveries whose signature has been verified.
    Invocations,
    /// Calls without a key to public functions.
    Public,
    /// Requests to the management API.
    Api,
}

/// The token buckets of an org that has a `request_rate`.
struct RateLimits {
    per_second: u64,
    invocations: Allowance,
    public: Allowance,
    api: Allowance,
}

impl RateLimits {
    fn new(per_second: u64) -> Self {
        let api_per_second = per_second.max(MIN_API_RATE);
        Self {
            per_second,
            invocations: Allowance::new(per_second, per_second),
            public: Allowance::new(per_second, per_second),
            api: Allowance::new(api_per_second, api_per_second),
        }
    }

    fn count_request(&self, traffic: Traffic) -> Result<()> {
        let allowance = match traffic {
            Traffic::Invocations => &self.invocations,
            Traffic::Public => &self.public,
            Traffic::Api => &self.api,
        };
        if allowance.try_spend(1) {
            return Ok(());
        }
        Err(Code::Overloaded.because(format!(
            "the org is past its quota of {} requests a second; slow down, or ask the operator",
            self.per_second
        )))
    }
}

/// An org's settings, and what is derived from them.
struct Org {
    settings: OrgSettings,
    egress_rules: Arc<Rules>,
    rate_limits: Option<RateLimits>,
}

impl Org {
    fn new(settings: OrgSettings) -> Self {
        let egress_rules = Arc::new(Rules { egress: settings.egress.clone(), credentials: Vec::new() });
        let rate_limits = settings.quotas.request_rate.map(RateLimits::new);
        Self { settings, egress_rules, rate_limits }
    }
}

/// The settings of all orgs.
pub struct Orgs {
    db: Db,
    /// An org that is not in this map has the default settings.
    by_name: RwLock<HashMap<String, Org>>,
    /// This is held from a query until its result is in `by_name`, so that an older result cannot replace a newer one.
    update_lock: tokio::sync::Mutex<()>,
}

impl Orgs {
    pub async fn open(db: Db) -> Result<Arc<Self>> {
        let orgs = Self { db, by_name: RwLock::default(), update_lock: Default::default() };
        orgs.reload().await?;
        Ok(Arc::new(orgs))
    }

    /// Reads all settings from the database. Call this when another host has changed some.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _guard = self.update_lock.lock().await;
        let all_settings = self.db.org_settings().await?;
        *self.by_name.write() = all_settings.into_iter().map(|(name, settings)| (name, Org::new(settings))).collect();
        Ok(())
    }

    /// Returns the names of all orgs.
    pub async fn names(&self) -> Result<Vec<String>> {
        Ok(self.db.orgs().await?)
    }

    pub fn settings(&self, org: &str) -> OrgSettings {
        self.by_name.read().get(org).map(|org| org.settings.clone()).unwrap_or_default()
    }

    /// Returns the egress rules that apply to all of the org's sandboxes.
    pub(crate) fn rules(&self, org: &str) -> Arc<Rules> {
        self.by_name.read().get(org).map(|org| org.egress_rules.clone()).unwrap_or_default()
    }

    pub fn quotas(&self, org: &str) -> Quotas {
        self.by_name.read().get(org).map(|org| org.settings.quotas).unwrap_or_default()
    }

    /// Counts one request against the org's `request_rate`, and fails if the org is past that rate.
    pub fn count_request(&self, org: &str, traffic: Traffic) -> Result<()> {
        match self.by_name.read().get(org).and_then(|org| org.rate_limits.as_ref()) {
            Some(rate_limits) => rate_limits.count_request(traffic),
            None => Ok(()),
        }
    }

    /// Changes an org's settings. This is not cancel safe: the database could be changed while the copy in memory is
    /// not.
    pub(crate) async fn change(&self, org: &str, change: impl FnOnce(&mut OrgSettings)) -> Result<()> {
        let _guard = self.update_lock.lock().await;
        let settings = self.db.change_org_settings(org, change).await?;
        self.by_name.write().insert(org.into(), Org::new(settings));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a burst of requests, and returns how many were let through.
    fn admitted(limits: &RateLimits, traffic: Traffic) -> usize {
        (0..100).filter(|_| limits.count_request(traffic).is_ok()).count()
    }

    #[tokio::test(start_paused = true)]
    async fn each_kind_of_traffic_gets_the_whole_rate() {
        let limits = RateLimits::new(30);
        for traffic in [Traffic::Public, Traffic::Invocations, Traffic::Api] {
            assert_eq!(admitted(&limits, traffic), 30);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_api_has_a_minimum_rate() {
        assert_eq!(admitted(&RateLimits::new(1), Traffic::Api), 20);
    }
}
