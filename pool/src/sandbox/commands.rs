//! This module runs commands in a sandbox, and controls them. No method here has a timeout, so the caller must set one.

use std::io;
use std::sync::Arc;

use hearth_link::Stream;
use hearth_link::exec::{CommandInfo, Event, Exec, Window};
use hearth_link::message::{self, Request};
use tokio::io::{AsyncRead, AsyncWriteExt, ReadHalf};
use tokio_util::task::AbortOnDropHandle;

use super::Sandbox;
use super::guest::{WorkResult, read_list, read_refusable};
use super::hint::FailureHint;

const SIGKILL: i32 = 9;

/// The output and the exit of one command, as a sequence of events.
pub struct Events {
    source: ReadHalf<Stream>,
    /// The task that writes a foreground command's input. It stops when the events are dropped.
    _stdin_writer: Option<AbortOnDropHandle<io::Result<()>>>,
}

impl Events {
    /// Waits for the next event. This is not cancel safe.
    pub async fn next(&mut self) -> io::Result<Event> {
        Event::read(&mut self.source).await
    }
}

impl Sandbox {
    /// Starts a command, and returns its pid and its events. A background command sends no events here, and gets all of
    /// `stdin` even if the `Events` are dropped.
    pub async fn exec(&self, exec: Exec, stdin: Vec<u8>) -> WorkResult<(u32, Events)> {
        let is_background = exec.is_background;
        let (mut source, mut sink) = tokio::io::split(self.open_stream(&Request::Exec(exec))?);
        let stdin_writer = self.host.spawn(async move {
            sink.write_all(&stdin).await?;
            sink.shutdown().await
        });
        let stdin_writer = if is_background { None } else { Some(AbortOnDropHandle::new(stdin_writer)) };

        let pid = read_refusable(&mut source).await?;
        Ok((pid, Events { source, _stdin_writer: stdin_writer }))
    }

    /// Returns a command's events, beginning with the oldest output that the guest still has.
    pub async fn attach(&self, pid: u32) -> WorkResult<Events> {
        self.open_events(&Request::Attach(pid)).await
    }

    /// Returns a running command's events from now on, without its earlier output.
    pub async fn follow(&self, pid: u32) -> WorkResult<Events> {
        self.open_events(&Request::Follow(pid)).await
    }

    async fn open_events(&self, request: &Request) -> WorkResult<Events> {
        let mut stream = self.open_stream(request)?;
        read_refusable::<()>(&mut stream).await?;
        let (source, _sink) = tokio::io::split(stream);
        Ok(Events { source, _stdin_writer: None })
    }

    /// Writes `input` to a command's stdin. With `closes`, the stdin is then closed.
    pub async fn feed(&self, pid: u32, input: impl AsyncRead + Unpin, closes: bool) -> WorkResult<()> {
        self.upload(&Request::Feed { pid, closes }, input).await
    }

    pub async fn signal(&self, pid: u32, number: i32) -> WorkResult<()> {
        self.ask_refusable(&Request::Signal { pid, number }).await
    }

    /// Kills a command without waiting for the guest's reply, so that a destructor can call this.
    pub fn kill(&self, pid: u32) {
        if let Ok(stream) = self.open_stream(&Request::Signal { pid, number: SIGKILL }) {
            // Dropping the stream resets it, and the guest cancels a request whose stream was not finished first.
            stream.handle().finish();
        }
    }

    /// Changes the size of a command's terminal.
    pub async fn resize(&self, pid: u32, window: Window) -> WorkResult<()> {
        self.ask_refusable(&Request::Resize { pid, window }).await
    }

    /// Lists the sandbox's commands.
    pub async fn commands(&self) -> WorkResult<Vec<CommandInfo>> {
        read_list(self.open_stream(&Request::Commands)?).await
    }

    /// Waits until no command is running. A foreground command on a terminal does not count.
    pub async fn await_commands(&self) -> io::Result<()> {
        self.ask(&Request::AwaitCommands).await
    }

    /// Calls `on_exit` with the cause each time that the sandbox's program ends, until the sandbox itself ends. If the
    /// sandbox has no program that keeps running, `on_exit` is never called.
    pub fn follow_exits(self: &Arc<Self>, on_exit: impl Fn(FailureHint) + Send + Sync + 'static) {
        if !self.protocol.is_long_running() {
            return;
        }
        let Ok(mut stream) = self.open_stream(&Request::Exits) else { return };
        let sandbox = Arc::downgrade(self);
        self.host.spawn(async move {
            while let Ok(exit) = message::read(&mut stream).await
                && let Some(sandbox) = sandbox.upgrade()
            {
                let cause = if sandbox.is_just_out_of_memory().await {
                    FailureHint::OutOfMemory { bytes: sandbox.limits.memory_bytes }
                } else {
                    FailureHint::Exited(exit)
                };
                on_exit(cause);
            }
        });
    }
}
