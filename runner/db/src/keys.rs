//! The records of API keys. A key is looked up by its digest, and is never stored in plain text.

use hearth_model::DEFAULT_ORG;
use hearth_model::clock::now;
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::{Db, Result, Transaction, json_column, to_json};

/// What is known about an API key, apart from its digest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyRecord {
    pub id: String,
    pub org: String,
    pub name: String,
    pub is_operator: bool,
    /// If this is set, the key may do nothing but invoke these functions.
    pub functions: Option<Vec<String>>,
    pub created_at: i64,
}

fn read_key(row: &AnyRow) -> Result<KeyRecord> {
    Ok(KeyRecord {
        id: row.try_get("id")?,
        org: row.try_get("org")?,
        name: row.try_get("name")?,
        is_operator: row.try_get::<String, _>("role")? == "operator",
        functions: json_column(row, "functions")?,
        created_at: row.try_get("created_at")?,
    })
}

impl KeyRecord {
    /// Returns the record of a new key for an ordinary member of `org`.
    pub fn new(org: &str, name: &str) -> Self {
        Self {
            id: hearth_model::new_id("key"),
            org: org.into(),
            name: name.into(),
            is_operator: false,
            functions: None,
            created_at: now(),
        }
    }
}

impl Db {
    /// Makes the key with this digest the operator's key. Any earlier operator's key stops working.
    pub async fn set_operator_key(&self, digest: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        Self::replace_operator(&mut transaction, digest).await?;
        transaction.commit().await
    }

    /// Returns the cluster's operator key, encrypted with the master key.
    pub async fn shared_operator_key(&self) -> Result<Option<String>> {
        query_scalar("SELECT sealed FROM shared_secrets WHERE name = 'operator'").fetch_optional(&self.pool).await
    }

    /// Stores the cluster's operator key, both as its `digest` and `sealed` with the master key. If the cluster has a
    /// key already, nothing changes unless `replace_existing` is set.
    pub async fn share_operator_key(&self, digest: &str, sealed: &str, replace_existing: bool) -> Result<()> {
        let mut transaction = self.begin().await?;
        let upsert = query(
            "INSERT INTO shared_secrets (name, sealed) VALUES ('operator', $1)
             ON CONFLICT (name) DO UPDATE SET sealed = excluded.sealed WHERE $2 = 1",
        );
        if upsert.bind(sealed).bind(i64::from(replace_existing)).execute(&mut *transaction).await?.rows_affected() > 0 {
            Self::replace_operator(&mut transaction, digest).await?;
        }
        transaction.commit().await
    }

    async fn replace_operator(transaction: &mut Transaction, digest: &str) -> Result<()> {
        // This deletes every other operator's key, and any member's key that has the same digest.
        let delete = query("DELETE FROM api_keys WHERE (role = 'operator') <> (digest = $1)");
        delete.bind(digest).execute(&mut **transaction).await?;
        let key = KeyRecord { is_operator: true, ..KeyRecord::new(DEFAULT_ORG, "operator") };
        Self::insert_key(transaction, &key, digest).await
    }

    /// Inserts a key, unless a key with the same id or digest exists.
    async fn insert_key(transaction: &mut Transaction, key: &KeyRecord, digest: &str) -> Result<()> {
        let insert = query(
            "INSERT INTO api_keys (id, org, name, role, created_at, digest, functions) VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT DO NOTHING",
        );
        let role = if key.is_operator { "operator" } else { "member" };
        let insert = insert.bind(&key.id).bind(&key.org).bind(&key.name).bind(role);
        insert
            .bind(key.created_at)
            .bind(digest)
            .bind(to_json(&key.functions)?)
            .execute(&mut **transaction)
            .await
            .map(drop)
    }

    /// Adds a key. With `creates_org`, also creates the key's org, and fails if that org exists.
    pub async fn add_key(&self, key: &KeyRecord, digest: &str, creates_org: bool) -> Result<()> {
        let mut transaction = self.begin().await?;
        if creates_org {
            query("INSERT INTO orgs (name) VALUES ($1)").bind(&key.org).execute(&mut *transaction).await?;
        }
        Self::insert_key(&mut transaction, key, digest).await?;
        transaction.commit().await
    }

    pub async fn key(&self, digest: &str) -> Result<Option<KeyRecord>> {
        let select = query("SELECT * FROM api_keys WHERE digest = $1").bind(digest);
        select.fetch_optional(&self.pool).await?.as_ref().map(read_key).transpose()
    }

    /// Returns the digest and the record of the key with this id.
    pub async fn key_with_id(&self, id: &str) -> Result<Option<(String, KeyRecord)>> {
        let select = query("SELECT * FROM api_keys WHERE id = $1").bind(id);
        let Some(row) = select.fetch_optional(&self.pool).await? else { return Ok(None) };
        Ok(Some((row.try_get("digest")?, read_key(&row)?)))
    }

    /// Returns the digests and records of the newest keys of all orgs.
    pub async fn newest_keys(&self, limit: u32) -> Result<Vec<(String, KeyRecord)>> {
        let select = query("SELECT * FROM api_keys ORDER BY created_at DESC LIMIT $1").bind(i64::from(limit));
        let rows = select.fetch_all(&self.pool).await?;
        rows.iter().map(|row| Ok((row.try_get("digest")?, read_key(row)?))).collect()
    }

    /// Returns an org's keys, oldest first.
    pub async fn keys(&self, org: &str) -> Result<Vec<KeyRecord>> {
        let select = query("SELECT * FROM api_keys WHERE org = $1 ORDER BY created_at, id").bind(org);
        select.fetch_all(&self.pool).await?.iter().map(read_key).collect()
    }

    pub async fn remove_key(&self, id: &str) -> Result<()> {
        query("DELETE FROM api_keys WHERE id = $1").bind(id).execute(&self.writer).await.map(drop)
    }
}
