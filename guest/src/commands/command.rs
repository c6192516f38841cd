//! Runs one command: starts its process, writes its stdin, records its output, and notes how it ended.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use hearth_link::exec::{CommandEnd, CommandInfo, Exec, MAX_OUTPUT_CHUNK, Window};
use hearth_link::message::Channel;
use rustix::process::Signal;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, Interest};
use tokio::sync::watch;

use super::output_buffer::OutputBuffer;
use super::terminal::{self, Terminal};
use crate::error::Context;
use crate::processes::{self, Child, Processes};
use crate::program::{PreparedProgram, StandardStreams};

/// The most that a pipe can hold, and so the most output that a process can leave unread when it exits.
const MAX_PIPE_BYTES: usize = 1 << 20;
/// How much of a command line is kept for the list of commands.
const MAX_COMMAND_LINE_CHARACTERS: usize = 200;

/// The guest's end of a pipe or a terminal. It is `None` once it has been closed.
type PipeEnd = RefCell<Option<OwnedFd>>;

/// The guest's ends of a command's standard streams.
struct Pipes {
    stdin: PipeEnd,
    stdout: PipeEnd,
    /// A command on a terminal has none, because all of its output counts as stdout.
    stderr: PipeEnd,
}

impl Pipes {
    /// Opens a terminal of the given size, or else three pipes. Returns the guest's ends and the command's ends.
    fn open(terminal: Option<Window>) -> io::Result<(Self, StandardStreams)> {
        if let Some(window) = terminal {
            let Terminal { guest_end, command_end } = terminal::open(window).context("open a terminal")?;
            let pipes = Self {
                stdin: non_blocking(guest_end.try_clone()?)?,
                stdout: non_blocking(guest_end)?,
                stderr: RefCell::new(None),
            };
            return Ok((pipes, StandardStreams::Terminal(command_end)));
        }

        let (stdin_reader, stdin_writer) = io::pipe()?;
        let (stdout_reader, stdout_writer) = io::pipe()?;
        let (stderr_reader, stderr_writer) = io::pipe()?;
        let pipes = Self {
            stdin: non_blocking(stdin_writer.into())?,
            stdout: non_blocking(stdout_reader.into())?,
            stderr: non_blocking(stderr_reader.into())?,
        };
        let command_ends = StandardStreams::Separate {
            stdin: Some(stdin_reader.into()),
            stdout: stdout_writer.into(),
            stderr: stderr_writer.into(),
        };
        Ok((pipes, command_ends))
    }

    fn output(&self, channel: Channel) -> &PipeEnd {
        match channel {
            Channel::Stdout => &self.stdout,
            Channel::Stderr => &self.stderr,
        }
    }
}

/// A command that runs, or that has ended.
pub struct Command {
    pub pid: u32,
    pub(super) buffer: RefCell<OutputBuffer>,
    /// Notified when output arrives, when a reader advances or leaves, and when the command ends.
    pub(super) changed: watch::Sender<()>,
    command_line: String,
    label: String,
    is_background: bool,
    has_terminal: bool,
    child: Child,
    pipes: Pipes,
    /// When the command is killed, or `None` if it has no timeout.
    deadline: Option<Instant>,
    timed_out: Cell<bool>,
    ending: Cell<Option<CommandEnd>>,
}

impl Command {
    /// Starts the command's process. The caller must then run `record_until_exit`, which also enforces the timeout.
    pub fn start(processes: &Processes, exec: &Exec) -> io::Result<Self> {
        let (pipes, command_ends) = Pipes::open(exec.terminal)?;
        let program = PreparedProgram::new(exec.program.clone())?;
        let child = processes.spawn(program.command(&[], command_ends)?)?;
        Ok(Self {
            pid: child.pid.as_raw_nonzero().get().unsigned_abs(),
            buffer: RefCell::default(),
            changed: watch::Sender::new(()),
            command_line: exec.program.argv.join(" ").chars().take(MAX_COMMAND_LINE_CHARACTERS).collect(),
            label: exec.label.clone(),
            is_background: exec.is_background,
            has_terminal: exec.terminal.is_some(),
            child,
            pipes,
            deadline: exec.timeout_millis.and_then(|millis| Instant::now().checked_add(Duration::from_millis(millis))),
            timed_out: Cell::new(false),
            ending: Cell::new(None),
        })
    }

    /// Returns how the command ended, or `None` while it runs.
    pub fn ending(&self) -> Option<CommandEnd> {
        self.ending.get()
    }

    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    /// Returns whether the command should keep the sandbox awake. A foreground shell on a terminal does not count: it
    /// matters only while someone is connected to that terminal, and the host tracks those connections itself.
    pub fn is_busy(&self) -> bool {
        !self.has_ended() && (self.is_background || !self.has_terminal)
    }

    pub fn describe(&self) -> CommandInfo {
        CommandInfo {
            pid: self.pid,
            command: self.command_line.clone(),
            label: self.label.clone(),
            is_background: self.is_background,
            has_terminal: self.has_terminal,
            ending: self.ending(),
        }
    }

    /// Records the output until the command's process exits, and then closes its stdin and marks the command as ended.
    /// This also kills the command at its deadline. It does not wait for the process's children.
    pub async fn record_until_exit(&self) {
        // A new incarnation calls this again for a command whose children still hold its pipes.
        if self.has_ended() {
            return;
        }

        let record_and_enforce_deadline = async {
            let _ = tokio::join!(self.drain(Channel::Stdout), self.drain(Channel::Stderr), self.kill_at_deadline());
            std::future::pending().await
        };
        let exit = tokio::select! {
            biased;
            exit = self.child.clone().wait() => exit,
            never = record_and_enforce_deadline => never,
        };

        self.record_leftovers(Channel::Stdout);
        self.record_leftovers(Channel::Stderr);
        self.pipes.stdin.take();
        self.ending.set(Some(CommandEnd { exit, timed_out: self.timed_out.get() }));
        self.changed.send_replace(());
    }

