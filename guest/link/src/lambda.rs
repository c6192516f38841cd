//! Events for a program that speaks Lambda's Runtime API.

use serde::{Deserialize, Serialize};

/// Of an event, and of a result that is not streamed. Lambda allows 6 MiB; an event's body may be in base64 besides.
pub const MAX_PAYLOAD: usize = 16 << 20;

/// Begins the reason for a reset, where the program has said why it cannot take events. It then exits.
pub const RUNTIME_REPORTS: &str = "the runtime reports that ";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invocation {
    pub id: String,
    pub arn: String,
    pub timeout_millis: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The result follows.
    Whole,
    /// The result follows as it is made. If the handler then fails, the stream is reset with the cause.
    Streamed { content_type: String },
    /// With the error's type and message. The program goes on.
    Failed(String),
}
