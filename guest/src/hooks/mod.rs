//! This is the guest's side of the hooks, which keep the copies of a snapshot from sharing random numbers.
//!
//! Every program is given the library of `guest/native` in `LD_PRELOAD`. That makes Python and Node load their hooks
//! from `guest/hooks`, and gives each such process a reseeder thread. After a restore the guest raises the
//! *generation*, a count that it shares with those threads. The threads then reseed, and requests wait until they have.

mod generation;
mod monitor;
#[allow(dead_code, reason = "the hooks use the rest")]
#[path = "../../native/src/protocol.rs"]
pub mod protocol;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fs, io};

use hearth_link::hooks::Finding;
use rustix::process::Pid;
use tokio::sync::watch::Sender;

use self::generation::Generation;
use self::monitor::Monitor;
use self::protocol::{FOLDER, THREAD_NAME_LENGTH, THREAD_PREFIX, thread_name};
use crate::error::Context;
use crate::procfs::{self, Thread};

const PRELOAD_FILE: &str = "preload.so";
/// The longest that requests wait for reseeding. A Python process cannot reseed while a long call into C holds the GIL.
/// It does reseed before it runs any more Python code, so requests need not wait for such a process.
const RESEED_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

macro_rules! hook_file {
    ($path:literal) => {
        ($path, include_bytes!(concat!("../../hooks/", $path)))
    };
}

/// The files of the hooks, each with its path in [`FOLDER`].
const FILES: [(&str, &[u8]); 10] = [
    (PRELOAD_FILE, include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"))),
    ("addon.node", include_bytes!(concat!(env!("OUT_DIR"), "/addon.so"))),
    hook_file!("node.cjs"),
    hook_file!("python/sitecustomize.py"),
    hook_file!("python/_hearth/__init__.py"),
    hook_file!("python/_hearth/imports.py"),
    hook_file!("python/_hearth/numpy_random.py"),
    hook_file!("python/_hearth/prefork_servers.py"),
    hook_file!("python/_hearth/stdlib_random.py"),
    hook_file!("python/_hearth/monitor.py"),
];

/// The state of reseeding, and of monitoring for a base snapshot.
pub struct Hooks {
    generation: Generation,
    /// The reseeder threads that are in the snapshot. They are listed before it is taken, so that no copy has to list
    /// them.
    reseeders: RefCell<Vec<Thread>>,
    is_reseeding: Sender<bool>,
    monitor: RefCell<Option<Monitor>>,
}

/// Adds the hooks' library to a program's variables, after any that the user preloads.
pub fn add_preload(variables: &mut BTreeMap<String, String>) {
    let libraries = variables.entry("LD_PRELOAD".into()).or_default();
    if !libraries.is_empty() {
        libraries.push(':');
    }
    libraries.push_str(&format!("{FOLDER}/{PRELOAD_FILE}"));
}

impl Hooks {
    /// Writes the hooks' files, which are kept outside the sandbox's disk.
    pub fn install() -> io::Result<Self> {
        fs::create_dir_all(format!("{FOLDER}/python/_hearth")).context("make the hooks' folder")?;
        for (path, content) in FILES {
            fs::write(format!("{FOLDER}/{path}"), content).context("write the hooks")?;
        }
        Ok(Self {
            generation: Generation::create().context("share the generation with the hooks")?,
            reseeders: RefCell::default(),
            is_reseeding: Sender::new(false),
            monitor: RefCell::default(),
        })
    }

    /// Lists the reseeder threads that a restored copy must wait for. Call this while user processes are halted.
    ///
    /// The processes in `stopped_by_user` are left out, because they will not run after the restore either.
    pub fn before_snapshot(&self, stopped_by_user: &[Pid]) {
        let mut reseeders = find_reseeders();
        reseeders.retain(|thread| !stopped_by_user.contains(&thread.process));
        self.reseeders.replace(reseeders);
    }

    /// Asks every hooked process to reseed, and ends any monitoring. Call this before user processes resume. The future
    /// completes once they have reseeded, or after `RESEED_TIMEOUT`.
    pub fn after_restore(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        // Dropping the monitor removes its files, which tells the hooks to stop reporting.
        self.monitor.take();
        self.is_reseeding.send_replace(true);
        let generation = self.generation.raise();
        let hooks = self.clone();
        async move {
            await_reseeders(hooks.reseeders.take(), generation).await;
            hooks.is_reseeding.send_replace(false);
        }
    }

    /// Waits until the reseeding that followed the last restore is over.
    pub async fn until_reseeded(&self) {
        let _ = self.is_reseeding.subscribe().wait_for(|is_reseeding| !is_reseeding).await;
    }

    /// Has the hooks report, until the next restore, the random values that every copy would share.
    pub fn begin_monitoring(&self) -> io::Result<()> {
        self.monitor.replace(Some(Monitor::begin().context("monitor random draws")?));
        Ok(())
    }

    /// Has every process reseed once, so that `findings` can tell which of them are able to.
    pub async fn try_reseeding(&self) {
        await_reseeders(find_reseeders(), self.generation.raise()).await;
    }

    /// Returns what the monitoring has found. Call this after `try_reseeding`, while user processes are halted.
    pub fn findings(&self) -> io::Result<Vec<Finding>> {
        let mut reseeded = Vec::new();
        for thread in find_reseeders() {
            if reseed_status(&thread, self.generation.get()) == ReseedStatus::Succeeded {
                reseeded.push(thread.process);
            }
        }

        let monitor = self.monitor.borrow();
        let monitor = monitor.as_ref().ok_or_else(|| io::Error::other("the program was not monitored"))?;
        Ok(monitor.findings(&reseeded))
    }
}

fn path_of(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

fn find_reseeders() -> Vec<Thread> {
    procfs::threads().filter(|thread| thread.name().is_some_and(|name| name.starts_with(THREAD_PREFIX))).collect()
}

/// How far a reseeder thread has got with one generation.
#[derive(PartialEq)]
enum ReseedStatus {
    Pending,
    Succeeded,
    Failed,
    /// The thread has ended, and another thread may have its id by now.
    Gone,
}

/// Reads a reseeder thread's status from its name.
fn reseed_status(thread: &Thread, generation: u32) -> ReseedStatus {
    let Some(name) = thread.name() else { return ReseedStatus::Gone };
    let succeeded_name = thread_name(generation, true);
    let failed_name = thread_name(generation, false);
    if name == succeeded_name[..THREAD_NAME_LENGTH] {
        ReseedStatus::Succeeded
    } else if name == failed_name[..THREAD_NAME_LENGTH] {
        ReseedStatus::Failed
    } else if name.starts_with(THREAD_PREFIX) {
        ReseedStatus::Pending
    } else {
        ReseedStatus::Gone
    }
}

/// Waits until each of the `pending` threads has handled `generation` or has ended, for up to `RESEED_TIMEOUT`.
async fn await_reseeders(mut pending: Vec<Thread>, generation: u32) {
    let deadline = Instant::now() + RESEED_TIMEOUT;
    while !pending.is_empty() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
        pending.retain(|thread| reseed_status(thread, generation) == ReseedStatus::Pending);
    }
}
