//! `hearth setup` downloads the runtime and builds the base template into the cache, so that a server starts quickly.

use anyhow::bail;
use hearth_engine::setup::{CacheDir, Choice, ProgramSearch, RuntimePrograms, progress};
use hearth_model::RuntimeKind;
use hearth_model::config::{RuntimeFlags, RuntimeSettings, ServerFlags, ServerSettings};

use super::output::print;
use crate::server::StopSignals;

pub async fn run(flags: RuntimeFlags) -> anyhow::Result<()> {
    let settings = ServerSettings::load(ServerFlags { runtime: flags, ..ServerFlags::default() })?.runtime;
    let cache = CacheDir::locate()?;
    let mut signals = StopSignals::listen()?;
    let gather = async {
        let may_fetch = true;
        let Choice { runtime, reason } = Choice::make(&settings, &cache, &cache.0, may_fetch).await;
        progress(&format!("the runtime is {}: {reason}", runtime.name()));
        let cache = cache.clone();
        hearth_engine::blocking(move || install(runtime, &cache, &settings)).await
    };
    tokio::select! {
        report = gather => print(report?),
        () = signals.next() => bail!("interrupted"),
    }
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
