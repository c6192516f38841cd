//! `hearth doctor` checks whether this machine can run sandboxes, and starts a real sandbox if it can. It downloads
//! nothing and changes no data dir.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use hearth_db::{Db, SnapshotRecord, sqlite_url};
use hearth_engine::data_dir::{DataDir, is_data_dir};
use hearth_engine::secrets::KeyFile;
use hearth_engine::setup::{CacheDir, Choice, ProgramSearch, RuntimePrograms, choice};
use hearth_engine::storage::{About, open_store};
use hearth_model::RuntimeKind;
use hearth_model::config::{RuntimeChoice, RuntimeFlags, RuntimeSettings, ServerFlags, ServerSettings};
use hearth_pool::{Host, LaunchSpec, NullLogSink, Program, Protocol, SnapshotImage, SnapshotSetting};
use hearth_runtime::firecracker::BOOT_TIMEOUT;
use hearth_runtime::{Limits, Options};
use hearth_templates::archive::{Content, ROOT_BOUNDS};
use hearth_templates::layer;
use serde::Serialize;

use super::client::Client;
use super::output::{Format, items, plain, table};
use crate::server::StopSignals;

/// How many snapshots are checked at once.
const SNAPSHOT_BATCH: i64 = 16;

const CGROUP_ADVICE: &str = "Give it one: `systemd-run --user --scope -p Delegate=yes hearth serve` (as root, without --user), \
                             or `Delegate=yes` in its systemd unit. On cgroup v1 it must run as root";

/// The result of one check. Only `Failed` makes the command fail.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

/// One line of the report.
#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn push(&mut self, check: &'static str, status: Status, detail: impl Into<String>) {
        self.0.push(Finding { check, status, detail: detail.into() });
    }

    /// Adds the outcome of a check. An error gets the status `on_error`.
    fn add(&mut self, check: &'static str, on_error: Status, outcome: anyhow::Result<String>) {
        match outcome {
            Ok(detail) => self.push(check, Status::Ok, detail),
            Err(error) => self.push(check, on_error, format!("{error:#}")),
        }
    }

    fn print(&self, format: Format) -> anyhow::Result<()> {
        let list = serde_json::json!({"items": self.0});
        let rows: Vec<_> =
            items(&list).iter().map(|item| ["status", "check", "detail"].map(|key| plain(&item[key]))).collect();
        format.show(&list, || table(&rows))
    }
}

/// Runs the checks and prints the report. `client` and `data` may be unavailable, since the machine need not have a
/// server.
pub async fn run(
    client: anyhow::Result<Client>,
    data: Option<DataDir>,
    flags: RuntimeFlags,
    format: Format,
) -> anyhow::Result<()> {
    let settings = ServerSettings::load(ServerFlags { runtime: flags, ..ServerFlags::default() })?;
    let cache = CacheDir::locate()?;
    let mut report = Report::default();
    let mut signals = StopSignals::listen()?;
    let (kind, programs) = tokio::select! {
        checked = check_runtime(&settings.runtime, &cache, data.clone(), &mut report) => checked,
        () = signals.next() => anyhow::bail!("interrupted"),
    };

    let base = check_base_template(&cache, &mut report);
    if let Some(programs) = programs
        && let Some(base) = base
    {
        let server_data = data.as_ref().filter(|data| is_data_dir(&data.0)).map(|data| (data, &settings));
        let trial = try_sandbox(kind, &programs, base, server_data, &mut signals, &mut report).await;
        report.add("sandbox", Status::Failed, trial);
    }
    report.add("server", Status::Warning, describe_server(client).await);

    report.print(format)?;
    ensure!(report.0.iter().all(|finding| finding.status != Status::Failed), "this machine cannot run sandboxes yet");
    Ok(())
}

/// Returns the path of the base template, if it has been built.
fn check_base_template(cache: &CacheDir, report: &mut Report) -> Option<PathBuf> {
    let base = cache.base();
    if base.exists() {
        report.push("base template", Status::Ok, base.display().to_string());
        return Some(base);
    }

    let mut detail = String::from("not built; run `hearth setup`");
    if let Some(advice) = hearth_templates::base::missing_prerequisite()
        && hearth_templates::base::image().is_none()
    {
        detail += &format!("; before that, {advice}");
    }
    report.push("base template", Status::Failed, detail);
    None
}

async fn describe_server(client: anyhow::Result<Client>) -> anyhow::Result<String> {
    let functions = client?.get("/v1/functions").await?;
    Ok(format!("running, with {} functions in this org", items(&functions).len()))
}

