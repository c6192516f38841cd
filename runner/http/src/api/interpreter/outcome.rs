//! Collects the events of code for a caller who wants one answer at the end.

use std::time::Duration;

use hearth_engine::error::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::execution::{Execution, timeout_event};
use crate::body_memory::Reservation;

/// How many bytes of events are kept. The error, which comes last, is kept even beyond this.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// What code has printed and returned.
#[derive(Default, Serialize, JsonSchema)]
pub struct CodeOutcome {
    stdout: String,
    stderr: String,
    /// Each value that the code has displayed or ended with, in all of its forms, such as `text` and `png`.
    #[schemars(with = "Vec<Map<String, Value>>")]
    results: Vec<Box<RawValue>>,
    error: Option<CodeError>,
    /// How many pieces of code the context has run, with this one.
    execution_count: Option<u64>,
    timed_out: bool,
    /// Whether output or results were left out for their size.
    truncated: bool,
    #[serde(skip)]
    kept_bytes: usize,
}

/// The exception that has ended the code.
#[derive(Deserialize, Serialize, JsonSchema)]
struct CodeError {
    name: String,
    value: String,
    traceback: String,
}

/// The fields of all events but results and errors.
#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    execution_count: Option<u64>,
}

impl CodeOutcome {
    /// Waits up to `time_limit` for the code to end. `reservation` covers the memory that its output takes.
    pub async fn collect(mut execution: Execution, time_limit: Duration, reservation: &Reservation) -> Result<Self> {
        let mut outcome = Self::default();
        match timeout(time_limit, outcome.read_all(&mut execution, reservation)).await {
            Ok(read) => read?,
            Err(_) => {
                outcome.timed_out = true;
                outcome.error = serde_json::from_value(timeout_event(time_limit)).ok();
            }
        }
        execution.finish().await?;
        Ok(outcome)
    }

    async fn read_all(&mut self, execution: &mut Execution, reservation: &Reservation) -> Result<()> {
        // A line that is too long loses its start, and then does not parse.
        let mut line = Vec::new();
        loop {
            let piece = match execution.next_piece().await {
                Ok(Some(piece)) => piece,
                Ok(None) => return Ok(()),
                Err(_) => return Err(execution.explain_failure().await),
            };
            for part in piece.split_inclusive(|&byte| byte == b'\n') {
                if line.len() < MAX_KEPT_BYTES && reservation.resize(self.kept_bytes + line.len()).is_ok() {
                    line.extend_from_slice(part);
                } else {
                    line.clear();
                }
                if part.ends_with(b"\n") {
                    self.truncated |= self.add(&std::mem::take(&mut line)).is_none();
                }
            }
        }
    }

    /// Returns `None` if the event is left out.
    fn add(&mut self, line: &[u8]) -> Option<()> {
        let event: Event = serde_json::from_slice(line).ok()?;
        if event.kind == "error" {
            self.error = Some(serde_json::from_slice(line).ok()?);
            return Some(());
        }
        if self.truncated || self.kept_bytes + line.len() > MAX_KEPT_BYTES {
            return None;
        }
        self.kept_bytes += line.len();
        match event.kind.as_str() {
            "stdout" => self.stdout += &event.text?,
            "stderr" => self.stderr += &event.text?,
            "result" => self.results.push(serde_json::from_slice(line).ok()?),
            "number_of_executions" => self.execution_count = event.execution_count,
            _ => {}
        }
        Some(())
    }
}
