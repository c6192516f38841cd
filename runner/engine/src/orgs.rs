//! What the operator has set for each org. All of it is in memory, so that neither egress nor a quota needs a query.

use std::collections::HashMap;
use std::sync::Arc;

use hearth_db::{Db, OrgSettings, Quotas};
use hearth_gateway::Rules;
use parking_lot::RwLock;

use crate::allowance::Allowance;
use crate::error::{Code, Result};

/// One command, or the dashboard, makes several calls at once.
const MIN_API_RATE: u64 = 20;

/// Each has the whole `request_rate`, so that a flood of one kind cannot shut out the others.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// Calls with a key, and deliveries whose signature is right.
    Invocations,
    /// Calls with no key to public functions.
    Public,
    Api,
}

struct Org {
    settings: OrgSettings,
    rules: Arc<Rules>,
    rates: Option<[Allowance; 3]>,
}

impl Org {
    fn new(settings: OrgSettings) -> Self {
        let rules = Arc::new(Rules { egress: settings.egress.clone(), credentials: Vec::new() });
        let rates = settings
            .quotas
            .request_rate
            .map(|rate| [rate, rate, rate.max(MIN_API_RATE)].map(|rate| Allowance::new(rate, rate)));
        Self { settings, rules, rates }
    }
}

pub struct Orgs {
    db: Db,
    /// One that is not here has the defaults.
    table: RwLock<HashMap<String, Org>>,
    changing: tokio::sync::Mutex<()>,
}

impl Orgs {
    pub async fn open(db: Db) -> Result<Arc<Self>> {
        let orgs = Self { db, table: RwLock::default(), changing: Default::default() };
        orgs.follow().await.map(|()| Arc::new(orgs))
    }

    /// Reads them all, as after another host has changed some.
    pub async fn follow(&self) -> Result<()> {
        let _alone = self.changing.lock().await;
        let all = self.db.org_settings().await?;
        *self.table.write() = all.into_iter().map(|(name, settings)| (name, Org::new(settings))).collect();
        Ok(())
    }

    /// Returns the names of all orgs.
    pub async fn names(&self) -> Result<Vec<String>> {
        Ok(self.db.orgs().await?)
    }

    pub fn settings(&self, org: &str) -> OrgSettings {
        self.table.read().get(org).map(|org| org.settings.clone()).unwrap_or_default()
    }

    pub fn rules(&self, org: &str) -> Arc<Rules> {
        self.table.read().get(org).map(|org| org.rules.clone()).unwrap_or_default()
    }

    pub fn quotas(&self, org: &str) -> Quotas {
        self.table.read().get(org).map(|org| org.settings.quotas).unwrap_or_default()
    }

    pub fn count_request(&self, org: &str, traffic: Traffic) -> Result<()> {
        match self.table.read().get(org).and_then(|org| org.rates.as_ref().zip(org.settings.quotas.request_rate)) {
            Some((rates, rate)) if !rates[traffic as usize].try_spend(1) => Err(Code::Overloaded.because(format!(
                "the org is past its quota of {rate} requests a second; slow down, or ask the operator"
            ))),
            _ => Ok(()),
        }
    }

    /// Not cancel safe.
    pub async fn change(&self, org: &str, change: impl FnOnce(&mut OrgSettings)) -> Result<()> {
        let _alone = self.changing.lock().await;
        let settings = self.db.change_org_settings(org, change).await?;
        self.table.write().insert(org.into(), Org::new(settings));
        Ok(())
    }
}