/// Returns the runtime that a server would use, with its programs if they work.
async fn check_runtime(
    settings: &RuntimeSettings,
    cache: &CacheDir,
    data: Option<DataDir>,
    report: &mut Report,
) -> (RuntimeKind, Option<RuntimePrograms>) {
    let scratch = if cache.0.is_dir() { cache.0.clone() } else { std::env::temp_dir() };
    let may_fetch = false;
    let Choice { runtime: mut kind, reason } = Choice::make(settings, cache, &scratch, may_fetch).await;
    report.push("runtime", Status::Ok, format!("{}: {reason}", kind.name()));

    // A data dir stays with the runtime that it was first served with, unless the settings name a runtime.
    if let Some(last) =
        data.and_then(|data| Choice::recorded_in(&data).ok().flatten()).filter(|last| last.runtime != kind)
    {
        let old = last.runtime.name();
        let new = kind.name();
        let detail = format!(
            "it keeps {old} ({}), so that is what `hearth serve` uses; `hearth serve --runtime {new}` changes that, and saved sandboxes then keep only their files",
            last.reason
        );
        report.push("data dir", Status::Warning, detail);
        if settings.choice == RuntimeChoice::Auto {
            kind = last.runtime;
        }
    }

    let check = if kind == RuntimeKind::Gvisor { "runsc" } else { "firecracker" };
    let programs = match RuntimePrograms::find(kind, cache, settings, &ProgramSearch::default()) {
        Ok(programs) => programs,
        Err(error) => {
            report.push(check, Status::Failed, format!("{error:#}"));
            return (kind, None);
        }
    };
    match programs.warning() {
        Some(warning) => report.push(check, Status::Warning, warning),
        None => report.push(check, Status::Ok, describe_programs(&programs)),
    }

    if !matches!(programs, RuntimePrograms::Firecracker(_)) {
        return (kind, Some(programs));
    }
    match choice::try_boot(programs.clone(), &scratch, None, BOOT_TIMEOUT).await {
        Ok((_, has_seccomp)) => report.add("confinement", Status::Warning, describe_confinement(has_seccomp)),
        Err(error) => {
            report.add("sandbox", Status::Failed, Err(error));
            return (kind, None);
        }
    }
    (kind, Some(programs))
}

fn describe_programs(programs: &RuntimePrograms) -> String {
    let parts: Vec<_> =
        programs.inventory().iter().map(|(part, path)| format!("{part} at {}", path.display())).collect();
    parts.join(", ")
}

/// Checks that this build can wake each snapshot that holds memory. It does not migrate the database, so it can be run
/// with a new build before the upgrade.
async fn check_snapshots(
    data: &DataDir,
    settings: &ServerSettings,
    host: &Host,
    report: &mut Report,
) -> anyhow::Result<()> {
    ensure!(settings.database.is_some() || data.database().exists(), "give the server's --config, to check them");
    let db = Db::peek(&settings.database.clone().unwrap_or_else(|| sqlite_url(&data.database()))).await?;
    KeyFile::of(data, settings.master_key_file.as_deref()).unlock_for_reading(&db).await?;
    let store = open_store(data, &db, &settings.store).await;

    let mut last_id = String::new();
    let mut wakeable = 0;
    let mut total = 0;
    let read_manifest = async |snapshot: &SnapshotRecord| {
        let manifest = store.manifest(&snapshot.object).await?;
        store.check_presence(&manifest).await.map(|()| manifest)
    };
    while let batch = db.full_snapshots(&last_id, SNAPSHOT_BATCH).await?
        && let Some(last) = batch.last()
    {
        for (snapshot, manifest) in batch.iter().zip(join_all(batch.iter().map(read_manifest)).await) {
            let outcome = match manifest {
                Err(error @ hearth_store::Error::Io(_)) => return Err(error.into()),
                Err(error) => Err(error.to_string()),
                Ok(manifest) => About::check(&manifest.about, host, &snapshot.spec.toolkit).map(drop),
            };
            total += 1;
            wakeable += usize::from(outcome.is_ok());
            if let Err(cause) = outcome {
                let id = &snapshot.object.id;
                let sandbox = &snapshot.sandbox;
                let org = &snapshot.org;
                let finding = format!("{id}, of {sandbox} in the org {org}, cannot be woken here: {cause}");
                report.push("snapshot", Status::Warning, finding);
            }
        }
        last_id = last.object.id.clone();
    }
    db.close().await;
    ensure!(
        wakeable == total,
        "{wakeable} of {total} can be woken; `hearth sandbox resume --kind disk` starts afresh on the files of the rest, unless those are damaged too"
    );
    report.push("snapshots", Status::Ok, format!("this build can wake all {total}"));
    Ok(())
}

