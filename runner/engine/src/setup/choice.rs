//! Chooses between gVisor and Firecracker, and records the choice in the data dir.
//!
//! `/dev/kvm` opens on many machines where no guest can run, so the setting `auto` boots a guest to find out.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, ensure};
use hearth_model::RuntimeKind;
use hearth_model::config::{DEFAULT_LIMITS, RuntimeChoice, RuntimeSettings};
use hearth_runtime::firecracker::{self, Firecracker};
use hearth_runtime::{Identity, LAYER_IMAGE, Options, Spec};
use hearth_templates::archive::{Content, ROOT_BOUNDS};
use hearth_templates::layer;
use serde::{Deserialize, Serialize};

use super::cache_dir::CacheDir;
use super::firecracker::find_firecracker;
use super::programs::RuntimePrograms;
use super::progress::progress;
use super::search::ProgramSearch;
use crate::blocking;
use crate::data_dir::{self, DataDir};

/// How long `auto` waits for its trial boot. Where KVM really works, a guest boots in about a second.
const AUTO_BOOT_TIMEOUT: Duration = Duration::from_secs(10);
/// A tar with no entries is two blocks of zeros.
const EMPTY_TAR: [u8; 1024] = [0; 1024];

/// A runtime, and why it was chosen. This is stored in the data dir.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub runtime: RuntimeKind,
    pub reason: String,
}

impl Choice {
    /// Chooses a runtime, without regard to any data dir. A trial boot puts its files in `scratch`. With `may_fetch`, a
    /// kernel may be downloaded for the trial, but Firecracker itself never is.
    pub async fn make(settings: &RuntimeSettings, cache: &CacheDir, scratch: &Path, may_fetch: bool) -> Self {
        let by_name = |runtime| Self { runtime, reason: "it was asked for by name".into() };
        match settings.choice {
            RuntimeChoice::Gvisor => by_name(RuntimeKind::Gvisor),
            RuntimeChoice::Firecracker => by_name(RuntimeKind::Firecracker),
            RuntimeChoice::Auto => match try_installed_firecracker(settings, cache, scratch, may_fetch).await {
                Ok(time) => {
                    Self { runtime: RuntimeKind::Firecracker, reason: format!("a microVM booted in {time:.1?}") }
                }
                Err(error) => {
                    Self { runtime: RuntimeKind::Gvisor, reason: format!("Firecracker was passed over: {error:#}") }
                }
            },
        }
    }

    /// Returns the choice that the data dir has recorded, or `None` if it has never been served.
    pub fn recorded_in(data: &DataDir) -> anyhow::Result<Option<Self>> {
        let path = data.runtime();
        let cannot_read = || format!("cannot read {}; delete it, and name the runtime with --runtime", path.display());
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            json => serde_json::from_slice(&json.with_context(cannot_read)?).with_context(cannot_read),
        }
    }

    /// Returns the runtime for a server on this data dir, and records it there.
    ///
    /// A data dir keeps its runtime until a setting names the other one, because saved memory cannot move between them.
    /// For the same reason, `auto` does not try Firecracker on a host that joins a cluster which uses only gVisor.
    pub(crate) async fn for_data_dir(
        settings: &RuntimeSettings,
        cache: &CacheDir,
        data: &DataDir,
        cluster_uses_only_gvisor: bool,
    ) -> anyhow::Result<RuntimeKind> {
        let last = Self::recorded_in(data)?.map(|choice| choice.runtime);
        if settings.choice == RuntimeChoice::Auto
            && let Some(last) = last
        {
            tracing::info!("the runtime is {}, which the data dir used last; `--runtime` changes that", last.name());
            return Ok(last);
        }
        let may_fetch = true;
        let choice = if settings.choice == RuntimeChoice::Auto && cluster_uses_only_gvisor {
            Self { runtime: RuntimeKind::Gvisor, reason: "the cluster's other hosts use it".into() }
        } else {
            Self::make(settings, cache, &data.cache(), may_fetch).await
        };
        if choice.runtime == RuntimeKind::Firecracker {
            firecracker::check_kvm()?;
        }
        if last != Some(choice.runtime) {
            choice.check_can_replace(last, settings, cache, data).await?;
            choice.record(last, data)?;
        }
        Ok(choice.runtime)
    }

    /// Fails if a server on this runtime could not start. This comes before recording the choice, so that a start which
    /// is refused leaves the data dir as it was. For Firecracker, the check may download programs and boot a guest.
    async fn check_can_replace(
        &self,
        last: Option<RuntimeKind>,
        settings: &RuntimeSettings,
        cache: &CacheDir,
        data: &DataDir,
    ) -> anyhow::Result<()> {
        if let Some(last) = last {
            ensure!(
                !has_live_sandboxes(data)?,
                "the data dir has sandboxes that still run on {0}; serve it with `--runtime {0}` and stop that server first",
                last.name()
            );
        }
        if self.runtime == RuntimeKind::Firecracker {
            let cache = cache.clone();
            let cgroup = settings.cgroup.clone();
            let settings = settings.clone();
            let search = ProgramSearch { may_fetch: true, ..ProgramSearch::default() };
            let programs =
                blocking(move || RuntimePrograms::find(RuntimeKind::Firecracker, &cache, &settings, &search)).await?;
            if last.is_some() {
                let trial = try_boot(programs, &data.cache(), cgroup, firecracker::BOOT_TIMEOUT).await;
                trial.context("no microVM boots here, so the data dir keeps gvisor")?;
            }
        } else if settings.choice == RuntimeChoice::Auto && settings.firecracker.binary.is_some() {
            tracing::warn!(
                "`firecracker.binary` is set, but is not used; once it works, serve with `--runtime firecracker`"
            );
        }
        Ok(())
    }

    /// Writes the choice to the data dir. If it replaces another runtime, the sandboxes' folders are deleted first.
    fn record(&self, last: Option<RuntimeKind>, data: &DataDir) -> anyhow::Result<()> {
        if last.is_some() {
            // One runtime cannot read the other's records of sandboxes.
            data_dir::renew_folder(&data.sandboxes())?;
        }
        tracing::info!("the data dir's runtime is now {}: {}", self.runtime.name(), self.reason);
        Ok(data_dir::write_line(&data.runtime(), &serde_json::to_string(self)?)?)
    }
}

