//! Runs the function's own program.
//!
//! The program is either a server, which keeps running and is restarted when it has ended, or a program that is run
//! once for each request, with the request on its stdin.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;

use hearth_link::message::{Exit, Program};
use hearth_link::{Stream, StreamReset};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::account::Account;
use crate::output::OutputPipe;
use crate::processes::{Child, Processes};
use crate::program::{PreparedProgram, StandardStreams};
use crate::relay;
use crate::reply::send;
use crate::root::Disk;

/// How much can be written to a new pipe before anything reads it.
const PIPE_BYTES: usize = 64 << 10;

/// The function's program, and the pipes that collect its logs.
pub struct Function {
    processes: Rc<Processes>,
    disk: Rc<Disk>,
    pub stdout: OutputPipe,
    pub stderr: OutputPipe,
    program: OnceCell<PreparedProgram>,
    /// The environment variables that the host gave the program, without the guest's defaults.
    variables: OnceCell<BTreeMap<String, String>>,
    /// The newest process of the program, if the program is a server.
    server: watch::Sender<Option<Child>>,
}

impl Function {
    pub fn new(processes: Rc<Processes>, disk: Rc<Disk>) -> io::Result<Self> {
        Ok(Self {
            processes,
            disk,
            stdout: OutputPipe::new()?,
            stderr: OutputPipe::new()?,
            program: OnceCell::new(),
            variables: OnceCell::new(),
            server: watch::Sender::new(None),
        })
    }

    /// Sets up the program's user and working folder, and remembers the program, unless its `argv` is empty. Fails if a
    /// program is remembered already.
    pub fn prepare(&self, program: Program) -> io::Result<()> {
        let account = Account::prepare(&program.user)?;
        let dir = Path::new(&program.dir);
        if dir == Path::new("/app") && !program.keeps_dir_owner {
            account.take_ownership(dir)?;
        } else {
            // Any other folder comes from an image, and may be as much as its whole root, so it keeps its owner.
            std::fs::create_dir_all(dir)?;
        }

        if program.argv.is_empty() {
            return Ok(());
        }
        self.variables.get_or_init(|| program.env.clone());
        let prepared = PreparedProgram::new(program)?;
        self.program.set(prepared).map_err(|_| io::Error::other("the sandbox has its program already"))
    }

    fn program(&self) -> io::Result<&PreparedProgram> {
        self.program.get().ok_or_else(|| io::Error::other("no program was prepared"))
    }

    /// Returns the program's environment variables, so that commands can have them too. The host cannot supply them
    /// itself, because only the guest still knows the secret ones.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.variables.get().cloned().unwrap_or_default()
    }

    /// Starts the prepared program as a server.
    pub fn start(&self) -> io::Result<()> {
        let streams =
            StandardStreams::Separate { stdin: None, stdout: self.stdout.writer()?, stderr: self.stderr.writer()? };
        let command = self.program()?.command(&[], streams)?;
        self.server.send_replace(Some(self.processes.spawn(command)?));
        Ok(())
    }

    /// Starts a template's start command in the place of a server. Commands do not inherit its variables.
    pub fn start_in_background(&self, program: Program) -> io::Result<()> {
        let prepared = PreparedProgram::new(program)?;
        self.program.get_or_init(|| prepared);
        self.start()
    }

    /// Returns the server's newest process, which may have ended.
    pub fn server(&self) -> io::Result<Child> {
        self.server.borrow().clone().ok_or_else(|| io::Error::other("no program was started"))
    }

    /// Sends an [`Exit`] each time that the server ends. Returns only with an error.
    pub async fn report_exits(&self, stream: &mut Stream) -> io::Result<()> {
        loop {
            let mut restarts = self.server.subscribe();
            let exit = self.server()?.wait().await;
            send(stream, exit).await?;
            restarts.changed().await.map_err(io::Error::other)?;
        }
    }

    /// Starts the server again if it has ended. Returns whether it did so.
    pub async fn restart_if_ended(&self) -> io::Result<bool> {
        self.processes.until_resumed().await;
        let server = self.server()?;
        if server.try_wait().is_none() {
            return Ok(false);
        }
        // The old server's workers may still hold the port.
        let _ = rustix::process::kill_process_group(server.pid, Signal::KILL);
        self.start()?;
        Ok(true)
    }

    /// Connects to the server, after restarting it if need be. Fails if the server ends before it listens.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.restart_if_ended().await?;
        let server = self.server()?;
        loop {
            match relay::connect(port).await {
                Err(_) if server.try_wait().is_none() => tokio::time::sleep(relay::RETRY_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }

    /// Runs the prepared program for one request. `stream` is its stdin and its stdout.
    pub async fn run_once(&self, variables: &[(String, Vec<u8>)], stream: &mut Stream) -> io::Result<()> {
        let program = self.program()?;
        let not_run = |error: io::Error| StreamReset::run_failed(format_args!("was not run: {error}"));

        let stdin = self.buffer_input(stream).await.map_err(not_run)?;
        let stdout = OutputPipe::new()?;
        let streams =
            StandardStreams::Separate { stdin: Some(stdin), stdout: stdout.writer()?, stderr: self.stderr.writer()? };
        let command = program.command(variables, streams)?;

        self.processes.until_resumed().await;
        let child = self.processes.spawn(command).map_err(not_run)?;
        match stdout.copy_until(stream, async { Ok(child.wait().await) }).await? {
            Exit::Code(0) => stream.shutdown().await,
            exit => Err(StreamReset::run_failed(exit).into()),
        }
    }

    /// Reads a request's whole body, and returns a descriptor to read it from: a pipe if it fits, or else a file.
    ///
    /// Because the body is complete before the program starts, the program cannot mistake half a body for a whole one.
    /// Nor can it deadlock with a caller that reads the response only after it has sent everything.
    async fn buffer_input(&self, stream: &mut Stream) -> io::Result<OwnedFd> {
        let mut chunk = Vec::new();
        stream.take(PIPE_BYTES as u64).read_to_end(&mut chunk).await?;
        if chunk.len() < PIPE_BYTES {
            let (reader, mut writer) = io::pipe()?;
            writer.write_all(&chunk)?;
            return Ok(reader.into());
        }

        let mut file = self.disk.unnamed_file()?;
        while !chunk.is_empty() {
            file.write_all(&chunk)
                .map_err(|_| io::Error::other("the request's body does not fit on its disk; raise `disk`"))?;
            chunk.clear();
            stream.read_buf(&mut chunk).await?;
        }
        file.rewind()?;
        Ok(file.into())
    }
}
