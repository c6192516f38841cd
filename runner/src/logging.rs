//! Sets up `tracing` for the server: log lines go to stderr, and spans go to a collector if one is set.

use std::io::IsTerminal;
use std::sync::atomic::Ordering;

use anyhow::Context;
use hearth_engine::blocking;
use hearth_engine::setup::LOGS_PROGRESS;
use hearth_engine::telemetry::traces;
use hearth_model::config::{LogFormat, TraceSettings};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Installs the process's subscriber, and starts exporting traces if there are settings for that. `node` is this host's
/// id, which names it in the traces.
pub async fn start(format: LogFormat, trace_settings: Option<TraceSettings>, node: &str) -> anyhow::Result<()> {
    // Libraries are kept quiet, because their reports of bad requests would let any caller fill the log.
    let mut targets = Targets::new().with_target("hearth", log_level()?).with_target("actix_server", Level::ERROR);

    let mut export = None;
    if let Some(settings) = trace_settings {
        let node = node.to_owned();
        export = Some(blocking(move || traces::start(&settings, &node)).await.context("cannot use `traces.endpoint`")?);
        targets = targets.with_target(traces::TARGET, Level::INFO);
    }

    let is_coloured = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(is_coloured).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // Every line on stderr must be JSON if the log is, so progress messages then go through the log too.
    LOGS_PROGRESS.store(format == LogFormat::Json, Ordering::Relaxed);
    Ok(tracing_subscriber::registry().with(export).with(lines).with(targets).try_init()?)
}

fn log_level() -> anyhow::Result<Level> {
    match std::env::var("HEARTH_LOG") {
        Ok(level) if !level.is_empty() => level.parse().ok().context("HEARTH_LOG must be error, warn, info or debug"),
        _ => Ok(Level::INFO),
    }
}
