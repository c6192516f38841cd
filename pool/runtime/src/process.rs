//! Host processes of a sandbox, held by pidfd so that a reused id is never signalled.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Error, during};

const DEATH_DEADLINE: Duration = Duration::from_secs(20);

/// Knows at once when a sandbox has been killed. Its processes take milliseconds to end, and a request that was sent in
/// that time would be lost.
#[derive(Clone, Default)]
pub struct Pulse(pub(crate) Vec<Arc<Process>>);

impl Pulse {
    pub fn is_alive(&self) -> bool {
        !self.0.iter().any(|process| process.is_dying())
    }
}

pub struct Process {
    pub pid: Pid,
    handle: AsyncFd<OwnedFd>,
}

impl Process {
    /// The process that a record names, if it still is the one meant: `mark` is one of its arguments, or it is a dead
    /// child of ours that waits to be reaped.
    pub fn recorded(pid: i32, mark: &str) -> io::Result<Option<Self>> {
        let Some(pid) = Pid::from_raw(pid.max(0)) else { return Ok(None) };
        let handle = match process::pidfd_open(pid, PidfdFlags::empty()) {
            Ok(handle) => handle,
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let is_marked = arguments.split(|&byte| byte == 0).any(|argument| argument == mark.as_bytes());
        let is_our_dead = arguments.is_empty() && parent(pid) == Some(process::getpid());
        if !is_marked && !is_our_dead {
            return Ok(None);
        }
        Self::new(pid, handle).map(Some)
    }

    /// One that has not been waited for.
    pub fn of_child(pid: u32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?;
        Self::new(pid, process::pidfd_open(pid, PidfdFlags::empty())?)
    }

    fn new(pid: Pid, handle: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` is open, and the same descriptor, for as long as it lives.
        Ok(Self { pid, handle: unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }? })
    }

    pub fn signal(&self, signal: Signal) {
        let _ = process::pidfd_send_signal(&self.handle, signal);
    }

    pub async fn ended(&self) {
        let _ = self.handle.readable().await;
    }

    /// `process_mrelease` frees the memory of a dying process, and refuses any other. Before Linux 5.15, none is dying.
    fn is_dying(&self) -> bool {
        // SAFETY: the call takes an open descriptor and flags, and no pointer.
        let outcome = unsafe { libc::syscall(libc::SYS_process_mrelease, self.handle.as_raw_fd(), 0) };
        outcome == 0 || matches!(io::Error::last_os_error().raw_os_error(), Some(libc::ESRCH | libc::EAGAIN))
    }

    pub fn heap_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let heap =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok());
        heap.unwrap_or(0u64) * 1024
    }

    /// Its heap, and the memory files whose names begin with `memory_file`.
    pub fn memory_bytes(&self, memory_file: &str) -> u64 {
        // They are among the first that it opens, and there may be thousands of others.
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten().flatten().take(128);
        let is_memory = |path: &std::path::PathBuf| {
            fs::read_link(path).is_ok_and(|name| name.to_string_lossy().starts_with(memory_file))
        };
        let files = descriptors.map(|entry| entry.path()).filter(is_memory).filter_map(|path| fs::metadata(path).ok());
        let blocks: HashMap<u64, u64> = files.map(|file| (file.ino(), file.blocks())).collect();
        self.heap_bytes() + blocks.values().sum::<u64>() * 512
    }

    /// Does nothing for a process that another has to reap.
    fn reap(&self) {
        let _ = process::waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// Under cgroup v1, a frozen process does not die until `thaw` is done.
pub async fn end_all(processes: &[Arc<Process>], thaw: impl Future) -> Result<(), Error> {
    processes.iter().for_each(|process| process.signal(Signal::KILL));
    thaw.await;
    let all_ended = async {
        for process in processes {
            process.ended().await;
            process.reap();
        }
    };
    tokio::time::timeout(DEATH_DEADLINE, all_ended).await.map_err(during("end a sandbox's processes"))
}

fn parent(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = std::str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    Pid::from_raw(fields.split_whitespace().nth(1)?.parse().ok()?)
}

/// `roots` and all beneath them, each after its parent.
pub fn trees(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent(pid)?))) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut pending = roots.to_vec();
    let mut found = Vec::new();
    while let Some(pid) = pending.pop() {
        pending.extend(children.remove(&pid).unwrap_or_default());
        found.push(pid);
    }
    Ok(found)
}

/// Stops `roots` and all beneath them, until a pass finds nothing new.
pub fn stop_trees(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let mut stopped: Vec<Pid> = Vec::new();
    let mut found = roots.to_vec();
    while !found.is_empty() {
        for &pid in &found {
            let _ = process::kill_process(pid, Signal::STOP);
        }
        stopped.append(&mut found);
        found.extend(trees(roots)?.into_iter().filter(|pid| !stopped.contains(pid)));
    }
    Ok(stopped)
}

/// Undoes `stop_trees`. Children go first: while their parents are stopped, none can be reaped and its id reused.
pub fn continue_trees(stopped: &[Pid]) {
    for &pid in stopped.iter().rev() {
        let _ = process::kill_process(pid, Signal::CONT);
    }
}
