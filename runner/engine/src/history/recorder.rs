//! Writes this host's samples to the history, and removes the steps that are too old.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::Db;
use hearth_model::{FunctionKey, clock};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{COARSE, FINE, Resolution};
use crate::functions::Functions;
use crate::telemetry::sample::{PoolSize, Sample};

/// A database that does not answer may hold up neither the next step nor the server's stop.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// A timer may end a moment before the wall clock reaches the end of its step.
const TIMER_ERROR_MILLIS: i64 = 1000;

type Samples = HashMap<FunctionKey, Sample>;

pub struct Recorder {
    db: Db,
    functions: Arc<Functions>,
    /// The sum of the fine steps within the current coarse step.
    coarse_samples: Samples,
}

impl Recorder {
    pub fn new(db: Db, functions: Arc<Functions>) -> Self {
        Self { db, functions, coarse_samples: Samples::new() }
    }

    /// Records each step as it ends. Once `closing` is cancelled, this records the unfinished steps, and returns.
    pub async fn run(mut self, closing: CancellationToken) {
        let mut ends = StepEnds::at(clock::now());
        loop {
            let wait = Duration::from_millis((ends.fine - clock::now()).clamp(0, FINE.step).unsigned_abs());
            let is_closing = closing.run_until_cancelled(sleep(wait)).await.is_none();
            let next_ends = StepEnds::at(clock::now() + TIMER_ERROR_MILLIS);

            let samples = self.take_samples();
            let coarse_has_ended = is_closing || next_ends.coarse != ends.coarse;
            let mut coarse_samples = coarse_has_ended.then(|| std::mem::take(&mut self.coarse_samples));
            if is_closing {
                // The next server may record the same step, and a reader would take the two pools for two hosts'.
                coarse_samples.iter_mut().flatten().for_each(|(_, sample)| sample.pool = PoolSize::default());
            }
            // A step that cannot be written becomes a gap. Other parts of the server report the database's outage.
            let _ = timeout(WRITE_TIMEOUT, self.record(ends, &samples, coarse_samples.as_ref())).await;
            if is_closing {
                return;
            }
            ends = next_ends;
        }
    }

    async fn record(&self, ends: StepEnds, fine: &Samples, coarse: Option<&Samples>) -> hearth_db::Result<()> {
        self.write(FINE, ends.fine, fine).await?;
        let Some(coarse) = coarse else { return Ok(()) };
        self.write(COARSE, ends.coarse, coarse).await?;
        self.prune().await
    }

    /// Takes the sample of each function that has had traffic or has a pool, and adds it to the coarse step.
    fn take_samples(&mut self) -> Samples {
        let mut samples = Samples::new();
        for function in self.functions.all() {
            let counts = function.pool.counts();
            let pool = PoolSize { warm: counts.warm, busy: counts.busy, live: counts.live, queued: counts.queued };
            let sample = Sample { pool, ..function.telemetry.metrics.take_sample() };
            if sample != Sample::default() {
                self.coarse_samples.entry(function.key.clone()).or_default().add_other_step(&sample);
                samples.insert(function.key.clone(), sample);
            }
        }
        self.coarse_samples.retain(|key, _| self.functions.get(key).is_ok());
        samples
    }

    async fn write(&self, resolution: Resolution, ends_at: i64, samples: &Samples) -> hearth_db::Result<()> {
        let to_row = |(key, sample): (&FunctionKey, &Sample)| (key.clone(), serde_json::json!(sample).to_string());
        let rows: Vec<_> = samples.iter().map(to_row).collect();
        self.db.add_history(resolution.step, ends_at, &rows).await
    }

    async fn prune(&self) -> hearth_db::Result<()> {
        for Resolution { step, kept_for } in [FINE, COARSE] {
            // A range ends with the last complete step, so it begins a little more than `kept_for` ago.
            self.db.prune_history(step, clock::now() - kept_for - 2 * step).await?;
        }
        Ok(())
    }
}

/// When the current step of each resolution ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct StepEnds {
    fine: i64,
    coarse: i64,
}

impl StepEnds {
    fn at(time: i64) -> Self {
        let end_of = |resolution: Resolution| (time / resolution.step + 1) * resolution.step;
        Self { fine: end_of(FINE), coarse: end_of(COARSE) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_one_step_belongs_to_the_next() {
        assert_eq!(StepEnds::at(59_999), StepEnds { fine: 60_000, coarse: 60_000 });
        assert_eq!(StepEnds::at(60_000), StepEnds { fine: 70_000, coarse: 120_000 });
    }
}
