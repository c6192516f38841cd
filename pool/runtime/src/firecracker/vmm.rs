//! One Firecracker process, with its folder and its cgroups, whether or not it has a guest yet.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use super::jail::{self, API, Jail};
use crate::cgroup::Cgroup;
use crate::freezer::Freezer;
use crate::image::Pedigree;
use crate::process::{self, Process};
use crate::{Error, Identity, blocking, console, during, leftovers};

const RECORD: &str = "record.json";
const PID: &str = "pid";
const CONSOLE: &str = "console";
const START_DEADLINE: Duration = Duration::from_secs(60);
pub const RETRY_EVERY: Duration = Duration::from_millis(2);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// It is among the process's arguments, and so proves whose a recorded process id is.
    pub name: String,
    pub uid: Option<u32>,
    pub cgroup: Cgroup,
    /// Once it has a guest: whose that is, and the pedigree of its images, but for their ids.
    pub guest: Option<(Identity, Pedigree)>,
}

impl Record {
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let staged = folder.join("record.new");
        fs::write(&staged, serde_json::to_vec(self)?)?;
        fs::rename(staged, folder.join(RECORD))
    }

    pub fn jail<'a>(&'a self, folder: &'a Path) -> Jail<'a> {
        Jail { folder, name: &self.name, uid: self.uid }
    }
}

pub struct Monitor {
    pub folder: PathBuf,
    pub record: Record,
    pub process: Option<Arc<Process>>,
    console: Option<File>,
    freezer: Freezer,
}

/// Ends a process and removes its cgroups when it is dropped, for work that no later server would clear up.
pub struct Fuse(Option<(Option<Arc<Process>>, Cgroup)>);

impl Drop for Fuse {
    fn drop(&mut self) {
        if let Some((process, cgroup)) = &self.0 {
            process.iter().for_each(|process| process.signal(Signal::KILL));
            let _ = cgroup.remove();
        }
    }
}

impl Monitor {
    /// Returns once it takes requests.
    pub async fn start(sandboxes: &Path, toolkit: &Path, parent: &Cgroup) -> Result<Self, Error> {
        let name = format!("vm-{:016x}", rand::random::<u64>());
        let record =
            Record { cgroup: parent.child(&format!("hearth-{name}")), uid: jail::new_uid(), name, guest: None };
        let folder = sandboxes.join(&record.name);
        let mut monitor = Self { folder, record, process: None, console: None, freezer: Freezer::default() };
        match monitor.spawn(toolkit.into()).await {
            Ok(()) => Ok(monitor),
            Err(error) => Err(monitor.abandon(error).await),
        }
    }

    async fn spawn(&mut self, toolkit: PathBuf) -> Result<(), Error> {
        let folder = self.folder.clone();
        let record = self.record.clone();
        let spawn = move || {
            fs::create_dir(&folder)?;
            record.write(&folder)?;
            console::make_fifo(&folder.join(CONSOLE))?;
            let console = console::open_fifo(&folder.join(CONSOLE))?;
            let pid_file = File::create_new(folder.join(PID))?;
            let doors = record.cgroup.create()?;
            record.jail(&folder).command(&toolkit, console.try_clone()?, doors, pid_file)?.spawn()?;
            Ok(console)
        };
        self.console = Some(blocking(spawn).await.map_err(during("start Firecracker"))?);
        self.hold()?;
        let socket = self.jail().join(API);
        let listening = async {
            while jail::dial(&socket).await.is_err() {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        };
        let mut fuse = self.fuse();
        let outcome = self.awaiting("start Firecracker", START_DEADLINE, listening).await;
        fuse.0 = None;
        outcome
    }

    pub fn reopen(folder: PathBuf) -> Result<Option<Self>, Error> {
        let record = fs::read(folder.join(RECORD)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let Some(record) = record else { return Ok(None) };
        let console = console::open_fifo(&folder.join(CONSOLE)).ok();
        let mut monitor = Self { folder, record, process: None, console, freezer: Freezer::default() };
        monitor.hold()?;
        monitor.freezer =
            Freezer::adopt(&monitor.record.cgroup, &monitor.pids()).map_err(during("list a VM's processes"))?;
        Ok(Some(monitor))
    }

    fn hold(&mut self) -> Result<(), Error> {
        let pid = fs::read(self.folder.join(PID)).ok().and_then(|bytes| bytes.try_into().ok());
        let process = Process::recorded(pid.map_or(0, i32::from_le_bytes), &self.record.name);
        self.process = process.map_err(during("take hold of Firecracker's process"))?.map(Arc::new);
        Ok(())
    }

    pub fn fuse(&self) -> Fuse {
        Fuse(Some((self.process.clone(), self.record.cgroup.clone())))
    }

    pub fn jail(&self) -> PathBuf {
        self.record.jail(&self.folder).root()
    }

    fn pids(&self) -> Vec<Pid> {
        self.process.iter().map(|process| process.pid).collect()
    }

    pub async fn died(&self) {
        if let Some(process) = &self.process {
            process.ended().await;
        }
    }

    /// Fails if the process ends first.
    pub async fn awaiting<T>(
        &self,
        step: &'static str,
        deadline: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let cause = tokio::select! {
            outcome = work => return Ok(outcome),
            () = self.died() => "Firecracker has ended".into(),
            () = tokio::time::sleep(deadline) => format!("that did not happen within {} s", deadline.as_secs()),
        };
        Err(Error::Host { step, cause: io::Error::other(cause) })
    }

    /// The whole process stands still, and the guest's clock goes on. Firecracker's own pause can stall vsock.
    pub async fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        self.freezer.set(frozen, &self.record.cgroup, self.pids()).await
    }

    pub fn diagnostics(&self) -> String {
        console::drain(self.console.as_ref())
    }

    /// After a failed start. Returns the error, with what Firecracker and the guest said.
    pub async fn abandon(self, error: Error) -> Error {
        let error = self.record.cgroup.breach().map_or_else(|| error.with_words(&self.diagnostics()), Error::Breach);
        self.clear().await;
        error
    }

    pub async fn clear(self) {
        let name = self.record.name.clone();
        if let Err(error) = self.destroy().await {
            tracing::warn!(name, "a Firecracker process was not cleared: {error}");
        }
    }

    pub async fn destroy(self) -> Result<(), Error> {
        process::end_all(self.process.as_slice(), self.set_frozen(false)).await?;
        let clear = move || self.record.cgroup.remove().and_then(|()| leftovers::remove(&self.folder));
        blocking(clear).await.map_err(during("remove a sandbox's cgroups and folder"))
    }
}
