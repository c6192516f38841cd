//! `hearth setup` downloads the runtime and builds templates into the cache, so that a server starts quickly.

use anyhow::bail;
use hearth_engine::Engine;
use hearth_engine::setup::{CacheDir, Choice, ProgramSearch, RuntimePrograms, progress};
use hearth_model::RuntimeKind;
use hearth_model::config::{RuntimeFlags, RuntimeSettings, ServerFlags, ServerSettings};
use hearth_templates::builtin::CODE_INTERPRETER;

use super::output::print;
use crate::server::{StopSignals, allow_many_files};

#[derive(clap::Args)]
pub struct Setup {
    #[command(flatten)]
    flags: RuntimeFlags,
    /// Leave out the templates for agents, which a server then builds at their first use
    #[arg(long)]
    minimal: bool,
}

impl Setup {
    pub async fn run(self) -> anyhow::Result<()> {
        let settings = ServerSettings::load(ServerFlags { runtime: self.flags, ..ServerFlags::default() })?;
        let cache = CacheDir::locate()?;
        let mut signals = StopSignals::listen()?;
        let gather = async {
            let may_fetch = true;
            let Choice { runtime, reason } = Choice::make(&settings.runtime, &cache, &cache.0, may_fetch).await;
            progress(&format!("the runtime is {}: {reason}", runtime.name()));
            let cache = cache.clone();
            let settings = settings.runtime.clone();
            hearth_engine::blocking(move || install(runtime, &cache, &settings)).await
        };
        tokio::select! {
            report = gather => print(report?)?,
            () = signals.next() => bail!("interrupted"),
        }
        if self.minimal { Ok(()) } else { build_agent_templates(cache, settings, signals).await }
    }
}

/// A failure is only a warning, because functions need none of these, and a server tries again at their first use.
async fn build_agent_templates(
    cache: CacheDir,
    settings: ServerSettings,
    mut signals: StopSignals,
) -> anyhow::Result<()> {
    progress("preparing the templates for agents; --minimal leaves them out");
    allow_many_files();
    let mut is_interrupted = false;
    let stop = async {
        signals.next().await;
        is_interrupted = true;
    };
    // The code interpreter is built on the other template for agents.
    match Engine::fill_cache(cache, settings, CODE_INTERPRETER, stop).await {
        Err(error) if is_interrupted => return Err(error),
        Err(error) => progress(&format!("warning: the templates for agents were not built: {error:#}")),
        Ok(()) => progress("the templates for agents are ready"),
    }
    Ok(())
}

/// Fills the cache, and returns a line for each part with its path.
fn install(runtime: RuntimeKind, cache: &CacheDir, settings: &RuntimeSettings) -> anyhow::Result<String> {
    let search = ProgramSearch { last_toolkit: None, may_fetch: true, wants_latest: true };
    let programs = RuntimePrograms::find(runtime, cache, settings, &search)?;
    if let Some(warning) = programs.warning() {
        progress(&format!("warning: {warning}"));
    }
    // Each server assembles its own toolkit. Assembling a temporary toolkit here reveals a bad kernel early.
    if let RuntimePrograms::Firecracker(_) = programs {
        programs.assemble(&tempfile::TempDir::new()?.path().join("toolkit"))?;
    }

    let base = cache.ensure_base()?;
    let mut parts = programs.inventory();
    parts.push(("base template".into(), &base));
    Ok(parts.iter().map(|(part, path)| format!("{part}: {}\n", path.display())).collect())
}
