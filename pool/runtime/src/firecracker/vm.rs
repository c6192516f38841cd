//! Implements [`Instance`] for a Firecracker process that has a guest.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use async_trait::async_trait;
use tokio::net::UnixStream;

use super::jail::{DISK, STATE};
use super::launch::{LaunchMode, launch};
use super::machine::Machine;
use super::vmm::Vmm;
use super::vsock;
use crate::error::during;
use crate::image::{DIFF, MEMORY, Pedigree};
use crate::{Breach, CpuMeter, Error, Identity, Instance, Liveness, Spec, blocking, process, sparse};

/// A sandbox that runs as a microVM.
pub struct Vm {
    vmm: Vmm,
    identity: Identity,
    /// The [`Pedigree`] for this VM's images. Its `id` is empty, because each image gets its own.
    pedigree: Pedigree,
    /// This is true for an adopted VM until its first thaw. A server that crashed during a capture leaves the VM
    /// paused.
    may_be_paused: AtomicBool,
}

impl Vm {
    /// Boots or restores a guest in `vmm`. On failure, the VMM is destroyed.
    pub async fn start(mut vmm: Vmm, spec: &Spec, mode: LaunchMode) -> Result<Self, Error> {
        let pedigree = match launch(&mut vmm, spec, mode).await {
            Ok(pedigree) => pedigree,
            Err(error) => return Err(vmm.fail_start(error).await),
        };
        Ok(Self { vmm, identity: spec.identity.clone(), pedigree, may_be_paused: AtomicBool::new(false) })
    }

    /// Takes over a VM from an earlier server. A VMM that never had a guest is destroyed, and gives `None`.
    pub async fn adopt(vmm: Vmm) -> Option<Self> {
        let Some((identity, pedigree)) = vmm.record.guest.clone() else {
            vmm.discard().await;
            return None;
        };
        Some(Self { vmm, identity, pedigree, may_be_paused: AtomicBool::new(true) })
    }

    /// Returns whether Firecracker has installed a seccomp filter. Only its builds for musl have one.
    pub fn has_seccomp(&self) -> bool {
        const FILTER_COUNT: &str = "Seccomp_filters:";
        let Some(firecracker) = &self.vmm.process else { return false };
        // Firecracker inherits any filters that the server runs under, and those do not count.
        process::status_number(firecracker.pid, FILTER_COUNT) > process::status_number("self", FILTER_COUNT)
    }

    /// Has Firecracker write a snapshot of the paused VM into the sandbox's folder.
    ///
    /// The written pages count as the VM's memory until they reach the disk. If that is slow, the host's kernel could
    /// kill a VM that is near its limit, so the limit is raised meanwhile.
    async fn create_snapshot(&self) -> Result<(), Error> {
        let cgroup = self.vmm.record.cgroup.clone();
        let ram_bytes = fs::metadata(self.vmm.folder.join(MEMORY)).map_err(during("measure a VM's memory"))?.len();
        let usual_limit = Machine::host_memory_limit(ram_bytes);
        cgroup.limit_memory_and_tasks(usual_limit + ram_bytes).map_err(during("make room for a snapshot"))?;

        self.vmm.api().create_snapshot().await?;

        // Firecracker has synced the pages, so the kernel can drop them. If lowering the limit fails, the next snapshot
        // tries again.
        let _ = blocking(move || cgroup.limit_memory_and_tasks(usual_limit)).await;
        Ok(())
    }

    /// Writes an image of the paused VM. The guest's memory holds data that is not on its disk yet, so memory and disk
    /// must both be taken within one pause.
    async fn write_image(&self, image: &Path) -> Result<(), Error> {
        self.create_snapshot().await?;

        let folder = self.vmm.folder.clone();
        let image = image.to_owned();
        let pedigree = Pedigree { id: format!("{:032x}", rand::random::<u128>()), ..self.pedigree.clone() };
        blocking(move || collect_image(&folder, &image, &pedigree)).await.map_err(during("collect a VM's image"))
    }

    /// Resumes the VM if a crashed server left it paused.
    async fn resume_if_paused(&self) -> Result<(), Error> {
        let api = self.vmm.api();
        if api.is_paused().await? {
            // The snapshot is not needed, but without one the resume would stall vsock.
            let _ = self.create_snapshot().await;
            api.resume().await?;
        }
        Ok(())
    }
}

/// Puts the files of the latest snapshot into `image`. The large memory files are linked and not copied. This call
/// blocks.
fn collect_image(folder: &Path, image: &Path, pedigree: &Pedigree) -> io::Result<()> {
    for name in [DISK, STATE] {
        sparse::copy(&folder.join(name), &image.join(name))?;
    }
    for name in [MEMORY, DIFF] {
        sparse::link_or_copy(&folder.join(name), &image.join(name))?;
    }
    pedigree.write(image)
}

#[async_trait]
impl Instance for Vm {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        Ok(vsock::connect(&self.vmm.jail_root()).await)
    }

    async fn freeze(&self) -> Result<(), Error> {
        self.vmm.freeze().await.map_err(during("freeze a sandbox"))
    }

    async fn thaw(&self) -> Result<(), Error> {
        self.vmm.thaw().await.map_err(during("thaw a sandbox"))?;
        if self.may_be_paused.swap(false, Ordering::Relaxed) {
            self.resume_if_paused().await?;
        }
        Ok(())
    }

    async fn capture(&self, image: &Path) -> Result<(), Error> {
        self.vmm.record.cgroup.lift_cpu_limit().map_err(during("lift a sandbox's CPU limit"))?;
        let api = self.vmm.api();
        api.pause().await?;
        let written = self.write_image(image).await;
        // The VM is resumed even if the image could not be written.
        api.resume().await?;
        written
    }

    fn limit_cpu(&self, cpus: f64) -> Result<(), Error> {
        self.vmm.record.cgroup.limit_cpu(cpus).map_err(during("limit a sandbox's CPU"))
    }

    async fn died(&self) {
        self.vmm.died().await;
    }

    fn liveness(&self) -> Liveness {
        self.vmm.liveness()
    }

    fn cpu_meter(&self) -> CpuMeter {
        self.vmm.cpu_meter()
    }

    fn memory_bytes(&self) -> u64 {
        if let Some(bytes) = self.vmm.record.cgroup.memory_bytes() {
            return bytes;
        }
        self.vmm.process.as_ref().map_or(0, |process| process.anonymous_bytes())
    }

    fn disk_bytes(&self) -> u64 {
        sparse::allocated_bytes(&self.vmm.folder.join(DISK))
    }

    /// Returns 0, because the host cannot see the processes inside a VM.
    fn processes(&self) -> u64 {
        0
    }

    fn oom_kills(&self) -> u64 {
        self.vmm.record.cgroup.oom_kills()
    }

    fn breach(&self) -> Option<Breach> {
        self.vmm.record.cgroup.breach()
    }

    fn diagnostics(&self) -> String {
        self.vmm.diagnostics()
    }

    async fn destroy(self: Box<Self>) -> Result<(), Error> {
        self.vmm.destroy().await
    }
}
