//! The cgroup that holds a microVM's user processes.
//!
//! The host cannot see inside a microVM, so the guest enforces the limits on memory and processes itself. It also uses
//! the cgroup to freeze the processes for a snapshot.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use hearth_link::MAX_PROCESSES;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::error::Context;
use crate::root::{NOSUID_NODEV, mount_new};

/// A failure that comes this soon after an out-of-memory (OOM) kill is blamed on that kill.
const RECENT_OOM_KILL: Duration = Duration::from_secs(2);

/// The open control files of the cgroup. They cannot be opened later, because they are outside the root that the guest
/// enters and that user code sees.
pub struct Cgroup {
    procs: File,
    freeze: File,
    events: File,
    memory_events: File,
    pids_current: File,
    oom_kills: watch::Sender<OomKills>,
}

/// The processes that the kernel has killed for lack of memory.
#[derive(Default)]
struct OomKills {
    count: u64,
    last_seen_at: Option<Instant>,
}

impl Cgroup {
    /// Mounts the cgroup filesystem, and creates the cgroup with its limits.
    pub fn create(memory_bytes: u64) -> io::Result<Self> {
        let no_options = "";
        // Without `favordynmods`, which came with Linux 6.0, moving a process into the cgroup takes milliseconds.
        mount_new("cgroup2", "/cgroup", NOSUID_NODEV, "favordynmods")
            .or_else(|_| mount_new("cgroup2", "/cgroup", NOSUID_NODEV, no_options))?;
        fs::write("/cgroup/cgroup.subtree_control", "+memory +pids").context("use the memory and pids controllers")?;

        fs::create_dir("/cgroup/user")?;
        fs::write("/cgroup/user/memory.max", memory_bytes.to_string())?;
        fs::write("/cgroup/user/pids.max", MAX_PROCESSES.to_string())?;

        let open_writable = |path| File::options().read(true).write(true).open(path);
        Ok(Self {
            procs: open_writable("/cgroup/user/cgroup.procs")?,
            freeze: open_writable("/cgroup/user/cgroup.freeze")?,
            events: File::open("/cgroup/user/cgroup.events")?,
            memory_events: File::open("/cgroup/user/memory.events")?,
            pids_current: File::open("/cgroup/user/pids.current")?,
            oom_kills: watch::Sender::default(),
        })
    }

    /// Makes the process that `command` spawns join the cgroup before it runs its program.
    pub fn join_on_spawn(&self, command: &mut Command) {
        let procs = self.procs.as_raw_fd();
        let join = move || {
            // SAFETY: the cgroup, and so its descriptor, lasts as long as the guest.
            let procs = unsafe { BorrowedFd::borrow_raw(procs) };
            // In this file, 0 stands for the process that writes.
            rustix::io::write(procs, b"0")?;
            Ok(())
        };
        // SAFETY: `join` only makes one system call; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(join) };
    }

    /// Freezes every process, and returns once all have stopped. Unlike a signal, a freeze is invisible to them.
    pub async fn freeze(&self) -> io::Result<()> {
        self.freeze.write_all_at(b"1", 0)?;
        wait_until(&self.events, || read_counter(&self.events, "frozen ") == 1).await
    }

    pub fn thaw(&self) {
        let _ = self.freeze.write_all_at(b"0", 0);
    }

    /// Returns the number of processes and threads.
    pub fn task_count(&self) -> u64 {
        let no_prefix = "";
        read_counter(&self.pids_current, no_prefix)
    }

    /// Returns whether the kernel has just killed a process for lack of memory.
    pub fn had_recent_oom_kill(&self) -> bool {
        self.record_oom_kills();
        self.oom_kills.borrow().last_seen_at.is_some_and(|time| time.elapsed() < RECENT_OOM_KILL)
    }

    /// Records each OOM kill as it happens, so that its time is known. Returns only with an error.
    pub async fn watch_oom_kills(&self) -> io::Result<()> {
        // The condition never holds, so it is run again at each change of the file.
        wait_until(&self.memory_events, || {
            self.record_oom_kills();
            false
        })
        .await
    }

    /// Waits for the next OOM kill.
    pub async fn await_oom_kill(&self) {
        let _ = self.oom_kills.subscribe().changed().await;
    }

    /// Reads the kernel's count of OOM kills. If it has risen, this notes the time and wakes `await_oom_kill`.
    fn record_oom_kills(&self) {
        let count = read_counter(&self.memory_events, "oom_kill ");
        let known_count = self.oom_kills.borrow().count;
        if count > known_count {
            self.oom_kills.send_replace(OomKills { count, last_seen_at: Some(Instant::now()) });
        }
    }
}

/// Waits until `condition` holds. It must read `file`, and is checked again whenever the kernel changes that file.
async fn wait_until(file: &File, condition: impl Fn() -> bool) -> io::Result<()> {
    let duplicate = file.try_clone()?;
    // SAFETY: a borrowed descriptor stays open, and refers to the same file, for as long as the borrow lasts.
    let changes = unsafe { AsyncFd::register_with_interest(duplicate.as_fd(), Interest::PRIORITY) }?;
    while !condition() {
        changes.ready(Interest::PRIORITY).await?.clear_ready();
    }
    Ok(())
}

/// Returns the number on the line of a control file that begins with `prefix`, or 0 if there is none.
fn read_counter(file: &File, prefix: &str) -> u64 {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    let text = String::from_utf8_lossy(&buffer[..length]);
    text.lines().find_map(|line| line.strip_prefix(prefix)?.parse().ok()).unwrap_or(0)
}
