//! Defines the messages with which the host invokes a program that uses AWS Lambda's Runtime API.

use serde::{Deserialize, Serialize};

/// The most bytes in an event, or in a result that is not streamed. Lambda allows 6 MiB, but an event's body may grow
/// further when it is encoded in base64.
pub const MAX_PAYLOAD: usize = 16 << 20;

/// The context that the program gets with an event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invocation {
    pub id: String,
    pub arn: String,
    pub timeout_millis: u64,
    /// The JSON that a caller of Lambda's Invoke API has sent about itself, as one line of ASCII.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_context: Option<String>,
}

/// The guest's reply to an invocation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The whole result follows on the stream.
    Whole,
    /// The result follows as it is made. If the handler then fails, the stream is reset with the cause. `content_type`
    /// is empty if the handler gave none.
    Streamed { content_type: String },
    /// The handler failed with this error type and message, and the program keeps running. The whole error follows on
    /// the stream, as a JSON object. An older guest sends nothing there, but a pool never has one.
    Failed(String),
}
