//! The history of each function's traffic. Every host adds rows of its own, so the history outlives the host.

use std::collections::HashMap;

use hearth_model::FunctionKey;
use sqlx::{query, query_as, query_scalar};

use super::{Db, Result, Transaction};

/// What one host counted for one function during one step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HistoryRow {
    pub ends_at: i64,
    /// The counts, as JSON.
    pub sample: String,
}

/// A run of equal steps of time. All values are in milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Steps {
    pub length: i64,
    /// When the first step begins.
    pub begin: i64,
    /// When the last step ends.
    pub end: i64,
}

impl Db {
    /// Records that this host ran during the step that ends at `ends_at`, and each function's sample of that step.
    pub async fn add_history(&self, step: i64, ends_at: i64, samples: &[(FunctionKey, String)]) -> Result<()> {
        let host_was_running = (FunctionKey { org: String::new(), name: String::new() }, String::new());
        let mut transaction = self.begin().await?;
        for (function, sample) in samples.iter().chain([&host_was_running]) {
            let insert =
                query("INSERT INTO history (org, function_name, step, ends_at, sample) VALUES ($1, $2, $3, $4, $5)");
            let insert = insert.bind(&function.org).bind(&function.name).bind(step).bind(ends_at).bind(sample);
            insert.execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    /// Returns all hosts' rows for one function.
    pub async fn history(&self, function: &FunctionKey, steps: Steps) -> Result<Vec<HistoryRow>> {
        let select = query_as::<_, (i64, String)>(
            "SELECT ends_at, sample FROM history
             WHERE org = $1 AND function_name = $2 AND step = $3 AND ends_at > $4 AND ends_at <= $5",
        );
        let select = select.bind(&function.org).bind(&function.name);
        let rows = select.bind(steps.length).bind(steps.begin).bind(steps.end).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(|(ends_at, sample)| HistoryRow { ends_at, sample }).collect())
    }

    /// Returns all hosts' rows for all of an org's functions, by the function's name.
    pub async fn history_of_org(&self, org: &str, steps: Steps) -> Result<HashMap<String, Vec<HistoryRow>>> {
        let select = query_as::<_, (String, i64, String)>(
            "SELECT function_name, ends_at, sample FROM history
             WHERE org = $1 AND step = $2 AND ends_at > $3 AND ends_at <= $4",
        );
        let select = select.bind(org).bind(steps.length).bind(steps.begin).bind(steps.end);
        let mut by_function: HashMap<_, Vec<_>> = HashMap::new();
        for (function, ends_at, sample) in select.fetch_all(&self.pool).await? {
            by_function.entry(function).or_default().push(HistoryRow { ends_at, sample });
        }
        Ok(by_function)
    }

    /// Returns the ends of the steps during which any host ran.
    pub async fn steps_with_a_host(&self, steps: Steps) -> Result<Vec<i64>> {
        let select = query_scalar(
            "SELECT DISTINCT ends_at FROM history
             WHERE org = '' AND function_name = '' AND step = $1 AND ends_at > $2 AND ends_at <= $3",
        );
        select.bind(steps.length).bind(steps.begin).bind(steps.end).fetch_all(&self.pool).await
    }

    /// Removes the steps of this length that ended before `oldest_kept`.
    pub async fn prune_history(&self, step: i64, oldest_kept: i64) -> Result<()> {
        let delete = query("DELETE FROM history WHERE step = $1 AND ends_at < $2");
        delete.bind(step).bind(oldest_kept).execute(&self.writer).await.map(drop)
    }

    pub(crate) async fn remove_history_of(transaction: &mut Transaction, function: &FunctionKey) -> Result<()> {
        let delete = query("DELETE FROM history WHERE org = $1 AND function_name = $2");
        delete.bind(&function.org).bind(&function.name).execute(&mut **transaction).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_both;

    const STEPS: Steps = Steps { length: 10, begin: 0, end: 100 };

    fn app(org: &str) -> FunctionKey {
        FunctionKey { org: org.into(), name: "app".into() }
    }

    #[tokio::test]
    async fn a_functions_history_has_nothing_of_another_org() {
        on_both(async |db, _| {
            db.add_history(10, 20, &[(app("a"), "mine".into()), (app("b"), "theirs".into())]).await.unwrap();
            let rows = db.history(&app("a"), STEPS).await.unwrap();
            assert_eq!(rows, [HistoryRow { ends_at: 20, sample: "mine".into() }]);
        })
        .await;
    }

    #[tokio::test]
    async fn pruning_removes_only_old_steps_of_one_length() {
        on_both(async |db, _| {
            for (step, ends_at) in [(10, 20), (10, 60), (20, 20)] {
                db.add_history(step, ends_at, &[]).await.unwrap();
            }
            db.prune_history(10, 50).await.unwrap();
            assert_eq!(db.steps_with_a_host(STEPS).await.unwrap(), [60]);
            assert_eq!(db.steps_with_a_host(Steps { length: 20, ..STEPS }).await.unwrap(), [20]);
        })
        .await;
    }
}
