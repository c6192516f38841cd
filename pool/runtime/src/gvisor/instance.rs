//! Manages one gVisor sandbox: its folder, its cgroup, and its sentry and gofer processes.
//!
//! A start has three steps: `prepare`, `assign` and `finish_start`. `launch` runs them together with runsc. A spare
//! runs the first step ahead of need, and the other two when it is used.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::process::Command;

use super::bundle::{Bundle, DISK_FOLDER, GUEST_STDIN, LINK_FOLDER};
use super::confine::confine;
use super::runsc_state::{self, RunscState, container_name};
use super::{affinity, hardware, runsc, timer_slack};
use crate::cgroup::Cgroup;
use crate::console::{self, CONSOLE};
use crate::error::during;
use crate::freezer::Freezer;
use crate::process::{self, Process};
use crate::socket_folder::SocketFolder;
use crate::{
    Breach, CpuMeter, Error, Identity, Instance, Liveness, Placement, Spec, blocking, leftovers, process_tree, record,
    sparse,
};

/// The name of the memfd in which the sentry keeps all of a sandbox's memory.
const SENTRY_MEMFD: &str = "/memfd:runsc-memory";
/// How many host processes a sandbox has without any user process: the sentry, the gofer, the parent of the processes
/// that run the sandbox's code, and the guest.
const BASE_PROCESSES: usize = 4;

/// The contents of a gVisor sandbox's `record.json`. A later server, perhaps of a newer version, reads it.
#[derive(Clone, Serialize, Deserialize)]
struct GvisorRecord {
    /// The sandbox's identity, or `None` for a spare.
    identity: Option<Identity>,
    cgroup: Cgroup,
    /// The toolkit that started the sandbox. Only the runsc in that toolkit can capture it.
    toolkit: PathBuf,
}

/// A sandbox that runs under gVisor.
pub struct GvisorInstance {
    pub folder: PathBuf,
    record: GvisorRecord,
    /// The sentry and then the gofer, without any that was already gone. All other processes die with the sentry.
    processes: Vec<Arc<Process>>,
    /// The console's FIFO. It is held open so that a sandbox's last output can be read after the sandbox has died.
    console: Option<File>,
    freezer: Freezer,
}

impl GvisorInstance {
    /// Returns a handle for a sandbox that does not exist yet. Nothing is created until `prepare`.
    pub fn new(toolkit: PathBuf, folder: PathBuf, parent_cgroup: &Cgroup) -> Self {
        // The random suffix is for two hosts of a cluster that share a cgroup and each have a sandbox with this id.
        let cgroup = parent_cgroup.child(&format!("hearth-{}-{:08x}", container_name(&folder), rand::random::<u32>()));
        Self::from_record(folder, GvisorRecord { identity: None, cgroup, toolkit })
    }

    fn from_record(folder: PathBuf, record: GvisorRecord) -> Self {
        Self { folder, record, processes: Vec::new(), console: None, freezer: Freezer::default() }
    }

    /// Reopens a sandbox that an earlier server left. Returns `None` if the folder has no record. A spare is killed,
    /// and the caller must then discard it.
    pub async fn reopen(folder: PathBuf) -> Result<Option<Self>, Error> {
        let Some(record) = record::read(&folder) else { return Ok(None) };
        let mut instance = Self::from_record(folder, record);
        if instance.is_spare() {
            // Once thawed, the spare's hook finds that its server has gone, and kills its runsc.
            instance.adopt_processes()?;
            let _ = instance.thaw().await;
            instance.kill();
        }

        runsc_state::wait_until_idle(&instance.folder).await;
        instance.console = instance.open_fifo(CONSOLE).ok();
        instance.adopt_processes()?;
        Ok(Some(instance))
    }

    /// Opens processes that an earlier server started, and that it may have left frozen.
    fn adopt_processes(&mut self) -> Result<(), Error> {
        self.open_main_processes()?;
        let freezer = Freezer::adopt(&self.record.cgroup, &self.pids());
        self.freezer = freezer.map_err(during("list a sandbox's processes"))?;
        Ok(())
    }

