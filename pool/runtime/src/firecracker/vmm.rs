//! Manages one Firecracker process, or *VMM* (virtual machine monitor), with its folder and its cgroup.
//!
//! A VMM starts without a guest, which lets spares be started ahead of need. `launch.rs` gives it a guest.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::api::Api;
use super::jail::{self, API_SOCKET, Jail};
use crate::cgroup::Cgroup;
use crate::console::{self, CONSOLE};
use crate::error::during;
use crate::freezer::Freezer;
use crate::image::Pedigree;
use crate::process::{self, Process};
use crate::{CpuMeter, Error, Identity, Liveness, blocking, leftovers, record};

/// The file that holds the process's id, as four little-endian bytes.
const PID_FILE: &str = "pid";
/// How long Firecracker may take to open its API socket.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const API_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The contents of a VMM's `record.json`. A later server, perhaps of a newer version, reads it.
#[derive(Clone, Serialize, Deserialize)]
pub struct VmmRecord {
    /// The VM's random name. It is one of the process's arguments, so it shows whether a recorded process id still
    /// belongs to this VM.
    pub name: String,
    /// The user and group id that Firecracker runs as, or `None` if it runs without the jailer.
    pub uid: Option<u32>,
    pub cgroup: Cgroup,
    /// The guest's identity and the pedigree for its images, in which the image's id is left empty. A spare has `None`.
    pub guest: Option<(Identity, Pedigree)>,
}

impl VmmRecord {
    /// Returns the jail of the VMM whose folder is `folder`.
    pub fn jail<'a>(&'a self, folder: &'a Path) -> Jail<'a> {
        Jail { folder, name: &self.name, uid: self.uid }
    }
}

/// One Firecracker process. Dropping this value leaves the process running.
pub struct Vmm {
    pub folder: PathBuf,
    pub record: VmmRecord,
    /// The process, or `None` if it has not started or was already gone when the VMM was reopened.
    pub process: Option<Arc<Process>>,
    console: Option<File>,
    freezer: Freezer,
}

/// Kills a VMM's process and removes its cgroup when dropped. It guards work that may be cancelled, and whose folder no
/// later server would clean up.
pub struct KillGuard {
    process: Option<Arc<Process>>,
    cgroup: Cgroup,
    is_armed: bool,
}

impl KillGuard {
    fn disarm(mut self) {
        self.is_armed = false;
    }
}

impl Drop for KillGuard {
    fn drop(&mut self) {
        if !self.is_armed {
            return;
        }
        if let Some(process) = &self.process {
            process.kill();
        }
        let _ = self.cgroup.remove();
    }
}

impl Vmm {
    /// Starts Firecracker in a new folder under `sandboxes`, and returns once it accepts API requests.
    pub async fn start(sandboxes: &Path, toolkit: &Path, parent_cgroup: &Cgroup) -> Result<Self, Error> {
        let name = format!("vm-{:016x}", rand::random::<u64>());
        let folder = sandboxes.join(&name);
        let cgroup = parent_cgroup.child(&format!("hearth-{name}"));
        let record = VmmRecord { name, uid: jail::new_uid(), cgroup, guest: None };

        let mut vmm = Self { folder, record, process: None, console: None, freezer: Freezer::default() };
        match vmm.spawn(toolkit.into()).await {
            Ok(()) => Ok(vmm),
            Err(error) => Err(vmm.fail_start(error).await),
        }
    }

    /// Creates the folder and the cgroup, starts the process, and waits until its API socket accepts connections.
    async fn spawn(&mut self, toolkit: PathBuf) -> Result<(), Error> {
        let folder = self.folder.clone();
        let record = self.record.clone();
        let console = blocking(move || spawn_process(&folder, &record, &toolkit)).await;
        self.console = Some(console.map_err(during("start Firecracker"))?);
        self.open_process()?;

        let socket = self.jail_root().join(API_SOCKET);
        let api_is_up = async {
            while jail::connect(&socket).await.is_err() {
                tokio::time::sleep(API_POLL_INTERVAL).await;
            }
        };
        // The guard acts only if this future is dropped. After an error, the caller cleans up.
        let kill_guard = self.kill_on_drop();
        let result = self.wait_for("start Firecracker", START_TIMEOUT, api_is_up).await;
        kill_guard.disarm();
        result
    }

    /// Reopens a VMM that an earlier server left. Returns `None` if the folder has no record.
    pub fn reopen(folder: PathBuf) -> Result<Option<Self>, Error> {
        let Some(record) = record::read(&folder) else { return Ok(None) };
        let console = console::open_fifo(&folder.join(CONSOLE)).ok();

        let mut vmm = Self { folder, record, process: None, console, freezer: Freezer::default() };
        vmm.open_process()?;
        vmm.freezer = Freezer::adopt(&vmm.record.cgroup, &vmm.pids()).map_err(during("list a VM's processes"))?;
        Ok(Some(vmm))
    }

