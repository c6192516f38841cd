//! One gVisor sandbox: its folder, its cgroups and its two host processes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;

use super::machine::{self, Pinning};
use super::runsc::{self, Runsc};
use super::{bundle, state};
use crate::cgroup::Cgroup;
use crate::freezer::Freezer;
use crate::process::{self, Process};
use crate::{Breach, Error, Identity, Instance, Limits, Pulse, Spec, blocking, console, during, leftovers, sparse};

const RECORD: &str = "record.json";
/// Where the sentry keeps all of a sandbox's memory.
const MEMORY_FILE: &str = "/memfd:runsc-memory";
/// The sentry, the gofer, the parent of the processes that run guest code, and the guest.
const OWN_PROCESSES: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    /// A spare has none.
    identity: Option<Identity>,
    cgroup: Cgroup,
    /// Only the runsc that started a sandbox can capture it.
    toolkit: PathBuf,
}

impl Record {
    fn write(&self, folder: &Path) -> io::Result<()> {
        let staged = folder.join("record.new");
        fs::write(&staged, serde_json::to_vec(self)?)?;
        fs::rename(staged, folder.join(RECORD))
    }
}

pub struct GvisorInstance {
    pub folder: PathBuf,
    record: Record,
    /// The sentry, which is gVisor's kernel, then the gofer. All other processes die with the sentry.
    processes: Vec<Arc<Process>>,
    /// Held open, so that the last words of a sandbox stay in the FIFO after it.
    console: Option<File>,
    freezer: Freezer,
}

impl GvisorInstance {
    pub fn new(toolkit: PathBuf, folder: PathBuf, parent: &Cgroup) -> Self {
        // Two hosts of a cluster may share a cgroup, and each have a sandbox of this id.
        let cgroup = parent.child(&format!("hearth-{}-{:08x}", name_of(&folder), rand::random::<u32>()));
        Self::of(folder, Record { identity: None, cgroup, toolkit })
    }

    fn of(folder: PathBuf, record: Record) -> Self {
        Self { folder, record, processes: Vec::new(), console: None, freezer: Freezer::default() }
    }

