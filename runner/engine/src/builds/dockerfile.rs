//! Builds a Dockerfile. Each stage is a job, and becomes a release on top of its base.
//!
//! Before a stage runs, the files that it copies are packed into tars. A sandbox of their origin does that, so the host
//! never follows a path or a link that a user has chosen. The tars' digests then go into the steps' cache keys.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_db::Release;
use hearth_model::config::FUNCTION_FILE;
use hearth_pool::{Pinned, Sandbox, format_size};
use hearth_templates::dockerfile::{Dockerfile, Files, Origin, Stage, StageState, content_digest};
use hearth_templates::image::{Defaults, own_architecture};
use hearth_templates::layer::CODE;
use hearth_templates::project::{ConfigError, Step};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::job::{BuildOptions, Job, PackedFiles, Product, key};
use super::steps::{BUILD_DISK_BYTES, STEP_TIMEOUT, explain};
use super::{Builds, RECIPE};
use crate::blocking;
use crate::error::{Code, Error, Result};
use crate::storage::ARCHIVE;

/// A tar with no entries is two blocks of zeros.
const EMPTY_TAR: [u8; 1024] = [0; 1024];

impl Builds {
    /// Returns the release of a Dockerfile's target stage. `context` is a layer with the uploaded folder as its code.
    /// This is cancel safe.
    pub(crate) async fn build_dockerfile(
        &self,
        org: &str,
        dockerfile: &Arc<Dockerfile>,
        context: Pinned,
        product: Product,
        options: &BuildOptions,
    ) -> Result<Release> {
        let mut build = DockerBuild { builds: self, org, dockerfile, context, product, options, bases: HashMap::new() };
        build.find_images().await?;
        let mut last = None;
        for stage in dockerfile.stages(own_architecture()).map_err(invalid)? {
            last = Some(build.build_stage(&stage).await?);
        }
        last.ok_or_else(|| Code::Invalid.because("the Dockerfile has no stage"))
    }
}

fn invalid(error: ConfigError) -> Error {
    Code::Invalid.because(error)
}

/// An image, or a stage that has been built.
#[derive(Clone)]
struct Base {
    release: Release,
    state: StageState,
}

impl From<Release> for Base {
    fn from(release: Release) -> Self {
        Self { state: StageState { defaults: release.defaults.clone(), ..StageState::default() }, release }
    }
}

struct DockerBuild<'a> {
    builds: &'a Builds,
    org: &'a str,
    dockerfile: &'a Arc<Dockerfile>,
    context: Pinned,
    product: Product,
    options: &'a BuildOptions,
    bases: HashMap<Origin, Base>,
}

