//! Defines what the host asks of the guest, and how the guest replies.
//!
//! The host opens one stream for each [`Request`], and gives the request's JSON as the stream's purpose. On that
//! stream:
//!
//! - A **reply** is one message, as [`encode`] writes it and [`read`] reads it.
//! - A **refusable reply** is a `Result` whose error is a [`Refusal`].
//! - A **list** is one `Some` message for each item, and then `None`.
//! - Any other failure resets the stream, with the cause as the reason.

use std::io;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::changes::DeltaRequest;
pub use crate::codec::{encode, read};
use crate::copy::{Destination, Selection};
use crate::exec::{Exec, Window};
use crate::lambda::Invocation;
use crate::paths::PathRequest;
pub use crate::paths::{FileEntry, FileKind};
pub use crate::program::{Channel, DEFAULT_PATH, Exit, LOGIN_PATH, Program, SUDO_USER};

/// Something that the host asks the guest to do. The variants are grouped by the guest version that introduced them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Starts the function's program as a server. Replies `()`.
    Start(Program),
    /// Prepares the function's program for `Run` or `StartPrepared`, without starting it. If `argv` is empty, this only
    /// sets up the user and the folder. Replies `()`.
    Prepare(Program),
    /// Runs the prepared program once, and adds those of these variables that it does not have already.
    ///
    /// What the host writes is the program's stdin, and must end before the program starts. The guest writes the
    /// program's stdout. The stream ends cleanly if the program exits with 0, and is otherwise reset with
    /// [`RunFailed`](crate::ResetKind::RunFailed).
    Run(Vec<(String, Vec<u8>)>),
    /// Replies with the sandbox's [`LimitsReached`]. The guests in stored snapshots know this request as `strain`.
    #[serde(rename = "strain")]
    LimitsReached,
    /// Replies with an [`Exit`] once the program has ended.
    AwaitExit,
    /// Waits until a microVM's kernel kills a process for lack of memory. Replies with the number of processes and
    /// threads.
    AwaitOutOfMemory,
    /// Makes programs trust the root certificates that the host writes, in PEM. The guest reports `digest` in later
    /// handshakes. Replies `()`.
    Trust { digest: String },
    /// Sets a microVM's clock. Replies `()`.
    SetClock(SystemTime),
    /// Replies with an [`Exit`] each time that the program ends.
    Exits,
    /// Replies `()` once a connection to this loopback port has been made. The program may not have accepted it yet.
    AwaitPort(u16),
    /// Waits until programs have listened on a single port for a while, and that port is not this one. Replies with
    /// that port.
    AwaitOtherPort(u16),
    /// Turns the stream into a TCP connection to this loopback port, or resets it with
    /// [`NotConnected`](crate::ResetKind::NotConnected).
    Connect(u16),
    /// Streams the program's output. Once the host closes its half, the stream ends with what was written until then.
    Output(Channel),
    /// Works like `Connect`, for the program's own port. A program that has ended is first started again.
    Serve(u16),
    /// Stops all user processes and all changes to files, until `Proceed` or a new incarnation. Replies `()`.
    Halt,
    /// Undoes `Halt`. Replies `()`.
    Proceed,
    /// Streams everything that the sandbox has written to its disk, in the format of [`disk`](crate::disk).
    Export,
    /// Starts a command, whose stdin is what the host writes. The reply is a refusable pid, and the command's
    /// [events](crate::exec::Event) follow it.
    Exec(Exec),
    /// Streams the events of the command with this pid, from its oldest kept output, after a refusable `()`.
    Attach(u32),
    /// Copies what the host writes to a command's stdin, and then closes that if `closes` is set. The reply is a
    /// refusable `()`.
    Feed { pid: u32, closes: bool },
    /// Sends a signal to a command's process group. The reply is a refusable `()`.
    Signal { pid: u32, number: i32 },
    /// Changes the size of a command's terminal. The reply is a refusable `()`.
    Resize { pid: u32, window: Window },
    /// Replies with a list of [`CommandInfo`](crate::exec::CommandInfo).
    Commands,
    /// Replies `()` once no command is running. A command in the foreground on a terminal does not count.
    AwaitCommands,
    /// Reads a file or a folder. The reply is a refusable [`FileEntry`]. The file's bytes, or a list of the folder's
    /// entries, follow it.
    ReadFile(String),
    /// Replaces a file with what the host writes. New files and folders belong to `user`. The reply is a refusable
    /// [`FileEntry`].
    WriteFile { path: String, user: String, mode: Option<u32> },
    /// Removes a file, or a folder with everything in it. The reply is a refusable `()`.
    RemoveFile(String),

    // The following requests need guest version 2.
    /// Works like `Attach`, but only for a command that still runs, and leaves out what that has written so far.
    Follow(u32),
    /// Inspects, lists, creates, moves or watches files.
    Path(PathRequest),
    /// Works like `Start`, and also serves Lambda's Runtime API to the program.
    StartRuntime(Program),
    /// Replies `()` once a Lambda program is waiting, either for an event or for its restore. In a copy of a snapshot,
    /// the program's restore hooks run first.
    AwaitRuntime { is_copy: bool },
    /// Gives a Lambda program the event that the host writes. Replies with an [`Outcome`](crate::lambda::Outcome).
    Invoke(Invocation),

    // The following requests need guest version 3.
    /// Starts the program of an earlier `Prepare`, with Lambda's Runtime API if `is_lambda` is set. Replies `()`.
    StartPrepared { is_lambda: bool },
    /// Replies `()` once a program has itself accepted a connection on this loopback port.
    AwaitAccepting(u16),
    /// Replies `()` once a program of several processes is idle, or after a few seconds.
    AwaitSettled,
    /// Has the hooks monitor the random draws of programs that start from now on, until the next restore. Replies `()`.
    Monitor,
    /// Works like `Halt`, and must follow a `Monitor`. Replies with a `Vec` of [`Finding`](crate::hooks::Finding).
    HaltAndInspect,
    /// Applies an export that the host writes. The reply is a refusable `()`. The braces give the request the form
    /// that older guests know too.
    Import {},
    /// Replies whether the next [delta](crate::changes) is whole, and then streams that delta. From the first such
    /// request on, the guest sends a notice ahead of the first output that may follow a change to its files.
    Delta(DeltaRequest),
    /// Reads a list of [`RawPath`](crate::disk::RawPath), and replies with a list of their
    /// [`Summary`](crate::changes::Summary).
    Summarize,
    /// Kills the process that has the most memory, unless it has less than this many bytes. Replies whether one was
    /// killed, once that has ended.
    KillLargest { min_bytes: u64 },
    /// Waits for this long, and replies with the CPU time that the user's processes have used meanwhile.
    MeasureCpu(Duration),
    /// Sends `SIGTERM` to every user process. Replies `()` once all have ended.
    Terminate,
    /// Offers the program on this loopback port a connection to the host's socket of this name. Replies whether the
    /// program has taken it.
    OfferDirect { port: u16, socket: String },
    /// Streams these files as a [tar](crate::copy), after a refusable `()`.
    Pack(Selection),
    /// Unpacks the tar that the host writes. The reply is a refusable `()`.
    Unpack(Destination),
    /// Creates a folder and its parents. A folder that exists is changed only if a mode is given. The reply is a
    /// refusable `()`.
    EnsureFolder(Destination),
    /// Starts a template's start command, whose output and exit are reported like a function's. Replies `()`.
    StartInBackground(Program),
    /// Lets [`SUDO_USER`] run commands as root. Replies `()`.
    EnableSudo,
    /// Replies with the sandbox's [`Usage`].
    Usage,
}

impl Request {
    /// Returns the purpose with which to open this request's stream.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// The purpose, as JSON, of a stream that the guest opens. Each such stream carries a program's TCP connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outbound {
    /// The program has connected to the HTTP proxy, and will name its destination itself.
    Proxy,
    /// The program has ignored the proxy, and has connected to this destination.
    Direct { host: String, port: u16 },
}

impl Outbound {
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// The reason why a request cannot be carried out, although the sandbox itself is healthy. Each text is for the user.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    NotFound(String),
    DiskFull,
    Invalid(String),
    /// The sandbox's root lacks the user or the group that the request names. Before version 3, a guest reports this as
    /// `Invalid`.
    UnknownUser(String),
}

/// What the user's processes have used so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_time: Duration,
    pub disk_bytes: u64,
}

/// The limits that a sandbox has reached. They explain a failure, which the failing program can seldom do itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitsReached {
    pub disk_is_full: bool,
    /// Whether a microVM's kernel has just killed a process for lack of memory.
    pub is_out_of_memory: bool,
    /// The limit on processes and threads, if it is reached.
    pub process_limit: Option<u64>,
    /// How the program ended, if it has.
    pub exit: Option<Exit>,
}
