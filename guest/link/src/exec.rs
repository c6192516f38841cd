//! Defines how the host asks for a command to be run in a sandbox, and the events that the command then produces.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::codec;
use crate::program::{Channel, Exit, Program};

/// The most output in one event.
pub const MAX_OUTPUT_CHUNK: usize = codec::MAX_MESSAGE_BYTES;

// These are the tags of the events.
const STDOUT_TAG: u8 = 1;
const STDERR_TAG: u8 = 2;
const DROPPED_TAG: u8 = 3;
const ENDED_TAG: u8 = 4;

/// A command to run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exec {
    /// The program. An empty `dir` stands for the user's home.
    pub program: Program,
    /// After this long, the command's process group is killed.
    pub timeout_millis: Option<u64>,
    /// The size of the command's terminal, if it is to have one. All output on a terminal counts as stdout.
    pub terminal: Option<Window>,
    /// Whether stdin stays open after the stream's input has ended.
    pub keeps_stdin: bool,
    /// A background command sends no events on the stream that starts it, and stays listed for a while after its end.
    pub is_background: bool,
    /// Text of the host's choosing, which the guest only gives back in the list of commands. It is empty if there is
    /// none.
    #[serde(default)]
    pub label: String,
}

impl Exec {
    /// Returns a command that runs in the foreground, with no terminal and no timeout.
    pub fn plain(program: Program) -> Self {
        let label = String::new();
        Self { program, timeout_millis: None, terminal: None, keeps_stdin: false, is_background: false, label }
    }
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub rows: u16,
    pub cols: u16,
}

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandEnd {
    pub exit: Exit,
    pub timed_out: bool,
}

/// One entry in the list of a sandbox's commands.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandInfo {
    pub pid: u32,
    /// The first 200 characters of the command line.
    pub command: String,
    pub is_background: bool,
    pub has_terminal: bool,
    /// How the command ended, or `None` while it runs.
    pub ending: Option<CommandEnd>,
    #[serde(default)]
    pub label: String,
}

/// Something that a command has done.
///
/// On the wire, an event is a tag (1 byte), a length (4 bytes, big-endian), and that much output or JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Output(Channel, Vec<u8>),
    /// The command wrote this many bytes earlier, which the guest no longer keeps.
    Dropped(u64),
    Ended(CommandEnd),
}

impl Event {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(match self {
            Self::Output(channel, bytes) => {
                let tag = if *channel == Channel::Stdout { STDOUT_TAG } else { STDERR_TAG };
                [&[tag][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
            }
            Self::Dropped(count) => [vec![DROPPED_TAG], codec::encode(count)?].concat(),
            Self::Ended(ending) => [vec![ENDED_TAG], codec::encode(ending)?].concat(),
        })
    }

    pub async fn read(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        match source.read_u8().await? {
            STDOUT_TAG => Ok(Self::Output(Channel::Stdout, codec::read_bytes(source).await?)),
            STDERR_TAG => Ok(Self::Output(Channel::Stderr, codec::read_bytes(source).await?)),
            DROPPED_TAG => codec::read(source).await.map(Self::Dropped),
            ENDED_TAG => codec::read(source).await.map(Self::Ended),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "an unknown event")),
        }
    }
}
