//! Orgs, and what the operator has set for each.

use hearth_gateway::EgressLists;
use serde::{Deserialize, Serialize};
use sqlx::{Row, query, query_scalar};

use super::{Db, Result, from_json, json};

/// Stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OrgSettings {
    pub egress: EgressLists,
    pub aws_role: Option<String>,
    pub quotas: Quotas,
}

/// `None` is no limit. Only `storage` is for all hosts together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quotas {
    pub sandboxes: Option<u64>,
    pub memory: Option<u64>,
    pub storage: Option<u64>,
    pub request_rate: Option<u64>,
}

impl Db {
    pub async fn orgs(&self) -> Result<Vec<String>> {
        query_scalar("SELECT name FROM orgs ORDER BY name").fetch_all(&self.pool).await
    }

    pub async fn org_settings(&self) -> Result<Vec<(String, OrgSettings)>> {
        let rows = query("SELECT name, settings FROM orgs").fetch_all(&self.pool).await?;
        rows.iter().map(|row| Ok((row.try_get("name")?, from_json(row, "settings")?))).collect()
    }

    pub async fn change_org_settings(&self, org: &str, change: impl FnOnce(&mut OrgSettings)) -> Result<OrgSettings> {
        let mut transaction = self.begin().await?;
        let lock = query("UPDATE orgs SET settings = settings WHERE name = $1 RETURNING settings").bind(org);
        let mut settings = from_json(&lock.fetch_one(&mut *transaction).await?, "settings")?;
        change(&mut settings);
        let update = query("UPDATE orgs SET settings = $1 WHERE name = $2").bind(json(&settings)?).bind(org);
        update.execute(&mut *transaction).await?;
        transaction.commit().await.map(|()| settings)
    }
}
