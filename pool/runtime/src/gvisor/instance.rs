//! One gVisor sandbox: its folder, its cgroups and its two host processes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::net::{UnixListener, UnixStream};

use super::runsc::{self, Runsc};
use super::{bundle, state};
use crate::cgroup::Cgroup;
use crate::freezer::Freezer;
use crate::process::{self, Process};
use crate::{Breach, Error, Identity, Instance, Pulse, Spec, blocking, console, during};

const RECORD: &str = "record.json";
/// Where the sentry keeps all of a sandbox's memory.
const MEMORY_FILE: &str = "/memfd:runsc-memory";
/// The sentry, the gofer, the parent of the processes that run guest code, and the guest.
const OWN_PROCESSES: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    identity: Identity,
    cgroup: Cgroup,
    /// Only the runsc that started a sandbox can capture it.
    toolkit: PathBuf,
}

pub struct GvisorInstance {
    folder: PathBuf,
    record: Record,
    /// The sentry, which is gVisor's kernel, then the gofer. All other processes die with the sentry.
    processes: Vec<Arc<Process>>,
    /// Held open, so that the last words of a sandbox stay in the FIFO after it.
    console: Option<File>,
    freezer: Freezer,
}

impl GvisorInstance {
    pub fn new(toolkit: PathBuf, folder: PathBuf, identity: Identity, cgroup: Cgroup) -> Self {
        let record = Record { identity, cgroup, toolkit };
        Self { folder, record, processes: Vec::new(), console: None, freezer: Freezer::default() }
    }

    pub async fn reopen(folder: PathBuf) -> Result<Option<Self>, Error> {
        let record = fs::read(folder.join(RECORD)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let Some(Record { identity, cgroup, toolkit }) = record else { return Ok(None) };
        let mut instance = Self::new(toolkit, folder, identity, cgroup);
        instance.await_runsc().await;
        instance.console = instance.open_fifo("console").ok();
        instance.processes = instance.hold(instance.pids_in_state())?;
        instance.freezer =
            Freezer::adopt(&instance.record.cgroup, &instance.pids()).map_err(during("list a sandbox's processes"))?;
        Ok(Some(instance))
    }

    pub async fn launch(&mut self, spec: &Spec, image: Option<&Path>) -> Result<(), Error> {
        let cpus = spec.limits.cpus;
        let (folder, record, spec, guest) =
            (self.folder.clone(), self.record.clone(), spec.clone(), self.record.toolkit.join("guest"));
        let prepare = move || {
            fs::create_dir(&folder)?;
            fs::write(folder.join(RECORD), serde_json::to_vec(&record)?)?;
            bundle::write(&folder, &spec, &guest)?;
            let doors = record.cgroup.create()?;
            record.cgroup.limit_size(spec.limits.memory_bytes).map(|()| doors)
        };
        let cgroup_doors = blocking(prepare).await.map_err(during("prepare a sandbox's folder and cgroups"))?;

        let fifo = |name| self.open_fifo(name).map_err(during("open a sandbox's FIFOs"));
        let mut command = Runsc::of(&self.record.toolkit).command(&self.folder);
        command.stdin(fifo("doorbell")?).stdout(fifo("console")?).stderr(fifo("console")?);
        self.console = Some(fifo("console")?);
        match image {
            Some(image) => command.arg("restore").arg("--image-path").arg(image),
            None => command.arg("run"),
        };
        runsc::enclose(command.arg("--detach").arg(&self.record.identity.id), cgroup_doors);
        let outcome = runsc::run(command, if image.is_some() { "runsc restore" } else { "runsc run" }).await;
        self.processes = self.hold(self.pids_in_state())?;
        outcome.map_err(|error| error.with_words(&self.diagnostics()))?;
        // Only now, as the quota would slow runsc down. User code waits for the link.
        self.record.cgroup.limit_cpu(cpus).map_err(during("limit a sandbox's CPU"))
    }

    fn open_fifo(&self, name: &str) -> io::Result<File> {
        console::open_fifo(&self.folder.join(name))
    }

    fn runsc_file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{0}_sandbox:{0}.{extension}", self.record.identity.id))
    }

