//! `hearth loadtest`: files, the terminal and signals, around the harness.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hearth_engine::setup::progress;
use hearth_loadtest::{Options, Plan, Report, Server, StatusLine};
use hearth_templates::project::{SizeLimit, Text};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::output::{Format, harmless, print};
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
    /// Only compare what two runs have printed with --json
    #[arg(long, help_heading = "Results", num_args = 2, value_names = ["BEFORE", "AFTER"], exclusive = true)]
    compare: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Runs {
    run: Vec<Options>,
}

fn read(path: &Path) -> anyhow::Result<String> {
    let text = Text::read_up_to(path, &path.display().to_string(), MAX_FILE_SIZE)?;
    Ok(text.with_context(|| format!("{} does not exist", path.display()))?.content)
}

fn read_report(path: &Path) -> anyhow::Result<Report> {
    serde_json::from_str(&read(path)?)
        .with_context(|| format!("{} is not what `hearth loadtest --json` prints", path.display()))
}

fn tell(news: StatusLine) {
    match (news, std::io::stderr().is_terminal()) {
        (StatusLine::Progress(line), true) => drop(write!(std::io::stderr(), "\r\x1b[K{line}")),
        (StatusLine::Step(line), true) => drop(writeln!(std::io::stderr(), "\r\x1b[K{}", harmless(&line))),
        (StatusLine::Progress(line) | StatusLine::Step(line), false) => progress(&harmless(&line)),
    }
}

impl Loadtest {
    fn plans(&self) -> anyhow::Result<Vec<Plan>> {
        let runs = match &self.file {
            Some(path) => {
                let (runs, folder): (Runs, _) =
                    (hearth_model::config::parse_toml(&Text::require(path)?)?, path.parent().unwrap_or(path));
                runs.run.into_iter().map(|run| run.relative_to(folder)).collect()
            }
            None if self.options.has_target() => return Ok(vec![self.options.clone().plan(&read)?]),
            None if self.options.has_load() => vec![Options::warm()],
            None => self.options.all_scenarios(),
        };
        ensure!(!runs.is_empty(), "the file has no [[run]]");
        let plan = |(number, run)| match self.options.overriding(run).plan(&read) {
            Err(error) if self.file.is_some() => Err(error.context(format!("in [[run]] number {number}"))),
            outcome => outcome,
        };
        (1..).zip(runs).map(plan).collect()
    }

    pub async fn run(self, client: impl Fn() -> anyhow::Result<Client>) -> anyhow::Result<()> {
        if let [before, after] = &self.compare[..] {
            return print(harmless(&hearth_loadtest::comparison(&read_report(before)?, &read_report(after)?)));
        }
        let plans = self.plans().unwrap_or_else(|error| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, harmless(&format!("{error:#}\n"))).exit()
        });
        let client = plans.iter().any(Plan::needs_server).then(client).transpose()?;
        if let Some(client) = &client {
            client.get::<serde_json::Value>("/v1/functions").await?;
        }
        // Before the run, which may be long. An earlier page stays until there is a new one.
        let open = |path: &PathBuf| {
            File::options()
                .append(true)
                .create(true)
                .open(path)
                .with_context(|| format!("cannot write {}", path.display()))
        };
        let page = self.html.as_ref().map(open).transpose()?;
        crate::server::allow_many_files();

        let stop = CancellationToken::new();
        let mut signals = StopSignals::listen()?;
        let stopper = stop.clone();
        tokio::spawn(async move {
            signals.next().await;
            tell(StatusLine::Step("stopping and clearing up; signal again to leave at once".into()));
            stopper.cancel();
            signals.next().await;
            std::process::exit(1);
        });
        let mut runs = Vec::new();
        let mut outcome = Ok(());
        for plan in plans.iter().take_while(|_| !stop.is_cancelled()) {
            let server = match client.as_ref().filter(|_| plan.needs_server()) {
                Some(client) => client.for_load(),
                None => {
                    let builder =
                        hearth_engine::net::client_builder().no_proxy().redirect(reqwest::redirect::Policy::none());
                    Server { http: builder.http1_only().build()?, base: String::new() }
                }
            };
            match hearth_loadtest::run(plan, server, &stop, &tell).await {
                Ok(run) => runs.push(run),
                Err(error) if runs.is_empty() => return Err(error),
                Err(error) => {
                    outcome = Err(error.context(format!("only {} of {} runs were made", runs.len(), plans.len())));
                    break;
                }
            }
        }
        tell(StatusLine::Step(String::new()));
        let mut report = Report::of(runs);
        let has_passed = report.passed;
        report.passed &= outcome.is_ok() && !stop.is_cancelled();
        let written = page
            .map(|mut page| page.set_len(0).and_then(|()| page.write_all(hearth_loadtest::page(&report).as_bytes())));
        self.format.show(&serde_json::to_value(&report)?, || hearth_loadtest::summary(&report))?;
        if self.format.json {
            report
                .runs
                .iter()
                .flat_map(|run| &run.warnings)
                .for_each(|warning| progress(&format!("warning: {warning}")));
        }
        written.transpose().context("cannot write the page")?;
        ensure!(!stop.is_cancelled(), "interrupted");
        let failed = report.runs.iter().flat_map(|run| &run.thresholds).filter(|verdict| !verdict.holds);
        ensure!(has_passed, "not met: {}", failed.map(|verdict| &*verdict.rule).collect::<Vec<_>>().join(", "));
        outcome
    }
}
