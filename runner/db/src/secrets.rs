//! The records of secrets and of the gateway's certificate authority. Values and private keys arrive here already
//! sealed, that is, encrypted with the master key.

use sqlx::{query, query_as, query_scalar};

use super::{Db, GrantId, Result, SealedValue};

/// One of an org's secrets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SecretRecord {
    pub org: String,
    pub name: String,
    /// The hosts that the secret may be sent to, as JSON.
    pub hosts: String,
    /// The encrypted value.
    pub sealed: String,
    pub updated_at: i64,
}

impl SecretRecord {
    /// Returns the place that the value is sealed for. The hosts are part of it, so changing them in the database makes
    /// the value unreadable.
    pub fn place(&self) -> SealedValue<'_> {
        SealedValue::Secret { org: &self.org, name: &self.name, hosts: &self.hosts }
    }
}

fn read_secret(row: (String, String, String, String, i64)) -> SecretRecord {
    let (org, name, hosts, sealed, updated_at) = row;
    SecretRecord { org, name, hosts, sealed, updated_at }
}

impl Db {
    pub async fn secret(&self, org: &str, name: &str) -> Result<Option<SecretRecord>> {
        let select = query_as("SELECT org, name, hosts, sealed, updated_at FROM secrets WHERE org = $1 AND name = $2");
        Ok(select.bind(org).bind(name).fetch_optional(&self.pool).await?.map(read_secret))
    }

    /// Returns a page of an org's secrets, sorted by name. An empty `after` gives the first page. The records' `sealed`
    /// fields are left empty.
    pub async fn secrets(&self, org: &str, after: &str, limit: i64) -> Result<Vec<SecretRecord>> {
        let select = query_as(
            "SELECT org, name, hosts, '', updated_at FROM secrets WHERE org = $1 AND name > $2 ORDER BY name LIMIT $3",
        );
        Ok(select.bind(org).bind(after).bind(limit).fetch_all(&self.pool).await?.into_iter().map(read_secret).collect())
    }

    pub async fn count_secrets(&self, org: &str) -> Result<i64> {
        query_scalar("SELECT COUNT(*) FROM secrets WHERE org = $1").bind(org).fetch_one(&self.pool).await
    }

    /// Returns the secret, of any org, that was set last.
    pub async fn newest_secret(&self) -> Result<Option<SecretRecord>> {
        let select =
            query_as("SELECT org, name, hosts, sealed, updated_at FROM secrets ORDER BY updated_at DESC LIMIT 1");
        Ok(select.fetch_optional(&self.pool).await?.map(read_secret))
    }

    /// Adds or replaces a secret. `grant` is the id that the new value has if it is used as a refresh token.
    pub async fn set_secret(&self, secret: &SecretRecord, grant: &GrantId) -> Result<()> {
        let mut transaction = self.begin().await?;
        let upsert = query(
            "INSERT INTO secrets (org, name, hosts, sealed, updated_at) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (org, name) DO UPDATE
             SET hosts = excluded.hosts, sealed = excluded.sealed, updated_at = excluded.updated_at",
        );
        let upsert = upsert.bind(&secret.org).bind(&secret.name).bind(&secret.hosts).bind(&secret.sealed);
        upsert.bind(secret.updated_at).execute(&mut *transaction).await?;
        Self::restart_grant(&mut transaction, grant, secret.updated_at).await?;
        transaction.commit().await
    }

    /// Removes a secret with the tokens that it has led to, and returns whether it existed.
    pub async fn remove_secret(&self, org: &str, name: &str) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let delete = query("DELETE FROM secrets WHERE org = $1 AND name = $2").bind(org).bind(name);
        let existed = delete.execute(&mut *transaction).await?.rows_affected() > 0;
        query("DELETE FROM grants WHERE org = $1 AND secret = $2")
            .bind(org)
            .bind(name)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await.map(|()| existed)
    }

    /// Returns the id of each master key for which an authority is stored.
    pub async fn master_keys_of_authorities(&self) -> Result<Vec<String>> {
        query_scalar("SELECT master_key FROM authorities").fetch_all(&self.pool).await
    }

    /// Returns the authority's certificate and sealed private key for the master key whose id is `master_key`. If there
    /// is no authority yet, the given certificate and key are stored first.
    pub async fn authority(&self, master_key: &str, certificate: &str, sealed: &str) -> Result<(String, String)> {
        let insert = query(
            "INSERT INTO authorities (master_key, certificate, sealed) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        );
        insert.bind(master_key).bind(certificate).bind(sealed).execute(&self.writer).await?;
        query_as("SELECT certificate, sealed FROM authorities WHERE master_key = $1")
            .bind(master_key)
            .fetch_one(&self.pool)
            .await
    }
}
