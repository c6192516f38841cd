//! What the server records about its work: functions' logs, Prometheus metrics, and traces.

mod function;
pub mod logs;
pub mod metrics;
pub mod sample;
pub mod traces;

pub use self::function::{EGRESS_LOG_FOLDER, FunctionTelemetry};