    /// Returns runsc's name for the sandbox.
    pub fn name(&self) -> &str {
        container_name(&self.folder)
    }

    pub fn is_spare(&self) -> bool {
        self.record.identity.is_none()
    }

    /// Restores `image`, or boots if there is no image. After an error, the caller must discard the sandbox.
    pub async fn launch(&mut self, spec: &Spec, image: Option<&Path>) -> Result<(), Error> {
        let bundle = Bundle {
            layers: spec.layers.clone(),
            disk_bytes: spec.limits.disk_bytes,
            memory_bytes: spec.limits.memory_bytes,
            guest_version: spec.guest_version,
            hook: None,
        };
        let command = self.prepare(bundle).await?;
        self.assign(spec).await?;
        match image {
            Some(image) => self.restore(command, spec, image).await,
            None => self.boot(command, spec).await,
        }
    }

    /// Runs `runsc run` on only as many cores as the sandbox is to see, and then lets the sandbox use all cores.
    async fn boot(&mut self, mut command: Command, spec: &Spec) -> Result<(), Error> {
        let has_few_cores = affinity::start_on_cores(&mut command, hardware::cores(spec.limits.cpus));
        command.args(["run", "--detach", self.name()]);
        let runsc_result = runsc::run(command, "runsc run").await;
        self.finish_start(runsc_result, spec)?;
        if has_few_cores {
            self.place(Placement::Anywhere).await?;
        }
        Ok(())
    }

    /// Runs `runsc restore`. This needs no pinning, because the number of cores is part of the image.
    async fn restore(&mut self, mut command: Command, spec: &Spec, image: &Path) -> Result<(), Error> {
        command.args(["restore", "--image-path"]).arg(image).args(["--detach", self.name()]);
        let runsc_result = runsc::run(command, "runsc restore").await;
        self.finish_start(runsc_result, spec)
    }

    /// Creates the sandbox's folder and cgroup. Returns the runsc command that will start the sandbox, to which the
    /// caller adds the subcommand.
    pub async fn prepare(&mut self, bundle: Bundle) -> Result<Command, Error> {
        let folder = self.folder.clone();
        let record = self.record.clone();
        let create = move || {
            fs::create_dir(&folder)?;
            record::write(&folder, &record)?;
            bundle.write(&folder, &record.toolkit.join("guest"))?;
            hardware::write_meminfo(&folder, bundle.memory_bytes)?;
            record.cgroup.create()
        };
        let join_files = blocking(create).await.map_err(during("prepare a sandbox's folder and cgroups"))?;

        let open_fifo = |name| self.open_fifo(name).map_err(during("open a sandbox's FIFOs"));
        let mut command = runsc::command(&self.record.toolkit, &self.folder);
        command.stdin(open_fifo(GUEST_STDIN)?).stdout(open_fifo(CONSOLE)?).stderr(open_fifo(CONSOLE)?);
        self.console = Some(open_fifo(CONSOLE)?);

        confine(&mut command, join_files);
        hardware::mount_meminfo(&mut command);
        Ok(command)
    }

    /// Records whose sandbox this is, and sets its limits on memory and threads.
    pub async fn assign(&mut self, spec: &Spec) -> Result<(), Error> {
        self.record.identity = Some(spec.identity.clone());
        let folder = self.folder.clone();
        let record = self.record.clone();
        let memory_bytes = spec.limits.memory_bytes + spec.headroom_bytes;
        let assign = move || {
            record::write(&folder, &record)?;
            record.cgroup.limit_memory_and_tasks(memory_bytes)
        };
        blocking(assign).await.map_err(during("record a sandbox, and limit its size"))
    }

    /// Completes a start once runsc has exited with `runsc_result`: opens the sandbox's processes, and limits its CPU.
    pub fn finish_start(&mut self, runsc_result: Result<(), Error>, spec: &Spec) -> Result<(), Error> {
        // The processes are opened even after a failure, so that they can be killed.
        self.open_main_processes()?;
        runsc_result.map_err(|error| error.with_diagnostics(&self.diagnostics()))?;

        // The CPU quota comes last, because it would slow runsc down. No user code runs before the link is up.
        self.limit_cpu(spec.limits.cpus)
    }

