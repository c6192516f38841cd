//! The load harness. It uses only Hearth's public interface, so it works against a remote server, or any URL.

mod arrivals;
mod drive;
mod html;
mod options;
mod record;
mod report;
mod scenario;
mod server;
mod text;
mod threshold;

pub use html::page;
pub use options::{Options, Plan};
pub use report::Report;
pub use server::Server;
pub use text::{comparison, summary};
use tokio_util::sync::CancellationToken;

use crate::report::Run;
use crate::scenario::Work;

pub enum News {
    /// It stays on the screen.
    Step(String),
    /// It replaces the last one.
    Progress(String),
}

/// Once `stop` is cancelled, it gives what it has. Whatever it made on the server is removed in any case.
pub async fn run(plan: &Plan, server: Server, stop: &CancellationToken, tell: &dyn Fn(News)) -> anyhow::Result<Run> {
    tell(News::Step(format!("{}: {}", plan.name, plan.load)));
    let work = std::sync::Arc::new(Work::new(plan, server));
    let outcome = match work.prepare().await {
        Ok(()) => Ok(drive::drive(plan, work.clone(), stop, tell).await),
        Err(error) => Err(error),
    };
    if let Err(error) = work.clear_up().await {
        tell(News::Step(format!("warning: what is named or labelled {} is left on the server: {error:#}", work.mark)));
    }
    outcome
}
