//! Holds a command's output and its exit status, in the forms that `/v1` returns.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_link::exec::CommandEnd;
use hearth_link::message::{Channel, Exit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::body_memory::Reservation;

/// How much of stdout, and again of stderr, is returned when the output is not streamed.
const MAX_OUTPUT_BYTES: usize = 10 << 20;
/// Like a shell, Hearth reports this plus the signal's number as the exit code of a command that a signal ended.
const SIGNAL_EXIT_BASE: i32 = 128;

/// How a command's input and output are written in JSON. With `utf8`, invalid bytes become U+FFFD.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    #[serde(alias = "utf-8", alias = "text")]
    Utf8,
    Base64,
}

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into_owned(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    /// Encodes the bytes of a stream, and removes them from `pending`. If they end in the middle of a character, the
    /// start of that character stays in `pending` until the rest arrives.
    pub fn encode_complete(self, pending: &mut Vec<u8>) -> String {
        let held_back = match self {
            Self::Utf8 => incomplete_character_length(pending),
            Self::Base64 => 0,
        };
        let rest = pending.split_off(pending.len() - held_back);
        let complete = std::mem::replace(pending, rest);
        self.encode(&complete)
    }
}

/// Returns how many bytes at the end of `bytes` are the valid start of a UTF-8 character that is not complete.
fn incomplete_character_length(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else { return 0 };
    let tail = last_chunk.invalid();
    match str::from_utf8(tail) {
        // An error without a length means that the input ended too early, and not that it is invalid.
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}

/// A buffer for each of a command's two outputs.
#[derive(Default)]
pub struct OutputBuffers {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl OutputBuffers {
    pub fn of(&mut self, channel: Channel) -> &mut Vec<u8> {
        match channel {
            Channel::Stdout => &mut self.stdout,
            Channel::Stderr => &mut self.stderr,
        }
    }
}

/// The start of a command's stdout and stderr, for a response that is not streamed.
pub struct CollectedOutput {
    buffers: OutputBuffers,
    pub is_truncated: bool,
    reservation: Reservation,
    /// Whether the org's share of memory has run out. Nothing is kept after that, so that the output has no gap.
    is_out_of_memory: bool,
}

impl CollectedOutput {
    pub fn new(reservation: Reservation) -> Self {
        Self { buffers: OutputBuffers::default(), is_truncated: false, reservation, is_out_of_memory: false }
    }

    /// Keeps as much of `bytes` as the limits allow.
    pub fn add(&mut self, channel: Channel, bytes: &[u8]) {
        let bytes_left = MAX_OUTPUT_BYTES - self.buffers.of(channel).len();
        let fitting = bytes.len().min(bytes_left);
        if !self.is_out_of_memory {
            let total = self.buffers.stdout.len() + self.buffers.stderr.len() + fitting;
            self.is_out_of_memory = self.reservation.resize(total).is_err();
        }

        let kept = if self.is_out_of_memory { 0 } else { fitting };
        self.buffers.of(channel).extend_from_slice(&bytes[..kept]);
        if kept < bytes.len() {
            self.is_truncated = true;
        }
    }

    /// Takes the collected bytes out, and returns them with the command's outcome.
    pub fn finish(&mut self, outcome: CommandOutcome, encoding: Encoding) -> FinishedCommand {
        let buffers = std::mem::take(&mut self.buffers);
        FinishedCommand {
            outcome,
            stdout: encoding.encode(&buffers.stdout),
            stderr: encoding.encode(&buffers.stderr),
            truncated: self.is_truncated,
        }
    }
}

/// How a command ended.
#[derive(Default, Serialize, JsonSchema)]
pub struct ExitStatus {
    /// The command's exit code. If a signal ended the command, this is 128 plus the signal's number.
    exit_code: Option<i32>,
    /// The number of the signal that ended the command.
    signal: Option<i32>,
    /// Whether the command was killed because it reached its `timeout`.
    timed_out: bool,
}

impl ExitStatus {
    pub fn of(ending: CommandEnd) -> Self {
        let timed_out = ending.timed_out;
        match ending.exit {
            Exit::Code(code) => Self { exit_code: Some(code), signal: None, timed_out },
            Exit::Signal(signal) => {
                Self { exit_code: Some(signal.saturating_add(SIGNAL_EXIT_BASE)), signal: Some(signal), timed_out }
            }
        }
    }
}

/// How a command ended, and why. This is also the last line of a stream.
#[derive(Serialize, JsonSchema)]
pub struct CommandOutcome {
    #[serde(flatten)]
    pub status: ExitStatus,
    /// Whether the command failed just as the sandbox ran out of memory.
    pub out_of_memory: bool,
}

/// A command that has ended, with up to 10 MiB of each of its outputs.
#[derive(Serialize, JsonSchema)]
pub struct FinishedCommand {
    #[serde(flatten)]
    outcome: CommandOutcome,
    stdout: String,
    stderr: String,
    /// Whether some of the output is missing.
    truncated: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::body_memory::BodyMemory;

    #[test]
    fn output_is_truncated_when_the_orgs_share_of_memory_is_used_up() {
        let memory = BodyMemory::new();
        let others = memory.authenticated("acme");
        assert!(others.resize(usize::MAX).is_err());
        let mut collected = CollectedOutput::new(memory.authenticated("acme"));
        for bytes in [&b"start"[..], &[b'x'; 1 << 20], b"end"] {
            collected.add(Channel::Stdout, bytes);
        }
        assert!(collected.buffers.stdout == b"start");
        assert!(collected.is_truncated);
    }

    #[test]
    fn a_character_that_is_split_between_two_pieces_is_streamed_whole() {
        let mut pending = b"caf\xc3".to_vec();
        assert_eq!(Encoding::Utf8.encode_complete(&mut pending), "caf");
        pending.push(0xa9);
        assert_eq!(Encoding::Utf8.encode_complete(&mut pending), "é");
    }

    #[test]
    fn an_invalid_byte_is_not_held_back() {
        assert_eq!(Encoding::Utf8.encode_complete(&mut b"a\xff".to_vec()), "a\u{fffd}");
    }
}
