//! The gVisor runtime. Each sandbox has a folder of its own, which is also runsc's state folder for it:
//!
//! | Entry | What it is |
//! |---|---|
//! | `record.json` | Whose the sandbox is, and its cgroups. Written first, removed last. |
//! | `config.json`, `init/` | The OCI bundle. `init/` holds only the guest and mount points. |
//! | `disk/` | The file behind the sandbox's writable layer. |
//! | `link/` | Holds the host's socket while it waits for the guest. |
//! | `doorbell`, `console` | The guest's stdin, and its stdout and stderr. As FIFOs they are bounded, and can be reopened. |

mod bundle;
mod instance;
mod runsc;
mod state;

use std::fs;
use std::path::{Path, PathBuf};

use async_trait::async_trait;

use self::instance::GvisorInstance;
use self::runsc::Runsc;
use crate::cgroup::OwnCgroup;
use crate::{Enforcement, Error, Fingerprint, Instance, Options, Runtime, Spec, during};

pub struct Gvisor {
    toolkit: PathBuf,
    sandboxes: PathBuf,
    own: OwnCgroup,
    fingerprint: Fingerprint,
}

impl Gvisor {
    /// The toolkit has `runsc` and `guest`.
    pub async fn new(options: Options) -> Result<Self, Error> {
        crate::reaper::start().map_err(during("become a subreaper"))?;
        fs::create_dir_all(&options.sandboxes).map_err(during("make the folder for sandboxes"))?;
        Runsc::of(&options.toolkit).check_namespaces().await?;
        Ok(Self {
            toolkit: options.toolkit,
            sandboxes: options.sandboxes,
            own: OwnCgroup::find(),
            fingerprint: Fingerprint::of_this_host("gvisor", options.build),
        })
    }

    async fn start(&self, spec: &Spec, image: Option<&Path>) -> Result<Box<dyn Instance>, Error> {
        let id = &spec.identity.id;
        let cgroup = self.own.cgroup.child(&format!("hearth-{id}"));
        let toolkit = spec.toolkit.clone().unwrap_or_else(|| self.toolkit.clone());
        let mut instance = GvisorInstance::new(toolkit, self.sandboxes.join(id), spec.identity.clone(), cgroup);
        match instance.launch(spec, image).await {
            Ok(()) => Ok(Box::new(instance)),
            Err(error) => {
                let error = instance.breach().map_or(error, Error::Breach);
                if let Err(error) = Box::new(instance).destroy().await {
                    tracing::warn!(sandbox = id, "a sandbox that failed to start was not cleared: {error}");
                }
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
        self.start(spec, Some(image)).await
    }

    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error> {
        let mut found: Vec<Box<dyn Instance>> = Vec::new();
        for entry in fs::read_dir(&self.sandboxes).map_err(during("list sandboxes"))?.flatten() {
            match GvisorInstance::reopen(entry.path()).await? {
                Some(instance) => found.push(Box::new(instance)),
                // Nothing is started before the record is whole.
                None => fs::remove_dir_all(entry.path()).map_err(during("remove a half-made sandbox"))?,
            }
        }
        Ok(found)
    }
}
