//! The records of orgs, and the settings that the operator has chosen for each org.

use hearth_gateway::EgressLists;
use serde::{Deserialize, Serialize};
use sqlx::{Row, query, query_scalar};

use super::{Db, Result, json_column, to_json};

/// The operator's settings for one org. They are stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OrgSettings {
    pub egress: EgressLists,
    pub aws_role: Option<String>,
    pub quotas: Quotas,
}

/// An org's limits, where `None` means no limit. `storage` counts all hosts together, and the others apply per host.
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
        rows.iter().map(|row| Ok((row.try_get("name")?, json_column(row, "settings")?))).collect()
    }

    /// Applies `change` to an org's settings while its row is locked, and returns the new settings.
    pub async fn change_org_settings(&self, org: &str, change: impl FnOnce(&mut OrgSettings)) -> Result<OrgSettings> {
        let mut transaction = self.begin().await?;
        let lock = query("UPDATE orgs SET settings = settings WHERE name = $1 RETURNING settings").bind(org);
        let mut settings = json_column(&lock.fetch_one(&mut *transaction).await?, "settings")?;

        change(&mut settings);
        let update = query("UPDATE orgs SET settings = $1 WHERE name = $2").bind(to_json(&settings)?).bind(org);
        update.execute(&mut *transaction).await?;
        transaction.commit().await.map(|()| settings)
    }
}
