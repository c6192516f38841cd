//! PID 1 of every sandbox: builds the root, runs the function's program, and serves the host over the link.
//!
//! It has one thread and no periodic timer, so an idle sandbox makes no system call.

mod account;
mod cage;
mod egress;
mod execution;
mod executions;
mod files;
mod function;
mod hooks;
mod lambda;
mod layer;
mod output;
mod paths;
mod platform;
mod ports;
mod processes;
mod procfs;
mod program;
mod ready;
mod relay;
mod root;
mod serve;
mod tracer;
mod watch;

use std::io;
use std::process::ExitCode;
use std::rc::Rc;

use hearth_link::handshake::{self, Hello, Incarnation, Welcome};
use hearth_link::{Link, Side};
use tokio::runtime::Runtime;
use tokio::task::LocalSet;

use crate::egress::Egress;
use crate::platform::{Platform, Socket};
use crate::serve::Guest;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Err(error) = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        eprintln!("hearth-guest: {error}");
    }
    ExitCode::FAILURE
}

/// All that belongs to one incarnation. A restored copy drops it unpolled, and makes its own.
///
/// That includes the event loop: after a restore, gVisor's epoll may report descriptors that were removed from it long
/// before, and tokio would take their tokens for live pointers.
struct Life {
    incarnation: Incarnation,
    link: Link,
    tasks: LocalSet,
    runtime: Runtime,
}

fn run(arguments: &[&str]) -> io::Result<()> {
    let (platform, root, cage) = Platform::enter(arguments)?;
    let guest = Rc::new(Guest::new(platform, root.disk, cage)?);
    let egress = Rc::new(Egress::listen()?);
    let mut last: Option<Life> = None;
    loop {
        let Some(socket) = guest.platform.await_host()? else { continue };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let received = last.as_ref().map_or(0, |life| life.link.received());
        let hello = Hello { received, roots: guest.roots.borrow().clone() };
        let greet = async { handshake::greet(&mut Socket::register(&socket)?, &hello).await };
        let Some(Ok(welcome)) = runtime.block_on(unless_superseded(&guest.platform, greet)) else { continue };
        guest.platform.refresh(&welcome)?;
        let Welcome { incarnation, received, .. } = welcome;

        let life = match last.take().filter(|life| life.incarnation == incarnation) {
            Some(life) => life,
            None => {
                root.identity.set(&incarnation.sandbox)?;
                egress.renew()?;
                let link = Link::new(Side::Guest);
                let tasks = LocalSet::new();
                tasks.spawn_local(guest.clone().serve(link.clone()));
                tasks.spawn_local(guest.processes.clone().keep_reaping());
                tasks.spawn_local(guest.processes.clone().keep_watching_memory());
                tasks.spawn_local(guest.executions.clone().follow_all());
                tasks.spawn_local(guest.lambda.clone().keep_serving());
                tasks.spawn_local(egress.clone().keep_resolving());
                tasks.spawn_local(egress.clone().keep_accepting(link.clone()));
                tasks.spawn_local(guest.hooks.after_restore());
                guest.processes.proceed();
                Life { incarnation, link, tasks, runtime }
            }
        };
        // As a task, it runs right after those that wake it. Otherwise there would be a system call in between.
        let link = life.link.clone();
        let guest = guest.clone();
        let pump = life.tasks.spawn_local(async move {
            let pump = async { link.pump(&mut Socket::register(&socket)?, received).await.map_err(io::Error::other) };
            unless_superseded(&guest.platform, pump).await
        });
        life.tasks.block_on(&life.runtime, pump)?.transpose()?;
        last = Some(life);
    }
}

async fn unless_superseded<T>(platform: &Platform, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        outcome = work => Some(outcome),
        Ok(()) = platform.superseded() => None,
    }
}

/// Adds the failed step to an error.
trait Step<T> {
    fn step(self, what: &str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, what: &str) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("cannot {what}: {error}")))
    }
}
