//! This module runs a template's start command, and waits until its ready check passes.
//!
//! Unlike a function's program, a start command need not serve anything, and may end once it has done its work.

use std::time::Duration;

use hearth_link::exec::{Event, Exec};
use hearth_link::message::{Exit, Program, Refusal, Request};
use tokio::time::{Instant, sleep, timeout};

use crate::sandbox::{Sandbox, WorkError};

const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// The pause between two checks is the time waited so far, divided by this.
const PAUSE_DIVISOR: u32 = 8;
/// Runs its arguments without the guest's hooks. A check's own random draws are in no snapshot, and must not count.
const WITHOUT_HOOKS: [&str; 4] = ["/bin/sh", "-c", "unset LD_PRELOAD; exec \"$@\"", "sh"];

/// A command that is started in every sandbox of a template.
#[derive(Clone)]
pub struct StartCommand {
    pub program: Program,
    /// A command that exits with 0 once the sandbox is ready. It runs like `program`, and may be empty.
    pub ready_check: Vec<String>,
    /// How long the ready check may go on failing.
    pub timeout: Duration,
}

impl StartCommand {
    /// Starts the command, and waits until the sandbox is ready. This fails as soon as the command does.
    pub(crate) async fn run(&self, sandbox: &Sandbox) -> Result<(), String> {
        let started = sandbox.ask_with_timeout::<()>(&Request::StartInBackground(self.program.clone())).await;
        started.map_err(|cause| format!("the start command was not run: {cause}"))?;
        tokio::select! {
            biased;
            Ok(exit) = await_failure(sandbox) => Err(format!("the start command {exit}")),
            outcome = timeout(self.timeout, self.await_ready(sandbox)) => outcome.unwrap_or_else(|_| {
                Err(format!("the ready check has not passed within {}", humantime::format_duration(self.timeout)))
            }),
        }
    }

    async fn await_ready(&self, sandbox: &Sandbox) -> Result<(), String> {
        let began = Instant::now();
        while !self.ready_check.is_empty() {
            match self.check(sandbox).await {
                Ok(Exit::Code(0)) => break,
                Ok(_) => sleep((began.elapsed() / PAUSE_DIVISOR).clamp(MIN_PAUSE, MAX_PAUSE)).await,
                Err(WorkError::Refused(Refusal::Invalid(cause) | Refusal::NotFound(cause))) => {
                    return Err(format!("the ready check was not run: {cause}"));
                }
                Err(_) => return Err(sandbox.explain_failure("the ready check was not run").await),
            }
        }
        Ok(())
    }

    async fn check(&self, sandbox: &Sandbox) -> Result<Exit, WorkError> {
        let argv = WITHOUT_HOOKS.map(String::from).into_iter().chain(self.ready_check.clone()).collect();
        let (_pid, mut events) =
            sandbox.exec(Exec::plain(Program { argv, ..self.program.clone() }), Vec::new()).await?;
        loop {
            if let Event::Ended(ending) = events.next().await? {
                return Ok(ending.exit);
            }
        }
    }
}

/// Waits until the start command has failed. If it exits with 0, this never returns.
async fn await_failure(sandbox: &Sandbox) -> std::io::Result<Exit> {
    match sandbox.ask(&Request::AwaitExit).await? {
        Exit::Code(0) => std::future::pending().await,
        exit => Ok(exit),
    }
}
