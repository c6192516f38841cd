//! Answers the host's requests.

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::rc::Rc;

use hearth_link::message::{self, Channel, LimitsReached, Refusal, Request};
use hearth_link::{Link, Stream};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cage::Cage;
use crate::egress::trust;
use crate::execution::Listener;
use crate::executions::Executions;
use crate::function::Function;
use crate::hooks::Hooks;
use crate::lambda::Lambda;
use crate::platform::Platform;
use crate::processes::Processes;
use crate::root::Disk;
use crate::watch::Watchers;
use crate::{Step, files, layer, paths, ports, procfs, ready, relay};

pub struct Guest {
    pub platform: Platform,
    pub processes: Rc<Processes>,
    pub executions: Rc<Executions>,
    pub lambda: Rc<Lambda>,
    pub hooks: Rc<Hooks>,
    /// The digest of those that it trusts.
    pub roots: RefCell<String>,
    disk: Rc<Disk>,
    function: Function,
    watchers: Watchers,
}

impl Guest {
    pub fn new(platform: Platform, disk: Disk, cage: Option<Cage>) -> io::Result<Self> {
        let processes = Rc::new(Processes::new(cage));
        let disk = Rc::new(disk);
        Ok(Self {
            platform,
            function: Function::new(processes.clone(), disk.clone())?,
            processes,
            executions: Rc::default(),
            lambda: Rc::default(),
            hooks: Rc::new(Hooks::install()?),
            roots: RefCell::default(),
            watchers: Watchers::default(),
            disk,
        })
    }

    pub async fn serve(self: Rc<Self>, link: Link) {
        while let Some((mut stream, request)) = link.accept().await {
            let guest = self.clone();
            tokio::task::spawn_local(async move {
                // Whatever is still being done for a stream that the host has dropped is given up.
                let handle = stream.handle();
                let answer = guest.answer(&request, &mut stream);
                let outcome = tokio::select! {
                    biased;
                    outcome = answer => outcome,
                    () = handle.reset() => Err(io::ErrorKind::ConnectionAborted.into()),
                };
                match outcome {
                    Ok(()) => drop(stream.shutdown().await),
                    Err(error) => stream.reset(error.to_string()),
                }
            });
        }
    }

    async fn halt(&self) -> io::Result<()> {
        let stopped_by_user: Vec<_> = procfs::processes().filter(|&process| procfs::is_stopped(process)).collect();
        self.processes.halt().await?;
        self.hooks.before_snapshot(&stopped_by_user);
        Ok(())
    }