    /// Opens the sentry and the gofer that runsc's state file names, unless they are open already.
    pub fn open_main_processes(&mut self) -> Result<(), Error> {
        if self.processes.is_empty() {
            self.processes = self.open_processes(RunscState::read(&self.folder).pids())?;
        }
        Ok(())
    }

    /// Opens each of `pids` that still belongs to this sandbox.
    fn open_processes(&self, pids: Vec<i32>) -> Result<Vec<Arc<Process>>, Error> {
        let marker = runsc::root_flag(&self.folder);
        let mut processes = Vec::new();
        for pid in pids {
            let process = Process::open_recorded(pid, &marker)
                .map_err(during("open a pidfd for each of a sandbox's processes"))?;
            if let Some(process) = process {
                processes.push(Arc::new(process));
            }
        }
        Ok(processes)
    }

    /// Returns the gofer, or `None` unless both the sentry and the gofer have been opened.
    pub fn gofer(&self) -> Option<Arc<Process>> {
        self.processes.get(1).cloned()
    }

    fn pids(&self) -> Vec<Pid> {
        self.processes.iter().map(|process| process.pid).collect()
    }

    /// Sends SIGKILL to the sentry and the gofer, without waiting.
    pub fn kill(&self) {
        for process in &self.processes {
            process.kill();
        }
    }

    /// Destroys a sandbox that no caller was given, and only logs a failure.
    pub async fn discard(self) {
        let name = self.name().to_owned();
        if let Err(error) = Box::new(self).destroy().await {
            tracing::warn!(sandbox = name, "a sandbox that never ran was not cleaned up: {error}");
        }
    }

    fn open_fifo(&self, name: &str) -> io::Result<File> {
        console::open_fifo(&self.folder.join(name))
    }

    /// Listens in the link folder, tells the guest to connect, and accepts that connection. The socket's file exists
    /// only until the guest has connected, and user code does not run during that time.
    async fn accept_guest(&self) -> io::Result<UnixStream> {
        let listener = SocketFolder(self.folder.join(LINK_FOLDER)).listen(hearth_link::LINK_SOCKET)?;
        self.open_fifo(GUEST_STDIN)?.write_all(b"!")?;
        listener.accept().await
    }
}

#[async_trait]
impl Instance for GvisorInstance {
    fn identity(&self) -> &Identity {
        // Only a spare has no identity, and no spare is ever handed to a caller.
        static EMPTY: Identity = Identity { id: String::new(), org: String::new(), owner: String::new(), epoch: 0 };
        self.record.identity.as_ref().unwrap_or(&EMPTY)
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        self.accept_guest().await.map_err(during("accept the guest's connection"))
    }

    fn socket_folder(&self) -> Option<SocketFolder> {
        Some(SocketFolder(self.folder.join(LINK_FOLDER)))
    }

    async fn freeze(&self) -> Result<(), Error> {
        self.freezer.freeze(&self.record.cgroup, self.pids()).await.map_err(during("freeze a sandbox"))
    }

    async fn thaw(&self) -> Result<(), Error> {
        self.freezer.thaw(&self.record.cgroup).await.map_err(during("thaw a sandbox"))
    }

    async fn capture(&self, image: &Path) -> Result<(), Error> {
        self.record.cgroup.lift_cpu_limit().map_err(during("lift a sandbox's CPU limit"))?;
        let mut command = runsc::command(&self.record.toolkit, &self.folder);
        command.args(["checkpoint", "--leave-running", "--compression=none", "--image-path"]).arg(image);
        command.arg(self.name());
        runsc::run(command, "runsc checkpoint").await
    }

    fn limit_cpu(&self, cpus: f64) -> Result<(), Error> {
        self.record.cgroup.limit_cpu(cpus).map_err(during("limit a sandbox's CPU"))
    }

    fn raise_cpu_limit(&self, cpus: f64) -> Result<(), Error> {
        // Under a higher quota alone, Linux may keep a core throttled until a long system call on it has ended.
        self.record.cgroup.lift_cpu_limit().map_err(during("lift a sandbox's CPU limit"))?;
        self.limit_cpu(cpus)
    }

