//! Commands in a sandbox: how one is asked for, and the events that follow it.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::message::{self, Channel, Exit, Program};

/// The most output in one event.
pub const MAX_PIECE: usize = 64 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exec {
    /// An empty `dir` is the user's home.
    pub program: Program,
    /// After this, its process group is killed.
    pub timeout_millis: Option<u64>,
    /// Gives it a terminal, whose output counts as stdout.
    pub terminal: Option<Window>,
    /// Whether stdin stays open after the stream's input has ended.
    pub keeps_stdin: bool,
    /// No events follow, and it is listed for a while after its end.
    pub is_background: bool,
    /// The host's own, which it gets back in the list.
    #[serde(default)]
    pub label: String,
}

impl Exec {
    /// In the foreground, with no terminal and no timeout.
    pub fn plain(program: Program) -> Self {
        let label = String::new();
        Self { program, timeout_millis: None, terminal: None, keeps_stdin: false, is_background: false, label }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub rows: u16,
    pub cols: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub exit: Exit,
    pub timed_out: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub pid: u32,
    /// Its first 200 characters.
    pub command: String,
    pub is_background: bool,
    pub has_terminal: bool,
    pub ending: Option<Ending>,
    #[serde(default)]
    pub label: String,
}

/// On the wire: a tag (1 byte), then a length (4 bytes, big-endian) and that much output or JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Output(Channel, Vec<u8>),
    /// This many bytes came before, and are no longer kept.
    Dropped(u64),
    Ended(Ending),
}

impl Event {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(match self {
            Self::Output(channel, bytes) => {
                let tag = if *channel == Channel::Stdout { 1 } else { 2 };
                [&[tag][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
            }
            Self::Dropped(count) => [vec![3], message::encode(count)?].concat(),
            Self::Ended(ending) => [vec![4], message::encode(ending)?].concat(),
        })
    }

    pub async fn read(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        match source.read_u8().await? {
            1 => Ok(Self::Output(Channel::Stdout, message::read_bytes(source).await?)),
            2 => Ok(Self::Output(Channel::Stderr, message::read_bytes(source).await?)),
            3 => message::read(source).await.map(Self::Dropped),
            4 => message::read(source).await.map(Self::Ended),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "an unknown event")),
        }
    }
}