    /// Opens the process that the pid file names, if that is still this VMM's process.
    fn open_process(&mut self) -> Result<(), Error> {
        let Some(pid) = read_pid(&self.folder) else { return Ok(()) };
        let process = Process::open_recorded(pid, &self.record.name);
        self.process = process.map_err(during("open a pidfd for Firecracker's process"))?.map(Arc::new);
        Ok(())
    }

    /// Returns a guard that kills the process and removes its cgroup when the guard is dropped.
    pub fn kill_on_drop(&self) -> KillGuard {
        KillGuard { process: self.process.clone(), cgroup: self.record.cgroup.clone(), is_armed: true }
    }

    pub fn jail_root(&self) -> PathBuf {
        self.record.jail(&self.folder).root()
    }

    pub fn api(&self) -> Api {
        Api::new(&self.jail_root())
    }

    pub fn cpu_meter(&self) -> CpuMeter {
        CpuMeter { cgroup: self.record.cgroup.clone(), processes: self.process.as_slice().to_vec() }
    }

    pub fn liveness(&self) -> Liveness {
        Liveness::new(self.process.as_slice())
    }

    fn pids(&self) -> Vec<Pid> {
        self.process.iter().map(|process| process.pid).collect()
    }

    /// Waits until the process has ended.
    pub async fn died(&self) {
        if let Some(process) = &self.process {
            process.ended().await;
        }
    }

    /// Waits for `work`. Fails, naming `step`, if the process ends or the timeout passes first.
    pub async fn wait_for<T>(
        &self,
        step: &'static str,
        timeout: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        tokio::select! {
            output = work => Ok(output),
            () = self.died() => Err(Error::host(step, "Firecracker has ended")),
            () = tokio::time::sleep(timeout) => {
                Err(Error::host(step, format!("that did not happen within {} s", timeout.as_secs())))
            }
        }
    }

    /// Freezes the whole process, while the guest's clock keeps running. Firecracker's own pause is not used for this,
    /// because it can stall vsock.
    pub async fn freeze(&self) -> io::Result<()> {
        self.freezer.freeze(&self.record.cgroup, self.pids()).await
    }

    pub async fn thaw(&self) -> io::Result<()> {
        self.freezer.thaw(&self.record.cgroup).await
    }

    /// Returns what Firecracker and the guest have printed since the last call.
    pub fn diagnostics(&self) -> String {
        console::drain(self.console.as_ref())
    }

    /// Destroys the VMM after a failed start, and returns the error to report. That is the limit which the VM reached,
    /// if any, and otherwise `error` with the console's output added.
    pub async fn fail_start(self, error: Error) -> Error {
        let error = match self.record.cgroup.breach() {
            Some(breach) => Error::Breach(breach),
            None => error.with_diagnostics(&self.diagnostics()),
        };
        self.discard().await;
        error
    }

    /// Destroys a VMM that no caller holds, and only logs a failure.
    pub async fn discard(self) {
        let name = self.record.name.clone();
        if let Err(error) = self.destroy().await {
            tracing::warn!(name, "a Firecracker process was not cleaned up: {error}");
        }
    }

    /// Kills the process, and removes its cgroup and its folder.
    pub async fn destroy(self) -> Result<(), Error> {
        process::kill_and_wait(self.process.as_slice(), self.thaw()).await?;
        let remove = move || {
            self.record.cgroup.remove()?;
            leftovers::remove(&self.folder)
        };
        blocking(remove).await.map_err(during("remove a sandbox's cgroups and folder"))
    }
}

/// Creates a VMM's folder and cgroup, and starts its process. Returns the open console. This call blocks.
fn spawn_process(folder: &Path, record: &VmmRecord, toolkit: &Path) -> io::Result<File> {
    fs::create_dir(folder)?;
    record::write(folder, record)?;
    console::make_fifo(&folder.join(CONSOLE))?;
    let console = console::open_fifo(&folder.join(CONSOLE))?;
    let pid_file = File::create_new(folder.join(PID_FILE))?;
    let join_files = record.cgroup.create()?;

    let mut command = record.jail(folder).command(toolkit, console.try_clone()?, join_files, pid_file)?;
    // The child's handle is not needed. The process is opened through its pid file, as after a restart.
    command.spawn()?;
    Ok(console)
}

/// Returns the id in a VMM's pid file, or `None` if no process has written one.
fn read_pid(folder: &Path) -> Option<i32> {
    let bytes = fs::read(folder.join(PID_FILE)).ok()?;
    Some(i32::from_le_bytes(bytes.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_record_keeps_its_stored_format() {
        let stored = json!({
            "name": "vm-1",
            "uid": 7,
            "cgroup": {"memory": {"path": "/a", "v2": true}, "cpu": null, "pids": null, "freezer": null},
            "guest": [
                {"id": "sb-1", "org": "acme", "owner": "node", "epoch": 2},
                {"id": "", "vm": "vm-1", "origin": "image", "layers": ["uuid"]},
            ],
        });
        let record = VmmRecord::deserialize(&stored).unwrap();
        assert_eq!(json!(record), stored);
    }
}
