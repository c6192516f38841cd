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
        let mut fine_end = end_of_step(FINE, clock::now());
        loop {
            let wait = Duration::from_millis((fine_end - clock::now()).clamp(0, FINE.step).unsigned_abs());
            let is_closing = closing.run_until_cancelled(sleep(wait)).await.is_none();
            // The timer may end a moment before the wall clock reaches the step's end.
            let next_end = end_of_step(FINE, clock::now() + FINE.step / 10);
            let coarse_end = end_of_step(COARSE, fine_end - 1);

            let samples = self.take_samples();
            let ended_coarse = (is_closing || next_end > coarse_end).then(|| std::mem::take(&mut self.coarse_samples));
            let write = async {
                self.write(FINE, fine_end, &samples).await?;
                let Some(samples) = &ended_coarse else { return Ok(()) };
                self.write(COARSE, coarse_end, samples).await?;
                self.prune().await
            };
            // A step that cannot be written becomes a gap. Other parts of the server report the database's outage.
            let _ = timeout(WRITE_TIMEOUT, write).await;
            if is_closing {
                return;
            }
            fine_end = next_end;
        }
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

/// Returns the end of the step that `time` is in.
fn end_of_step(resolution: Resolution, time: i64) -> i64 {
    (time / resolution.step + 1) * resolution.step
}
