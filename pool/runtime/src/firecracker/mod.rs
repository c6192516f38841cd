//! The Firecracker runtime. Each process has a folder of its own, which takes the sandbox's id once it has a guest:
//!
//! | Entry | What it is |
//! |---|---|
//! | `record.json`, `pid` | Whose the sandbox is, its cgroups and its process. Written first, removed last. |
//! | `firecracker/NAME/root/` | The jail. It has Firecracker's two sockets, and a hard link to each file below. |
//! | `memory` | What it was restored from. Never written, and shared with every other copy. |
//! | `memory.diff`, `state` | Written by each capture. |
//! | `disk`, `layerN` | Its own writable drive, and the shared read-only ones. |
//! | `console` | A FIFO with the serial port's output, and Firecracker's. |

mod api;
mod jail;
mod machine;
mod monitor;
mod spares;
mod vm;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;

pub use self::jail::{FIRECRACKER, INITRAMFS, JAILER, KERNEL};
pub use self::machine::Machine;
use self::monitor::Monitor;
use self::spares::Spares;
use self::vm::{Start, Vm};
use crate::cgroup::OwnCgroup;
use crate::{Enforcement, Error, Fingerprint, Instance, Options, Runtime, Spec, cpu, during, leftovers, sparse};

/// Long enough for a host that only emulates KVM.
pub const BOOT_DEADLINE: Duration = Duration::from_secs(180);

pub struct Firecracker {
    toolkit: PathBuf,
    sandboxes: PathBuf,
    spares: Spares,
    own: OwnCgroup,
    fingerprint: Fingerprint,
}

/// Fails, with what to do, if this account cannot use KVM.
pub fn check_kvm() -> Result<(), Error> {
    let advice = match fs::File::options().read(true).write(true).open("/dev/kvm") {
        _ if std::env::consts::ARCH != "x86_64" => "Hearth runs microVMs only on x86-64".into(),
        Ok(_) => return Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            "this account may not open /dev/kvm; run `sudo usermod -aG kvm $USER`, and log in again".into()
        }
        Err(error) => format!("/dev/kvm: {error}; it needs bare metal, or a machine with nested virtualisation"),
    };
    Err(Error::Host { step: "use KVM", cause: io::Error::other(advice) })
}

impl Firecracker {
    /// The toolkit has `firecracker`, `vmlinux`, `initramfs` and, for root, `jailer`.
    pub fn new(Options { toolkit, build, sandboxes }: Options) -> Result<Self, Error> {
        check_kvm()?;
        crate::reaper::start().map_err(during("become a subreaper"))?;
        fs::create_dir_all(&sandboxes).map_err(during("make the folder for sandboxes"))?;
        if !sparse::keeps_exact_holes(&sandboxes).map_err(during("try the data dir's filesystem"))? {
            let cause = io::Error::other("its filesystem does not keep holes page by page; put it on ext4 or XFS");
            return Err(Error::Host { step: "take diff snapshots in the data dir", cause });
        }
        let own = OwnCgroup::find();
        let fingerprint =
            Fingerprint { machine: Some(cpu::machine()), ..Fingerprint::of_this_host(FIRECRACKER, build) };
        let spares = Spares::new(sandboxes.clone(), toolkit.clone(), own.cgroup.clone());
        Ok(Self { toolkit, sandboxes, spares, own, fingerprint })
    }

    /// Boots a guest as far as its first word, and ends it. Returns whether Firecracker ran under a seccomp filter.
    /// Dropping this also ends the guest.
    pub async fn try_boot(&self, spec: &Spec, deadline: Duration) -> Result<bool, Error> {
        let started = tokio::time::timeout(deadline, Monitor::start(&self.sandboxes, &self.toolkit, &self.own.cgroup));
        let silent = |_| Error::Host {
            step: "start Firecracker",
            cause: std::io::Error::other("it did not open its API socket in time"),
        };
        let monitor = started.await.map_err(silent)??;
        let _fuse = monitor.fuse();
        let vm = Vm::start(monitor, spec, Start::Boot { toolkit: self.toolkit.clone(), deadline }).await?;
        let has_seccomp = vm.has_seccomp();
        Box::new(vm).destroy().await.map(|()| has_seccomp)
    }

    async fn start(&self, spec: &Spec, start: Start) -> Result<Box<dyn Instance>, Error> {
        let monitor = match &spec.toolkit {
            Some(toolkit) => Monitor::start(&self.sandboxes, toolkit, &self.own.cgroup).await?,
            None => self.spares.take().await?,
        };
        Ok(Box::new(Vm::start(monitor, spec, start).await?))
    }
}

#[async_trait]
impl Runtime for Firecracker {
    fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    fn has_own_kernel(&self) -> bool {
        true
    }

    /// A guest cannot have more memory than its machine, nor more of the host's threads.
    fn enforcement(&self) -> Enforcement {
        Enforcement { memory: true, tasks: true, ..self.own.cgroup.enforcement() }
    }

    fn available_memory(&self) -> u64 {
        self.own.available_memory()
    }

    async fn boot(&self, spec: &Spec) -> Result<Box<dyn Instance>, Error> {
        let toolkit = spec.toolkit.as_ref().unwrap_or(&self.toolkit).clone();
        self.start(spec, Start::Boot { toolkit, deadline: BOOT_DEADLINE }).await
    }

    async fn restore(&self, spec: &Spec, image: &Path) -> Result<Box<dyn Instance>, Error> {
        self.start(spec, Start::Restore(image.into())).await
    }

    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error> {
        let mut found: Vec<Box<dyn Instance>> = Vec::new();
        for monitor in leftovers::reopen_all(&self.sandboxes, |folder| async { Monitor::reopen(folder) }).await? {
            found.extend(Vm::adopt(monitor).await.map(|vm| Box::new(vm) as Box<dyn Instance>));
        }
        Ok(found)
    }

    async fn close(&self) {
        self.spares.close().await;
    }
}
