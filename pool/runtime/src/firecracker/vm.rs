//! A Firecracker process with a guest in it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use hearth_link::handshake::VSOCK_PORT;
use rustix::net::RecvFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::api::Api;
use super::jail::{self, DISK, INITRAMFS, KERNEL, STATE, VSOCK};
use super::machine::Machine;
use super::monitor::{Monitor, RETRY_EVERY, Record};
use crate::image::{DIFF, MEMORY, PEDIGREE, Pedigree};
use crate::{Breach, Error, Identity, Instance, LAYER_IMAGE, Pulse, Spec, blocking, during, sparse};

/// For one try. Firecracker gives up on a guest that does not answer sooner, unless it has no driver yet.
const DIAL_DEADLINE: Duration = Duration::from_secs(10);
/// `OK`, a port and a line end.
const MAX_GREETING: usize = 16;
/// Where EROFS has it.
const LAYER_UUID_AT: u64 = 1072;

pub struct Vm {
    monitor: Monitor,
    identity: Identity,
    pedigree: Pedigree,
    /// A server that crashed during a capture has left it so.
    may_be_paused: AtomicBool,
}

/// How a guest comes to be.
pub enum Start {
    Boot { toolkit: PathBuf, deadline: Duration },
    Restore(PathBuf),
}

impl Vm {
    /// `None` for one that never had a guest.
    pub async fn adopt(monitor: Monitor) -> Option<Self> {
        let Some((identity, pedigree)) = monitor.record.guest.clone() else {
            monitor.clear().await;
            return None;
        };
        Some(Self { monitor, identity, pedigree, may_be_paused: true.into() })
    }

    pub async fn start(mut monitor: Monitor, spec: &Spec, start: Start) -> Result<Self, Error> {
        match run(&mut monitor, spec, start).await {
            Ok(pedigree) => {
                Ok(Self { monitor, identity: spec.identity.clone(), pedigree, may_be_paused: false.into() })
            }
            Err(error) => Err(monitor.abandon(error).await),
        }
    }

    /// The snapshot counts as the VM's memory until it is on the disk. If that is slow, the host's kernel may kill a
    /// full VM, so its limit makes room meanwhile.
    async fn save(&self) -> Result<(), Error> {
        let jail = self.monitor.jail();
        let cgroup = self.monitor.record.cgroup.clone();
        let ram_bytes = fs::metadata(self.monitor.folder.join(MEMORY)).map_err(during("measure a VM's memory"))?.len();
        let usual = Machine::host_memory(ram_bytes);
        cgroup.limit_size(usual + ram_bytes).map_err(during("make room for a snapshot"))?;
        Api(&jail).save().await?;
        // Firecracker has synced it, so the kernel can drop it. What fails here is done after the next snapshot.
        let _ = blocking(move || cgroup.limit_size(usual)).await;
        Ok(())
    }

    /// Builds for other systems than musl have no filter.
    pub fn has_seccomp(&self) -> bool {
        let status = self
            .monitor
            .process
            .as_ref()
            .and_then(|process| fs::read_to_string(format!("/proc/{}/status", process.pid)).ok());
        // A filter that the server itself runs under does not count.
        let filters = |status: &str| {
            status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:")?.trim().parse::<u32>().ok())
        };
        filters(&status.unwrap_or_default()) > filters(&fs::read_to_string("/proc/self/status").unwrap_or_default())
    }
}

async fn run(monitor: &mut Monitor, spec: &Spec, start: Start) -> Result<Pedigree, Error> {
    let machine = Machine::new(&spec.limits, spec.layers.len());
    let folder = monitor.folder.with_file_name(&spec.identity.id);
    fs::rename(&monitor.folder, &folder).map_err(during("name a sandbox's folder"))?;
    monitor.folder.clone_from(&folder);
    let boot_deadline = if let Start::Boot { deadline, .. } = start { Some(deadline) } else { None };
    let record = monitor.record.clone();
    let spec = spec.clone();
    let pedigree = blocking(move || furnish(&folder, record, &spec, &machine, &start)).await;
    let pedigree = pedigree.map_err(during("prepare a VM's files and cgroups"))?;
    let jail = monitor.jail();
    match boot_deadline {
        None => Api(&jail).load().await?,
        Some(deadline) => {
            Api(&jail).boot(&machine).await?;
            monitor.awaiting("boot a guest", deadline, connect(&jail)).await?;
            // What a good boot prints explains no later failure.
            monitor.diagnostics();
        }
    }
    Ok(pedigree)
}

