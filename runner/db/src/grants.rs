//! The state of each OAuth grant: its newest tokens, and the refresh that is under way.
//!
//! A refresh is recorded before its request is sent. That keeps other hosts from refreshing at the same time, and shows
//! after a crash that the refresh token may have been used.

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, Row, query};

use super::{Db, Result, Transaction};

/// Identifies the grant that began with one value of one secret.
pub struct GrantId {
    org: String,
    secret: String,
    origin: String,
}

impl GrantId {
    /// Returns a query with the grant's key bound to `$1`, `$2` and `$3`.
    fn query(&self, sql: &'static str) -> Query<'static, Any, AnyArguments> {
        query(sql).bind(self.org.clone()).bind(self.secret.clone()).bind(self.origin.clone())
    }

    /// Returns the text to which the encrypted tokens are bound.
    fn context(&self) -> String {
        format!("grant {}", self.origin)
    }
}

/// A grant as it was read. One that has never been refreshed has the default values.
#[derive(Default)]
pub struct GrantRecord {
    pub revision: i64,
    /// What the last successful refresh has stored.
    pub tokens: Option<Vec<u8>>,
    /// Why the provider has refused the grant for good.
    pub refusal: Option<String>,
    /// The deadline of a refresh that has begun and not ended, in Unix milliseconds.
    pub refresh_deadline: Option<i64>,
}

/// How a refresh has ended.
#[derive(Clone, Copy)]
pub enum RefreshEnd<'a> {
    /// The provider has issued these tokens.
    Issued(&'a [u8]),
    /// The provider has refused the grant for good, with this reason.
    Refused(&'a str),
    /// The refresh token was not sent, or the provider has answered without using it.
    Unused,
    /// The provider may have used the refresh token.
    AnswerLost,
}

impl Db {
    /// `value` is the refresh token that the org has stored in the secret.
    pub async fn grant_id(&self, org: &str, secret: &str, value: &str) -> Result<GrantId> {
        let origin = self.data_key(org).await?.digest(value).to_hex().to_string();
        Ok(GrantId { org: org.into(), secret: secret.into(), origin })
    }

    pub async fn grant(&self, id: &GrantId) -> Result<GrantRecord> {
        let select = id.query("SELECT * FROM grants WHERE org = $1 AND secret = $2 AND origin = $3");
        let Some(row) = select.fetch_optional(&self.pool).await? else { return Ok(GrantRecord::default()) };
        let tokens = match row.try_get("tokens")? {
            Some(encrypted) => Some(self.decrypt(encrypted, &id.context(), u64::MAX).await?),
            None => None,
        };
        let is_refreshing = !row.try_get::<String, _>("attempt")?.is_empty();
        Ok(GrantRecord {
            revision: row.try_get("revision")?,
            tokens,
            refusal: Some(row.try_get::<String, _>("refusal")?).filter(|refusal| !refusal.is_empty()),
            refresh_deadline: is_refreshing.then_some(row.try_get("deadline")?),
        })
    }

    /// Records that a refresh begins, unless the grant has changed since it was read at `revision`. Returns whether it
    /// did. `attempt` is a new random id.
    pub async fn begin_refresh(&self, id: &GrantId, revision: i64, attempt: &str, deadline: i64) -> Result<bool> {
        let upsert = id.query(
            "INSERT INTO grants (org, secret, origin, revision, attempt, node, deadline) VALUES ($1, $2, $3, 1, $4, $5, $6)
             ON CONFLICT (org, secret, origin) DO UPDATE
             SET revision = grants.revision + 1, attempt = $4, node = $5, deadline = $6 WHERE grants.revision = $7",
        );
        let upsert = upsert.bind(attempt).bind(&self.node).bind(deadline).bind(revision);
        Ok(upsert.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Ends a refresh. Returns `false` if `attempt` is not the grant's current refresh.
    pub async fn end_refresh(&self, id: &GrantId, attempt: &str, end: RefreshEnd<'_>) -> Result<bool> {
        let (tokens, refusal, open_attempt) = match end {
            RefreshEnd::Issued(tokens) => (Some(self.data_key(&id.org).await?.encrypt(tokens, &id.context())?), "", ""),
            RefreshEnd::Refused(reason) => (None, reason, ""),
            RefreshEnd::Unused => (None, "", ""),
            // The attempt stays, and is overdue, as it would be after a crash.
            RefreshEnd::AnswerLost => (None, "", attempt),
        };
        let update = id.query(
            "UPDATE grants SET revision = revision + 1, tokens = COALESCE($5, tokens), refusal = $6, attempt = $7,
             deadline = 0 WHERE org = $1 AND secret = $2 AND origin = $3 AND attempt = $4",
        );
        let update = update.bind(attempt).bind(tokens).bind(refusal).bind(open_attempt);
        Ok(update.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Makes this node's unended refreshes overdue. Call this at startup, when nothing can end them any more.
    pub async fn expire_own_refreshes(&self) -> Result<()> {
        let update = query("UPDATE grants SET deadline = 0 WHERE node = $1 AND attempt <> ''");
        update.bind(&self.node).execute(&self.writer).await.map(drop)
    }

    /// Drops the grants of a secret's earlier values. If the value is the same as before, its grant keeps its tokens,
    /// and may be tried again after a refusal or a crash.
    pub(crate) async fn restart_grant(transaction: &mut Transaction, id: &GrantId, now: i64) -> Result<()> {
        id.query("DELETE FROM grants WHERE org = $1 AND secret = $2 AND origin <> $3")
            .execute(&mut **transaction)
            .await?;
        let update = id.query(
            "UPDATE grants SET revision = revision + 1, attempt = '', refusal = ''
             WHERE org = $1 AND secret = $2 AND origin = $3 AND (attempt = '' OR deadline < $4)",
        );
        update.bind(now).execute(&mut **transaction).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use hearth_model::DEFAULT_ORG;

    use super::*;
    use crate::SecretRecord;
    use crate::testing::on_both;

    /// Returns a grant whose one refresh has stored the tokens "rotated".
    async fn refreshed(db: &Db) -> GrantId {
        let id = db.grant_id(DEFAULT_ORG, "drive", "first").await.unwrap();
        assert!(db.begin_refresh(&id, 0, "a", 1).await.unwrap());
        assert!(db.end_refresh(&id, "a", RefreshEnd::Issued(b"rotated")).await.unwrap());
        id
    }

    async fn set_secret(db: &Db, value: &str) {
        let [org, name, hosts, sealed] = [DEFAULT_ORG, "drive", "[]", ""].map(String::from);
        let grant = db.grant_id(&org, &name, value).await.unwrap();
        db.set_secret(&SecretRecord { org, name, hosts, sealed, updated_at: 2 }, &grant).await.unwrap();
    }

    #[tokio::test]
    async fn of_two_hosts_that_have_read_a_grant_only_one_begins_to_refresh_it() {
        on_both(async |db, _| {
            let id = refreshed(db).await;
            let revision = db.grant(&id).await.unwrap().revision;
            assert!(db.begin_refresh(&id, revision, "b", 1).await.unwrap());
            assert!(!db.begin_refresh(&id, revision, "c", 1).await.unwrap());
        })
        .await;
    }

    #[tokio::test]
    async fn a_failed_refresh_keeps_the_tokens() {
        on_both(async |db, _| {
            let id = refreshed(db).await;
            db.begin_refresh(&id, db.grant(&id).await.unwrap().revision, "b", 1).await.unwrap();
            assert!(db.end_refresh(&id, "b", RefreshEnd::Unused).await.unwrap());
            assert_eq!(db.grant(&id).await.unwrap().tokens.unwrap(), b"rotated");
        })
        .await;
    }

    #[tokio::test]
    async fn setting_the_same_value_again_keeps_the_rotated_token() {
        on_both(async |db, _| {
            let id = refreshed(db).await;
            set_secret(db, "first").await;
            assert_eq!(db.grant(&id).await.unwrap().tokens.unwrap(), b"rotated");
        })
        .await;
    }

    #[tokio::test]
    async fn a_new_value_drops_the_old_grants_tokens() {
        on_both(async |db, _| {
            let id = refreshed(db).await;
            set_secret(db, "second").await;
            assert_eq!(db.grant(&id).await.unwrap().tokens, None);
        })
        .await;
    }

    #[tokio::test]
    async fn removing_the_secret_drops_its_tokens() {
        on_both(async |db, _| {
            let id = refreshed(db).await;
            db.remove_secret(DEFAULT_ORG, "drive").await.unwrap();
            assert_eq!(db.grant(&id).await.unwrap().tokens, None);
        })
        .await;
    }
}
