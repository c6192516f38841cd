//! Reads the stream of a command or of code, which has one JSON object on each line. A guest chooses these bytes.

use reqwest::Response;
use serde::Deserialize;

use crate::api::{MemoryBudget, ToolError, ToolResult};

/// The bound on one line, which may hold a picture.
const MAX_LINE_BYTES: usize = 16 << 20;

/// The fields that tools use. All others are skipped, so an event takes no more memory than its line.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: String,
    pub text: Option<String>,

    // These describe a command.
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub exit_code: Option<i64>,
    pub timed_out: bool,
    pub out_of_memory: bool,

    // These describe a result of code.
    pub markdown: Option<String>,
    pub latex: Option<String>,
    pub png: Option<String>,
    pub jpeg: Option<String>,

    // These describe an exception.
    pub name: String,
    pub value: String,
    pub traceback: String,

    error: Option<Problem>,
}

/// An error of Hearth's own, which ends the stream.
#[derive(Deserialize)]
struct Problem {
    detail: String,
}

pub struct Events {
    response: Response,
    budget: MemoryBudget,
    /// What has arrived after the last line that was returned.
    unread: Vec<u8>,
}

impl Events {
    pub fn new(response: Response, budget: MemoryBudget) -> Self {
        Self { response, budget, unread: Vec::new() }
    }

    /// Returns a warning for the model if the sandbox has lost state.
    pub fn warning(&self) -> Option<&'static str> {
        self.response.headers().contains_key("hearth-recovered").then_some(
            "The sandbox had died, and has come back from what was last saved. Its processes and variables may be gone.",
        )
    }

    /// Returns the next event. A note takes the place of one that is too large.
    pub async fn next(&mut self) -> ToolResult<Option<Event>> {
        let mut is_too_large = false;
        let mut searched = 0;
        let end = loop {
            if let Some(position) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                break searched + position;
            }
            is_too_large |= self.unread.len() > MAX_LINE_BYTES || !(self.budget)(self.unread.len());
            if is_too_large {
                self.unread = Vec::new();
            }
            searched = self.unread.len();
            let Some(piece) = self.response.chunk().await? else { return Ok(None) };
            self.unread.extend_from_slice(&piece);
        };
        let rest = self.unread.split_off(end + 1);
        let line = std::mem::replace(&mut self.unread, rest);

        if is_too_large {
            let note = "[an output that is too large to show]\n";
            return Ok(Some(Event { kind: "stderr".into(), text: Some(note.into()), ..Event::default() }));
        }
        match serde_json::from_slice(&line)? {
            Event { error: Some(problem), .. } => Err(ToolError(problem.detail)),
            event => Ok(Some(event)),
        }
    }
}