fn furnish(folder: &Path, record: Record, spec: &Spec, machine: &Machine, start: &Start) -> io::Result<Pedigree> {
    let jail = record.jail(folder);
    record.cgroup.limit_size(Machine::host_memory(machine.ram_bytes))?;
    record.cgroup.limit_cpu(spec.limits.cpus)?;
    let mut pedigree = Pedigree { vm: record.name.clone(), ..Pedigree::default() };
    for (name, layer) in (0..).map(jail::layer).zip(&spec.layers) {
        jail.share(&layer.join(LAYER_IMAGE), &name)?;
        let mut uuid = [0; 16];
        File::open(folder.join(name))?.read_exact_at(&mut uuid, LAYER_UUID_AT)?;
        pedigree.layers.push(format!("{:032x}", u128::from_be_bytes(uuid)));
    }
    match start {
        Start::Boot { toolkit, .. } => {
            [KERNEL, INITRAMFS].iter().try_for_each(|name| jail.share(&toolkit.join(name), name))?;
            machine.format_disk(&folder.join(DISK))?;
            // What a guest has never written is zeros, so its first diff has all.
            File::create_new(folder.join(MEMORY))?.set_len(machine.ram_bytes)?;
            File::create_new(folder.join(STATE))?;
        }
        Start::Restore(image) => {
            let origin = Pedigree::of(image).filter(|_| !image.join(DIFF).exists());
            let origin = origin.ok_or_else(|| io::Error::other("the image is not a microVM's, or is not settled"))?;
            if origin.layers != pedigree.layers {
                return Err(io::Error::other("its template or code now makes another disk image"));
            }
            pedigree.origin = Some(origin.id);
            jail.share(&image.join(MEMORY), MEMORY)?;
            [DISK, STATE].iter().try_for_each(|name| sparse::copy(&image.join(name), &folder.join(name)))?;
        }
    }
    File::create_new(folder.join(DIFF))?;
    [DISK, STATE, DIFF].iter().try_for_each(|name| jail.hand_over(name))?;
    Record { guest: Some((spec.identity.clone(), pedigree.clone())), ..record }.write(folder)?;
    Ok(pedigree)
}

/// Tries until the guest has said its first word. Before that, the reset that follows a snapshot may still cut the socket.
async fn connect(jail: &Path) -> UnixStream {
    let dial = async || {
        let mut socket = jail::dial(&jail.join(VSOCK)).await?;
        socket.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        for _ in 0..MAX_GREETING {
            if socket.read_u8().await? == b'\n' {
                let peek = || Ok(rustix::net::recv(&socket, &mut [0], RecvFlags::PEEK)?.0);
                return Ok((socket.async_io(Interest::READABLE, peek).await? > 0).then_some(socket));
            }
        }
        io::Result::Ok(None)
    };
    loop {
        match tokio::time::timeout(DIAL_DEADLINE, dial()).await {
            Ok(Ok(Some(socket))) => return socket,
            _ => tokio::time::sleep(RETRY_EVERY).await,
        }
    }
}

#[async_trait]
impl Instance for Vm {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        Ok(connect(&self.monitor.jail()).await)
    }

    async fn freeze(&self) -> Result<(), Error> {
        self.monitor.set_frozen(true).await.map_err(during("freeze a sandbox"))
    }

    async fn thaw(&self) -> Result<(), Error> {
        self.monitor.set_frozen(false).await.map_err(during("thaw a sandbox"))?;
        if self.may_be_paused.swap(false, Ordering::Relaxed)
            && let jail = self.monitor.jail()
            && Api(&jail).is_paused().await?
        {
            let _ = self.save().await;
            Api(&jail).resume().await?;
        }
        Ok(())
    }

    async fn capture(&self, image: &Path) -> Result<(), Error> {
        let jail = self.monitor.jail();
        let folder = self.monitor.folder.clone();
        let image = image.to_owned();
        let pedigree = Pedigree { id: format!("{:032x}", rand::random::<u128>()), ..self.pedigree.clone() };
        let collect = move || {
            [DISK, STATE].iter().try_for_each(|name| sparse::copy(&folder.join(name), &image.join(name)))?;
            [MEMORY, DIFF].iter().try_for_each(|name| sparse::link_or_copy(&folder.join(name), &image.join(name)))?;
            fs::write(image.join(PEDIGREE), serde_json::to_vec(&pedigree)?)
        };
        Api(&jail).pause().await?;
        // The guest's memory holds what it has yet to write to its disk, so the two are of use only as a pair.
        let saved = async {
            self.save().await?;
            blocking(collect).await.map_err(during("collect a VM's image"))
        };
        let saved = saved.await;
        Api(&jail).resume().await.and(saved)
    }

    async fn died(&self) {
        self.monitor.died().await;
    }

    fn pulse(&self) -> Pulse {
        Pulse(self.monitor.process.as_slice().into())
    }

    fn memory_bytes(&self) -> u64 {
        let by_process = || self.monitor.process.as_ref().map_or(0, |process| process.heap_bytes());
        self.monitor.record.cgroup.memory_bytes().unwrap_or_else(by_process)
    }

    fn disk_bytes(&self) -> u64 {
        sparse::allocated_bytes(&self.monitor.folder.join(DISK))
    }

    /// Only the guest can tell.
    fn processes(&self) -> u64 {
        0
    }

    fn oom_kills(&self) -> u64 {
        self.monitor.record.cgroup.oom_kills()
    }

    fn breach(&self) -> Option<Breach> {
        self.monitor.record.cgroup.breach()
    }

    fn diagnostics(&self) -> String {
        self.monitor.diagnostics()
    }

    async fn destroy(self: Box<Self>) -> Result<(), Error> {
        self.monitor.destroy().await
    }
}
