//! The load harness behind `hearth loadtest`. It uses only Hearth's public interface, so it works against a remote
//! server, or against any URL.
//!
//! The user's [`Options`] become a [`Plan`]. [`run`] prepares the plan's `workload` on the server, and `drive` makes
//! its requests at the times that `arrivals` gives. `record` collects the results for a [`Report`], which `text`,
//! `compare` and `html` render.

mod arrivals;
mod compare;
mod drive;
mod failure;
mod histogram;
mod html;
mod options;
mod plan;
mod record;
mod replay;
mod report;
mod server;
mod text;
mod threshold;
mod workload;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub use self::compare::comparison;
pub use self::drive::StatusLine;
pub use self::html::page;
pub use self::options::Options;
pub use self::plan::Plan;
pub use self::report::Report;
use self::report::Run;
pub use self::server::Server;
pub use self::text::summary;
use self::workload::Workload;

/// Carries out a plan, and passes status lines to `show` meanwhile. If `stop` is cancelled, this returns the results
/// so far. Whatever the run created on the server is removed in every case.
pub async fn run(
    plan: &Plan,
    server: Server,
    stop: &CancellationToken,
    show: &dyn Fn(StatusLine),
) -> anyhow::Result<Run> {
    show(StatusLine::Step(format!("{}: {}", plan.name, plan.load)));
    let workload = Arc::new(Workload::new(plan, server));
    let outcome = match workload.prepare().await {
        Ok(()) => Ok(drive::drive(plan, workload.clone(), stop, show).await),
        Err(error) => Err(error),
    };

    if let Err(error) = workload.clean_up().await {
        let run_id = &workload.run_id;
        show(StatusLine::Step(format!("warning: what is named or labelled {run_id} is left on the server: {error:#}")));
    }
    outcome
}
