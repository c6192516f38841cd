//! Which runtime a server uses. That `/dev/kvm` opens proves nothing, so `auto` boots a guest to know.

use std::fs;
use std::io::{
    Write, {self},
};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hearth_model::RuntimeKind;
use hearth_model::config::{DEFAULT_LIMITS, RuntimeChoice, RuntimeSettings};
use hearth_runtime::firecracker::{
    Firecracker, {self},
};
use hearth_runtime::{Identity, LAYER_IMAGE, Options, Spec};
use hearth_templates::archive::{Content, ROOT_BOUNDS};
use hearth_templates::layer;
use serde::{Deserialize, Serialize};

use super::firecracker::Parts;
use super::kit::Kit;
use super::{CacheDir, Supply, progress};
use crate::blocking;
use crate::data_dir::{
    DataDir, {self},
};

/// A guest boots in about a second where KVM really works.
const GOOD_TIME: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub runtime: RuntimeKind,
    pub reason: String,
}

impl Choice {
    /// A trial's files go into the folder `scratch`. Firecracker itself is not fetched for one.
    pub async fn make(settings: &RuntimeSettings, cache: &CacheDir, scratch: &Path, may_fetch: bool) -> Self {
        let told = |runtime| Self { runtime, reason: "it was asked for by name".into() };
        let trial = async {
            firecracker::check_kvm()?;
            let cache = cache.clone();
            let settings = settings.clone();
            let gather = move || {
                Parts::program(&cache, &settings.firecracker, &Supply::default())?;
                Kit::gather(RuntimeKind::Firecracker, &cache, &settings, &Supply { may_fetch, ..Supply::default() })
            };
            try_boot(blocking(gather).await?, scratch, GOOD_TIME).await
        };
        match settings.choice {
            RuntimeChoice::Gvisor => told(RuntimeKind::Gvisor),
            RuntimeChoice::Firecracker => told(RuntimeKind::Firecracker),
            RuntimeChoice::Auto => match trial.await {
                Ok((time, _)) => {
                    Self { runtime: RuntimeKind::Firecracker, reason: format!("a microVM booted in {time:.1?}") }
                }
                Err(error) => {
                    Self { runtime: RuntimeKind::Gvisor, reason: format!("Firecracker was passed over: {error:#}") }
                }
            },
        }
    }

    pub fn kept_by(data: &DataDir) -> anyhow::Result<Option<Self>> {
        match fs::read(data.runtime()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            json => json.and_then(|json| Ok(serde_json::from_slice(&json)?)).with_context(|| {
                format!("cannot read {}; delete it, and name the runtime with --runtime", data.runtime().display())
            }),
        }
    }

    /// The data dir keeps its choice until a setting names the other runtime, as no snapshot's memory can follow.
    pub async fn settle(settings: &RuntimeSettings, cache: &CacheDir, data: &DataDir) -> anyhow::Result<RuntimeKind> {
        let kept = Self::kept_by(data)?.map(|kept| kept.runtime);
        if let (Some(kept), RuntimeChoice::Auto) = (kept, settings.choice) {
            tracing::info!("the runtime is {}, which the data dir used last; `--runtime` changes that", kept.name());
            return Ok(kept);
        }
        let choice = Self::make(settings, cache, &data.cache(), true).await;
        if choice.runtime == RuntimeKind::Firecracker {
            firecracker::check_kvm()?;
        }
        if kept == Some(choice.runtime) {
            return Ok(choice.runtime);
        }
        if let Some(kept) = kept {
            ensure!(
                !has_live_sandboxes(data)?,
                "the data dir has sandboxes that still run on {0}; serve it with `--runtime {0}` and stop that server first",
                kept.name()
            );
        }
        // A start that is refused must not change the choice.
        if choice.runtime == RuntimeKind::Firecracker {
            let cache = cache.clone();
            let settings = settings.clone();
            let supply = Supply { may_fetch: true, ..Supply::default() };
            let kit = blocking(move || Kit::gather(RuntimeKind::Firecracker, &cache, &settings, &supply)).await?;
            if kept.is_some() {
                let trial = try_boot(kit, &data.cache(), firecracker::BOOT_TIMEOUT).await;
                trial.context("no microVM boots here, so the data dir keeps gvisor")?;
            }
        } else if settings.choice == RuntimeChoice::Auto && settings.firecracker.binary.is_some() {
            tracing::warn!(
                "`firecracker.binary` is set, but is not used; once it works, serve with `--runtime firecracker`"
            );
        }
        if kept.is_some() {
            data_dir::renew_folder(&data.sandboxes())?;
        }
        tracing::info!("the data dir's runtime is now {}: {}", choice.runtime.name(), choice.reason);
        let mut staged = tempfile::NamedTempFile::new_in(&data.0)?;
        writeln!(staged, "{}", serde_json::to_string(&choice)?)?;
        staged.as_file().sync_all()?;
        staged.persist(data.runtime())?;
        Ok(choice.runtime)
    }
}

/// None outlives the machine.
fn has_live_sandboxes(data: &DataDir) -> io::Result<bool> {
    let uptime = Duration::from_secs(rustix::system::sysinfo().uptime.unsigned_abs() + 1);
    let is_recent = |entry: fs::DirEntry| {
        entry
            .metadata()
            .and_then(|folder| folder.modified())
            .is_ok_and(|time| time.elapsed().unwrap_or_default() < uptime)
    };
    Ok(fs::read_dir(data.sandboxes())?.flatten().any(is_recent))
}

/// Boots a guest on an empty root. Returns how long that took, and whether Firecracker had a seccomp filter.
pub async fn try_boot(kit: Kit, scratch: &Path, deadline: Duration) -> anyhow::Result<(Duration, bool)> {
    progress(&format!("trying to boot a microVM, for up to {} s", deadline.as_secs()));
    let scratch = tempfile::TempDir::new_in(scratch)?;
    let [toolkit, tar, root, sandboxes] = ["toolkit", "tar", "root", "sandboxes"].map(|name| scratch.path().join(name));
    let spec = Spec {
        guest_version: hearth_link::handshake::GUEST_VERSION,
        identity: Identity { id: "trial".into(), org: String::new(), owner: String::new(), epoch: 1 },
        layers: vec![root.clone()],
        limits: DEFAULT_LIMITS,
        toolkit: None,
    };
    let prepare = move || {
        fs::write(&tar, [0; 1024])?;
        layer::make(&tar, &root, Content::Root, ROOT_BOUNDS, Some(LAYER_IMAGE))?;
        anyhow::Ok(Options { build: kit.assemble(&toolkit)?, toolkit, sandboxes })
    };
    let runtime = Firecracker::new(blocking(prepare).await?)?;
    let began = Instant::now();
    let has_seccomp = runtime.try_boot(&spec, deadline).await?;
    Ok((began.elapsed(), has_seccomp))
}
