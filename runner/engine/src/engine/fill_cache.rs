//! Builds built-in templates into the cache folder without a server, for `hearth setup`.

use anyhow::Context;
use hearth_model::config::ServerSettings;
use tokio::sync::mpsc;

use super::Engine;
use crate::builds::BuildLog;
use crate::data_dir::DataDir;
use crate::setup::{CacheDir, progress};

const MAX_UNREAD_LINES: usize = 256;

impl Engine {
    /// Builds a built-in template and those beneath it, unless `stop` completes first.
    ///
    /// Their steps need sandboxes, so this starts an engine with no listeners, on a data dir that it then removes.
    pub async fn fill_cache(
        cache: CacheDir,
        mut settings: ServerSettings,
        template: &str,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        // The engine must not touch the records or the store of a real server.
        settings.database = None;
        settings.store.bucket = None;
        settings.cluster = None;
        settings.master_key_file = None;

        let _lock = cache.lock_template("setup").await;
        // With a fixed name, the next run clears up after one that was killed.
        let mut data = DataDir(cache.0.join("setup"));
        let claim = data.claim()?;
        let engine = Self::start(&data, cache, &claim.node, settings, Vec::new(), |_, _| Ok(())).await?;

        let (line_sender, mut lines) = mpsc::channel::<String>(MAX_UNREAD_LINES);
        let build = async {
            let rebuild = false;
            engine.builds.build_builtin(template, rebuild, &BuildLog::new(Some(line_sender))).await
        };
        let show_steps = async {
            while let Some(line) = lines.recv().await {
                if let Some(step) = BuildLog::announcement_in(&line) {
                    progress(&step);
                }
            }
        };
        let outcome = tokio::select! {
            (outcome, ()) = futures_util::future::join(build, show_steps) => outcome.map(drop).map_err(Into::into),
            () = stop => Err(anyhow::anyhow!("interrupted")),
        };

        engine.close().await;
        drop(engine);
        crate::telemetry::logs::flush_all().await;
        std::fs::remove_dir_all(&data.0).with_context(|| format!("cannot remove {}", data.0.display()))?;
        outcome
    }
}
