//! `hearth loadtest` runs the load tester of the crate `hearth-loadtest`. This module deals with its files, the
//! terminal and signals.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use hearth_engine::setup::progress;
use hearth_loadtest::{Options, Plan, Report, Server, StatusLine};
use hearth_templates::project::{SizeLimit, Text};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::output::{Format, escape_controls, print};
use crate::server::StopSignals;

const MAX_FILE_SIZE: SizeLimit = SizeLimit::MiB(256);

#[derive(clap::Args)]
#[command(after_help = "With no URL, --function, --scenario or --file, it runs every scenario briefly.")]
pub struct Loadtest {
    /// A TOML file of [[run]] tables, whose keys are these flags. A flag applies to every run
    #[arg(short, long, conflicts_with_all = ["url", "function", "scenario"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Also write the results as a page with plots
    #[arg(long, help_heading = "Results", value_name = "FILE")]
    html: Option<PathBuf>,
    /// Compare the results with an earlier one that was printed with --json
    #[arg(long, help_heading = "Results", value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Run nothing, and compare two results that were printed with --json
    #[arg(long, help_heading = "Results", num_args = 2, value_names = ["BEFORE", "AFTER"], exclusive = true)]
    compare: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// The file that `--file` names.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RunsFile {
    run: Vec<Options>,
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = Text::read_up_to(path, &path.display().to_string(), MAX_FILE_SIZE)?;
    Ok(text.with_context(|| format!("{} does not exist", path.display()))?.content)
}

fn read_report(path: &Path) -> anyhow::Result<Report> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is not what `hearth loadtest --json` prints", path.display()))
}

/// Prints a status line to stderr. On a terminal, each line overwrites the previous progress line.
fn show_status(status: StatusLine) {
    match (status, std::io::stderr().is_terminal()) {
        (StatusLine::Progress(line), true) => drop(write!(std::io::stderr(), "\r\x1b[K{line}")),
        (StatusLine::Step(line), true) => drop(writeln!(std::io::stderr(), "\r\x1b[K{}", escape_controls(&line))),
        (StatusLine::Progress(line) | StatusLine::Step(line), false) => progress(&escape_controls(&line)),
    }
}

impl Loadtest {
    /// Returns a plan for each run that the flags or the file ask for.
    fn plans(&self) -> anyhow::Result<Vec<Plan>> {
        let runs = match &self.file {
            Some(path) => {
                let file: RunsFile = hearth_model::config::parse_toml(&Text::require(path)?)?;
                let folder = path.parent().unwrap_or(path);
                file.run.into_iter().map(|run| run.relative_to(folder)).collect()
            }
            None if self.options.has_target() => return Ok(vec![self.options.clone().plan(&read_text)?]),
            None if self.options.has_load() => vec![Options::warm()],
            None => self.options.all_scenarios(),
        };
        ensure!(!runs.is_empty(), "the file has no [[run]]");

        let mut plans = Vec::new();
        for (index, run) in runs.into_iter().enumerate() {
            let mut plan = self.options.overriding(run).plan(&read_text);
            if self.file.is_some() {
                plan = plan.with_context(|| format!("in [[run]] number {}", index + 1));
            }
            plans.push(plan?);
        }
        Ok(plans)
    }

    pub async fn run(self, client: impl Fn() -> anyhow::Result<Client>) -> anyhow::Result<()> {
        if let [before, after] = &self.compare[..] {
            return print(escape_controls(&hearth_loadtest::comparison(&read_report(before)?, &read_report(after)?)));
        }

        // A mistake in the plans is a usage error, so it gets clap's exit code.
        let plans = self.plans().unwrap_or_else(|error| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, escape_controls(&format!("{error:#}\n"))).exit()
        });
        let client = if plans.iter().any(Plan::needs_server) { Some(client()?) } else { None };
        if let Some(client) = &client {
            // This request only checks that the server is there and accepts the key.
            client.get::<serde_json::Value>("/v1/functions").await?;
        }
        // A bad path should be reported before the runs, which may be long.
        let baseline = self.baseline.as_deref().map(read_report).transpose()?;
        let page = self.html.as_deref().map(open_page).transpose()?;
        crate::server::allow_many_files();

        let stop = cancel_on_signal()?;
        let began = SystemTime::now();
        let mut runs = Vec::new();
        let mut outcome = Ok(());
        for plan in plans.iter().take_while(|_| !stop.is_cancelled()) {
            let server = server_for(plan, client.as_ref())?;
            match hearth_loadtest::run(plan, server, &stop, &show_status).await {
                Ok(run) => runs.push(run),
                Err(error) if runs.is_empty() => return Err(error),
                Err(error) => {
                    outcome = Err(error.context(format!("only {} of {} runs were made", runs.len(), plans.len())));
                    break;
                }
            }
        }
        // An empty step clears the last progress line.
        show_status(StatusLine::Step(String::new()));

        let mut report = Report::of(runs, began);
        let met_thresholds = report.passed;
        report.passed &= outcome.is_ok() && !stop.is_cancelled();
        self.publish(&report, baseline.as_ref(), page)?;

        ensure!(!stop.is_cancelled(), "interrupted");
        ensure!(met_thresholds, "not met: {}", report.unmet_rules().join(", "));
        outcome
    }

    /// Writes the page and prints the report. The report is printed even if the page cannot be written.
    fn publish(&self, report: &Report, baseline: Option<&Report>, page: Option<File>) -> anyhow::Result<()> {
        let written = match page {
            Some(mut page) => {
                page.set_len(0).and_then(|()| page.write_all(hearth_loadtest::page(report, baseline).as_bytes()))
            }
            None => Ok(()),
        };
        self.format.show(&serde_json::to_value(report)?, || match baseline {
            Some(baseline) => {
                [hearth_loadtest::summary(report), hearth_loadtest::comparison(baseline, report)].join("\n")
            }
            None => hearth_loadtest::summary(report),
        })?;
        if self.format.json {
            for warning in report.runs.iter().flat_map(|run| &run.warnings) {
                progress(&format!("warning: {warning}"));
            }
        }
        written.context("cannot write the page")
    }
}

/// Opens the file for `--html` without truncating it, so that an earlier page stays until there is a new page.
fn open_page(path: &Path) -> anyhow::Result<File> {
    File::options().append(true).create(true).open(path).with_context(|| format!("cannot write {}", path.display()))
}

/// Returns a token that the first stop signal cancels. A second signal ends the process at once.
fn cancel_on_signal() -> anyhow::Result<CancellationToken> {
    let stop = CancellationToken::new();
    let mut signals = StopSignals::listen()?;
    let token = stop.clone();
    tokio::spawn(async move {
        signals.next().await;
        show_status(StatusLine::Step("stopping and clearing up; signal again to leave at once".into()));
        token.cancel();
        signals.next().await;
        std::process::exit(1);
    });
    Ok(stop)
}

/// Returns the HTTP client for a plan. A plan for a plain URL gets its own client, which does not send Hearth's key.
fn server_for(plan: &Plan, client: Option<&Client>) -> anyhow::Result<Server> {
    if plan.needs_server()
        && let Some(client) = client
    {
        return Ok(client.for_load_test());
    }
    let builder = hearth_engine::net::client_builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // The plan has a whole URL, so there is no base to put in front of it.
    Ok(Server { http: builder.http1_only().build()?, base: String::new() })
}
