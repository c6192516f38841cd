//! A day of each function's traffic, which the dashboard plots.
//!
//! Time is divided into steps. At the end of each, every host's `recorder` writes what it has counted to the database.
//! This file reads those rows back, and adds the hosts up.

mod recorder;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hearth_db::{Db, HistoryRow, Steps};
use hearth_fair::{FairSemaphore, Share};
use hearth_model::{FunctionKey, clock};

pub(crate) use self::recorder::Recorder;
use crate::error::{Code, Result};
use crate::telemetry::sample::Sample;

/// A length of step, and how long steps of that length are kept. Both are in milliseconds.
#[derive(Clone, Copy)]
struct Resolution {
    step: i64,
    kept_for: i64,
}

const FINE: Resolution = Resolution { step: 10_000, kept_for: 3_600_000 };
const COARSE: Resolution = Resolution { step: 60_000, kept_for: 24 * 3_600_000 };
/// A step is read only this long after its end, so that every host has had time to write it.
const SETTLE_MILLIS: i64 = 2000;
/// A read holds all of its rows in memory.
const MAX_READS: usize = 4;

/// One function's traffic over a range of time, summed over all hosts.
pub struct Series {
    pub step: Duration,
    /// Each step's sample, by the step's end. A step during which no host ran has `None`.
    pub samples: BTreeMap<i64, Option<Sample>>,
}

impl Series {
    fn from_rows(steps: Steps, steps_with_a_host: &[i64], rows: &[HistoryRow]) -> Self {
        let ends = (steps.begin + steps.length..=steps.end).step_by(steps.length as usize);
        let mut samples: BTreeMap<_, _> = ends.map(|end| (end, None)).collect();
        for &end in steps_with_a_host {
            samples.insert(end, Some(Sample::default()));
        }
        for row in rows {
            if let Some(Some(sum)) = samples.get_mut(&row.ends_at)
                && let Ok(sample) = serde_json::from_str(&row.sample)
            {
                sum.add_other_host(&sample);
            }
        }
        Self { step: Duration::from_millis(steps.length.unsigned_abs()), samples }
    }

    /// Returns the sum of all steps, with the pool as it was in the last step.
    pub fn total(&self) -> Sample {
        let mut total = Sample::default();
        for sample in self.samples.values().flatten() {
            total.add_other_step(sample);
            total.pool = sample.pool;
        }
        total
    }
}

/// Reads the history of all orgs' functions.
pub struct History {
    db: Db,
    reads: FairSemaphore,
}

impl History {
    pub(crate) fn new(db: Db) -> Self {
        Self { db, reads: FairSemaphore::new(MAX_READS, Share::Half) }
    }

    /// Returns the function's traffic during the last `range`.
    pub async fn series(&self, function: &FunctionKey, range: Duration) -> Result<Series> {
        let steps = steps_of(range, clock::now())?;
        let permit = self.reads.acquire(&function.org).await;
        let steps_with_a_host = self.db.steps_with_a_host(steps).await?;
        let rows = self.db.history(function, steps).await?;
        let add_up = move || {
            // The thread keeps the permit, because it goes on even if the caller leaves.
            let _permit = permit;
            Series::from_rows(steps, &steps_with_a_host, &rows)
        };
        Ok(crate::blocking(add_up).await)
    }

    /// Returns the [`Series::total`] of the last `range`, for each of the org's functions that has a history then.
    pub async fn totals(&self, org: &str, range: Duration) -> Result<HashMap<String, Sample>> {
        let steps = steps_of(range, clock::now())?;
        let permit = self.reads.acquire(org).await;
        let steps_with_a_host = self.db.steps_with_a_host(steps).await?;
        let by_function = self.db.history_of_org(org, steps).await?;
        let add_up = move || {
            let _permit = permit;
            let total_of = |rows: Vec<_>| Series::from_rows(steps, &steps_with_a_host, &rows).total();
            by_function.into_iter().map(|(function, rows)| (function, total_of(rows))).collect()
        };
        Ok(crate::blocking(add_up).await)
    }
}

/// Returns the newest complete steps that cover `range`, at the finest resolution that is kept for so long.
fn steps_of(range: Duration, now: i64) -> Result<Steps> {
    let range = i64::try_from(range.as_millis()).unwrap_or(i64::MAX);
    let resolution =
        [FINE, COARSE].into_iter().find(|resolution| (resolution.step..=resolution.kept_for).contains(&range));
    let Resolution { step, .. } = resolution.ok_or_else(|| Code::Invalid.because("`range` is from 10s to 24h"))?;
    let end = (now - SETTLE_MILLIS) / step * step;
    Ok(Steps { length: step, begin: end - range / step * step, end })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: Steps = Steps { length: 10, begin: 0, end: 30 };

    fn row(ends_at: i64, errors: u64) -> HistoryRow {
        HistoryRow { ends_at, sample: format!(r#"{{"errors": {errors}}}"#) }
    }

    fn errors(series: &Series) -> Vec<Option<u64>> {
        series.samples.values().map(|sample| sample.as_ref().map(|sample| sample.errors)).collect()
    }

    #[test]
    fn an_outage_differs_from_a_step_without_traffic() {
        assert_eq!(errors(&Series::from_rows(STEPS, &[10, 30], &[row(10, 1)])), [Some(1), None, Some(0)]);
    }

    #[test]
    fn the_rows_of_one_step_are_added_up() {
        assert_eq!(errors(&Series::from_rows(STEPS, &[20], &[row(20, 1), row(20, 2)])), [None, Some(3), None]);
    }

    #[test]
    fn a_range_beyond_an_hour_has_steps_of_a_minute() {
        let step_of = |minutes| steps_of(Duration::from_mins(minutes), 0).unwrap().length;
        assert_eq!([step_of(60), step_of(61)], [10_000, 60_000]);
    }

    #[test]
    fn a_range_beyond_a_day_is_refused() {
        assert!(steps_of(Duration::from_hours(25), 0).is_err());
    }
}
