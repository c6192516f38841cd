//! `hearth doctor`. It downloads nothing and touches no data dir, and tries a real sandbox where it can.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hearth_pool::{Blueprint, Host, Name, Program, Protocol, Unheard};
use hearth_runtime::Limits;
use hearth_runtime::gvisor::{Gvisor, Options};
use hearth_templates::archive::{self, Content};
use serde::Serialize;

use super::client::Client;
use super::output::{Format, table};
use crate::setup::{CacheDir, install, runsc};

const CGROUP_ADVICE: &str = "Give it one: `systemd-run --user --scope -p Delegate=yes hearth serve` (as root, without --user), \
                             or `Delegate=yes` in its systemd unit. On cgroup v1 it must run as root";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Verdict,
    detail: String,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    /// A fault counts as `severity`.
    fn add(&mut self, check: &'static str, severity: Verdict, outcome: anyhow::Result<String>) {
        let (status, detail) =
            outcome.map_or_else(|error| (severity, format!("{error:#}")), |detail| (Verdict::Ok, detail));
        self.0.push(Finding { check, status, detail });
    }
}

pub async fn run(client: anyhow::Result<Client>, format: Format) -> anyhow::Result<()> {
    let (cache, mut report) = (CacheDir::locate()?, Report::default());
    let runsc = cache.find_runsc();
    report.add("runsc", Verdict::Failed, describe_runsc(runsc.as_deref()));
    let base = Some(cache.base()).filter(|base| base.exists());
    let lack = || {
        hearth_templates::base::missing_prerequisite().map(|lack| format!("; before that, {lack}")).unwrap_or_default()
    };
    let described = base.as_ref().map(|base| base.display().to_string());
    report.add(
        "base template",
        Verdict::Failed,
        described.with_context(|| format!("not built; run `hearth setup`{}", lack())),
    );
    if let (Some(runsc), Some(base)) = (runsc, base) {
        let trial = try_sandbox(runsc, base, &mut report).await;
        report.add("sandbox", Verdict::Failed, trial);
    }
    let server = async { client?.get::<serde_json::Value>("/v1/functions").await };
    let serving =
        |list: serde_json::Value| format!("running, with {} functions", list["items"].as_array().map_or(0, Vec::len));
    report.add("server", Verdict::Warning, server.await.map(serving));

    let items = serde_json::to_value(&report.0)?;
    let rows = items
        .as_array()
        .into_iter()
        .flatten()
        .map(|item| ["status", "check", "detail"].map(|key| super::output::plain(&item[key])));
    format.show(&serde_json::json!({"items": items}), || table(&rows.collect::<Vec<_>>()))?;
    ensure!(report.0.iter().all(|finding| finding.status != Verdict::Failed), "this machine cannot run sandboxes yet");
    Ok(())
}

fn describe_runsc(found: Option<&Path>) -> anyhow::Result<String> {
    match (found, runsc::on_path().map(|path| runsc::check(&path))) {
        (Some(runsc), _) => Ok(format!("{} at {}", runsc::check(runsc)?, runsc.display())),
        (None, Some(Err(unfit))) => anyhow::bail!("the one on PATH will not do ({unfit}); run `hearth setup`"),
        (None, _) => anyhow::bail!("not found; run `hearth setup`"),
    }
}

async fn try_sandbox(runsc: PathBuf, base: PathBuf, report: &mut Report) -> anyhow::Result<String> {
    // Beside the template, as /tmp is often mounted `noexec`.
    let scratch = tempfile::TempDir::new_in(base.parent().unwrap_or(&base)).or_else(|_| tempfile::TempDir::new())?;
    let [toolkit, image, root, sandboxes] =
        ["toolkit", "image", "root", "sandboxes"].map(|name| scratch.path().join(name));
    std::fs::create_dir(&image)?;
    let build = install::assemble_toolkit(&runsc, &toolkit)?;
    let host = Host::open(Box::new(Gvisor::new(Options { toolkit, build, sandboxes }).await?), "doctor".into(), None);

    let gap = crate::server::unenforced(&host).map(|gap| anyhow::anyhow!("{gap}. {CGROUP_ADVICE}"));
    report.add(
        "limits",
        Verdict::Warning,
        gap.map_or(Ok("memory, cpus, disk, processes and log volume are enforced".into()), Err),
    );
    let freezer = if host.runtime().enforcement().freezer { "the cgroup freezer" } else { "signals" };
    report.add("freezing", Verdict::Ok, Ok(format!("idle sandboxes are frozen by {freezer}")));

    archive::unpack(&base, &root, Content::Root, crate::storage::ROOT_BOUNDS)
        .with_context(|| format!("delete {} and run `hearth setup`", base.display()))?;
    let argv = ["python3", "-m", "http.server", "8080"].map(String::from).into();
    let blueprint = Blueprint {
        org: crate::db::DEFAULT_ORG.into(),
        layers: vec![Arc::new(root)],
        limits: Limits { memory_bytes: 256 << 20, cpus: 1.0, disk_bytes: 16 << 20 },
        toolkit: None,
        program: Program { argv, env: Default::default(), dir: "/app".into(), user: "sandbox".into() },
        protocol: Protocol::Http { port: 8080 },
        patience: Duration::from_secs(30),
        warmup: vec!["/".into()],
        after_restore: None,
        logs: Arc::new(Unheard),
        keeps_alive: Arc::default(),
    };
    let trial = async {
        host.bake(&blueprint, &image).await?;
        let began = Instant::now();
        host.restore(&blueprint, Arc::new(image), Name::fresh()).await?;
        crate::error::Result::Ok(format!("one was booted, captured, and restored in {:.0?}", began.elapsed()))
    };
    let mut signals = crate::server::StopSignals::listen()?;
    let outcome = tokio::select! {
        outcome = trial => outcome.map_err(Into::into),
        () = signals.next() => Err(anyhow::anyhow!("interrupted")),
    };
    host.close().await;
    outcome
}