    /// Discards what the command's children write after its end, and then closes the pipes. Closing them sooner would
    /// kill those children with `SIGPIPE`. A terminal is closed at once.
    pub async fn discard_later_output(&self) {
        if !self.has_terminal {
            let _ = tokio::join!(self.drain(Channel::Stdout), self.drain(Channel::Stderr));
        }
        self.pipes.stdout.take();
        self.pipes.stderr.take();
    }

    async fn kill_at_deadline(&self) {
        if let Some(deadline) = self.deadline {
            tokio::time::sleep_until(deadline.into()).await;
            self.timed_out.set(true);
            let _ = self.signal(Signal::KILL.as_raw());
        }
    }

    /// Reads one output pipe to its end. While the command runs, this pauses whenever the buffer is full.
    async fn drain(&self, channel: Channel) -> io::Result<()> {
        let pipe = register(self.pipes.output(channel), Interest::READABLE)?;
        let can_read = || self.has_ended() || self.buffer.borrow_mut().make_room();
        loop {
            let _ = self.changed.subscribe().wait_for(|()| can_read()).await;
            let count = pipe.async_io(Interest::READABLE, |_| self.read_chunk(channel)).await?;
            if count == 0 {
                return Ok(());
            }
            // A command that never stops writing must not starve the other tasks.
            tokio::task::yield_now().await;
        }
    }

    /// Records what the process left in a pipe when it exited. The amount is bounded, as its children may still write.
    fn record_leftovers(&self, channel: Channel) {
        let mut total = 0;
        while total < MAX_PIPE_BYTES
            && let Ok(count @ 1..) = self.read_chunk(channel)
        {
            total += count;
        }
    }

    /// Reads once without blocking, and returns the number of bytes. They are kept unless the command has ended.
    fn read_chunk(&self, channel: Channel) -> io::Result<usize> {
        let pipe = self.pipes.output(channel).borrow();
        let pipe = pipe.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let mut chunk = Vec::with_capacity(MAX_OUTPUT_CHUNK);
        let count = rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut chunk))?;

        if count > 0 && !self.has_ended() {
            chunk.shrink_to_fit();
            self.buffer.borrow_mut().push(channel, chunk);
            self.changed.send_replace(());
        }
        Ok(count)
    }

    /// Copies all of `source` to the command's stdin. With `then_close`, the command sees the end of its input next.
    pub async fn write_stdin(&self, source: &mut (impl AsyncRead + Unpin), then_close: bool) -> io::Result<()> {
        let stdin = register(&self.pipes.stdin, Interest::WRITABLE)
            .map_err(|_| io::Error::other("the command's stdin is closed; start it with `keep_stdin`"))?;

        let mut chunk = Vec::with_capacity(MAX_OUTPUT_CHUNK);
        while source.read_buf(&mut chunk).await? > 0 {
            write_all(&stdin, &chunk).await.context("write to the command")?;
            chunk.clear();
        }

        if then_close {
            if self.has_terminal {
                write_all(&stdin, &[terminal::END_OF_INPUT]).await?;
            } else {
                self.pipes.stdin.take();
            }
        }
        Ok(())
    }

    /// Sends a signal to the command's whole process group. A command that has ended gets none, because its pid may
    /// belong to another process by now.
    pub fn signal(&self, number: i32) -> io::Result<()> {
        let Some(signal) = Signal::from_named_raw(number) else {
            return Err(io::Error::other(format!("there is no signal {number}")));
        };
        if self.has_ended() {
            return Ok(());
        }

        let _ = rustix::process::kill_process_group(self.child.pid, signal);
        // A shell on a terminal runs each job in a process group of its own.
        if self.has_terminal && [Signal::KILL, Signal::WINCH].contains(&signal) {
            processes::signal_session(self.child.pid, signal);
        }
        Ok(())
    }

    /// Changes the size of the command's terminal.
    pub fn resize(&self, window: Window) -> io::Result<()> {
        match &*self.pipes.stdin.borrow() {
            Some(guest_end) if self.has_terminal => terminal::resize(guest_end, window)?,
            _ => return Err(io::Error::other("the command has no terminal, or has ended")),
        }
        // gVisor does not send this signal by itself.
        self.signal(Signal::WINCH.as_raw())
    }
}

/// Makes `descriptor` non-blocking, and wraps it so that it can be closed later.
fn non_blocking(descriptor: OwnedFd) -> io::Result<PipeEnd> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    Ok(RefCell::new(Some(descriptor)))
}

/// Registers a duplicate of `pipe` with this incarnation's event loop. The original outlives that loop.
fn register(pipe: &PipeEnd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    let duplicate = pipe.borrow().as_ref().ok_or(io::ErrorKind::NotConnected)?.try_clone()?;
    // SAFETY: an `OwnedFd` stays open, and refers to the same file, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(duplicate, interest) }?)
}

async fn write_all(pipe: &AsyncFd<OwnedFd>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = pipe.async_io(Interest::WRITABLE, |pipe| Ok(rustix::io::write(pipe, bytes)?)).await?;
        bytes = &bytes[count..];
    }
    Ok(())
}
