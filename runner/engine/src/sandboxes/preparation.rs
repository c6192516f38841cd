//! Gets a template ready for its first sandbox, for callers who cannot wait as long as that may take.
//!
//! A built-in template may have to be built, and any template's start command has to run once on each host. That work
//! goes on while callers come and go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hearth_db::Release;
use hearth_model::config::TemplateRef;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::registry::Sandboxes;
use crate::builds::BuildLog;
use crate::error::{Code, Result};
use crate::failpoint::hurried;

/// How long one caller waits. E2B's SDKs try four times, with a second between, and give up after a minute.
const MAX_WAIT: Duration = Duration::from_secs(13);
const MAX_UNREAD_LINES: usize = 256;

/// The work on one template.
#[derive(Clone)]
pub(super) struct Preparation {
    outcome: Shared<BoxFuture<'static, Result<()>>>,
    current_step: watch::Receiver<String>,
}

/// The preparations that are under way, by org and template.
pub(super) type Preparations = Mutex<HashMap<(String, String), Preparation>>;

impl Sandboxes {
    /// Returns once a sandbox of the template can start without delay. If that takes too long, the error is
    /// [`Code::Preparing`].
    pub async fn await_template(self: &Arc<Self>, org: &str, wanted: &TemplateRef) -> Result<()> {
        let key = (org.to_owned(), wanted.to_string());
        let begin = || self.begin_preparation(org.into(), wanted.clone());
        let Preparation { outcome, current_step } = self.preparations.lock().entry(key).or_insert_with(begin).clone();
        timeout(hurried(MAX_WAIT), outcome).await.unwrap_or_else(|_| {
            let step = current_step.borrow();
            Err(Code::Preparing.because(format!(
                "the template {wanted} is being prepared for its first use, so try again ({})",
                *step
            )))
        })
    }

    fn begin_preparation(self: &Arc<Self>, org: String, wanted: TemplateRef) -> Preparation {
        let sandboxes = self.clone();
        let (step_sender, current_step) = watch::channel("waiting for other builds".to_owned());
        let task = self.services.tasks.spawn(async move {
            let (line_sender, lines) = mpsc::channel(MAX_UNREAD_LINES);
            let preparing = sandboxes.prepare(&org, &wanted, BuildLog::new(Some(line_sender)));
            let (outcome, ()) = tokio::join!(preparing, publish_steps(lines, step_sender));
            sandboxes.preparations.lock().remove(&(org, wanted.to_string()));
            outcome
        });
        let outcome = task.map(|joined| joined.unwrap_or_else(|panic| Err(Code::Unavailable.because(panic))));
        Preparation { outcome: outcome.boxed().shared(), current_step }
    }

    async fn prepare(&self, org: &str, wanted: &TemplateRef, build_log: BuildLog) -> Result<()> {
        let release = self.builds.find(org, wanted, &build_log).await?;
        build_log.say("starting its first sandbox").await;
        self.templates.get(org, &release.id).await?.prepare().await;
        Ok(())
    }

    /// Fails if the release has a start command that does not get a sandbox ready.
    pub(crate) async fn try_start_command(&self, org: &str, release: &Release, build_log: &BuildLog) -> Result<()> {
        if release.defaults.sandbox.start.is_none() {
            return Ok(());
        }
        self.templates.get(org, &release.id).await?.try_start_command(build_log).await
    }
}

/// Publishes each line that announces a step. The output of a built-in template's steps is not for every org to see,
/// because it may name the operator's package mirrors.
async fn publish_steps(mut lines: mpsc::Receiver<String>, current_step: watch::Sender<String>) {
    while let Some(line) = lines.recv().await {
        if let Some(step) = BuildLog::announcement_in(&line) {
            current_step.send_replace(step);
        }
    }
}
