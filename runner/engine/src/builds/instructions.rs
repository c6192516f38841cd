//! Builds a template from the instructions of E2B's SDKs, and keeps the files that they upload for it.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use hearth_db::Release;
use hearth_link::message::SUDO_USER;
use hearth_model::config::{DEFAULT_LIMITS, TemplateRef};
use hearth_templates::archive;
use hearth_templates::dockerfile::{Files, content_digest};
use hearth_templates::image::{Defaults, Login, SandboxDefaults, Start};
use hearth_templates::instructions::{Instruction, in_login_shell, preparation_step};
use hearth_templates::project::Step;

use super::Builds;
use super::admission::wait_for_slot;
use super::background::{BackgroundBuild, Stage};
use super::job::{BuildOptions, Job, PackedFiles, Product, key};
use super::steps::BUILD_DISK_BYTES;
use crate::blocking;
use crate::error::{Code, Result};
use crate::storage::{ARCHIVE, Scratch};

/// The disk of a sandbox whose template chooses none. Code that was written for E2B expects this much.
const DEFAULT_DISK_BYTES: u64 = 10 << 30;

/// What a template starts from.
pub enum Source {
    Template(TemplateRef),
    Image { reference: String, login: Option<Login> },
}

/// All that describes a template, apart from its name and its limits.
pub struct Instructions {
    pub source: Source,
    pub list: Vec<Instruction>,
    /// The index of the first instruction that runs even if its result is cached.
    pub first_forced: Option<usize>,
    pub start_line: Option<String>,
    pub ready_line: Option<String>,
}

fn upload_key(hash: &str) -> String {
    key(&("upload", hash))
}

impl Builds {
    /// Returns whether the org's build cache has the upload with this hash. The client has chosen the hash.
    pub async fn has_upload(&self, org: &str, hash: &str) -> Result<bool> {
        Ok(self.services.db.cached_step(org, &upload_key(hash)).await?.is_some())
    }

    /// Puts the archive in `folder` into the org's build cache.
    pub async fn add_upload(&self, org: &str, hash: &str, folder: Scratch) -> Result<()> {
        self.store_cached_state(org, &upload_key(hash), Arc::new(folder), None).await.map(drop)
    }

    /// Returns the release that the instructions make, and tells `build` how far it has got. This is cancel safe.
    pub(crate) async fn build_instructions(
        self: &Arc<Self>,
        build: &BackgroundBuild,
        instructions: Instructions,
        mut options: BuildOptions,
    ) -> Result<Release> {
        let org = &build.org;
        let _slot = wait_for_slot(&self.recipe_slots, org, &options.build_log).await?;
        let base = self.prepared_base(org, &instructions.source, &options).await?;

        let mut defaults = base.defaults.clone();
        let mut steps = Vec::new();
        // For each step, the index of its instruction.
        let mut origins = Vec::new();
        let mut packed = HashMap::new();
        let mut bytes_left = self.disk_room(org).await?.bytes.min(BUILD_DISK_BYTES);
        for (index, instruction) in instructions.list.iter().enumerate() {
            build.set_stage(Stage::Instruction(index));
            let Some(step) = instruction.evaluate(&mut defaults).map_err(|cause| Code::Invalid.because(cause))? else {
                continue;
            };
            for files in step.copied_files() {
                let packing = self.pack_upload(org, files, &mut bytes_left).await;
                packed.insert(files.clone(), packing.map_err(|error| error.context(step.title()))?);
            }
            steps.push(step);
            origins.push(index);
        }
        let start = start_of(&instructions, &defaults);
        defaults.sandbox = SandboxDefaults { start, ..build.limits.clone() }.on_top_of(&defaults.sandbox);
        if steps.is_empty() && defaults == base.defaults {
            return Ok(base);
        }

        let job = Job {
            product: Product::Function {
                memory_bytes: build.limits.memory_bytes.unwrap_or(DEFAULT_LIMITS.memory_bytes),
            },
            caches_steps: true,
            first_forced_step: instructions.first_forced.map(|first| origins.partition_point(|&index| index < first)),
            has_sudo: true,
            defaults,
            packed,
            ..Job::on(org, &base, self.layers_to_build_on(&base).await?, steps)
        };
        let stage = build.stage.clone();
        options.on_step = Some(Arc::new(move |step| *stage.lock() = Stage::Instruction(origins[step])));
        self.run(job, &options).await
    }

    /// Returns the source's release, with a layer on top if the source lacks what E2B's SDKs need.
    async fn prepared_base(self: &Arc<Self>, org: &str, source: &Source, options: &BuildOptions) -> Result<Release> {
        let build_log = &options.build_log;
        let release = match source {
            Source::Template(template) => self.find(org, template, build_log).await?,
            Source::Image { reference, login } => self.pull_for(org, reference, login.clone(), build_log).await?,
        };
        if release.defaults.sandbox.sudo == Some(true) {
            return Ok(release);
        }

        let mut defaults = release.defaults.clone();
        defaults.sandbox.sudo = Some(true);
        defaults.sandbox.disk_bytes.get_or_insert(DEFAULT_DISK_BYTES);
        // As on E2B, an image's own user and folder do not count.
        if let Source::Image { .. } = source {
            defaults.user = None;
            defaults.workdir = None;
        }
        defaults.user.get_or_insert(SUDO_USER.into());

        let layers = self.layers_to_build_on(&release).await?;
        let steps: Vec<Step> = vec![preparation_step()];
        let job = Job { env: defaults.env.clone(), defaults, has_sudo: true, ..Job::on(org, &release, layers, steps) };
        self.run(job, options).await
    }

    /// Fetches the upload that `files` names, and rewrites it for the guest.
    async fn pack_upload(&self, org: &str, files: &Files, bytes_left: &mut u64) -> Result<PackedFiles> {
        let storage = &self.services.storage;
        let Some(object) = self.services.db.cached_step(org, &upload_key(&files.selection.root)).await? else {
            return Err(Code::NotFound.because("its files were not uploaded, or have left the cache; build again"));
        };
        let (upload, _about) = storage.fetch(&object).await?;
        let folder = storage.scratch_folder()?;
        let pattern = files.selection.patterns.concat();
        let max_bytes = *bytes_left;

        let rewrite = move || {
            let tar = folder.join(ARCHIVE);
            let bytes = archive::select(&upload.join(ARCHIVE), &pattern, &tar, max_bytes)?;
            let digest = content_digest(BufReader::new(File::open(tar)?))?;
            Result::Ok((bytes, PackedFiles { folder, digest }))
        };
        let (bytes, packed) = blocking(rewrite).await?;
        *bytes_left -= bytes;
        Ok(packed)
    }
}

/// Returns the start command and the ready check that the instructions set. A check alone applies to the inherited
/// command.
fn start_of(instructions: &Instructions, defaults: &Defaults) -> Option<Start> {
    let ready = instructions.ready_line.as_deref().map(in_login_shell);
    let own = |line| Start { command: in_login_shell(line), user: defaults.user.clone(), ..Start::default() };
    let start = match (&instructions.start_line, &ready) {
        (Some(line), _) => own(line),
        (None, Some(_)) => defaults.sandbox.start.clone().unwrap_or_else(|| own("true")),
        (None, None) => return None,
    };
    Some(Start { ready: ready.unwrap_or_default(), ..start })
}
