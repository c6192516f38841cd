//! Queries on the encrypted deltas of kept sandboxes: the changes to their files that no snapshot holds yet.
//!
//! A sandbox's deltas are numbered in order. Its record says up to which number its snapshot holds them.

use std::ops::RangeInclusive;

use hearth_store::Encrypted;
use sqlx::{query, query_as, query_scalar};

use super::{Db, Result};

macro_rules! insert_delta {
    ($lock:literal) => {
        concat!(
            "INSERT INTO deltas (sandbox, number, content)
             SELECT id, $1, $2 FROM sandboxes WHERE id = $3 AND owner = $4 AND epoch = $5 AND state <> 'suspended' ",
            $lock,
            " ON CONFLICT (sandbox, number) DO UPDATE SET content = excluded.content"
        )
    };
}

/// Returns the text to which an encrypted delta is bound.
fn context(sandbox: &str, number: i64) -> String {
    format!("{sandbox}/delta-{number}")
}

impl Db {
    /// Commits a delta. Fails unless this node owns the sandbox, and the sandbox is still live in `epoch`. It is safe
    /// to repeat this after a failure.
    pub async fn add_delta(&self, org: &str, sandbox: &str, epoch: i64, number: i64, content: &[u8]) -> Result<()> {
        let content = self.data_key(org).await?.encrypt(content, &context(sandbox, number))?;
        // The lock makes a host that takes the sandbox over wait for this row, or else makes this statement fail.
        let insert = query(if self.is_shared { insert_delta!("FOR SHARE") } else { insert_delta!("") });
        let insert = insert.bind(number).bind(content).bind(sandbox).bind(&self.node).bind(epoch);
        let inserted = insert.execute(&self.writer).await?.rows_affected();
        if inserted == 0 { Err(sqlx::Error::RowNotFound) } else { Ok(()) }
    }

    /// Returns the number of the sandbox's last committed delta, whether a row or its snapshot holds that.
    pub async fn last_delta(&self, sandbox: &str) -> Result<i64> {
        let select = query_scalar(
            "SELECT COALESCE((SELECT MAX(number) FROM deltas WHERE sandbox = id AND number > saved_delta), saved_delta)
             FROM sandboxes WHERE id = $1",
        );
        select.bind(sandbox).fetch_one(&self.pool).await
    }

    /// Removes the deltas that the whole delta `number` has replaced.
    pub async fn remove_deltas_before(&self, sandbox: &str, number: i64) -> Result<()> {
        let delete = query("DELETE FROM deltas WHERE sandbox = $1 AND number < $2");
        delete.bind(sandbox).bind(number).execute(&self.writer).await.map(drop)
    }

    /// Removes any delta after `number`. A commit that had failed for its writer may have added one late.
    pub async fn remove_deltas_after(&self, sandbox: &str, number: i64) -> Result<()> {
        let delete = query("DELETE FROM deltas WHERE sandbox = $1 AND number > $2");
        delete.bind(sandbox).bind(number).execute(&self.writer).await.map(drop)
    }

    /// Returns the contents of the sandbox's deltas in this range, in order.
    pub async fn deltas(&self, sandbox: &str, numbers: RangeInclusive<i64>) -> Result<Vec<Vec<u8>>> {
        let select = query_as(
            "SELECT number, content FROM deltas WHERE sandbox = $1 AND number BETWEEN $2 AND $3 ORDER BY number",
        );
        let rows = select.bind(sandbox).bind(numbers.start()).bind(numbers.end()).fetch_all(&self.pool).await?;
        let mut contents = Vec::new();
        for (number, content) in rows {
            contents.push(match Encrypted::parse(content) {
                Ok(encrypted) => self.decrypt_parsed(encrypted, &context(sandbox, number), u64::MAX).await?,
                Err(clear) => clear,
            });
        }
        Ok(contents)
    }
}
