//! Describes a build, and works out the keys under which its results are cached.
//!
//! The keys are stored in the database. A change to what goes into them makes every user's builds run again.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use hearth_db::Release;
use hearth_pool::Pinned;
use hearth_templates::dockerfile::Files;
use hearth_templates::image::Defaults;
use hearth_templates::project::{BuildFile, FileContent, Step};
use serde::Serialize;

use super::build_log::BuildLog;
use crate::egress::EgressContext;
use crate::setup::digest;
use crate::storage::Scratch;

/// What the caller of a deploy or a template build may choose.
#[derive(Clone, Default)]
pub struct BuildOptions {
    /// The id of the release that the client has uploaded as the image to begin from. For a Dockerfile, this has the
    /// id of each of its images, separated by commas.
    pub source: Option<String>,
    pub no_cache: bool,
    /// Whether a deploy also moves the function's sessions to the new version.
    pub upgrade_sessions: bool,
    pub build_log: BuildLog,
    /// Gets the index of each step as that begins.
    pub on_step: Option<Arc<dyn Fn(usize) + Send + Sync>>,
}

/// What a build makes, which decides how much memory it gets.
#[derive(Debug, Clone, Copy)]
pub enum Product {
    /// A layer of a function, or of a template for E2B's SDKs, that has this much `memory`.
    Function {
        memory_bytes: u64,
    },
    Template,
    Builtin,
}

/// What lets a build's steps act as the function itself does.
pub struct FunctionIdentity {
    pub user: String,
    pub egress: Arc<EgressContext>,
}

/// Files that a Dockerfile's step copies.
pub struct PackedFiles {
    /// The folder that holds their tar.
    pub folder: Scratch,
    pub digest: String,
}

/// Steps to run in one sandbox, whose changes become one layer.
pub struct Job {
    pub org: String,
    /// The layers that the steps run on, from the bottom up.
    pub layers: Vec<Pinned>,
    /// Identifies the content of `layers` in the cache keys.
    pub seed: String,
    pub steps: Vec<Step>,
    pub env: BTreeMap<String, String>,
    /// The folder that the steps run in.
    pub dir: String,
    pub product: Product,
    /// The id of the new release's parent.
    pub parent: Option<String>,
    /// The user, variables and so on that sandboxes get from the new release.
    pub defaults: Defaults,
    /// The id of the user who is to own whatever the steps leave in `/app`.
    pub app_owner: Option<u32>,
    /// Whether the state after each step is cached, and not only the result.
    pub caches_steps: bool,
    /// The index of the first step that runs even if its result is cached.
    pub first_forced_step: Option<usize>,
    /// Without this, the steps run as root, with a build's egress and package indexes.
    pub function: Option<FunctionIdentity>,
    /// Whether the account `user` has `sudo` in the steps.
    pub has_sudo: bool,
    /// All that the steps copy from outside the sandbox.
    pub packed: HashMap<Files, PackedFiles>,
}

/// Returns a cache key: 32 hex digits of a digest of the input's JSON.
pub fn key(input: &impl Serialize) -> String {
    blake3::hash(&serde_json::to_vec(input).unwrap_or_default()).to_hex()[..32].into()
}

impl Job {
    /// Returns a template's job that runs `steps` on `layers`, which are those of `parent`.
    pub fn on(org: &str, parent: &Release, layers: Vec<Pinned>, steps: Vec<Step>) -> Self {
        Self {
            org: org.into(),
            layers,
            seed: parent.id.clone(),
            steps,
            env: BTreeMap::new(),
            dir: "/".into(),
            product: Product::Template,
            parent: Some(parent.id.clone()),
            defaults: Defaults::default(),
            app_owner: None,
            caches_steps: false,
            first_forced_step: None,
            function: None,
            has_sudo: false,
            packed: HashMap::new(),
        }
    }

    pub(super) fn user(&self) -> &str {
        self.function.as_ref().map_or("root", |function| &function.user)
    }

    /// Returns a key for each step, which covers that step and everything before it. This function blocks.
    pub(super) fn step_keys(&self) -> io::Result<Vec<String>> {
        // A function's own variables hold its secrets, which could be guessed from a key.
        let env = self.function.is_none().then_some(&self.env);
        let mut keys: Vec<String> = Vec::new();
        for step in &self.steps {
            let before = keys.last().unwrap_or(&self.seed);
            let step_key = match step {
                Step::Packages(names) => key(&(before, names)),
                Step::Files(files) => key(&(before, files.iter().map(file_identity).collect::<io::Result<Vec<_>>>()?)),
                Step::Shell(line) => key(&(before, line, env, &self.dir)),
                Step::Program { argv, .. } => key(&(before, argv, env, &self.dir)),
                Step::Instruction { actions, .. } => {
                    let packed = step.copied_files().filter_map(|files| self.packed.get(files));
                    key(&(before, actions, packed.map(|packed| &packed.digest).collect::<Vec<_>>()))
                }
            };
            keys.push(step_key);
        }
        Ok(keys)
    }

    /// Returns the key of the release that the job makes.
    pub(super) fn result_key(&self, step_keys: &[String]) -> String {
        key(&(step_keys.last().unwrap_or(&self.seed), &self.defaults, self.app_owner))
    }
}

/// Returns a file's path, its mode, and a digest of its content.
fn file_identity(file: &BuildFile) -> io::Result<(&str, u32, String)> {
    let content = match &file.content {
        FileContent::Text(text) => key(text),
        FileContent::OnHost(path) => digest([path.as_path()])?,
    };
    Ok((&file.path, file.mode, content))
}
