//! The checks that end every test: the server left nothing behind, and logged no unexpected warning.

use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::Child;
use std::time::Duration;

use rustix::process::Signal;

use super::Server;
use crate::eventually;
use crate::processes::{self, Process};

/// How many lines of the server's log a failed test shows.
const SHOWN_LOG_LINES: usize = 40;

impl Server {
    /// Notes the server's processes and cgroups, for [`Server::assert_nothing_left`] to check later.
    pub fn remember_processes(&mut self) {
        self.processes.extend(processes::descendants(self.process().pid));
        for folder in self.sandbox_folders() {
            let record = self.record_in(&folder);
            let Some(cgroups) = record["cgroup"].as_object() else { continue };
            self.cgroups.extend(cgroups.values().filter_map(|cgroup| cgroup["path"].as_str()).map(PathBuf::from));
        }
    }

    /// Asserts that no sandbox folder, process, cgroup, mount or scratch file of the server remains.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let mut left = self.sandbox_folders();

        for process in self.processes.iter().chain(&self.strays()) {
            if process.is_alive() {
                left.push(format!("{process:?}"));
            }
        }

        let scratch_files = ["control.sock", "internal.sock", "cache/scratch"].map(|name| self.data.join(name));
        for path in self.cgroups.iter().chain(&scratch_files) {
            if path.exists() {
                left.push(path.display().to_string());
            }
        }

        let root = self.root.path().to_str().unwrap();
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        left.extend(mounts.lines().filter(|mount| mount.contains(root)).map(String::from));

        assert!(left.is_empty(), "left behind: {left:#?}");
    }

    /// Stops the server if it is running, and makes all the checks.
    fn audit(&mut self) {
        if self.child.is_some() {
            self.await_no_zombies();
            self.stop();
        }
        self.assert_nothing_left();
        self.assert_no_unexpected_warning();
    }

    fn await_no_zombies(&self) {
        let server = self.process().pid;
        let zombies = || processes::all().iter().filter(|child| child.parent == server && child.is_zombie).count();
        eventually(zombies, |&count| count == 0);
    }

    fn assert_no_unexpected_warning(&self) {
        for line in self.log().lines() {
            let is_warning = [" WARN ", " ERROR ", "panicked"].iter().any(|word| line.contains(word));
            let is_allowed = self.allowed_warnings.iter().any(|words| line.contains(words));
            assert!(!is_warning || is_allowed, "the server's log has a warning: {line}");
        }
    }

    /// Shows the end of the log, and ends whatever the server started.
    fn clean_up_after_failure(&mut self) {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        eprintln!("--- the server's log ---\n{}", lines[lines.len().saturating_sub(SHOWN_LOG_LINES)..].join("\n"));

        if let Some(child) = self.child.take() {
            terminate(child);
        }
        for process in self.strays() {
            process.signal(Signal::KILL);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.clean_up_after_failure();
        } else if let Err(failure) = panic::catch_unwind(AssertUnwindSafe(|| self.audit())) {
            self.clean_up_after_failure();
            panic::resume_unwind(failure);
        }
    }
}

/// Asks a server to stop, again and again for ten seconds, and then kills it.
fn terminate(mut child: Child) {
    for _ in 0..100 {
        let is_running = matches!(child.try_wait(), Ok(None));
        if !is_running {
            break;
        }
        if let Some(process) = Process::find(child.id() as i32) {
            process.signal(Signal::TERM);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    let _ = child.kill();
    let _ = child.wait();
}