    async fn place(&self, placement: Placement) -> Result<(), Error> {
        let processes = self.pids();
        blocking(move || affinity::place(&processes, placement)).await.map_err(during("choose a sandbox's cores"))
    }

    async fn set_timer_slack(&self, slack: Duration) -> Result<(), Error> {
        // All of a sandbox's timers are the sentry's.
        let Some(sentry) = self.processes.first().map(|sentry| sentry.pid) else { return Ok(()) };
        blocking(move || timer_slack::set(sentry, slack)).await.map_err(during("set a sandbox's timer slack"))
    }

    async fn died(&self) {
        // If either process is missing, the sandbox is dead already.
        let [sentry, gofer] = &self.processes[..] else { return };
        tokio::select! {
            () = sentry.ended() => {}
            () = gofer.ended() => {}
        }
    }

    fn liveness(&self) -> Liveness {
        Liveness::new(&self.processes)
    }

    fn cpu_meter(&self) -> CpuMeter {
        CpuMeter { cgroup: self.record.cgroup.clone(), processes: self.processes.clone() }
    }

    fn memory_bytes(&self) -> u64 {
        if let Some(bytes) = self.record.cgroup.memory_bytes() {
            return bytes;
        }
        self.processes.iter().map(|process| process.anonymous_bytes() + process.memfd_bytes(SENTRY_MEMFD)).sum()
    }

    fn program_memory_bytes(&self) -> u64 {
        self.processes.iter().map(|process| process.memfd_bytes(SENTRY_MEMFD)).sum()
    }

    async fn stall_at(&self, memory_bytes: u64) -> Result<(), Error> {
        // A lower limit makes the kernel write cached files to the disk first.
        let cgroup = self.record.cgroup.clone();
        blocking(move || cgroup.stall_at(memory_bytes)).await.map_err(during("set a sandbox's memory limit"))
    }

    fn survives_stalls(&self) -> bool {
        !self.record.cgroup.refuses_memory_at_stall()
    }

    /// Measures the disk folder, where runsc keeps the pages of all the sandbox's files in one file.
    fn disk_bytes(&self) -> u64 {
        let Ok(files) = fs::read_dir(self.folder.join(DISK_FOLDER)) else { return 0 };
        files.flatten().map(|file| sparse::allocated_bytes(&file.path())).sum()
    }

    /// Counts host processes. Each process in the sandbox has a host process, which the sentry keeps for reuse
    /// afterwards.
    fn processes(&self) -> u64 {
        let mut host_processes = self.record.cgroup.members().len();
        if host_processes == 0 {
            host_processes = process_tree::list(&self.pids()).unwrap_or_default().len();
        }
        host_processes.saturating_sub(BASE_PROCESSES) as u64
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
        // A runsc that was interrupted may have started processes that its state file does not name.
        let has_sentry_and_gofer = self.processes.len() >= 2;
        if !has_sentry_and_gofer {
            let members = self.open_processes(self.record.cgroup.members()).unwrap_or_default();
            self.processes.extend(members);
        }
        // If a process survives, the folder stays too, so that the next server tries again.
        process::kill_and_wait(&self.processes, self.thaw()).await?;

        let control_socket = RunscState::read(&self.folder).control_socket();
        let folder = self.folder;
        let cgroup = self.record.cgroup;
        let remove = move || {
            if let Some(control_socket) = control_socket {
                let _ = fs::remove_file(control_socket);
            }
            cgroup.remove()?;
            leftovers::remove(&folder)
        };
        blocking(remove).await.map_err(during("remove a sandbox's cgroups and folder"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_record_keeps_its_stored_format() {
        let stored = json!({
            "identity": {"id": "sb-1", "org": "acme", "owner": "node", "epoch": 2},
            "cgroup": {"memory": {"path": "/a", "v2": true}, "cpu": null, "pids": null, "freezer": null},
            "toolkit": "/toolkit",
        });
        let record = GvisorRecord::deserialize(&stored).unwrap();
        assert_eq!(json!(record), stored);
    }
}
