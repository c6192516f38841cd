//! Signals, awaits and measures the host processes of a sandbox.
//!
//! Each process is held by a pidfd, so a signal never reaches another process that has since been given the same id.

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

use crate::error::{Error, during};
use crate::process_tree;
use crate::sparse::STAT_BLOCK_BYTES;

/// How long killed processes may take to end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);
/// How many of a process's descriptors are searched for its memory files. Those files are among the first that it
/// opens, and thousands of others may follow.
const DESCRIPTORS_TO_SEARCH: usize = 128;

/// Detects at once that a sandbox has been killed. Waiting for its processes to end would take milliseconds, and a
/// request that was sent in that time would be lost.
#[derive(Clone, Default)]
pub struct Liveness(Vec<Arc<Process>>);

impl Liveness {
    pub(crate) fn new(processes: &[Arc<Process>]) -> Self {
        Self(processes.to_vec())
    }

    /// Returns false once any of the sandbox's main processes has begun to exit. Only the processes that were open when
    /// this value was made count, so with none it returns true.
    pub fn is_alive(&self) -> bool {
        !self.0.iter().any(|process| process.is_dying())
    }
}

/// A handle to one host process. Dropping the handle leaves the process running.
pub struct Process {
    pub pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
}

impl Process {
    /// Opens a process whose id was read from a file. Returns `None` if the process is gone.
    ///
    /// The id may have passed to another process since it was written. So a process counts only if `marker` is one of
    /// its arguments, or if it is a dead child of the server that waits to be reaped.
    pub fn open_recorded(pid: i32, marker: &str) -> io::Result<Option<Self>> {
        // `from_raw` must not be given a negative number, and returns `None` for 0.
        let Some(pid) = Pid::from_raw(pid.max(0)) else { return Ok(None) };
        let pidfd = match process::pidfd_open(pid, PidfdFlags::empty()) {
            Ok(pidfd) => pidfd,
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            Err(error) => return Err(error.into()),
        };

        let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let has_marker = arguments.split(|&byte| byte == 0).any(|argument| argument == marker.as_bytes());
        let is_dead_child = arguments.is_empty() && process_tree::parent(pid) == Some(process::getpid());
        if !has_marker && !is_dead_child {
            return Ok(None);
        }
        Self::new(pid, pidfd).map(Some)
    }

    /// Opens a child of the server. The child must not have been waited for, or its id could have been reused.
    pub fn open_child(pid: u32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?;
        Self::new(pid, process::pidfd_open(pid, PidfdFlags::empty())?)
    }

    fn new(pid: Pid, pidfd: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open, and stays the same descriptor, for as long as it lives.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self { pid, pidfd })
    }

    /// Sends SIGKILL, without waiting. This does nothing if the process has already ended.
    pub fn kill(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Waits until the process has ended. This is cancel safe.
    pub async fn ended(&self) {
        let _ = self.pidfd.readable().await;
    }

    /// Returns whether the process has begun to exit, or is gone.
    ///
    /// `process_mrelease` frees the memory of a dying process and refuses any other, so its result answers the
    /// question. Linux before 5.15 lacks that call, and there this always returns false.
    fn is_dying(&self) -> bool {
        // SAFETY: the call takes an open descriptor and flags, and no pointer.
        let result = unsafe { libc::syscall(libc::SYS_process_mrelease, self.pidfd.as_raw_fd(), 0) };
        result == 0 || matches!(io::Error::last_os_error().raw_os_error(), Some(libc::ESRCH | libc::EAGAIN))
    }

    /// Returns the process's resident memory that no file backs, or 0 if the process is gone.
    pub fn anonymous_bytes(&self) -> u64 {
        let kibibytes = status_number(self.pid, "RssAnon:").unwrap_or(0);
        kibibytes * 1024
    }

    /// Returns the memory in the process's open memfds whose names begin with `name_prefix`.
    pub fn memfd_bytes(&self, name_prefix: &str) -> u64 {
        let Ok(descriptors) = fs::read_dir(format!("/proc/{}/fd", self.pid)) else { return 0 };

        // A file that is open more than once must count only once.
        let mut blocks_by_inode = HashMap::new();
        for descriptor in descriptors.flatten().take(DESCRIPTORS_TO_SEARCH) {
            let link = descriptor.path();
            if let Ok(target) = fs::read_link(&link)
                && target.to_string_lossy().starts_with(name_prefix)
                && let Ok(file) = fs::metadata(&link)
            {
                blocks_by_inode.insert(file.ino(), file.blocks());
            }
        }
        blocks_by_inode.values().sum::<u64>() * STAT_BLOCK_BYTES
    }

    /// Reaps the process if it is a dead child of the server, and otherwise does nothing.
    fn reap(&self) {
        let _ = process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// Returns the number on the line of `/proc/PID/status` that begins with `label`.
pub fn status_number(pid: impl std::fmt::Display, label: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(label))?;
    value.trim_end_matches("kB").trim().parse().ok()
}

/// Kills the processes, and waits until they have ended. `thaw` is awaited after the signals are sent, because a
/// process that cgroup v1 has frozen does not die until it is thawed.
pub async fn kill_and_wait(processes: &[Arc<Process>], thaw: impl Future) -> Result<(), Error> {
    for process in processes {
        process.kill();
    }
    thaw.await;

    let all_ended = async {
        for process in processes {
            process.ended().await;
            process.reap();
        }
    };
    tokio::time::timeout(EXIT_TIMEOUT, all_ended).await.map_err(during("end a sandbox's processes"))
}
