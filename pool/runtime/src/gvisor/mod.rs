//! Runs each sandbox under gVisor, a kernel that runs as an ordinary process on the host.
//!
//! gVisor's program is `runsc`. It starts two processes for a sandbox: the *sentry*, which is the kernel, and the
//! *gofer*, which serves the host's files to the sentry.
//!
//! Each sandbox has a folder of its own, which is also runsc's state folder for that sandbox. The folder is named after
//! the sandbox's id, unless the sandbox began as a spare. It holds:
//!
//! | Entry | What it is |
//! |---|---|
//! | `record.json` | The sandbox's identity, cgroups and toolkit. It is written before all else. |
//! | `config.json`, `init/` | The OCI bundle. `init/` holds only the guest and mount points. |
//! | `disk/` | Holds the file behind the sandbox's writable layer. |
//! | `meminfo`, `proc/` | The file that runsc reads as `/proc/meminfo`, and a mount point that this needs. |
//! | `link/` | Holds the host's socket while the host waits for the guest to connect. |
//! | `doorbell`, `console` | FIFOs for the guest's stdin and for its output. They are bounded, and can be reopened. |
//! | `vacant/`, `image`, `gate`, `waiting` | A spare's placeholder for layers, link to its image, and hook FIFOs. |

mod affinity;
mod attach;
mod bundle;
mod confine;
mod hardware;
mod instance;
mod runsc;
mod runsc_state;
mod seccomp;
mod spare;
mod spares;
pub(crate) mod state;
mod timer_slack;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use self::instance::GvisorInstance;
use self::spare::SpareKey;
use self::spares::SpareSandboxes;
use crate::error::during;
use crate::parent_cgroup::ParentCgroup;
use crate::{Enforcement, Error, Fingerprint, Instance, Limits, Options, Runtime, Spec, leftovers, reaper};

/// The [`Runtime`] whose sandboxes run under gVisor.
pub struct Gvisor {
    toolkit: PathBuf,
    sandboxes: PathBuf,
    parent_cgroup: ParentCgroup,
    spares: Arc<SpareSandboxes>,
    fingerprint: Fingerprint,
}

impl Gvisor {
    /// Checks that this host can run gVisor, and sets the runtime up. The toolkit must hold `runsc` and `guest`.
    pub async fn new(options: Options) -> Result<Self, Error> {
        let Options { toolkit, build, sandboxes, cgroup } = options;
        reaper::start().map_err(during("become a subreaper"))?;
        fs::create_dir_all(&sandboxes).map_err(during("make the folder for sandboxes"))?;
        runsc::check_namespaces(&toolkit).await?;

        let parent_cgroup = ParentCgroup::open(cgroup.as_deref())?;
        let spares = SpareSandboxes::new(sandboxes.clone(), toolkit.clone(), parent_cgroup.cgroup.clone());
        let fingerprint = Fingerprint::of_this_host("gvisor", build);
        Ok(Self { toolkit, sandboxes, parent_cgroup, spares, fingerprint })
    }

    /// Restores `image`, or boots if there is no image, with a new runsc.
    async fn start_without_spare(&self, spec: &Spec, image: Option<&Path>) -> Result<GvisorInstance, Error> {
        let toolkit = spec.toolkit.as_ref().unwrap_or(&self.toolkit).clone();
        let folder = self.sandboxes.join(&spec.identity.id);
        let mut instance = GvisorInstance::new(toolkit, folder, &self.parent_cgroup.cgroup);
        let Err(error) = instance.launch(spec, image).await else { return Ok(instance) };

        // A limit that the sandbox reached explains the failure better than runsc's error does.
        let error = match instance.breach() {
            Some(breach) => Error::Breach(breach),
            None => error,
        };
        instance.discard().await;
        Err(error)
    }

    /// Restores `image` into a spare. If there is no spare, or the spare fails, this starts a new runsc. If only the
    /// spare fails, no spares are started for a while.
    async fn restore_preferring_spare(&self, spec: &Spec, image: &Path) -> Result<GvisorInstance, Error> {
        let Some(spare) = self.spares.take(SpareKey::of(spec)).await else {
            return self.start_without_spare(spec, Some(image)).await;
        };
        let spare_error = match spare.restore(spec, image).await {
            Ok(instance) => return Ok(instance),
            Err(error) => error,
        };

        // The spare is to blame only if the same image can be restored without it.
        let instance = self.start_without_spare(spec, Some(image)).await?;
        self.spares.back_off(&spare_error);
        Ok(instance)
    }
}

#[async_trait]
impl Runtime for Gvisor {
    fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    fn has_own_kernel(&self) -> bool {
        false
    }

    fn cores(&self, limits: &Limits) -> usize {
        hardware::cores(limits.cpus)
    }

    fn enforcement(&self) -> Enforcement {
        let by_cgroup = self.parent_cgroup.cgroup.enforcement();
        Enforcement { tasks: by_cgroup.tasks || confine::limits_threads_by_rlimit(), ..by_cgroup }
    }

    fn available_memory(&self) -> u64 {
        self.parent_cgroup.available_memory()
    }

    async fn boot(&self, spec: &Spec) -> Result<Box<dyn Instance>, Error> {
        Ok(Box::new(self.start_without_spare(spec, None).await?))
    }

    async fn restore(&self, spec: &Spec, image: &Path) -> Result<Box<dyn Instance>, Error> {
        // Spares run the runtime's own toolkit.
        let needs_other_toolkit = spec.toolkit.as_ref().is_some_and(|toolkit| *toolkit != self.toolkit);
        if needs_other_toolkit {
            return Ok(Box::new(self.start_without_spare(spec, Some(image)).await?));
        }

        let instance = self.restore_preferring_spare(spec, image).await?;
        self.spares.refill(SpareKey::of(spec));
        Ok(Box::new(instance))
    }

    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error> {
        let mut adopted: Vec<Box<dyn Instance>> = Vec::new();
        for instance in leftovers::reopen_all(&self.sandboxes, GvisorInstance::reopen).await? {
            if instance.is_spare() {
                instance.discard().await;
            } else {
                adopted.push(Box::new(instance));
            }
        }
        Ok(adopted)
    }

    async fn close(&self) {
        self.spares.close().await;
    }
}
