//! `hearth doctor`. It downloads nothing and changes no data dir, and tries a real sandbox where it can.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use hearth_db::{Db, SnapshotRecord, sqlite_url};
use hearth_engine::data_dir::{DataDir, is_data_dir};
use hearth_engine::setup::{CacheDir, Choice, Kit, Supply, choice};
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
use super::output::{Format, table};
use crate::server::StopSignals;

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
    let (kind, kit) = tokio::select! {
        checked = check_runtime(&settings.runtime, &cache, data.clone(), &mut report) => checked,
        () = signals.next() => anyhow::bail!("interrupted"),
    };
    let base = Some(cache.base()).filter(|base| base.exists());
    let lack = || {
        hearth_templates::base::missing_prerequisite()
            .filter(|_| hearth_templates::base::image().is_none())
            .map(|lack| format!("; before that, {lack}"))
            .unwrap_or_default()
    };
    let described = base.as_ref().map(|base| base.display().to_string());
    report.add(
        "base template",
        Verdict::Failed,
        described.with_context(|| format!("not built; run `hearth setup`{}", lack())),
    );
    if let (Some(kit), Some(base)) = (kit, base) {
        let saved = data.as_ref().filter(|data| is_data_dir(&data.0)).map(|data| (data, &settings));
        let trial = try_sandbox(kind, &kit, base, saved, &mut signals, &mut report).await;
        report.add("sandbox", Verdict::Failed, trial);
    }
    let server = async { client?.get::<serde_json::Value>("/v1/functions").await };
    let serving = |list: serde_json::Value| {
        format!("running, with {} functions in this org", list["items"].as_array().map_or(0, Vec::len))
    };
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

/// Returns the runtime that a server would use, with its programs if they work.
async fn check_runtime(
    settings: &RuntimeSettings,
    cache: &CacheDir,
    data: Option<DataDir>,
    report: &mut Report,
) -> (RuntimeKind, Option<Kit>) {
    let scratch = if cache.0.is_dir() { cache.0.clone() } else { std::env::temp_dir() };
    let Choice { runtime: mut kind, reason } = Choice::make(settings, cache, &scratch, false).await;
    report.add("runtime", Verdict::Ok, Ok(format!("{}: {reason}", kind.name())));
    if let Some(kept) = data.and_then(|data| Choice::kept_by(&data).ok().flatten()).filter(|kept| kept.runtime != kind)
    {
        let old = kept.runtime.name();
        let new = kind.name();
        let detail = format!(
            "it keeps {old} ({}), so that is what `hearth serve` uses; `hearth serve --runtime {new}` changes that, and saved sandboxes then keep only their files",
            kept.reason
        );
        report.add("data dir", Verdict::Warning, Err(anyhow::anyhow!(detail)));
        kind = if settings.choice == RuntimeChoice::Auto { kept.runtime } else { kind };
    }
    let kit = Kit::gather(kind, cache, settings, &Supply::default());
    let listed = kit.as_ref().map_err(|error| anyhow::anyhow!("{error:#}")).map(Kit::inventory);
    let listed = listed.map(|parts| {
        parts.iter().map(|(part, path)| format!("{part} at {}", path.display())).collect::<Vec<_>>().join(", ")
    });
    let check = if kind == RuntimeKind::Gvisor { "runsc" } else { "firecracker" };
    match kit.as_ref().ok().and_then(Kit::warning) {
        Some(warning) => report.add(check, Verdict::Warning, Err(anyhow::anyhow!(warning))),
        None => report.add(check, Verdict::Failed, listed),
    }
    let Ok(kit @ Kit::Firecracker(_)) = kit else { return (kind, kit.ok()) };
    match choice::try_boot(kit.clone(), &scratch, BOOT_TIMEOUT).await {
        Ok((_, has_seccomp)) => report.add("confinement", Verdict::Warning, describe_confinement(has_seccomp)),
        Err(error) => {
            report.add("sandbox", Verdict::Failed, Err(error));
            return (kind, None);
        }
    }
    (kind, Some(kit))
}

