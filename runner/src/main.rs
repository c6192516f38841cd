//! The `hearth` program: the command line, the front door, the records, and the wiring of all the rest.

mod allowance;
mod backup;
mod cli;
mod cluster;
mod config;
mod data_dir;
mod db;
mod egress;
mod error;
mod failpoint;
mod functions;
mod heap;
mod http;
mod keys;
mod logs;
mod metrics;
mod migration;
mod orgs;
mod sandboxes;
mod secrets;
mod server;
mod services;
mod setup;
mod storage;
mod templates;
mod traces;
mod triggers;

fn main() -> std::process::ExitCode {
    cli::main()
}

/// 16 random hex digits behind a prefix.
fn new_id(prefix: &str) -> String {
    format!("{prefix}-{:016x}", rand::random::<u64>())
}

/// Runs work that blocks, off the threads that serve.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => std::panic::resume_unwind(Box::new("the runtime has shut down")),
    })
}
