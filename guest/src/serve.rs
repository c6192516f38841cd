//! Accepts the host's requests and dispatches each to the module that carries it out.
//!
//! Each request arrives as a stream of the link, and gets a task of its own. [`Request`] documents the replies.

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::rc::Rc;

use hearth_link::message::{Channel, LimitsReached, Request};
use hearth_link::{Link, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cgroup::Cgroup;
use crate::changes::Changes;
use crate::commands::Commands;
use crate::egress::trust;
use crate::error::Context;
use crate::files::{self, Watchers};
use crate::function::Function;
use crate::hooks::Hooks;
use crate::lambda::Lambda;
use crate::platform::Platform;
use crate::processes::{self, Processes};
use crate::reply::{send, send_done, send_list, send_result};
use crate::root::Disk;
use crate::sudo::Sudo;
use crate::{direct, layer, ports, procfs, ready, relay, usage};

/// The state that requests act on. It is part of every snapshot, so it outlives incarnations.
pub struct Guest {
    pub platform: Platform,
    pub processes: Rc<Processes>,
    pub changes: Rc<Changes>,
    pub commands: Rc<Commands>,
    pub lambda: Rc<Lambda>,
    pub hooks: Rc<Hooks>,
    pub sudo: Rc<Sudo>,
    /// The digest of the root certificates that the host last installed. It is empty before the first.
    pub roots_digest: RefCell<String>,
    disk: Rc<Disk>,
    function: Function,
    watchers: Watchers,
}

impl Guest {
    pub fn new(platform: Platform, disk: Disk, cgroup: Option<Cgroup>) -> io::Result<Self> {
        let processes = Rc::new(Processes::new(cgroup));
        let disk = Rc::new(disk);
        Ok(Self {
            changes: Rc::new(Changes::new(platform.kernel())),
            platform,
            function: Function::new(processes.clone(), disk.clone())?,
            processes,
            commands: Rc::default(),
            lambda: Rc::default(),
            hooks: Rc::new(Hooks::install()?),
            sudo: Rc::default(),
            roots_digest: RefCell::default(),
            watchers: Watchers::default(),
            disk,
        })
    }

    /// Answers requests until the link is closed.
    pub async fn serve(self: Rc<Self>, link: Link) {
        while let Some((mut stream, request)) = link.accept().await {
            let guest = self.clone();
            let link = link.clone();
            tokio::task::spawn_local(async move {
                let handle = stream.handle();
                let outcome = tokio::select! {
                    biased;
                    outcome = guest.answer(&request, &link, &mut stream) => outcome,
                    // The host cancels a request by dropping its stream.
                    () = handle.await_reset() => Err(io::ErrorKind::ConnectionAborted.into()),
                };
                match outcome {
                    Ok(()) => drop(stream.shutdown().await),
                    Err(error) => stream.reset(error.to_string()),
                }
            });
        }
    }

    /// Carries out one request. An error resets the stream, with the error's text as the reason.
    async fn answer(&self, request: &[u8], link: &Link, stream: &mut Stream) -> io::Result<()> {
        let Self { platform, processes, changes, commands, lambda, hooks, disk, function, watchers, .. } = self;
        let request = Request::decode(request)?;
        if can_run_a_handler(&request) {
            hooks.until_reseeded().await;
        }

        match request {
            // These start the function's program.
            Request::Prepare(program) => {
                function.prepare(program)?;
                send_done(stream).await
            }
            Request::Start(program) => {
                function.prepare(program)?;
                function.start()?;
                send_done(stream).await
            }
            Request::StartRuntime(program) => {
                lambda.listen()?;
                function.prepare(program)?;
                function.start()?;
                send_done(stream).await
            }
            Request::StartPrepared { is_lambda } => {
                if is_lambda {
                    lambda.listen()?;
                }
                function.start()?;
                send_done(stream).await
            }
            Request::StartInBackground(program) => {
                function.start_in_background(program)?;
                send_done(stream).await
            }

            // These wait until the program is ready.
            Request::AwaitPort(port) => {
                ready::await_open_port(port).await;
                send_done(stream).await
            }
            Request::AwaitOtherPort(port) => send(stream, ports::await_other_port(port).await).await,
            Request::AwaitAccepting(port) => {
                ready::await_accepting(port).await;
                send_done(stream).await
            }
            Request::AwaitSettled => {
                ready::await_settled().await;
                send_done(stream).await
            }
            Request::AwaitRuntime { is_copy } => {
                lambda.await_runtime(is_copy).await?;
                send_done(stream).await
            }

            // These call the program, and observe it.
            Request::Connect(port) => relay::relay(stream, relay::connect(port).await).await,
            Request::Serve(port) => relay::relay(stream, function.connect(port).await).await,
            Request::OfferDirect { port, socket } => send(stream, direct::offer(platform, port, &socket).await?).await,
            Request::Run(variables) => function.run_once(&variables, stream).await,
            Request::Invoke(invocation) => lambda.invoke(function, invocation, stream).await,
            Request::Output(Channel::Stdout) => function.stdout.forward(stream).await,
            Request::Output(Channel::Stderr) => function.stderr.forward(stream).await,
            Request::AwaitExit => send(stream, function.server()?.wait().await).await,
            Request::Exits => function.report_exits(stream).await,

            // These act on the sandbox as a whole.
            Request::LimitsReached => send(stream, self.limits_reached()).await,
            Request::AwaitOutOfMemory => {
                let cgroup = processes.cgroup.as_ref().ok_or(io::ErrorKind::Unsupported)?;
                cgroup.await_oom_kill().await;
                send(stream, cgroup.task_count()).await
            }
            Request::KillLargest { min_bytes } => send(stream, usage::kill_largest(processes, min_bytes).await?).await,
            Request::MeasureCpu(window) => send(stream, usage::measure_cpu(window).await).await,
            Request::Usage => send(stream, usage::so_far(disk)).await,
            Request::EnableSudo => {
                self.sudo.enable(processes)?;
                send_done(stream).await
            }
            Request::Terminate => {
                processes::terminate_all().await;
                send_done(stream).await
            }
            Request::Trust { digest } => {
                self.install_roots(digest, stream).await?;
                send_done(stream).await
            }
            Request::SetClock(time) => {
                platform.set_clock(time)?;
                send_done(stream).await
            }

            // These serve snapshots and saved files.
            Request::Monitor => {
                hooks.begin_monitoring()?;
                send_done(stream).await
            }
            Request::Halt => {
                self.halt().await?;
                send_done(stream).await
            }
            Request::HaltAndInspect => {
                hooks.try_reseeding().await;
                self.halt().await?;
                send(stream, hooks.findings()?).await
            }
            Request::Proceed => {
                processes.resume();
                send_done(stream).await
            }
            Request::Export => layer::export(disk.upper_layer()?, stream).await,
            Request::Import {} => {
                let result = layer::import(stream).await;
                send_result(stream, result).await
            }
            Request::Delta(request) => changes.send_delta(request, disk, processes, link, stream).await,
            Request::Summarize => layer::summarize_paths(stream).await,

            // These run commands.
            Request::Exec(mut exec) => {
                // A command inherits the function's variables, and its own take precedence.
                let own_variables = std::mem::replace(&mut exec.program.env, function.variables());
                exec.program.env.extend(own_variables);
                commands.run(processes, exec, stream).await
            }
            Request::Attach(pid) => commands.attach(pid, stream).await,
            Request::Follow(pid) => commands.follow(pid, stream).await,
            Request::Feed { pid, closes } => {
                let result = async { commands.find(pid)?.write_stdin(stream, closes).await }.await;
                send_result(stream, result).await
            }
            Request::Signal { pid, number } => {
                let result = commands.find(pid).and_then(|command| command.signal(number));
                send_result(stream, result).await
            }
            Request::Resize { pid, window } => {
                let result = commands.find(pid).and_then(|command| command.resize(window));
                send_result(stream, result).await
            }
            Request::Commands => send_list(stream, commands.list()).await,
            Request::AwaitCommands => {
                commands.until_none_is_busy().await;
                send_done(stream).await
            }

            // These work on files.
            Request::ReadFile(path) => files::read(Path::new(&path), stream).await,
            Request::WriteFile { path, user, mode } => {
                let result = files::write(processes, Path::new(&path), &user, mode, stream).await;
                send_result(stream, result.context(&format!("write {path}"))).await
            }
            Request::RemoveFile(path) => {
                processes.until_resumed().await;
                let result = files::remove(Path::new(&path));
                send_result(stream, result.context(&format!("remove {path}"))).await
            }
            Request::Pack(selection) => files::pack(&selection, stream).await,
            Request::Unpack(destination) => {
                let result = files::unpack(&destination, disk, stream).await;
                send_result(stream, result).await
            }
            Request::EnsureFolder(folder) => send_result(stream, files::ensure_folder(&folder)).await,
            Request::Path(request) => files::answer_path_request(request, processes, watchers, stream).await,
        }
    }

    /// Halts all user processes, so that a snapshot can be taken.
    async fn halt(&self) -> io::Result<()> {
        // These are listed first, because the halt stops processes too.
        let stopped_by_user: Vec<_> = procfs::processes().filter(|&process| procfs::is_stopped(process)).collect();
        self.processes.halt().await?;
        self.hooks.before_snapshot(&stopped_by_user);
        Ok(())
    }

    fn limits_reached(&self) -> LimitsReached {
        LimitsReached {
            exit: self.function.server().ok().and_then(|server| server.try_wait()),
            disk_is_full: self.disk.is_full(),
            process_limit: self.processes.limit_if_reached(),
            is_out_of_memory: self.processes.cgroup.as_ref().is_some_and(Cgroup::had_recent_oom_kill),
        }
    }

    /// Reads root certificates from `stream`, and makes programs trust them. A failure to write them is reported only
    /// the first time; later, programs keep the roots that they have.
    async fn install_roots(&self, digest: String, stream: &mut Stream) -> io::Result<()> {
        let mut pem = String::new();
        stream.read_to_string(&mut pem).await?;

        let is_first_install = self.roots_digest.borrow().is_empty();
        match trust::write_bundles(&pem) {
            Ok(()) => *self.roots_digest.borrow_mut() = digest,
            Err(error) if is_first_install => return Err(error),
            // User code that runs as root may have damaged the folder. That must not keep the sandbox from waking.
            Err(_) => {}
        }
        Ok(())
    }
}

/// Returns whether a request can give new work to a process that was restored from a snapshot. Such a request must wait
/// until the process has reseeded its random generators.
fn can_run_a_handler(request: &Request) -> bool {
    matches!(
        request,
        Request::Connect(_)
            | Request::Serve(_)
            | Request::OfferDirect { .. }
            | Request::Run(_)
            | Request::Exec(_)
            | Request::Feed { .. }
            | Request::Signal { .. }
            | Request::AwaitRuntime { .. }
            | Request::Invoke(_)
    )
}
