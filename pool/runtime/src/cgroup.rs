//! Limits, measures and freezes a sandbox through its cgroup, which is a child of the `ParentCgroup`.
//!
//! The host may use cgroup v1, v2 or a mix of both, so one [`Cgroup`] can have a folder in several hierarchies.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Breach;

/// The most host threads that one sandbox may have. Reaching this limit kills the sandbox, so it is well above what the
/// process limit inside the sandbox allows.
pub const MAX_TASKS: u32 = 4096;
const CPU_PERIOD_MICROS: u32 = 100_000;
/// How often, and at what interval, the removal of a cgroup is tried while its last threads leave.
const REMOVE_ATTEMPTS: u32 = 200;
const REMOVE_INTERVAL: Duration = Duration::from_millis(10);

/// Which limits this host lets Hearth enforce.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Enforcement {
    pub memory: bool,
    pub cpus: bool,
    pub tasks: bool,
    /// Whether the cgroup freezer is available. Without it, sandboxes are frozen by signals.
    pub freezer: bool,
}

/// A cgroup's folder in one hierarchy. The field names are stored in each sandbox's record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupPath {
    pub path: PathBuf,
    /// Whether the folder is in the v2 hierarchy, whose files have other names than those of v1.
    pub v2: bool,
}

impl CgroupPath {
    fn child(&self, name: &str) -> Self {
        Self { path: self.path.join(name), v2: self.v2 }
    }

    fn write(&self, file: &str, value: &str) -> io::Result<()> {
        fs::write(self.path.join(file), value)
    }

    /// Adds up the named counters in a file whose lines are `NAME NUMBER`. A counter that cannot be read counts as 0.
    fn sum_counters(&self, file: &str, names: &[&str]) -> u64 {
        let text = fs::read_to_string(self.path.join(file)).unwrap_or_default();
        let mut sum = 0;
        for line in text.lines() {
            if let Some((name, number)) = line.split_once(' ')
                && names.contains(&name)
            {
                sum += number.parse::<u64>().unwrap_or(0);
            }
        }
        sum
    }

    /// Sets the memory limit, and keeps the cgroup from getting round it by swapping.
    fn limit_memory(&self, memory_bytes: u64) -> io::Result<()> {
        let bytes = memory_bytes.to_string();
        let memory_file = if self.v2 { "memory.max" } else { "memory.limit_in_bytes" };
        let limit_swap = || {
            if self.v2 { self.write("memory.swap.max", "0") } else { self.write("memory.memsw.limit_in_bytes", &bytes) }
        };

        // On v1, the limit on memory plus swap may never be below the limit on memory. So it is written first when the
        // limits rise, and last when they fall.
        let first_try = limit_swap();
        self.write(memory_file, &bytes)?;
        if first_try.is_err() {
            // This may fail too, because the swap files exist only if the kernel accounts for swap.
            let _ = limit_swap();
        }
        Ok(())
    }

    /// Removes the folder, waiting up to 2 s for its last threads to leave.
    fn remove(&self) -> io::Result<()> {
        for _ in 0..REMOVE_ATTEMPTS {
            match fs::remove_dir(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => std::thread::sleep(REMOVE_INTERVAL),
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                result => return result,
            }
        }
        Err(io::Error::other(format!("{} still holds a process", self.path.display())))
    }
}

/// One cgroup, given by its folder for each controller. A controller that Hearth cannot use is `None`, and its limit is
/// then not set. The field names are stored in each sandbox's record.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup {
    pub memory: Option<CgroupPath>,
    pub cpu: Option<CgroupPath>,
    pub pids: Option<CgroupPath>,
    pub freezer: Option<CgroupPath>,
}

/// The open files through which a new process joins a cgroup, one for each hierarchy.
#[derive(Default)]
pub struct JoinFiles(Vec<File>);

impl JoinFiles {
    /// Moves the calling process, which must have a single thread, into the cgroup. This neither allocates nor takes a
    /// lock, so it may run between `fork` and `exec`.
    pub fn join(&self) -> io::Result<()> {
        for file in &self.0 {
            // The id 0 stands for the writer.
            rustix::io::write(file, b"0")?;
        }
        Ok(())
    }
}

impl Cgroup {
    pub fn enforcement(&self) -> Enforcement {
        Enforcement {
            memory: self.memory.is_some(),
            cpus: self.cpu.is_some(),
            tasks: self.pids.is_some(),
            freezer: self.freezer.is_some(),
        }
    }

    /// Returns a child cgroup without creating it, so that the child can be recorded before it exists.
    pub fn child(&self, name: &str) -> Self {
        Self {
            memory: self.memory.as_ref().map(|parent| parent.child(name)),
            cpu: self.cpu.as_ref().map(|parent| parent.child(name)),
            pids: self.pids.as_ref().map(|parent| parent.child(name)),
            freezer: self.freezer.as_ref().map(|parent| parent.child(name)),
        }
    }

    /// Returns each of the cgroup's folders once. Several controllers may share a folder.
    fn folders(&self) -> Vec<&CgroupPath> {
        let mut folders: Vec<_> = [&self.memory, &self.cpu, &self.pids, &self.freezer].into_iter().flatten().collect();
        folders.sort_by_key(|folder| &folder.path);
        folders.dedup();
        folders
    }

    /// Creates the cgroup, and opens the files through which a process can join it.
    pub fn create(&self) -> io::Result<JoinFiles> {
        let folders = self.folders();
        for folder in &folders {
            fs::create_dir(&folder.path)?;
        }

        let mut files = Vec::new();
        for folder in &folders {
            // On v1, `tasks` moves one thread. That avoids a lock which stalls every other cgroup operation for
            // milliseconds.
            let name = if folder.v2 { "cgroup.procs" } else { "tasks" };
            files.push(OpenOptions::new().write(true).open(folder.path.join(name))?);
        }
        Ok(JoinFiles(files))
    }

