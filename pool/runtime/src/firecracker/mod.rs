//! Runs each sandbox as a Firecracker microVM.
//!
//! Each Firecracker process has a folder of its own. The folder has a random name at first, and is renamed to the
//! sandbox's id when the process gets a guest. It holds:
//!
//! | Entry | What it is |
//! |---|---|
//! | `record.json`, `pid` | The sandbox's identity, cgroups and process. The record is written before all else. |
//! | `firecracker/NAME/root/` | The jail. It has Firecracker's two sockets, and hard links to the VM's files below. |
//! | `memory` | The memory that the VM started from. It is never written, and other copies of the image share it. |
//! | `memory.diff`, `state` | The changed pages and the device state, which each capture writes. |
//! | `disk`, `layerN` | The VM's own writable drive, and the shared read-only drives. |
//! | `console` | A FIFO with the output of the serial port and of Firecracker. |

mod api;
mod jail;
mod launch;
mod machine;
mod spares;
mod vm;
mod vmm;
mod vsock;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;

pub use self::jail::{FIRECRACKER, INITRAMFS, JAILER, KERNEL};
use self::launch::LaunchMode;
pub use self::machine::Machine;
use self::spares::SpareVmms;
use self::vm::Vm;
use self::vmm::Vmm;
use crate::error::during;
use crate::parent_cgroup::ParentCgroup;
use crate::{Enforcement, Error, Fingerprint, Instance, Options, Runtime, Spec, cpu, leftovers, reaper, sparse};

/// How long a guest may take to boot. This is long enough for a host that only emulates KVM.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

/// The [`Runtime`] whose sandboxes are microVMs.
pub struct Firecracker {
    toolkit: PathBuf,
    sandboxes: PathBuf,
    spares: SpareVmms,
    parent_cgroup: ParentCgroup,
    fingerprint: Fingerprint,
}

/// Checks that this account can use KVM. The error says how to fix the problem.
pub fn check_kvm() -> Result<(), Error> {
    if std::env::consts::ARCH != "x86_64" {
        return Err(Error::host("use KVM", "Hearth runs microVMs only on x86-64"));
    }
    let advice = match fs::File::options().read(true).write(true).open("/dev/kvm") {
        Ok(_) => return Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            "this account may not open /dev/kvm; run `sudo usermod -aG kvm $USER`, and log in again".into()
        }
        Err(error) => format!("/dev/kvm: {error}; it needs bare metal, or a machine with nested virtualisation"),
    };
    Err(Error::host("use KVM", advice))
}

impl Firecracker {
    /// Checks that this host can run microVMs, and sets the runtime up. The toolkit must hold `firecracker`, `vmlinux`,
    /// `initramfs` and, for root, `jailer`.
    pub fn new(options: Options) -> Result<Self, Error> {
        let Options { toolkit, build, sandboxes, cgroup } = options;
        check_kvm()?;
        reaper::start().map_err(during("become a subreaper"))?;
        fs::create_dir_all(&sandboxes).map_err(during("make the folder for sandboxes"))?;
        if !sparse::keeps_exact_holes(&sandboxes).map_err(during("try the data dir's filesystem"))? {
            let advice = "its filesystem does not keep holes page by page; put it on ext4 or XFS";
            return Err(Error::host("take diff snapshots in the data dir", advice));
        }

        let parent_cgroup = ParentCgroup::open(cgroup.as_deref())?;
        let mut fingerprint = Fingerprint::of_this_host(FIRECRACKER, build);
        fingerprint.machine = Some(cpu::machine());
        let spares = SpareVmms::new(sandboxes.clone(), toolkit.clone(), parent_cgroup.cgroup.clone());
        Ok(Self { toolkit, sandboxes, spares, parent_cgroup, fingerprint })
    }

    /// Tests this host by booting a guest until it first speaks, and then destroying it. Returns whether Firecracker
    /// ran under a seccomp filter. Dropping the future also kills the guest.
    pub async fn try_boot(&self, spec: &Spec, timeout: Duration) -> Result<bool, Error> {
        let starting = Vmm::start(&self.sandboxes, &self.toolkit, &self.parent_cgroup.cgroup);
        let vmm = match tokio::time::timeout(timeout, starting).await {
            Ok(started) => started?,
            Err(_) => return Err(Error::host("start Firecracker", "it did not open its API socket in time")),
        };

        let _kill_guard = vmm.kill_on_drop();
        let vm = Vm::start(vmm, spec, LaunchMode::Boot { toolkit: self.toolkit.clone(), timeout }).await?;
        let has_seccomp = vm.has_seccomp();
        Box::new(vm).destroy().await?;
        Ok(has_seccomp)
    }

    /// Boots or restores a sandbox, in a spare if possible.
    async fn start(&self, spec: &Spec, mode: LaunchMode) -> Result<Box<dyn Instance>, Error> {
        // Spares run the runtime's own toolkit, so a sandbox that names another needs a new process.
        let vmm = match &spec.toolkit {
            Some(toolkit) => Vmm::start(&self.sandboxes, toolkit, &self.parent_cgroup.cgroup).await?,
            None => self.spares.take().await?,
        };
        Ok(Box::new(Vm::start(vmm, spec, mode).await?))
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

    /// Reports memory and tasks as enforced even without cgroups. A guest cannot use more memory than its machine has,
    /// and its processes take no threads on the host.
    fn enforcement(&self) -> Enforcement {
        Enforcement { memory: true, tasks: true, ..self.parent_cgroup.cgroup.enforcement() }
    }

    fn available_memory(&self) -> u64 {
        self.parent_cgroup.available_memory()
    }

    async fn boot(&self, spec: &Spec) -> Result<Box<dyn Instance>, Error> {
        let toolkit = spec.toolkit.as_ref().unwrap_or(&self.toolkit).clone();
        self.start(spec, LaunchMode::Boot { toolkit, timeout: BOOT_TIMEOUT }).await
    }

    async fn restore(&self, spec: &Spec, image: &Path) -> Result<Box<dyn Instance>, Error> {
        self.start(spec, LaunchMode::Restore { image: image.into() }).await
    }

    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error> {
        let vmms = leftovers::reopen_all(&self.sandboxes, |folder| async { Vmm::reopen(folder) }).await?;
        let mut adopted: Vec<Box<dyn Instance>> = Vec::new();
        for vmm in vmms {
            if let Some(vm) = Vm::adopt(vmm).await {
                adopted.push(Box::new(vm));
            }
        }
        Ok(adopted)
    }

    async fn close(&self) {
        self.spares.close().await;
    }
}