impl DockerBuild<'_> {
    /// Finds each image's release, among those that the client has uploaded or else in its registry.
    async fn find_images(&mut self) -> Result<()> {
        let images = self.dockerfile.images(own_architecture()).map_err(invalid)?;
        let uploaded: Vec<&str> = self.options.source.iter().flat_map(|list| list.split(',')).collect();
        if !uploaded.is_empty() && uploaded.len() != images.len() {
            let cause = format!("`source` must have one release for each of these, in order: {}", images.join(", "));
            return Err(Code::Invalid.because(cause));
        }
        for (index, reference) in images.into_iter().enumerate() {
            let uploaded = uploaded.get(index).copied();
            let release = self.builds.image(self.org, &reference, uploaded, &self.options.build_log).await?;
            self.bases.insert(Origin::Image(reference), release.into());
        }
        Ok(())
    }

    /// Returns an image or an earlier stage. For `scratch`, and for the context, this is a release with no files.
    async fn base(&self, origin: &Origin) -> Result<Base> {
        if let Some(base) = self.bases.get(origin) {
            return Ok(base.clone());
        }
        let cache_key = key(&"scratch");
        if let Some(release) = self.builds.cached_source(self.org, &cache_key).await? {
            return Ok(release.into());
        }
        let folder = self.builds.services.storage.scratch_folder()?;
        tokio::fs::write(folder.join(ARCHIVE), EMPTY_TAR).await?;
        Ok(self.builds.add_release(self.org, &cache_key, None, Defaults::default(), folder).await?.into())
    }

    async fn build_stage(&mut self, stage: &Stage) -> Result<Release> {
        self.options.build_log.say(stage.title.clone()).await;
        let base = self.base(&stage.base).await?;
        let (steps, state) = self.dockerfile.evaluate(stage, own_architecture(), base.state).map_err(invalid)?;

        let mut release = base.release;
        if !steps.is_empty() || state.defaults != release.defaults {
            let packed = self.pack_all(&steps).await?;
            let layers = self.builds.layers_to_build_on(&release).await?;
            let job = Job {
                dir: release.defaults.workdir.clone().unwrap_or("/".into()),
                product: self.product,
                defaults: state.defaults.clone(),
                caches_steps: true,
                packed,
                ..Job::on(self.org, &release, layers, steps)
            };
            release = self.builds.run(job, self.options).await?;
        }
        self.bases.insert(Origin::Stage(stage.index), Base { release: release.clone(), state });
        Ok(release)
    }

    /// Packs all that the steps copy, with one sandbox for each origin.
    async fn pack_all(&self, steps: &[Step]) -> Result<HashMap<Files, PackedFiles>> {
        let mut wanted: Vec<(&Step, &Files)> = Vec::new();
        for step in steps {
            wanted.extend(step.copied_files().map(|files| (step, files)));
        }

        let mut packed = HashMap::new();
        let mut bytes_left = self.builds.disk_room(self.org).await?.bytes.min(BUILD_DISK_BYTES);
        while let Some(origin) = wanted.first().map(|(_, files)| &files.origin) {
            let (_admission, sandbox) = self.builds.boot_to_read(&self.job_to_read(origin).await?).await?;
            if *origin == Origin::Context {
                self.remove_ignored_files(&sandbox).await?;
            }
            for (step, files) in wanted.extract_if(.., |(_, files)| files.origin == *origin) {
                let packing = timeout(STEP_TIMEOUT, self.pack(&sandbox, files, &mut bytes_left));
                let outcome = packing.await.unwrap_or_else(|elapsed| Err(Code::Timeout.because(elapsed)));
                packed.insert(files.clone(), outcome.map_err(|error| copy_failed(step, origin, &error))?);
            }
            sandbox.destroy().await;
        }
        Ok(packed)
    }

    async fn job_to_read(&self, origin: &Origin) -> Result<Job> {
        let release = self.base(origin).await?.release;
        let layers = match origin {
            Origin::Context => vec![self.context.clone()],
            _ => self.builds.services.storage.release_layers(&release.id).await?,
        };
        Ok(Job { product: self.product, ..Job::on(self.org, &release, layers, Vec::new()) })
    }

    /// Removes what `.dockerignore` lists, and Hearth's own settings, whose changes need no new build.
    async fn remove_ignored_files(&self, sandbox: &Sandbox) -> Result<()> {
        let dockerfile = self.dockerfile.clone();
        let folder = (*self.context).as_ref().join(CODE);
        let settings = [FUNCTION_FILE, RECIPE].into_iter().filter(|name| folder.join(name).symlink_metadata().is_ok());
        let mut paths: Vec<PathBuf> = settings.map(PathBuf::from).collect();
        paths.extend(blocking(move || dockerfile.ignored_paths(&folder)).await?);
        paths.sort();
        paths.dedup();
        for path in paths {
            if let Err(error) = sandbox.remove_file(&Path::new("/").join(CODE).join(path).to_string_lossy()).await {
                return Err(explain(sandbox, error).await);
            }
        }
        Ok(())
    }

    async fn pack(&self, sandbox: &Sandbox, files: &Files, bytes_left: &mut u64) -> Result<PackedFiles> {
        let stream = match sandbox.pack(files.selection.clone()).await {
            Ok(stream) => stream,
            Err(error) => return Err(explain(sandbox, error).await),
        };
        let folder = self.builds.services.storage.scratch_folder()?;
        let mut tar = tokio::fs::File::create(folder.join(ARCHIVE)).await?;
        let mut limited = tokio::io::BufReader::with_capacity(1 << 18, stream.take(*bytes_left + 1));
        let bytes =
            tokio::io::copy_buf(&mut limited, &mut tar).await.map_err(|error| Code::FunctionFailed.because(error))?;
        tar.flush().await?;
        let too_large = || Code::TooLarge.because(format!("there is room for only {}", format_size(*bytes_left)));
        *bytes_left = bytes_left.checked_sub(bytes).ok_or_else(too_large)?;

        blocking(move || {
            let digest = content_digest(BufReader::new(File::open(folder.join(ARCHIVE))?))?;
            Ok(PackedFiles { folder, digest })
        })
        .await
    }
}

fn copy_failed(step: &Step, origin: &Origin, error: &Error) -> Error {
    let hint = match origin {
        Origin::Context => " (the build gets no file that .dockerignore, .gitignore or .hearthignore lists)",
        _ => "",
    };
    error.code().because(format!("the step `{}` failed: {error}{hint}", step.title()))
}