    fn runsc_state(&self) -> Value {
        let json = fs::read(self.runsc_file("state")).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    fn pids_in_state(&self) -> Vec<i32> {
        let state = self.runsc_state();
        [&state["sandbox"]["pid"], &state["goferPid"]].iter().filter_map(|pid| pid.as_i64()?.try_into().ok()).collect()
    }

    /// A `runsc` that a crashed server began may still be making the sandbox. It holds this lock meanwhile.
    async fn await_runsc(&self) {
        for _ in 0..500 {
            let is_idle = File::open(self.runsc_file("lock")).is_ok_and(|lock| lock.try_lock().is_ok());
            let age = fs::metadata(self.folder.join(RECORD)).and_then(|record| record.modified());
            let is_too_young_to_lock = age.is_ok_and(|made| made.elapsed().is_ok_and(|age| age.as_secs() < 2));
            let is_made = self.runsc_state()["status"] == "running";
            if (is_idle || !self.runsc_file("lock").exists()) && (is_made || !is_too_young_to_lock) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn pids(&self) -> Vec<Pid> {
        self.processes.iter().map(|process| process.pid).collect()
    }

    fn hold(&self, pids: Vec<i32>) -> Result<Vec<Arc<Process>>, Error> {
        let mark = runsc::root_flag(&self.folder);
        let held = pids.into_iter().filter_map(|pid| Process::recorded(pid, &mark).transpose());
        held.map(|process| process.map(Arc::new))
            .collect::<io::Result<_>>()
            .map_err(during("take hold of a sandbox's processes"))
    }

    async fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        self.freezer.set(frozen, &self.record.cgroup, self.pids()).await
    }
}

#[async_trait]
impl Instance for GvisorInstance {
    fn identity(&self) -> &Identity {
        &self.record.identity
    }

    /// The socket exists only until the guest has dialled it, and user code is not running in that time.
    async fn connect(&self) -> Result<UnixStream, Error> {
        let accept = async {
            // Reached through a descriptor, because a socket's path is limited to 107 bytes.
            let folder = File::open(self.folder.join("link"))?;
            let path = format!("/proc/self/fd/{}/socket", folder.as_raw_fd());
            let _ = fs::remove_file(&path);
            let listener = UnixListener::bind(&path)?;
            self.open_fifo("doorbell")?.write_all(b"!")?;
            let (socket, _) = listener.accept().await?;
            fs::remove_file(&path)?;
            io::Result::Ok(socket)
        };
        accept.await.map_err(during("accept the guest's connection"))
    }

    async fn freeze(&self) -> Result<(), Error> {
        self.set_frozen(true).await.map_err(during("freeze a sandbox"))
    }

    async fn thaw(&self) -> Result<(), Error> {
        self.set_frozen(false).await.map_err(during("thaw a sandbox"))
    }

    async fn capture(&self, image: &Path) -> Result<(), Error> {
        let mut command = Runsc::of(&self.record.toolkit).command(&self.folder);
        command.args(["checkpoint", "--leave-running", "--compression=none", "--image-path"]).arg(image);
        command.arg(&self.record.identity.id);
        runsc::run(command, "runsc checkpoint").await?;
        let image = image.to_owned();
        if !blocking(move || state::mend(&image)).await.map_err(during("mend the state of gVisor's kernel"))? {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| {
                tracing::warn!("this runsc's snapshots have an unknown format, so their epoll state is not mended")
            });
        }
        Ok(())
    }

    async fn died(&self) {
        match &self.processes[..] {
            [sentry, gofer] => tokio::select! {
                () = sentry.ended() => {}
                () = gofer.ended() => {}
            },
            _one_is_gone_already => {}
        }
    }

    fn pulse(&self) -> Pulse {
        Pulse(self.processes.clone())
    }

    fn memory_bytes(&self) -> u64 {
        let by_process = || self.processes.iter().map(|process| process.memory_bytes(MEMORY_FILE)).sum();
        self.record.cgroup.memory_bytes().unwrap_or_else(by_process)
    }

    /// Each has a process on the host, which the sentry keeps for the next.
    fn processes(&self) -> u64 {
        match self.record.cgroup.members().len() {
            0 => process::trees(&self.pids()).map_or(0, |all| all.len()),
            members => members,
        }
        .saturating_sub(OWN_PROCESSES) as u64
    }

    fn oom_kills(&self) -> u64 {
        self.record.cgroup.oom_kills()
    }

    fn breach(&self) -> Option<Breach> {
        self.record.cgroup.breach()
    }

    fn diagnostics(&self) -> String {
        console::drain(self.console.as_ref())
    }

    async fn destroy(mut self: Box<Self>) -> Result<(), Error> {
        // A runsc that was cut short has started processes that its state does not name.
        if self.processes.len() < 2 {
            self.processes.extend(self.hold(self.record.cgroup.members()).unwrap_or_default());
        }
        // The folder stays if a process does, so that the next start tries again.
        process::end_all(&self.processes, self.thaw()).await?;

        // Where the folder's path is too long for a socket, runsc puts it elsewhere.
        let control_socket = self.runsc_state()["sandbox"]["controlSocketPath"].as_str().map(PathBuf::from);
        let (folder, cgroup) = (self.folder, self.record.cgroup);
        let clear = move || {
            let _ = control_socket.map(fs::remove_file);
            cgroup.remove()?;
            fs::remove_dir_all(folder)
        };
        blocking(clear).await.map_err(during("remove a sandbox's cgroups and folder"))
    }
}