    /// Limits the cgroup to `memory_bytes` of memory and [`MAX_TASKS`] threads.
    pub fn limit_memory_and_tasks(&self, memory_bytes: u64) -> io::Result<()> {
        if let Some(memory) = &self.memory {
            memory.limit_memory(memory_bytes)?;
        }
        if let Some(pids) = &self.pids {
            pids.write("pids.max", &MAX_TASKS.to_string())?;
        }
        Ok(())
    }

    /// Makes the cgroup's processes wait, instead of being killed, when they would use more than `memory_bytes`.
    pub fn stall_at(&self, memory_bytes: u64) -> io::Result<()> {
        let Some(memory) = &self.memory else { return Ok(()) };
        if !memory.v2 {
            memory.write("memory.oom_control", "1")?;
            return memory.limit_memory(memory_bytes);
        }
        // v2 slows the processes more the further they are past `memory.high`. A hard limit below their use would kill.
        memory.write("memory.high", &memory_bytes.to_string())?;
        let hard_limit = memory_bytes + memory_bytes / 2;
        if self.memory_bytes() > Some(memory_bytes) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        memory.limit_memory(hard_limit)
    }

    /// Returns whether system calls fail while the cgroup stalls. On v1, only a page fault can wait for memory.
    pub fn refuses_memory_at_stall(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| !memory.v2)
    }

    /// Limits the cgroup to the CPU time of `cpus` cores.
    pub fn limit_cpu(&self, cpus: f64) -> io::Result<()> {
        let Some(cpu) = &self.cpu else { return Ok(()) };
        let quota_micros = (cpus * f64::from(CPU_PERIOD_MICROS)).round();
        if cpu.v2 {
            return cpu.write("cpu.max", &format!("{quota_micros} {CPU_PERIOD_MICROS}"));
        }
        match cpu.write("cpu.cfs_quota_us", &quota_micros.to_string()) {
            // v1 refuses a quota above the parent's. The parent's quota then limits this cgroup too.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    pub fn lift_cpu_limit(&self) -> io::Result<()> {
        let Some(cpu) = &self.cpu else { return Ok(()) };
        if cpu.v2 { cpu.write("cpu.max", "max") } else { cpu.write("cpu.cfs_quota_us", "-1") }
    }

    pub fn freeze(&self) -> io::Result<()> {
        let freezer = self.freezer.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        if freezer.v2 { freezer.write("cgroup.freeze", "1") } else { freezer.write("freezer.state", "FROZEN") }
    }

    pub fn thaw(&self) -> io::Result<()> {
        let freezer = self.freezer.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        if freezer.v2 { freezer.write("cgroup.freeze", "0") } else { freezer.write("freezer.state", "THAWED") }
    }

    /// Returns how many of the cgroup's processes the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> u64 {
        let Some(memory) = &self.memory else { return 0 };
        let file = if memory.v2 { "memory.events" } else { "memory.oom_control" };
        memory.sum_counters(file, &["oom_kill"])
    }

    /// Returns a limit at which the kernel has killed a process of the cgroup or refused it a thread.
    pub fn breach(&self) -> Option<Breach> {
        if self.oom_kills() > 0 {
            return Some(Breach::Memory);
        }
        if let Some(pids) = &self.pids
            && pids.sum_counters("pids.events", &["max"]) > 0
        {
            return Some(Breach::Threads);
        }
        None
    }

    /// Returns the memory that the cgroup uses, without cached files, which the kernel can reclaim.
    pub fn memory_bytes(&self) -> Option<u64> {
        let memory = self.memory.as_ref()?;
        let usage_file = if memory.v2 { "memory.current" } else { "memory.usage_in_bytes" };
        let used = read_number(&memory.path.join(usage_file))?;
        let cached = memory.sum_counters("memory.stat", &["active_file", "inactive_file"]);
        Some(used.saturating_sub(cached))
    }

    /// Returns the CPU time that the cgroup's processes have used, if one of its hierarchies counts that.
    pub fn cpu_time(&self) -> Option<Duration> {
        match self.folders().into_iter().find(|folder| folder.v2) {
            Some(folder) => Some(Duration::from_micros(folder.sum_counters("cpu.stat", &["usage_usec"]))),
            None => read_number(&self.cpu.as_ref()?.path.join("cpuacct.usage")).map(Duration::from_nanos),
        }
    }

    /// Returns the lowest memory limit of this cgroup and of the cgroups above it.
    pub fn memory_limit(&self) -> Option<u64> {
        let limit_of = |folder: &Path| {
            read_number(&folder.join("memory.max")).or_else(|| read_number(&folder.join("memory.limit_in_bytes")))
        };
        self.memory.as_ref()?.path.ancestors().filter_map(limit_of).min()
    }

    /// Returns the ids of the processes in the cgroup, or nothing if they cannot be read.
    pub fn members(&self) -> Vec<i32> {
        let Some(&folder) = self.folders().first() else { return Vec::new() };
        let pids = fs::read_to_string(folder.path.join("cgroup.procs")).unwrap_or_default();
        pids.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Removes the cgroup from every hierarchy, even if one fails, and returns the first error. This call blocks for up
    /// to 2 s in each hierarchy.
    pub fn remove(&self) -> io::Result<()> {
        let mut result = Ok(());
        for folder in self.folders() {
            let removed = folder.remove();
            if result.is_ok() {
                result = removed;
            }
        }
        result
    }
}

/// Reads a file that holds one number. Returns `None` if the file is missing or holds a word, such as `max`.
fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
