//! The guest is PID 1 of every sandbox. It builds the root filesystem, runs the function's program, and answers the
//! host's requests over the link.
//!
//! This file holds the outer loop, which waits for the host, shakes hands, and runs the link until its socket ends.
//! [`serve`] is where each request is dispatched. The guest has one thread and no periodic timer, so an idle sandbox
//! makes no system call.

mod account;
mod cgroup;
mod changes;
mod commands;
mod direct;
mod egress;
mod error;
mod files;
mod function;
mod hooks;
mod lambda;
mod layer;
mod output;
mod platform;
mod ports;
mod processes;
mod procfs;
mod program;
mod ready;
mod relay;
mod reply;
mod root;
mod serve;
mod sudo;
mod tracer;
mod usage;

use std::io;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::rc::Rc;

use hearth_link::handshake::{self, Hello, Incarnation, Welcome};
use hearth_link::{Link, Side};
use tokio::runtime::Runtime;
use tokio::task::LocalSet;

use crate::egress::Egress;
use crate::platform::{HostSocket, Platform, Startup};
use crate::serve::Guest;

fn main() -> ExitCode {
    if sudo::is_own_name() {
        return sudo::main();
    }
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if let Err(error) = run(&arguments) {
        eprintln!("hearth-guest: {error}");
    }
    ExitCode::FAILURE
}

/// Sets the sandbox up, and then serves one socket from the host after another. Returns only with an error.
fn run(arguments: &[&str]) -> io::Result<()> {
    let Startup { platform, root, cgroup } = Platform::enter(arguments)?;
    let guest = Rc::new(Guest::new(platform, root.disk, cgroup)?);
    let egress = Rc::new(Egress::listen()?);

    let mut previous: Option<EventLoop> = None;
    loop {
        let Some(socket) = guest.platform.await_host()? else { continue };
        // The handshake needs a new tokio runtime, because after a restore the previous runtime must not be polled.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;

        let hello = Hello {
            received: previous.as_ref().map_or(0, |previous| previous.link.received()),
            roots: guest.roots_digest.borrow().clone(),
        };
        let greet = async { handshake::greet(&mut HostSocket::register(&socket)?, &hello).await };
        let Some(Ok(welcome)) = runtime.block_on(unless_superseded(&guest.platform, greet)) else { continue };
        guest.platform.refresh_clock_and_entropy(&welcome)?;
        let Welcome { incarnation, received, .. } = welcome;

        // The event loop of another incarnation is dropped here, before the new incarnation's tasks are made.
        let same_incarnation = previous.take().filter(|previous| previous.incarnation == incarnation);
        let event_loop = match same_incarnation {
            Some(event_loop) => event_loop,
            None => {
                root.identity.set(&incarnation.sandbox)?;
                EventLoop::start(incarnation, runtime, &guest, &egress)?
            }
        };
        event_loop.run_until_disconnected(&guest, socket, received)?;
        previous = Some(event_loop);
    }
}

/// The link, the tasks and the runtime of one incarnation. A restored sandbox drops the event loop that it finds in its
/// memory without polling it, and starts a new one.
///
/// The runtime cannot be kept either. After a restore, gVisor's epoll may report descriptors that were removed from it
/// long before, and tokio would take their tokens for live pointers.
struct EventLoop {
    incarnation: Incarnation,
    link: Link,
    tasks: LocalSet,
    runtime: Runtime,
}

impl EventLoop {
    /// Spawns the background tasks of a new incarnation, and resumes the user's processes. The first boot is treated
    /// like a restore, so the `after_restore` steps run then too.
    fn start(incarnation: Incarnation, runtime: Runtime, guest: &Rc<Guest>, egress: &Rc<Egress>) -> io::Result<Self> {
        egress.after_restore()?;

        let link = Link::new(Side::Guest);
        let tasks = LocalSet::new();
        tasks.spawn_local(guest.clone().serve(link.clone()));
        tasks.spawn_local(guest.processes.clone().run_reaper());
        tasks.spawn_local(guest.processes.clone().watch_memory());
        tasks.spawn_local(guest.changes.clone().read_events());
        tasks.spawn_local(guest.commands.clone().supervise_all());
        tasks.spawn_local(guest.lambda.clone().accept_connections());
        tasks.spawn_local(guest.sudo.clone().accept_connections(guest.processes.clone()));
        tasks.spawn_local(egress.clone().serve_dns());
        tasks.spawn_local(egress.clone().accept_connections(link.clone()));
        tasks.spawn_local(guest.hooks.after_restore());

        guest.processes.resume();
        Ok(Self { incarnation, link, tasks, runtime })
    }

    /// Runs all tasks until `socket` ends or the host opens another. `host_received` is how many bytes of the link the
    /// host already has.
    fn run_until_disconnected(&self, guest: &Rc<Guest>, socket: UnixStream, host_received: u64) -> io::Result<()> {
        let link = self.link.clone();
        let guest = guest.clone();

        // As a task, the pump runs right after the tasks that wake it. As the future of `block_on`, it would run only
        // after another system call.
        let pump_task = self.tasks.spawn_local(async move {
            let pump = async {
                let mut socket = HostSocket::register(&socket)?;
                link.pump(&mut socket, host_received).await.map_err(io::Error::other)
            };
            unless_superseded(&guest.platform, pump).await
        });
        self.tasks.block_on(&self.runtime, pump_task)?.unwrap_or(Ok(()))
    }
}

/// Runs `work` on the current socket. Gives up and returns `None` if the host opens a new socket meanwhile.
async fn unless_superseded<T>(platform: &Platform, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        outcome = work => Some(outcome),
        Ok(()) = platform.await_new_socket() => None,
    }
}
