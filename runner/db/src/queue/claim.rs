//! Attempts. A host holds each by a lease. Once that has ended, any host may begin the next, and the old one's outcome
//! no longer counts.

use sqlx::{AssertSqlSafe, Row, query};

use super::{NEVER, Queue, about, batches, repeated};
use crate::{Message, Result, Trigger};

const LEASE_MILLIS: i64 = 30_000;

/// Sessions take no room in the pool, so neither kind waits for the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Pool,
    Sessions,
}

#[derive(Debug, Clone)]
pub struct Claim {
    pub id: String,
    pub trigger: Trigger,
    pub session: String,
    /// From 1.
    pub attempt: i64,
    /// Before this attempt.
    pub failures: i64,
    pub bytes: i64,
}

impl Claim {
    pub fn lane(&self) -> Lane {
        if self.session.is_empty() { Lane::Pool } else { Lane::Sessions }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Succeeded,
    Failed,
    RetryAt(i64),
    /// It got no sandbox, so this was no attempt.
    PutBackUntil(i64),
}

pub struct Outcome {
    pub claim: Claim,
    pub verdict: Verdict,
    pub error: String,
    pub response: Option<Message>,
}

impl Queue {
    /// Unfinished invocations that this host may run: a session's are for its owner, while that has its lease.
    fn within_reach(&self, lane: Lane) -> &'static str {
        match lane {
            Lane::Sessions if self.is_shared => {
                "invocations i WHERE org = $1 AND function_name = $2 AND in_session = $3 AND ended_at = 0 AND NOT EXISTS
                     (SELECT 1 FROM sandboxes s JOIN nodes n ON n.id = s.owner WHERE s.org = $1 AND s.function_name = $2
                      AND s.session = i.session AND n.id <> $4 AND n.lease_until >= clock_millis())"
            }
            _ => "invocations WHERE org = $1 AND function_name = $2 AND in_session = $3 AND ended_at = 0 AND $4 <> ''",
        }
    }

    /// Begins an attempt of up to `count` that are due.
    pub async fn claim(&mut self, lane: Lane, count: usize) -> Result<Vec<Claim>> {
        let update = AssertSqlSafe(format!(
            "UPDATE invocations SET state = 'running', attempts = attempts + 1, owner = $4, due_at = $7
             WHERE id IN (SELECT id FROM {} AND due_at <= $5 ORDER BY due_at, arrival LIMIT $6)
             RETURNING id, trigger_kind, session, attempts, failures, bytes, arrival",
            self.within_reach(lane)
        ));
        let update = about(&self.function, update).bind(lane as i64).bind(&self.node).bind(self.now);
        let update = update.bind(count as i64).bind(self.now + LEASE_MILLIS);
        let mut rows = update.fetch_all(&mut *self.transaction).await?;
        rows.sort_by_key(|row| row.try_get::<i64, _>(6).ok());
        let claim = |row: &sqlx::any::AnyRow| {
            Ok(Claim {
                id: row.try_get(0)?,
                trigger: Trigger::of(row.try_get(1)?)?,
                session: row.try_get(2)?,
                attempt: row.try_get(3)?,
                failures: row.try_get(4)?,
                bytes: row.try_get(5)?,
            })
        };
        rows.iter().map(claim).collect()
    }

    pub async fn next_due(&mut self, lane: Lane) -> Result<i64> {
        let select = AssertSqlSafe(format!("SELECT due_at FROM {} ORDER BY due_at LIMIT 1", self.within_reach(lane)));
        let select = about(&self.function, select).bind(lane as i64).bind(&self.node);
        let row = select.fetch_optional(&mut *self.transaction).await?;
        row.map_or(Ok(NEVER), |row| row.try_get(0))
    }

    pub async fn renew(&mut self, claim: &Claim) -> Result<()> {
        let update = query(
            "UPDATE invocations SET due_at = $1 WHERE id = $2 AND state = 'running' AND owner = $3 AND attempts = $4",
        );
        let update = update.bind(self.now + LEASE_MILLIS).bind(&claim.id).bind(&self.node).bind(claim.attempt);
        update.execute(&mut *self.transaction).await.map(drop)
    }

    /// For a host that has just started. The attempts that it had begun are not counted as failures.
    pub async fn release_own(&mut self) -> Result<()> {
        let update = "UPDATE invocations SET state = 'queued', due_at = created_at, error = 'the server stopped'
                      WHERE org = $1 AND function_name = $2 AND state = 'running' AND owner = $3";
        about(&self.function, update).bind(&self.node).execute(&mut *self.transaction).await.map(drop)
    }

    pub async fn settle(&mut self, outcomes: &[Outcome]) -> Result<()> {
        let mut responses = Vec::new();
        let mut done = Vec::new();
        for Outcome { claim, verdict, error, response } in outcomes {
            let (state, attempts, failures, due_at, ended_at) = match *verdict {
                Verdict::Succeeded => ("succeeded", claim.attempt, claim.failures, NEVER, self.now),
                Verdict::Failed => ("failed", claim.attempt, claim.failures + 1, NEVER, self.now),
                Verdict::RetryAt(time) => ("queued", claim.attempt, claim.failures + 1, time, 0),
                Verdict::PutBackUntil(time) => ("queued", claim.attempt - 1, claim.failures, time, 0),
            };
            let update = query(
                "UPDATE invocations SET state = $1, attempts = $2, failures = $3, due_at = $4, ended_at = $5, error = $6
                 WHERE id = $7 AND state = 'running' AND owner = $8 AND attempts = $9",
            );
            let update = update.bind(state).bind(attempts).bind(failures).bind(due_at).bind(ended_at);
            // PostgreSQL takes no NUL.
            let update = update.bind(error.replace('\0', "")).bind(&claim.id).bind(&self.node).bind(claim.attempt);
            if update.execute(&mut *self.transaction).await?.rows_affected() == 0 {
                continue;
            }
            responses.extend(response.as_ref().map(|response| (&*claim.id, response)));
            match verdict {
                Verdict::Succeeded => {
                    self.tally.bytes -= claim.bytes;
                    done.push(&*claim.id);
                }
                Verdict::Failed => self.tally.failed += 1,
                Verdict::RetryAt(_) | Verdict::PutBackUntil(_) => continue,
            }
            self.tally.unfinished -= 1;
            self.advance(&claim.session).await?;
        }
        for batch in batches(&done) {
            let delete = ["DELETE FROM messages WHERE kind = 'request' AND invocation IN (", "?", ")"];
            let delete = batch.iter().fold(query(repeated(delete, 0, batch.len())), |delete, id| delete.bind(*id));
            delete.execute(&mut *self.transaction).await?;
        }
        self.put_messages("response", &responses).await
    }
}
