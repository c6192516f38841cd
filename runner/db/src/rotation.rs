//! Moves everything that is under the master key to a new master key, in one transaction. That is the data keys and a
//! few small values. The data that the data keys encrypt is not touched.

use anyhow::bail;
use serde_json::Value;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::{Db, Result, Transaction, WrappingKey};
use crate::dialect::Dialect;

/// The place of a value that is sealed with the master key itself.
#[derive(Clone, Copy)]
pub enum SealedValue<'a> {
    Secret {
        org: &'a str,
        name: &'a str,
        hosts: &'a str,
    },
    /// A secret that is stored in the settings of a sandbox or a snapshot.
    SandboxSecret {
        org: &'a str,
        name: &'a str,
    },
    /// The private key of the gateway's certificate authority.
    AuthorityKey,
    OperatorKey,
}

impl SealedValue<'_> {
    /// Returns the text to which the value is bound, so that it is useless if it is copied to another place.
    pub fn context(self) -> String {
        match self {
            Self::Secret { org, name, hosts } => [org, name, hosts].join("\0"),
            Self::SandboxSecret { org, name } => [org, name].join("\0"),
            Self::AuthorityKey => "authority".into(),
            Self::OperatorKey => "operator".into(),
        }
    }
}

/// Takes a value that is sealed with the old master key, and returns it sealed with the new one.
type Reseal<'a> = &'a dyn Fn(&str, SealedValue) -> anyhow::Result<String>;

impl Db {
    /// Replaces the master key that unlocked this handle. Fails if a host of a cluster is running.
    pub async fn rotate_master_key(&self, new: &WrappingKey, reseal: Reseal<'_>) -> anyhow::Result<()> {
        let old = self.wrapping_key()?;
        let mut transaction = self.begin().await?;
        if matches!(self.dialect, Dialect::Postgres) {
            let select = query_scalar::<_, String>("SELECT id FROM nodes WHERE lease_until > clock_millis()");
            if let Some(node) = select.fetch_optional(&mut *transaction).await? {
                bail!("the host {node} is running; stop all hosts first");
            }
        }

        rewrap_data_keys(&mut transaction, old, new).await?;
        reseal_secrets(&mut transaction, reseal).await?;
        reseal_server_keys(&mut transaction, old, new, reseal).await?;
        for table in ["sandboxes", "snapshots"] {
            reseal_settings(&mut transaction, table, reseal).await?;
        }
        Ok(transaction.commit().await?)
    }
}

async fn rewrap_data_keys(transaction: &mut Transaction, old: &WrappingKey, new: &WrappingKey) -> Result<()> {
    let select = query_as::<_, (String, Vec<u8>)>("UPDATE data_keys SET master_key = $1 RETURNING owner, wrapped");
    for (owner, wrapped) in select.bind(&new.master_key_id).fetch_all(&mut **transaction).await? {
        let rewrapped = new.wrap(&owner, &old.unwrap_key(&owner, wrapped)?)?;
        let update = query("UPDATE data_keys SET wrapped = $1 WHERE owner = $2").bind(rewrapped).bind(&owner);
        update.execute(&mut **transaction).await?;
    }
    Ok(())
}

async fn reseal_secrets(transaction: &mut Transaction, reseal: Reseal<'_>) -> anyhow::Result<()> {
    let select = query_as::<_, (String, String, String, String)>("SELECT org, name, hosts, sealed FROM secrets");
    for (org, name, hosts, sealed) in &select.fetch_all(&mut **transaction).await? {
        let update = query("UPDATE secrets SET sealed = $1 WHERE org = $2 AND name = $3");
        let resealed = reseal(sealed, SealedValue::Secret { org, name, hosts })?;
        update.bind(resealed).bind(org).bind(name).execute(&mut **transaction).await?;
    }
    Ok(())
}

async fn reseal_server_keys(
    transaction: &mut Transaction,
    old: &WrappingKey,
    new: &WrappingKey,
    reseal: Reseal<'_>,
) -> anyhow::Result<()> {
    // An earlier release made another authority for each master key that it was started with.
    query("DELETE FROM authorities WHERE master_key <> $1")
        .bind(&old.master_key_id)
        .execute(&mut **transaction)
        .await?;
    let select = query_scalar::<_, String>("SELECT sealed FROM authorities");
    if let Some(sealed) = select.fetch_optional(&mut **transaction).await? {
        let update = query("UPDATE authorities SET master_key = $1, sealed = $2").bind(&new.master_key_id);
        update.bind(reseal(&sealed, SealedValue::AuthorityKey)?).execute(&mut **transaction).await?;
    }

    let select = query_scalar::<_, String>("SELECT sealed FROM shared_secrets WHERE name = 'operator'");
    if let Some(sealed) = select.fetch_optional(&mut **transaction).await? {
        let update = query("UPDATE shared_secrets SET sealed = $1 WHERE name = 'operator'");
        update.bind(reseal(&sealed, SealedValue::OperatorKey)?).execute(&mut **transaction).await?;
    }
    Ok(())
}

/// Reseals the `own_secrets` in the column `settings` of a table.
async fn reseal_settings(transaction: &mut Transaction, table: &str, reseal: Reseal<'_>) -> anyhow::Result<()> {
    let select = format!(r#"SELECT id, org, settings FROM {table} WHERE settings LIKE '%"own_secrets":{{"%'"#);
    let select = query_as::<_, (String, String, String)>(AssertSqlSafe(select));
    for (id, org, settings) in &select.fetch_all(&mut **transaction).await? {
        let mut settings: Value = serde_json::from_str(settings)?;
        for (name, sealed) in settings["own_secrets"].as_object_mut().into_iter().flatten() {
            *sealed = reseal(sealed.as_str().unwrap_or_default(), SealedValue::SandboxSecret { org, name })?.into();
        }
        let update = query(AssertSqlSafe(format!("UPDATE {table} SET settings = $1 WHERE id = $2")));
        update.bind(settings.to_string()).bind(id).execute(&mut **transaction).await?;
    }
    Ok(())
}
