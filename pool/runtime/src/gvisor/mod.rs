//! The gVisor runtime. Each sandbox has a folder of its own, which is also runsc's state folder for it. It is
//! named by the sandbox's id, unless it began as a spare.
//!
//! | Entry | What it is |
//! |---|---|
//! | `record.json` | Whose the sandbox is, and its cgroups. Written first, removed last. |
//! | `config.json`, `init/` | The OCI bundle. `init/` holds only the guest and mount points. |
//! | `disk/` | The file behind the sandbox's writable layer. |
//! | `meminfo`, `proc/` | What runsc reads as `/proc/meminfo`, and a mount point that goes with that. |
//! | `link/` | Holds the host's socket while it waits for the guest. |
//! | `doorbell`, `console` | The guest's stdin, and its stdout and stderr. As FIFOs they are bounded, and can be reopened. |
//! | `vacant/`, `image`, `gate`, `waiting` | A spare's stand-in for layers, a link to its image, and its hook's FIFOs. |

mod attach;
mod bundle;
mod instance;
mod machine;
mod runsc;
mod seccomp;
mod spare;
mod spares;
mod state;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use self::instance::GvisorInstance;
use self::runsc::Runsc;
use self::spare::Shape;
use self::spares::Spares;
use crate::cgroup::OwnCgroup;
use crate::{Enforcement, Error, Fingerprint, Instance, Limits, Options, Runtime, Spec, during, leftovers};

pub struct Gvisor {
    toolkit: PathBuf,
    sandboxes: PathBuf,
    own: OwnCgroup,
    spares: Arc<Spares>,
    fingerprint: Fingerprint,
}

impl Gvisor {
    /// The toolkit has `runsc` and `guest`.
    pub async fn new(options: Options) -> Result<Self, Error> {
        crate::reaper::start().map_err(during("become a subreaper"))?;
        fs::create_dir_all(&options.sandboxes).map_err(during("make the folder for sandboxes"))?;
        Runsc::of(&options.toolkit).check_namespaces().await?;
        let own = OwnCgroup::find();
        Ok(Self {
            spares: Spares::new(options.sandboxes.clone(), options.toolkit.clone(), own.cgroup.clone()),
            toolkit: options.toolkit,
            sandboxes: options.sandboxes,
            own,
            fingerprint: Fingerprint::of_this_host("gvisor", options.build),
        })
    }

    async fn start(&self, spec: &Spec, image: Option<&Path>) -> Result<Box<dyn Instance>, Error> {
        let toolkit = spec.toolkit.clone().unwrap_or_else(|| self.toolkit.clone());
        let mut instance = GvisorInstance::new(toolkit, self.sandboxes.join(&spec.identity.id), &self.own.cgroup);
        match instance.launch(spec, image).await {
            Ok(()) => Ok(Box::new(instance)),
            Err(error) => {
                let error = instance.breach().map_or(error, Error::Breach);
                instance.clear().await;
                Err(error)
            }
        }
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
        machine::cores(limits.cpus)
    }

    fn enforcement(&self) -> Enforcement {
        let by_cgroup = self.own.cgroup.enforcement();
        let by_rlimit = !rustix::process::geteuid().is_root() && runsc::counts_threads_by_namespace();
        Enforcement { tasks: by_cgroup.tasks || by_rlimit, ..by_cgroup }
    }

    fn available_memory(&self) -> u64 {
        self.own.available_memory()
    }

    async fn boot(&self, spec: &Spec) -> Result<Box<dyn Instance>, Error> {
        self.start(spec, None).await
    }

    async fn restore(&self, spec: &Spec, image: &Path) -> Result<Box<dyn Instance>, Error> {
        if spec.toolkit.as_ref().is_some_and(|toolkit| *toolkit != self.toolkit) {
            return self.start(spec, Some(image)).await;
        }
        let instance = match self.spares.take(Shape::of(spec)).await {
            None => self.start(spec, Some(image)).await?,
            Some(spare) => match spare.restore(spec, image).await {
                Ok(instance) => Box::new(instance),
                // The spare was to blame only if it works without.
                Err(error) => self.start(spec, Some(image)).await.inspect(|_| self.spares.pause(&error))?,
            },
        };
        self.spares.restock(Shape::of(spec));
        Ok(instance)
    }

    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error> {
        let mut found: Vec<Box<dyn Instance>> = Vec::new();
        for instance in leftovers::reopen_all(&self.sandboxes, GvisorInstance::reopen).await? {
            if instance.is_spare() {
                instance.clear().await;
            } else {
                found.push(Box::new(instance));
            }
        }
        Ok(found)
    }

    async fn close(&self) {
        self.spares.close().await;
    }
}