    async fn answer(&self, request: &[u8], stream: &mut Stream) -> io::Result<()> {
        let Self { platform, processes, executions, lambda, hooks, roots, disk, function, watchers } = self;
        let request = Request::decode(request)?;
        if can_run_a_handler(&request) {
            hooks.until_reseeded().await;
        }
        match request {
            Request::Connect(port) => relay::relay(stream, relay::connect(port).await).await,
            Request::Serve(port) => relay::relay(stream, function.connect(port).await).await,
            Request::Run(variables) => function.run(&variables, stream).await,
            Request::Output(Channel::Stdout) => function.stdout.forward(stream).await,
            Request::Output(Channel::Stderr) => function.stderr.forward(stream).await,
            Request::Prepare(program) => send(stream, function.prepare(program)?).await,
            Request::Start(program) => send(stream, function.prepare(program).and_then(|()| function.start())?).await,
            Request::AwaitExit => send(stream, function.server()?.exit().await).await,
            Request::Exits => function.tell_exits(stream).await,
            Request::AwaitPort(port) => confirm(stream, relay::await_port(port)).await,
            Request::AwaitOtherPort(port) => send(stream, ports::await_other(port).await).await,
            Request::LimitsReached => {
                let exit = function.server().ok().and_then(|server| server.exit_now());
                let disk_is_full = disk.is_full();
                let process_limit = processes.limit_if_reached();
                let is_out_of_memory = processes.cage.as_ref().is_some_and(Cage::is_just_out_of_memory);
                send(stream, LimitsReached { disk_is_full, is_out_of_memory, process_limit, exit }).await
            }
            Request::AwaitOutOfMemory => {
                let cage = processes.cage.as_ref().ok_or(io::ErrorKind::Unsupported)?;
                cage.next_kill().await;
                send(stream, cage.tasks()).await
            }
            Request::Trust { digest } => {
                let mut pem = String::new();
                stream.read_to_string(&mut pem).await?;
                match trust::write(&pem) {
                    Ok(()) => drop(roots.replace(digest)),
                    Err(error) if roots.borrow().is_empty() => return Err(error),
                    // A user's root may have spoilt the folder. That must not keep the sandbox from waking.
                    Err(_) => {}
                }
                send(stream, ()).await
            }
            Request::SetClock(time) => send(stream, platform.set_clock(time)?).await,
            Request::Halt => send(stream, self.halt().await?).await,
            Request::Proceed => confirm(stream, async { processes.proceed() }).await,
            Request::Export => layer::export(disk.upper_layer()?, stream).await,
            Request::Import { except } => {
                let outcome = layer::import(stream, except.as_deref().map(Path::new)).await;
                reply(stream, outcome).await
            }
            Request::Exec(mut exec) => {
                exec.program.env = function.variables().chain(exec.program.env).collect();
                executions.run(processes, exec, stream).await
            }
            Request::Attach(pid) => tell(stream, executions.find(pid).map(|execution| execution.listen())).await,
            Request::Follow(pid) => tell(stream, executions.follow_running(pid)).await,
            Request::Feed { pid, closes } => {
                let outcome = async { executions.find(pid)?.feed(stream, closes).await }.await;
                reply(stream, outcome).await
            }
            Request::Signal { pid, number } => {
                reply(stream, executions.find(pid).and_then(|found| found.signal(number))).await
            }
            Request::Resize { pid, window } => {
                reply(stream, executions.find(pid).and_then(|found| found.resize(window))).await
            }
            Request::Commands => send_list(stream, executions.list()).await,
            Request::AwaitCommands => confirm(stream, executions.until_none_runs()).await,
            Request::ReadFile(path) => files::read(Path::new(&path), stream).await,
            Request::WriteFile { path, user, mode } => {
                let outcome = files::write(processes, Path::new(&path), &user, mode, stream).await;
                reply(stream, outcome.step(&format!("write {path}"))).await
            }
            Request::RemoveFile(path) => {
                processes.until_proceeding().await;
                reply(stream, files::remove(Path::new(&path)).step(&format!("remove {path}"))).await
            }
            Request::Path(request) => paths::answer(request, processes, watchers, stream).await,
            Request::StartRuntime(program) => {
                lambda.listen()?;
                send(stream, function.prepare(program).and_then(|()| function.start())?).await
            }
            Request::AwaitRuntime { is_copy } => send(stream, lambda.await_runtime(is_copy).await?).await,
            Request::Invoke(invocation) => lambda.invoke(function, invocation, stream).await,
            Request::StartPrepared { is_lambda } => {
                if is_lambda {
                    lambda.listen()?;
                }
                send(stream, function.start()?).await
            }
            Request::AwaitAccepting(port) => confirm(stream, ready::await_accepting(port)).await,
            Request::AwaitSettled => confirm(stream, ready::await_settled()).await,
            Request::Monitor => send(stream, hooks.begin_monitoring()?).await,
            Request::HaltAndInspect => {
                hooks.try_reseeding().await;
                self.halt().await?;
                send(stream, hooks.findings()?).await
            }
        }
    }
}

/// Whether a request can make a process that is in the snapshot do new work, for which that must have been reseeded.
fn can_run_a_handler(request: &Request) -> bool {
    matches!(
        request,
        Request::Connect(_)
            | Request::Serve(_)
            | Request::Run(_)
            | Request::Exec(_)
            | Request::Feed { .. }
            | Request::Signal { .. }
            | Request::AwaitRuntime { .. }
            | Request::Invoke(_)
    )
}

async fn tell(stream: &mut Stream, listener: io::Result<Listener>) -> io::Result<()> {
    match listener {
        Ok(listener) => {
            reply(stream, Ok(())).await?;
            listener.tell(stream).await
        }
        Err(error) => reply::<()>(stream, Err(error)).await,
    }
}

pub async fn send(stream: &mut Stream, message: impl Serialize) -> io::Result<()> {
    stream.write_all(&message::encode(&message)?).await
}

async fn confirm(stream: &mut Stream, work: impl Future<Output = ()>) -> io::Result<()> {
    work.await;
    send(stream, ()).await
}

/// A refusable reply.
pub async fn reply<T: Serialize>(stream: &mut Stream, outcome: io::Result<T>) -> io::Result<()> {
    let refusal = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Refusal::NotFound(error.to_string()),
        io::ErrorKind::StorageFull => Refusal::DiskFull,
        _ => Refusal::Invalid(error.to_string()),
    };
    send(stream, outcome.map_err(refusal)).await
}

pub async fn send_list<T: Serialize>(stream: &mut Stream, items: impl IntoIterator<Item = T>) -> io::Result<()> {
    for item in items.into_iter().map(Some).chain([None]) {
        send(stream, item).await?;
    }
    Ok(())
}
