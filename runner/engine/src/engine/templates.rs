//! Operations on templates. They involve both the builds and the sandboxes that are made from templates.

use std::sync::Arc;

use hearth_db::Release;
use hearth_model::config::TemplateRef;
use tokio::sync::mpsc;

use super::Engine;
use crate::builds::{BackgroundBuild, BuildLog, BuildOptions, Instructions, Stage};
use crate::error::Result;
use crate::storage::Scratch;

const MAX_UNREAD_LINES: usize = 256;

impl Engine {
    /// Builds the recipe in `upload`, and tags the release as `target`.
    pub async fn build_template(
        &self,
        org: &str,
        target: &TemplateRef,
        upload: Scratch,
        options: &BuildOptions,
    ) -> Result<Release> {
        let release = self.builds.build(org, target, upload, options).await?;
        self.publish_template(org, std::slice::from_ref(target), &release, &options.build_log).await?;
        Ok(release)
    }

    /// Starts a build that was registered before, unless it has been started. With `no_cache`, no step is skipped.
    pub fn start_background_build(
        self: &Arc<Self>,
        build: Arc<BackgroundBuild>,
        instructions: Instructions,
        no_cache: bool,
    ) {
        if !build.begin() {
            return;
        }
        let engine = self.clone();
        self.services.tasks.spawn_until_closing(async move {
            let (line_sender, mut lines) = mpsc::channel(MAX_UNREAD_LINES);
            let build_and_publish = async {
                let build_log = BuildLog::new(Some(line_sender));
                let options = BuildOptions { no_cache, build_log: build_log.clone(), ..BuildOptions::default() };
                let release = engine.builds.build_instructions(&build, instructions, options).await?;
                build.set_stage(Stage::StartCommand);
                engine.publish_template(&build.org, &build.targets, &release, &build_log).await?;
                let template = build.targets.first().map_or("", |target| &target.name);
                // The build has succeeded by now, and the next one tries this again.
                if let Err(error) = engine.builds.remove_old_build_tags(&build.org, template).await {
                    tracing::warn!(org = build.org, template, "the tags of old builds were not removed: {error}");
                }
                Ok(())
            };
            let record_lines = async {
                while let Some(line) = lines.recv().await {
                    build.add_line(line);
                }
            };
            let (outcome, ()) = tokio::join!(build_and_publish, record_lines);
            build.end(outcome);
        });
    }

    /// Points `targets` at a release that has just been built, unless its start command fails.
    async fn publish_template(
        &self,
        org: &str,
        targets: &[TemplateRef],
        release: &Release,
        build_log: &BuildLog,
    ) -> Result<()> {
        let publish = async {
            self.sandboxes.try_start_command(org, release, build_log).await?;
            for target in targets {
                self.builds.tag(org, target, release).await?;
            }
            Ok(())
        };
        let outcome = publish.await;
        self.sandboxes.follow_template_tags().await?;
        outcome
    }

    /// Returns a built-in template's release. It is built again only with `options.no_cache`, or if it has none yet.
    pub async fn rebuild_builtin_template(&self, name: &str, options: &BuildOptions) -> Result<Release> {
        let release = self.builds.build_builtin(name, options.no_cache, &options.build_log).await?;
        self.sandboxes.follow_template_tags().await?;
        Ok(release)
    }

    /// Gives the release that `source` names the tag `target` too.
    pub async fn tag_template(&self, org: &str, source: &TemplateRef, target: &TemplateRef) -> Result<Release> {
        let release = self.builds.find(org, source, &BuildLog::default()).await?;
        self.builds.tag(org, target, &release).await?;
        self.sandboxes.follow_template_tags().await?;
        Ok(release)
    }

    pub async fn remove_template(&self, org: &str, template: &TemplateRef) -> Result<()> {
        self.builds.remove(org, template).await?;
        self.sandboxes.follow_template_tags().await
    }
}
