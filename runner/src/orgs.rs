//! What the operator has set for each org. All of it is in memory, so that egress needs no query.

use std::collections::HashMap;
use std::sync::Arc;

use hearth_gateway::Rules;
use parking_lot::RwLock;

use crate::db::{Db, OrgSettings};
use crate::error::Result;

pub struct Orgs {
    db: Db,
    table: RwLock<HashMap<String, (OrgSettings, Arc<Rules>)>>,
    changing: tokio::sync::Mutex<()>,
}

fn with_rules(settings: OrgSettings) -> (OrgSettings, Arc<Rules>) {
    let rules = Rules { egress: settings.egress.clone(), credentials: Vec::new() };
    (settings, Arc::new(rules))
}

impl Orgs {
    pub async fn open(db: Db) -> Result<Arc<Self>> {
        let orgs = Self { db, table: RwLock::default(), changing: Default::default() };
        orgs.load().await.map(|()| Arc::new(orgs))
    }

    async fn load(&self) -> Result<()> {
        let all = self.db.org_settings().await?;
        *self.table.write() = all.into_iter().map(|(name, settings)| (name, with_rules(settings))).collect();
        Ok(())
    }

    /// After another host has changed some.
    pub async fn follow(&self) -> Result<()> {
        let _alone = self.changing.lock().await;
        self.load().await
    }

    /// One that is newer than the server's start has the defaults until they are changed.
    pub fn settings(&self, org: &str) -> OrgSettings {
        self.table.read().get(org).map(|(settings, _)| settings.clone()).unwrap_or_default()
    }

    pub fn rules(&self, org: &str) -> Arc<Rules> {
        self.table.read().get(org).map(|(_, rules)| rules.clone()).unwrap_or_default()
    }

    /// Not cancel safe.
    pub async fn change(&self, org: &str, change: impl FnOnce(&mut OrgSettings)) -> Result<()> {
        let _alone = self.changing.lock().await;
        let settings = self.db.change_org_settings(org, change).await?;
        self.table.write().insert(org.into(), with_rules(settings));
        Ok(())
    }
}