/// Returns whether the data dir has a sandbox's folder from after the machine's boot. No sandbox outlives a reboot.
fn has_live_sandboxes(data: &DataDir) -> io::Result<bool> {
    let uptime = Duration::from_secs(rustix::system::sysinfo().uptime.unsigned_abs() + 1);
    for entry in fs::read_dir(data.sandboxes())?.flatten() {
        if let Ok(modified) = entry.metadata().and_then(|folder| folder.modified())
            && modified.elapsed().unwrap_or_default() < uptime
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns how long a guest takes to boot on the Firecracker that this machine has.
async fn try_installed_firecracker(
    settings: &RuntimeSettings,
    cache: &CacheDir,
    scratch: &Path,
    may_fetch: bool,
) -> anyhow::Result<Duration> {
    firecracker::check_kvm()?;
    let cache = cache.clone();
    let cgroup = settings.cgroup.clone();
    let settings = settings.clone();
    let programs = blocking(move || {
        // This search may fetch nothing, so it fails unless Firecracker is here. The next can then fetch only a kernel.
        find_firecracker(&cache, &settings.firecracker, &ProgramSearch::default())?;
        RuntimePrograms::find(
            RuntimeKind::Firecracker,
            &cache,
            &settings,
            &ProgramSearch { may_fetch, ..ProgramSearch::default() },
        )
    });
    let (time, _has_seccomp) = try_boot(programs.await?, scratch, cgroup, AUTO_BOOT_TIMEOUT).await?;
    Ok(time)
}

/// Boots a guest on an empty root. Returns how long that took, and whether Firecracker had a seccomp filter.
pub async fn try_boot(
    programs: RuntimePrograms,
    scratch: &Path,
    cgroup: Option<PathBuf>,
    timeout: Duration,
) -> anyhow::Result<(Duration, bool)> {
    progress(&format!("trying to boot a microVM, for up to {} s", timeout.as_secs()));
    let scratch = tempfile::TempDir::new_in(scratch)?;
    let toolkit = scratch.path().join("toolkit");
    let tar = scratch.path().join("tar");
    let root = scratch.path().join("root");
    let sandboxes = scratch.path().join("sandboxes");
    let spec = Spec {
        headroom_bytes: 0,
        guest_version: hearth_link::handshake::GUEST_VERSION,
        identity: Identity { id: "trial".into(), org: String::new(), owner: String::new(), epoch: 1 },
        layers: vec![root.clone()],
        limits: DEFAULT_LIMITS,
        toolkit: None,
    };
    let prepare = move || {
        fs::write(&tar, EMPTY_TAR)?;
        layer::make(&tar, &root, Content::Root, ROOT_BOUNDS, Some(LAYER_IMAGE))?;
        anyhow::Ok(Options { build: programs.assemble(&toolkit)?, toolkit, sandboxes, cgroup })
    };
    let runtime = Firecracker::new(blocking(prepare).await?)?;

    let began = Instant::now();
    let has_seccomp = runtime.try_boot(&spec, timeout).await?;
    Ok((began.elapsed(), has_seccomp))
}
