//! The cgroup of a microVM's user processes. It holds them to their limits, of which the host sees nothing.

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

use crate::Step;
use crate::root::{INERT, mount_new};

/// For how long a kill for memory explains a failure.
const KILL_EXPLAINS_FOR: Duration = Duration::from_secs(2);

/// Its files lie outside the root that user code sees.
pub struct Cage {
    door: File,
    freeze: File,
    events: File,
    memory_events: File,
    tasks: File,
    /// How many processes have been killed for memory, and when the last one was.
    kills: watch::Sender<(u64, Option<Instant>)>,
}

impl Cage {
    pub fn new(memory_bytes: u64) -> io::Result<Self> {
        // Without this option, which came with Linux 6.0, each process takes milliseconds to move in.
        mount_new("cgroup2", "/cgroup", INERT, "favordynmods")
            .or_else(|_| mount_new("cgroup2", "/cgroup", INERT, ""))?;
        fs::write("/cgroup/cgroup.subtree_control", "+memory +pids").step("use the memory and pids controllers")?;
        fs::create_dir("/cgroup/user")?;
        fs::write("/cgroup/user/memory.max", memory_bytes.to_string())?;
        fs::write("/cgroup/user/pids.max", MAX_PROCESSES.to_string())?;
        let open = |name: &str, writes| File::options().read(true).write(writes).open(format!("/cgroup/user/{name}"));
        Ok(Self {
            door: open("cgroup.procs", true)?,
            freeze: open("cgroup.freeze", true)?,
            events: open("cgroup.events", false)?,
            memory_events: open("memory.events", false)?,
            tasks: open("pids.current", false)?,
            kills: watch::Sender::default(),
        })
    }

    pub fn admit(&self, command: &mut Command) {
        let door = self.door.as_raw_fd();
        // SAFETY: the closure makes one system call. The cage, and so its descriptor, lasts as long as the guest.
        unsafe { command.pre_exec(move || Ok(rustix::io::write(BorrowedFd::borrow_raw(door), b"0").map(drop)?)) };
    }

    /// Unlike a signal, no process can tell, and it is known when all stand still.
    pub async fn freeze(&self) -> io::Result<()> {
        self.freeze.write_all_at(b"1", 0)?;
        until(&self.events, || count(&self.events, "frozen ") == 1).await
    }

    pub fn thaw(&self) {
        let _ = self.freeze.write_all_at(b"0", 0);
    }

    /// Processes and threads.
    pub fn tasks(&self) -> u64 {
        count(&self.tasks, "")
    }

    pub fn is_just_out_of_memory(&self) -> bool {
        let now = count(&self.memory_events, "oom_kill ");
        self.kills.send_if_modified(|kills| {
            let has_grown = now > kills.0;
            *kills = if has_grown { (now, Some(Instant::now())) } else { *kills };
            has_grown
        });
        self.kills.borrow().1.is_some_and(|at| at.elapsed() < KILL_EXPLAINS_FOR)
    }

    /// So that the time of each kill is known.
    pub async fn keep_watching(&self) -> io::Result<()> {
        until(&self.memory_events, || {
            self.is_just_out_of_memory();
            false
        })
        .await
    }

    pub async fn next_kill(&self) {
        let _ = self.kills.subscribe().changed().await;
    }
}

/// `holds` reads the file, and is called again whenever that changes.
async fn until(file: &File, holds: impl Fn() -> bool) -> io::Result<()> {
    let own = file.try_clone()?;
    // SAFETY: a borrowed descriptor is open, and the same, for as long as it lives.
    let changes = unsafe { AsyncFd::register_with_interest(own.as_fd(), Interest::PRIORITY) }?;
    while !holds() {
        changes.ready(Interest::PRIORITY).await?.clear_ready();
    }
    Ok(())
}

/// The number on the line that begins with `name`.
fn count(file: &File, name: &str) -> u64 {
    let mut text = [0; 512];
    let length = file.read_at(&mut text, 0).unwrap_or(0);
    String::from_utf8_lossy(&text[..length]).lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap_or(0)
}
