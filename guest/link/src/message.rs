//! What the host asks of the guest. Each [`Request`] opens a stream, as JSON. A reply is JSON behind its length
//! (4 bytes, big-endian), and a failure is a reset of the stream, with the reason. A reply that is said to
//! be refusable is a `Result` with a [`Refusal`]. A list is one `Some` message for each item, and then `None`.

use std::collections::BTreeMap;
use std::time::SystemTime;
use std::{fmt, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::exec::{Exec, Window};
use crate::lambda::Invocation;
use crate::paths::PathRequest;

const MAX_MESSAGE: usize = crate::exec::MAX_PIECE;

/// For a program that is given none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A program with this variable gets it as `PATH` in login shells, whose profile would otherwise set another.
pub const LOGIN_PATH: &str = "HEARTH_LOGIN_PATH";

/// The guest's reason for resetting a [`Request::Connect`] of which no byte reached the program.
pub const NOT_CONNECTED: &str = "nothing accepts connections on the port";

/// Begins the reason for resetting a [`Request::Run`] whose program has ended, or never began.
pub const RUN_FAILED: &str = "the program ";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Starts the sandbox's program. Replies `()`.
    Start(Program),
    /// Gets ready to `Run` a program, without starting it. With no `argv`, only makes its user. Replies `()`.
    Prepare(Program),
    /// Runs the prepared program once, with these variables where it has none of the name. The stream is its stdin, which
    /// must end before it starts, and its stdout. It ends cleanly if the program exits with 0, and is otherwise reset with [`RUN_FAILED`] and the cause.
    Run(Vec<(String, Vec<u8>)>),
    /// Replies with the sandbox's [`LimitsReached`]. The guests in stored snapshots know it as `strain`.
    #[serde(rename = "strain")]
    LimitsReached,
    /// Replies with an [`Exit`] once the program has ended.
    AwaitExit,
    /// Replies with the number of processes and threads, once a kernel of the guest's own has killed one for memory.
    AwaitOutOfMemory,
    /// What the host writes is the certificates, in PEM, that programs are to trust. Replies `()`.
    Trust {
        digest: String,
    },
    /// Replies `()`.
    SetClock(SystemTime),
    /// Replies with an [`Exit`] each time that the program ends.
    Exits,
    /// Replies `()` once a connection to this loopback port has been made. The program may not have accepted it yet.
    AwaitPort(u16),
    /// Replies with a port, once that has been the only one that is listened on for a while, and is not this one.
    AwaitOtherPort(u16),
    /// The stream becomes a TCP connection to this loopback port.
    Connect(u16),
    /// The stream carries the program's output. After the host's half-close, it ends with what was written until then.
    Output(Channel),
    /// Like `Connect`, to the program's own port. A program that has ended is first started again.
    Serve(u16),
    /// Stops all user processes and changes to files, until `Proceed` or a new incarnation. Replies `()`.
    Halt,
    /// Replies `()`.
    Proceed,
    /// The stream carries all that the sandbox has written to its disk.
    Export,
    /// Takes what `Export` gave, apart from one folder. Replies `()`, refusably.
    Import {
        except: Option<String>,
    },
    /// Replies with the pid, refusably, and goes on with events. What the host writes is the command's stdin.
    Exec(Exec),
    /// Replies `()`, refusably, and goes on with the events of the command with this pid.
    Attach(u32),
    /// What the host writes goes to a command's stdin. Replies `()`, refusably.
    Feed {
        pid: u32,
        closes: bool,
    },
    /// Replies `()`, refusably.
    Signal {
        pid: u32,
        number: i32,
    },
    /// Replies `()`, refusably.
    Resize {
        pid: u32,
        window: Window,
    },
    /// Replies with a list of commands.
    Commands,
    /// Replies `()` once no command runs, apart from those on a terminal that are not in the background.
    AwaitCommands,
    /// Replies with a [`FileEntry`], refusably, and goes on with a file's bytes or a list of a folder's entries.
    ReadFile(String),
    /// What the host writes becomes the file. What is new belongs to `user`. Replies with a [`FileEntry`], refusably.
    WriteFile {
        path: String,
        user: String,
        mode: Option<u32>,
    },
    /// Replies `()`, refusably.
    RemoveFile(String),

    // Since version 2:
    /// Like `Attach`, for a command that still runs, and without what it has written so far.
    Follow(u32),
    Path(PathRequest),
    /// Like `Start`, with Lambda's Runtime API.
    StartRuntime(Program),
    /// Replies `()` once that program waits: for an event, or for its restore. In a copy, its restore hooks run first.
    AwaitRuntime {
        is_copy: bool,
    },
    /// What the host writes is the event. Replies with an [`Outcome`](crate::lambda::Outcome).
    Invoke(Invocation),

    // Since version 3:
    /// Starts the program of an earlier `Prepare`, with Lambda's Runtime API if `is_lambda`. Replies `()`.
    StartPrepared {
        is_lambda: bool,
    },
    /// Replies `()` once a program has itself accepted a connection on this loopback port.
    AwaitAccepting(u16),
    /// Replies `()` once a program of several processes is idle, or after a few seconds.
    AwaitSettled,
    /// Has the hooks monitor the random draws of programs that are started from now on, until the next restore. Replies `()`.
    Monitor,
    /// Like `Halt`, after a `Monitor`. Replies with a `Vec` of [`Finding`](crate::hooks::Finding).
    HaltAndInspect,
}

/// Opens a stream of the guest's, as JSON. The stream is a program's TCP connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outbound {
    /// To an HTTP proxy.
    Proxy,
    Direct {
        host: String,
        port: u16,
    },
}

impl Outbound {
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// What was asked cannot be done, and the sandbox is well.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    NotFound(String),
    DiskFull,
    Invalid(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    pub kind: FileKind,
    pub bytes: u64,
    pub mode: u32,
    /// Seconds since 1970.
    pub modified: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Folder,
    Link,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The working folder. For the sandbox's own program, the guest makes it, and gives `/app` to `user`.
    pub dir: String,
    /// A name in the root's `/etc/passwd`, `sandbox`, or a number; perhaps with `:GROUP`.
    pub user: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// Which of its limits a sandbox is at. A program that fails is seldom able to say so itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitsReached {
    pub disk_is_full: bool,
    /// A kernel of the guest's own has just killed a process for memory.
    pub is_out_of_memory: bool,
    /// The limit on processes and threads, if it is reached.
    pub process_limit: Option<u64>,
    /// How the program ended, if it has.
    pub exit: Option<Exit>,
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Exit::Code(126) => write!(f, "exited with code 126, as a shell does for a file that has no run bit"),
            Exit::Code(127) => write!(f, "exited with code 127, as a shell does for a command that it cannot find"),
            Exit::Code(code) => write!(f, "exited with code {code}"),
            Exit::Signal(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}

impl Request {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

pub fn encode<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    Ok([&(json.len() as u32).to_be_bytes()[..], &json].concat())
}

/// Reads one message, and not a byte more.
pub async fn read<T: DeserializeOwned>(source: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_bytes(source).await?)?)
}

pub(crate) async fn read_bytes(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = source.read_u32().await? as usize;
    if length > MAX_MESSAGE {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
    }
    let mut bytes = vec![0; length];
    source.read_exact(&mut bytes).await.map(|_| bytes)
}
