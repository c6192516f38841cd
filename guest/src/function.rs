//! The function's own program: one that keeps running, or one that is run for each request.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;

use hearth_link::Stream;
use hearth_link::message::{self, Exit, Program, RUN_FAILED};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::account::Account;
use crate::output::Output;
use crate::processes::{Child, Processes};
use crate::program::{Prepared, Streams};
use crate::relay;
use crate::root::Disk;

/// What a new pipe takes without a reader.
const PIPE_BYTES: u64 = 64 << 10;

pub struct Function {
    processes: Rc<Processes>,
    disk: Rc<Disk>,
    pub stdout: Output,
    pub stderr: Output,
    program: OnceCell<Prepared>,
    variables: OnceCell<BTreeMap<String, String>>,
    /// The program, where it is one that keeps running.
    server: watch::Sender<Option<Child>>,
}

impl Function {
    pub fn new(processes: Rc<Processes>, disk: Rc<Disk>) -> io::Result<Self> {
        let stdout = Output::new()?;
        let stderr = Output::new()?;
        let (program, variables) = Default::default();
        Ok(Self { processes, disk, stdout, stderr, program, variables, server: watch::Sender::new(None) })
    }

    pub fn prepare(&self, program: Program) -> io::Result<()> {
        let account = Account::prepare(&program.user)?;
        let dir = Path::new(&program.dir);
        // Any other is an image's, and may be all of its root.
        if dir == Path::new("/app") { account.claim(dir) } else { std::fs::create_dir_all(dir) }?;
        if program.argv.is_empty() {
            return Ok(());
        }
        self.variables.get_or_init(|| program.env.clone());
        self.program.set(Prepared::new(program)?).map_err(|_| io::Error::other("the sandbox has its program already"))
    }

    fn program(&self) -> io::Result<&Prepared> {
        self.program.get().ok_or_else(|| io::Error::other("no program was prepared"))
    }

    /// Those that the program was given, for commands to have too. Only the guest knows the secret ones.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> + use<> {
        self.variables.get().cloned().unwrap_or_default().into_iter()
    }

    pub fn server(&self) -> io::Result<Child> {
        self.server.borrow().clone().ok_or_else(|| io::Error::other("no program was started"))
    }

    pub async fn tell_exits(&self, stream: &mut Stream) -> io::Result<()> {
        loop {
            let mut restarts = self.server.subscribe();
            stream.write_all(&message::encode(&self.server()?.exit().await)?).await?;
            restarts.changed().await.map_err(io::Error::other)?;
        }
    }

    pub fn start(&self) -> io::Result<()> {
        let streams = Streams::Plain { stdin: None, stdout: self.stdout.writer()?, stderr: self.stderr.writer()? };
        self.server.send_replace(Some(self.processes.spawn(self.program()?.command(&[], streams)?)?));
        Ok(())
    }

    /// Starts the program again if it has ended, and returns whether it had.
    pub async fn revive(&self) -> io::Result<bool> {
        self.processes.until_proceeding().await;
        let old = self.server()?;
        if old.exit_now().is_some() {
            // Its workers may still hold the port.
            let _ = rustix::process::kill_process_group(old.pid, Signal::KILL);
            self.start()?;
        }
        Ok(old.exit_now().is_some())
    }

    /// Revives the program. Fails if it ends before it listens.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.revive().await?;
        let server = self.server()?;
        loop {
            match relay::connect(port).await {
                Err(_) if server.exit_now().is_none() => tokio::time::sleep(relay::PROBE_EVERY).await,
                outcome => return outcome,
            }
        }
    }

    pub async fn run(&self, variables: &[(String, Vec<u8>)], stream: &mut Stream) -> io::Result<()> {
        let program = self.program()?;
        let failed = |error| io::Error::other(format!("{RUN_FAILED}was not run: {error}"));
        let stdin = self.take_input(stream).await.map_err(failed)?;
        let stdout = Output::new()?;
        let command = program.command(
            variables,
            Streams::Plain { stdin: Some(stdin), stdout: stdout.writer()?, stderr: self.stderr.writer()? },
        )?;
        self.processes.until_proceeding().await;
        let child = self.processes.spawn(command).map_err(failed)?;
        let exit = stdout.copy_until(stream, async { Ok(child.exit().await) }).await?;
        match exit {
            Exit::Code(0) => stream.shutdown().await,
            exit => Err(io::Error::other(format!("{RUN_FAILED}{exit}"))),
        }
    }

    /// All of it first: then no program takes half a body for a whole one, and none waits to write to a caller that
    /// reads only when it has sent everything.
    async fn take_input(&self, stream: &mut Stream) -> io::Result<OwnedFd> {
        let mut piece = Vec::new();
        if stream.take(PIPE_BYTES).read_to_end(&mut piece).await? < PIPE_BYTES as usize {
            let (reader, mut writer) = io::pipe()?;
            return writer.write_all(&piece).map(|()| reader.into());
        }
        let mut file = self.disk.unnamed_file()?;
        while !piece.is_empty() {
            file.write_all(&piece)
                .map_err(|_| io::Error::other("the request's body does not fit on its disk; raise `disk`"))?;
            piece.clear();
            stream.read_buf(&mut piece).await?;
        }
        file.rewind().map(|()| file.into())
    }
}
