//! The guest's side of the hooks, which keep the copies of a snapshot from sharing random numbers.
//!
//! Every program is given the library of `guest/native` in `LD_PRELOAD`. That makes Python and Node load their hooks
//! from `guest/hooks`, and gives each such process a reseeder thread. After a restore the guest raises the generation,
//! the threads reseed, and requests wait until they have.

mod generation;
mod monitor;
#[allow(dead_code, reason = "the hooks use the rest")]
#[path = "../../native/src/protocol.rs"]
mod protocol;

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
use self::protocol::{THREAD_PREFIX, thread_name};
use crate::Step;
use crate::procfs::{self, Thread};

const FOLDER: &str = "/run/hearth/hooks";
const PRELOAD: &str = "/run/hearth/hooks/preload.so";
/// A Python process can reseed only once a long call into C has released the GIL. It then does so before it runs more
/// Python code, so requests need not wait for that.
const RESEED_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

macro_rules! hook_file {
    ($path:literal) => {
        ($path, include_bytes!(concat!("../../hooks/", $path)))
    };
}

const FILES: [(&str, &[u8]); 10] = [
    ("preload.so", include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"))),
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

pub struct Hooks {
    generation: Generation,
    /// The reseeder threads that are in the snapshot. They are listed before it is taken, so that no copy has to list them.
    reseeders: RefCell<Vec<Thread>>,
    is_reseeding: Sender<bool>,
    monitor: RefCell<Option<Monitor>>,
}

/// Adds the hooks' library to a program's variables, after any that the user preloads.
pub fn preload(variables: &mut BTreeMap<String, String>) {
    let libraries = variables.entry("LD_PRELOAD".into()).or_default();
    if !libraries.is_empty() {
        libraries.push(':');
    }
    libraries.push_str(PRELOAD);
}

impl Hooks {
    /// Writes the hooks' files, which lie outside the sandbox's disk.
    pub fn install() -> io::Result<Self> {
        fs::create_dir_all(format!("{FOLDER}/python/_hearth")).step("make the hooks' folder")?;
        for (path, content) in FILES {
            fs::write(format!("{FOLDER}/{path}"), content).step("write the hooks")?;
        }
        Ok(Self {
            generation: Generation::create().step("share the generation with the hooks")?,
            reseeders: RefCell::default(),
            is_reseeding: Sender::new(false),
            monitor: RefCell::default(),
        })
    }

    /// Call this while user processes are halted. Those in `stopped` were stopped by the user, and are not waited for.
    pub fn before_snapshot(&self, stopped: &[Pid]) {
        self.reseeders
            .replace(find_reseeders().into_iter().filter(|thread| !stopped.contains(&thread.process)).collect());
    }

    /// Call this before user processes go on. The future ends once they have reseeded.
    pub fn after_restore(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        self.monitor.take();
        self.is_reseeding.send_replace(true);
        let generation = self.generation.raise();
        let hooks = self.clone();
        async move {
            await_reseeders(hooks.reseeders.take(), generation).await;
            hooks.is_reseeding.send_replace(false);
        }
    }

    pub async fn until_reseeded(&self) {
        let _ = self.is_reseeding.subscribe().wait_for(|is_reseeding| !is_reseeding).await;
    }

    /// From now until the next restore, the hooks report what every copy would share.
    pub fn begin_monitoring(&self) -> io::Result<()> {
        self.monitor.replace(Some(Monitor::begin().step("monitor random draws")?));
        Ok(())
    }

    /// Has every process reseed once, so that `findings` can tell which of them are able to.
    pub async fn try_reseeding(&self) {
        await_reseeders(find_reseeders(), self.generation.raise()).await;
    }

    /// Call this after `try_reseeding`, while user processes are halted.
    pub fn findings(&self) -> io::Result<Vec<Finding>> {
        let success = thread_name(self.generation.get(), true);
        let reseeded = find_reseeders().into_iter().filter(|thread| has_name(thread, success));
        let reseeded: Vec<_> = reseeded.map(|thread| thread.process).collect();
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

fn has_name(thread: &Thread, name: [u8; 16]) -> bool {
    thread.name().is_some_and(|found| found == name[..15])
}

async fn await_reseeders(mut pending: Vec<Thread>, generation: u32) {
    let deadline = Instant::now() + RESEED_TIMEOUT;
    let answers = [true, false].map(|has_reseeded| thread_name(generation, has_reseeded));
    // A thread that has ended has no name, or has left its id to another.
    let is_pending =
        |name: Vec<u8>| name.starts_with(THREAD_PREFIX) && answers.iter().all(|answer| name != answer[..15]);
    while !pending.is_empty() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
        pending.retain(|thread| thread.name().is_some_and(is_pending));
    }
}
