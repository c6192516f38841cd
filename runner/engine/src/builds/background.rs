//! Keeps track of the builds that run with no caller attached, whose clients ask for their state from time to time.
//!
//! The state is in the memory of the host that runs the build. A build's id says which host that is.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use hearth_model::clock;
use hearth_model::config::TemplateRef;
use hearth_templates::image::SandboxDefaults;
use parking_lot::Mutex;

use super::Builds;
use super::build_id::{host_digits, new_build_id};
use crate::error::{Code, Error, ForwardTarget, Result};

/// When an org has this many builds, its oldest that is not running is forgotten.
const MAX_BUILDS_PER_ORG: usize = 100;
/// How much of its steps' output a build's log keeps.
const MAX_LOG_BYTES: usize = 1 << 20;
/// What each line counts for on top of its text.
const LINE_BYTES: usize = 48;

/// The builds of each org, from the oldest on.
pub(super) type BackgroundBuilds = Mutex<HashMap<String, VecDeque<Arc<BackgroundBuild>>>>;

pub struct BackgroundBuild {
    pub id: String,
    pub org: String,
    /// The tags that the release will get.
    pub targets: Vec<TemplateRef>,
    pub limits: SandboxDefaults,
    state: Mutex<BuildState>,
    pub(super) stage: Arc<Mutex<Stage>>,
    log: Mutex<Log>,
}

#[derive(Clone)]
pub enum BuildState {
    /// The client is still uploading files.
    Waiting,
    Running,
    Succeeded,
    Failed(Stage, Error),
}

/// The part of its work that a build is at.
#[derive(Clone, Copy)]
pub enum Stage {
    Source,
    /// The instruction with this index.
    Instruction(usize),
    StartCommand,
}

#[derive(Clone)]
pub struct LogLine {
    /// Milliseconds since the Unix epoch.
    pub at: i64,
    pub text: String,
}

#[derive(Default)]
struct Log {
    lines: Vec<LogLine>,
    bytes: usize,
}

impl BackgroundBuild {
    pub fn state(&self) -> BuildState {
        self.state.lock().clone()
    }

    pub fn log_lines(&self, offset: usize, limit: usize) -> Vec<LogLine> {
        self.log.lock().lines.iter().skip(offset).take(limit).cloned().collect()
    }

    /// Marks the build as running. Returns false if it has been started before.
    pub(crate) fn begin(&self) -> bool {
        let mut state = self.state.lock();
        let is_waiting = matches!(*state, BuildState::Waiting);
        if is_waiting {
            *state = BuildState::Running;
        }
        is_waiting
    }

    pub(crate) fn set_stage(&self, stage: Stage) {
        *self.stage.lock() = stage;
    }

    pub(crate) fn add_line(&self, mut text: String) {
        let mut log = self.log.lock();
        if log.bytes > MAX_LOG_BYTES {
            return;
        }
        log.bytes += text.len() + LINE_BYTES;
        if log.bytes > MAX_LOG_BYTES {
            text = format!("the log is full at {} KiB, and the build goes on", MAX_LOG_BYTES >> 10);
        }
        log.lines.push(LogLine { at: clock::now(), text });
    }

    pub(crate) fn end(&self, outcome: Result<()>) {
        let stage = *self.stage.lock();
        *self.state.lock() = outcome.map_or_else(|error| BuildState::Failed(stage, error), |()| BuildState::Succeeded);
    }
}

impl Builds {
    /// Registers a build that has yet to be started.
    pub async fn add_background_build(
        &self,
        org: &str,
        mut targets: Vec<TemplateRef>,
        limits: SandboxDefaults,
    ) -> Result<Arc<BackgroundBuild>> {
        let id = new_build_id(&self.services.db.node);
        targets.extend(targets.first().map(|target| TemplateRef { name: target.name.clone(), tag: Some(id.clone()) }));
        for target in &targets {
            self.check_can_tag(org, target).await?;
        }
        let build = Arc::new(BackgroundBuild {
            id,
            org: org.into(),
            targets,
            limits,
            state: Mutex::new(BuildState::Waiting),
            stage: Arc::new(Mutex::new(Stage::Source)),
            log: Mutex::default(),
        });

        let mut all = self.background.lock();
        let builds = all.entry(org.into()).or_default();
        if builds.len() == MAX_BUILDS_PER_ORG {
            let oldest = builds.iter().position(|build| !matches!(build.state(), BuildState::Running));
            let full = || Code::Overloaded.because(format!("{MAX_BUILDS_PER_ORG} builds are under way; try again"));
            builds.remove(oldest.ok_or_else(full)?);
        }
        builds.push_back(build.clone());
        Ok(build)
    }

    /// Returns one of the org's builds. Fails with a [`ForwardTarget`] if another host has it.
    pub fn background_build(&self, org: &str, id: &str) -> Result<Arc<BackgroundBuild>> {
        if let Some(build) = self.background.lock().get(org).into_iter().flatten().find(|build| build.id == id) {
            return Ok(build.clone());
        }
        if let Some(cluster) = &self.services.cluster {
            let view = cluster.view.borrow();
            let mut others = view.nodes.values().filter(|node| node.is_alive() && node.id != cluster.node);
            if let Some(node) = others.find(|node| id.starts_with(&host_digits(&node.id))) {
                return Err(ForwardTarget::Host(node.id.clone()).into());
            }
        }
        Err(Code::NotFound.because(format!(
            "there is no build {id:?}. If its server has stopped meanwhile, build again; finished steps are cached"
        )))
    }
}