/// Describes how Firecracker is confined. Fails if it lacks its seccomp filter, or cannot be jailed.
fn describe_confinement(has_seccomp: bool) -> anyhow::Result<String> {
    ensure!(has_seccomp, "this build of Firecracker has no seccomp filter; use an official release");
    ensure!(rustix::process::geteuid().is_root(), "Firecracker has its seccomp filter, but only root can jail it");
    Ok("Firecracker runs in its jailer, with its seccomp filter".into())
}

/// Boots, snapshots and restores a sandbox in a temporary folder. On the way, checks the limits and the snapshots in
/// `server_data`.
async fn try_sandbox(
    kind: RuntimeKind,
    programs: &RuntimePrograms,
    base: PathBuf,
    server_data: Option<(&DataDir, &ServerSettings)>,
    signals: &mut StopSignals,
    report: &mut Report,
) -> anyhow::Result<String> {
    // The folder goes beside the template if possible, because /tmp is often mounted `noexec`.
    let scratch = tempfile::TempDir::new_in(base.parent().unwrap_or(&base)).or_else(|_| tempfile::TempDir::new())?;
    let toolkit = scratch.path().join("toolkit");
    let image = scratch.path().join("image");
    let root = scratch.path().join("root");
    let sandboxes = scratch.path().join("sandboxes");
    std::fs::create_dir(&image)?;
    let build = programs.assemble(&toolkit)?;
    let host = Host::open(
        hearth_engine::setup::open_runtime(kind, Options { toolkit, build, sandboxes, cgroup: None }).await?,
        "doctor".into(),
        None,
    );

    check_enforcement(&host, report);

    if let Some((data, settings)) = server_data
        && let Err(error) = check_snapshots(data, settings, &host, report).await
    {
        report.add("snapshots", Status::Warning, Err(error));
    }

    layer::make(&base, &root, Content::Root, ROOT_BOUNDS, kind.layer_image())
        .with_context(|| format!("delete {} and run `hearth setup`", base.display()))?;
    let spec = trial_spec(root);
    let trial = async {
        let taken = host.take_base_snapshot(&spec, SnapshotSetting::AfterStart, &image).await?.taken;
        let began = Instant::now();
        host.verify_base_snapshot(&spec, SnapshotImage { files: Arc::new(image), taken }).await?;
        hearth_engine::error::Result::Ok(format!("one was booted, captured, and restored in {:.0?}", began.elapsed()))
    };
    let outcome = tokio::select! {
        outcome = trial => outcome.map_err(Into::into),
        () = signals.next() => Err(anyhow::anyhow!("interrupted")),
    };
    host.close().await;
    outcome
}

/// Reports which limits the host can enforce, and how it freezes idle sandboxes.
fn check_enforcement(host: &Host, report: &mut Report) {
    match hearth_engine::unenforced_limits(host) {
        Some(gap) => report.push("limits", Status::Warning, format!("{gap}. {CGROUP_ADVICE}")),
        None => report.push("limits", Status::Ok, "memory, cpus, disk, processes and log volume are enforced"),
    }
    let freezer = if host.runtime().enforcement().freezer { "the cgroup freezer" } else { "signals" };
    report.push("freezing", Status::Ok, format!("idle sandboxes are frozen by {freezer}"));
}

/// Returns the spec of a small sandbox that runs Python's HTTP server on the layer `root`.
fn trial_spec(root: PathBuf) -> LaunchSpec {
    let argv = ["python3", "-m", "http.server", "8080"].map(String::from).into();
    LaunchSpec {
        org: hearth_model::DEFAULT_ORG.into(),
        layers: vec![Arc::new(root)],
        limits: Limits { memory_bytes: 256 << 20, cpus: 1.0, disk_bytes: 16 << 20 },
        toolkit: None,
        program: Program { argv, dir: "/app".into(), user: "sandbox".into(), ..Program::default() },
        protocol: Protocol::Http { port: 8080 },
        timeout: Duration::from_secs(120),
        warmup: vec!["/".into()],
        after_restore: None,
        logs: Arc::new(NullLogSink),
        egress: None,
        has_sudo: false,
        start_command: None,
        habits: Arc::default(),
        connection: hearth_pool::ConnectionSetting::Relay,
    }
}
