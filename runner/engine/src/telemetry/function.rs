//! One function's logs and metrics, which all of its versions share.

use std::path::Path;
use std::sync::Arc;

use hearth_model::FunctionKey;

use super::logs::Log;
use super::metrics::FunctionMetrics;
use crate::allowance::Allowance;

/// The subfolder for the gateway's decisions. It cannot clash with a function, as no function's name begins with `_`.
pub const EGRESS_LOG_FOLDER: &str = "_egress";

const WARNINGS_AT_ONCE: u64 = 100;
const WARNINGS_PER_SECOND: u64 = 1;

pub struct FunctionTelemetry {
    /// What the function's programs print, and Hearth's notes to the function's owner.
    pub log: Arc<Log>,
    /// What the gateway decided about the function's outgoing connections and requests.
    pub egress_log: Arc<Log>,
    pub metrics: FunctionMetrics,
    warnings: Allowance,
}

impl FunctionTelemetry {
    /// Opens the function's logs, which lie beneath `logs_folder`.
    pub fn open(logs_folder: &Path, function: &FunctionKey) -> prometheus::Result<Self> {
        let metrics = FunctionMetrics::new(function)?;
        let folder = logs_folder.join(&function.org).join(&function.name);
        Ok(Self {
            egress_log: Arc::new(Log::open(folder.join(EGRESS_LOG_FOLDER))),
            log: Arc::new(Log::open(folder)),
            metrics,
            warnings: Allowance::new(WARNINGS_AT_ONCE, WARNINGS_PER_SECOND),
        })
    }

    pub fn remove_logs(&self) {
        self.egress_log.remove();
        self.log.remove();
    }

    /// Returns whether one more warning about this function may be logged. A function that fails at every request must
    /// not flood the server's log; its metrics still count every failure.
    pub fn may_warn(&self) -> bool {
        self.warnings.try_spend(1)
    }
}
