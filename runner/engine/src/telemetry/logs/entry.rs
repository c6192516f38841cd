//! A log's entries, which have the same JSON on the disk and in the API.

use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_gateway::Decision;
use serde::{Deserialize, Serialize};

/// What an entry has in place of a sandbox's id if it is about no particular sandbox.
pub const NO_SANDBOX: &str = "-";
/// The version number that an entry has if its sandbox belongs to no function.
pub const NO_VERSION: i64 = 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
    /// What Hearth itself has to say about a sandbox.
    Hearth,
    Egress,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "LogEntry")]
pub struct Entry {
    pub time: String,
    // This is 0 for an entry that belongs to no version. A doc comment would become part of the API's description.
    pub version: i64,
    pub sandbox: String,
    pub stream: Stream,
    /// The line, with its line end if it had one.
    pub text: String,
    /// The line's exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress: Option<Decision>,
}

impl Entry {
    /// Returns an entry with the current time and no text.
    pub(super) fn new(version: i64, sandbox: &str, stream: Stream) -> Self {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Self { time, version, sandbox: sandbox.into(), stream, text: String::new(), base64: None, egress: None }
    }

    /// Appends the entry to `json`, as one line.
    pub(super) fn append_to(&self, json: &mut Vec<u8>) {
        let _ = serde_json::to_writer(&mut *json, self);
        json.push(b'\n');
    }
}

/// Which part of a log to read. A cursor is the offset of an entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    Newest,
    /// The oldest entries from this cursor on.
    After(u64),
    /// The newest entries before this cursor.
    Before(u64),
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "LogPage")]
pub struct Page {
    pub items: Vec<Entry>,
    /// The cursor to pass as `after`, to get the entries that follow these, now or later.
    pub next: String,
    /// The cursor to pass as `before`, to get the entries that precede these. It is null if there are none.
    #[serde(default)]
    pub previous: Option<String>,
    /// In a cluster, the ids of the running hosts. Each has a log of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

/// Returns the JSON lines for a batch of output.
pub(super) fn encode(version: i64, sandbox: &str, stream: Stream, lines: &[&[u8]]) -> Vec<u8> {
    let mut entry = Entry::new(version, sandbox, stream);
    let mut json = Vec::new();
    for line in lines {
        entry.text = String::from_utf8_lossy(line).into();
        entry.base64 = str::from_utf8(line).is_err().then(|| BASE64_STANDARD.encode(line));
        entry.append_to(&mut json);
    }
    json
}