/// It reads the records as they are, so a new build can be asked before it has ever served them.
async fn check_snapshots(
    data: &DataDir,
    settings: &ServerSettings,
    host: &Host,
    report: &mut Report,
) -> anyhow::Result<()> {
    ensure!(settings.database.is_some() || data.database().exists(), "give the server's --config, to check them");
    let db = Db::peek(&settings.database.clone().unwrap_or_else(|| sqlite_url(&data.database()))).await?;
    let store = open_store(data, &settings.store).await;
    let mut last = String::new();
    let mut sound = 0;
    let mut total = 0;
    let read = async |snapshot: &SnapshotRecord| {
        let manifest = store.manifest(&snapshot.object).await?;
        store.check_presence(&manifest).await.map(|()| manifest)
    };
    while let some = db.full_snapshots(&last, 16).await?
        && let Some(newest) = some.last()
    {
        for (snapshot, manifest) in some.iter().zip(join_all(some.iter().map(read)).await) {
            let verdict = match manifest {
                Err(error @ hearth_store::Error::Io(_)) => return Err(error.into()),
                Err(error) => Err(error.to_string()),
                Ok(manifest) => About::check(&manifest.about, host, &snapshot.spec.toolkit).map(drop),
            };
            (total, sound) = (total + 1, sound + usize::from(verdict.is_ok()));
            if let Err(cause) = verdict {
                let id = &snapshot.object.id;
                let sandbox = &snapshot.sandbox;
                let org = &snapshot.org;
                let finding = anyhow::anyhow!("{id}, of {sandbox} in the org {org}, cannot be woken here: {cause}");
                report.add("snapshot", Verdict::Warning, Err(finding));
            }
        }
        last = newest.object.id.clone();
    }
    db.close().await;
    ensure!(
        sound == total,
        "{sound} of {total} can be woken; `hearth sandbox resume --kind disk` starts afresh on the files of the rest, unless those are damaged too"
    );
    report.add("snapshots", Verdict::Ok, Ok(format!("this build can wake all {total}")));
    Ok(())
}

fn describe_confinement(has_seccomp: bool) -> anyhow::Result<String> {
    ensure!(has_seccomp, "this build of Firecracker has no seccomp filter; use an official release");
    ensure!(rustix::process::geteuid().is_root(), "Firecracker has its seccomp filter, but only root can jail it");
    Ok("Firecracker runs in its jailer, with its seccomp filter".into())
}

async fn try_sandbox(
    kind: RuntimeKind,
    kit: &Kit,
    base: PathBuf,
    saved: Option<(&DataDir, &ServerSettings)>,
    signals: &mut StopSignals,
    report: &mut Report,
) -> anyhow::Result<String> {
    // Beside the template, as /tmp is often mounted `noexec`.
    let scratch = tempfile::TempDir::new_in(base.parent().unwrap_or(&base)).or_else(|_| tempfile::TempDir::new())?;
    let [toolkit, image, root, sandboxes] =
        ["toolkit", "image", "root", "sandboxes"].map(|name| scratch.path().join(name));
    std::fs::create_dir(&image)?;
    let build = kit.assemble(&toolkit)?;
    let host = Host::open(
        hearth_engine::setup::open_runtime(kind, Options { toolkit, build, sandboxes }).await?,
        "doctor".into(),
        None,
    );

    let gap = hearth_engine::unenforced_limits(&host).map(|gap| anyhow::anyhow!("{gap}. {CGROUP_ADVICE}"));
    report.add(
        "limits",
        Verdict::Warning,
        gap.map_or(Ok("memory, cpus, disk, processes and log volume are enforced".into()), Err),
    );
    let freezer = if host.runtime().enforcement().freezer { "the cgroup freezer" } else { "signals" };
    report.add("freezing", Verdict::Ok, Ok(format!("idle sandboxes are frozen by {freezer}")));

    if let Some((data, settings)) = saved
        && let Err(error) = check_snapshots(data, settings, &host, report).await
    {
        report.add("snapshots", Verdict::Warning, Err(error));
    }

    layer::make(&base, &root, Content::Root, ROOT_BOUNDS, kind.layer_image())
        .with_context(|| format!("delete {} and run `hearth setup`", base.display()))?;
    let argv = ["python3", "-m", "http.server", "8080"].map(String::from).into();
    let blueprint = LaunchSpec {
        org: hearth_model::DEFAULT_ORG.into(),
        layers: vec![Arc::new(root)],
        limits: Limits { memory_bytes: 256 << 20, cpus: 1.0, disk_bytes: 16 << 20 },
        toolkit: None,
        program: Program { argv, env: Default::default(), dir: "/app".into(), user: "sandbox".into() },
        protocol: Protocol::Http { port: 8080 },
        timeout: Duration::from_secs(120),
        warmup: vec!["/".into()],
        after_restore: None,
        logs: Arc::new(NullLogSink),
        egress: None,
        keeps_alive: Arc::default(),
    };
    let trial = async {
        let taken = host.take_base_snapshot(&blueprint, SnapshotSetting::AfterStart, &image).await?.taken;
        let began = Instant::now();
        host.verify_base_snapshot(&blueprint, SnapshotImage { files: Arc::new(image), taken }).await?;
        hearth_engine::error::Result::Ok(format!("one was booted, captured, and restored in {:.0?}", began.elapsed()))
    };
    let outcome = tokio::select! {
        outcome = trial => outcome.map_err(Into::into),
        () = signals.next() => Err(anyhow::anyhow!("interrupted")),
    };
    host.close().await;
    outcome
}