    pub async fn reopen(folder: PathBuf) -> Result<Option<Self>, Error> {
        let record = fs::read(folder.join(RECORD)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let Some(record) = record else { return Ok(None) };
        let mut instance = Self::of(folder, record);
        if instance.is_spare() {
            // Its hook then finds that the server has gone, and ends its runsc.
            instance.take_over()?;
            let _ = instance.thaw().await;
            instance.kill();
        }
        instance.await_runsc().await;
        instance.console = instance.open_fifo("console").ok();
        instance.take_over()?;
        Ok(Some(instance))
    }

    fn take_over(&mut self) -> Result<(), Error> {
        self.hold_processes()?;
        self.freezer =
            Freezer::adopt(&self.record.cgroup, &self.pids()).map_err(during("list a sandbox's processes"))?;
        Ok(())
    }

    /// runsc's name for it.
    pub fn name(&self) -> &str {
        name_of(&self.folder)
    }

    pub fn is_spare(&self) -> bool {
        self.record.identity.is_none()
    }

    pub async fn launch(&mut self, spec: &Spec, image: Option<&Path>) -> Result<(), Error> {
        let Limits { memory_bytes, cpus, disk_bytes } = spec.limits;
        let contents = bundle::Contents {
            layers: spec.layers.clone(),
            disk_bytes,
            memory_bytes,
            guest_version: spec.guest_version,
            hook: None,
        };
        let mut command = self.prepare(contents).await?;
        self.claim(spec).await?;
        // An image has its count of cores in it, so a restore may use all of the host's.
        let pinning = if image.is_none() { Pinning::apply(&mut command, machine::cores(cpus)) } else { None };
        match image {
            Some(image) => command.arg("restore").arg("--image-path").arg(image),
            None => command.arg("run"),
        };
        command.arg("--detach").arg(self.name());
        let outcome = runsc::run(command, if image.is_some() { "runsc restore" } else { "runsc run" }).await;
        self.conclude(outcome, spec)?;
        let Some(pinning) = pinning else { return Ok(()) };
        let roots = self.pids();
        blocking(move || pinning.release(&roots)).await.map_err(during("let a sandbox run on all cores"))
    }

    /// Makes its folder and its cgroups, and gives the runsc that is to start it, still without a verb.
    pub async fn prepare(&mut self, contents: bundle::Contents) -> Result<Command, Error> {
        let folder = self.folder.clone();
        let record = self.record.clone();
        let prepare = move || {
            fs::create_dir(&folder)?;
            record.write(&folder)?;
            bundle::write(&folder, &contents, &record.toolkit.join("guest"))?;
            machine::prepare(&folder, contents.memory_bytes)?;
            record.cgroup.create()
        };
        let cgroup_doors = blocking(prepare).await.map_err(during("prepare a sandbox's folder and cgroups"))?;

        let fifo = |name| self.open_fifo(name).map_err(during("open a sandbox's FIFOs"));
        let mut command = Runsc::of(&self.record.toolkit).command(&self.folder);
        command.stdin(fifo("doorbell")?).stdout(fifo("console")?).stderr(fifo("console")?);
        self.console = Some(fifo("console")?);
        runsc::enclose(&mut command, cgroup_doors);
        machine::show_memory(&mut command);
        Ok(command)
    }

    pub async fn claim(&mut self, spec: &Spec) -> Result<(), Error> {
        self.record.identity = Some(spec.identity.clone());
        let folder = self.folder.clone();
        let record = self.record.clone();
        let memory_bytes = spec.limits.memory_bytes;
        let claim = move || record.write(&folder).and_then(|()| record.cgroup.limit_size(memory_bytes));
        blocking(claim).await.map_err(during("record a sandbox, and limit its size"))
    }

    /// Takes the outcome of the runsc that started it.
    pub fn conclude(&mut self, outcome: Result<(), Error>, spec: &Spec) -> Result<(), Error> {
        self.hold_processes()?;
        outcome.map_err(|error| error.with_words(&self.diagnostics()))?;
        // Only now, as the quota would slow runsc down. User code waits for the link.
        self.record.cgroup.limit_cpu(spec.limits.cpus).map_err(during("limit a sandbox's CPU"))
    }

    pub fn hold_processes(&mut self) -> Result<(), Error> {
        if self.processes.is_empty() {
            self.processes = self.hold(self.pids_in_state())?;
        }
        Ok(())
    }

    pub fn gofer(&self) -> Option<Arc<Process>> {
        self.processes.get(1).cloned()
    }

    pub fn kill(&self) {
        self.processes.iter().for_each(|process| process.signal(Signal::KILL));
    }

    /// For one that nobody has been given.
    pub async fn clear(self) {
        let name = self.name().to_owned();
        if let Err(error) = Box::new(self).destroy().await {
            tracing::warn!(sandbox = name, "a sandbox that never ran was not cleared: {error}");
        }
    }

    fn open_fifo(&self, name: &str) -> io::Result<File> {
        console::open_fifo(&self.folder.join(name))
    }

    fn runsc_file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{0}_sandbox:{0}.{extension}", self.name()))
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

fn name_of(folder: &Path) -> &str {
    folder.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[async_trait]
impl Instance for GvisorInstance {
    fn identity(&self) -> &Identity {
        static NOBODYS: Identity = Identity { id: String::new(), org: String::new(), owner: String::new(), epoch: 0 };
        self.record.identity.as_ref().unwrap_or(&NOBODYS)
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
        command.arg(self.name());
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

    /// runsc keeps the pages of all the sandbox's files in one file of this folder.
    fn disk_bytes(&self) -> u64 {
        let files = fs::read_dir(self.folder.join("disk")).into_iter().flatten().flatten();
        files.map(|file| sparse::allocated_bytes(&file.path())).sum()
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
        let folder = self.folder;
        let cgroup = self.record.cgroup;
        let clear = move || {
            let _ = control_socket.map(fs::remove_file);
            cgroup.remove()?;
            leftovers::remove(&folder)
        };
        blocking(clear).await.map_err(during("remove a sandbox's cgroups and folder"))
    }
}
