//! What a server has on this machine, found without asking it: its sandboxes, their processes, and its store.
//! Tests also inject faults here.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::Server;
use crate::Output;
use crate::processes::{self, Process};

impl Server {
    /// Returns the ids of the sandboxes that have a folder in the data dir.
    pub fn sandboxes(&self) -> Vec<String> {
        self.sandbox_folders().iter().filter_map(|folder| self.sandbox_in(folder)).collect()
    }

    /// Returns the folder names of the spares: runsc processes that were started ahead, and wait for a sandbox.
    pub fn spares(&self) -> Vec<String> {
        self.sandbox_folders().into_iter().filter(|folder| self.has_waiting_spare(folder)).collect()
    }

    fn has_waiting_spare(&self, folder: &str) -> bool {
        if self.sandbox_in(folder).is_some() {
            return false;
        }
        let image_argument = format!("image {folder}");
        let Some(runsc) = self.strays().into_iter().find(|process| process.arguments.contains(&image_argument)) else {
            return false;
        };
        // A spare waits inside a hook, which is a shell.
        processes::descendants(runsc.pid).iter().any(|process| process.arguments.starts_with("sh -c"))
    }

    /// Returns the process that runs each sandbox's kernel. The sandbox's id is appended to its `arguments`.
    pub fn sentries(&self) -> Vec<Process> {
        let mut sentries = Vec::new();
        for mut process in self.strays() {
            let is_kernel = process.arguments.starts_with("runsc-sandbox") || process.arguments.contains("--api-sock");
            let folder = process.arguments.split_whitespace().last().unwrap_or_default();
            if is_kernel && let Some(sandbox) = self.sandbox_in(folder) {
                process.arguments += &format!(" {sandbox}");
                sentries.push(process);
            }
        }
        sentries
    }

    /// Returns every process of this server's runtime, even if the server is no longer its parent.
    pub fn strays(&self) -> Vec<Process> {
        let root_flag = format!("--root={}/", self.data.display());
        let mut found = processes::all();
        found.retain(|process| process.arguments.contains(&root_flag));
        found.extend(self.sandbox_folders().iter().filter_map(|folder| self.firecracker_in(folder)));
        found
    }

    /// Finds a Firecracker process by its pid file, because its arguments name neither the data dir nor the sandbox.
    /// The folder's name is appended to its `arguments`, which is where runsc has it.
    fn firecracker_in(&self, folder: &str) -> Option<Process> {
        let pid_bytes = fs::read(self.data.join("sandboxes").join(folder).join("pid")).ok()?;
        let mut process = Process::find(i32::from_le_bytes(pid_bytes.try_into().ok()?))?;
        if !process.arguments.contains("--id vm-") {
            return None;
        }
        process.arguments += folder;
        Some(process)
    }

    /// Returns the folder names of all sandboxes and spares.
    pub(super) fn sandbox_folders(&self) -> Vec<String> {
        let Ok(entries) = fs::read_dir(self.data.join("sandboxes")) else { return Vec::new() };
        entries.flatten().map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    /// Returns the id of the sandbox in a folder. A sandbox that took over a spare has its id only in its record.
    fn sandbox_in(&self, folder: &str) -> Option<String> {
        if folder.starts_with("sb-") {
            return Some(folder.into());
        }
        self.record_in(folder)["identity"]["id"].as_str().map(String::from)
    }

    /// Returns the runtime's record in a sandbox's folder, or null if there is none.
    pub(super) fn record_in(&self, folder: &str) -> Value {
        let record = fs::read(self.data.join("sandboxes").join(folder).join("record.json")).unwrap_or_default();
        serde_json::from_slice(&record).unwrap_or_default()
    }

    /// Returns the folder of each object of one kind in the store. The kinds include `code`, `snap` and `snapshot`.
    pub fn stored(&self, kind: &str) -> Vec<PathBuf> {
        let store = match &self.s3 {
            Some(s3) => s3.objects_folder(),
            None => self.data.join("store"),
        };
        let prefix = format!("{kind}-");
        let objects = fs::read_dir(store).unwrap().flatten();
        let of_kind = objects.filter(|object| object.file_name().to_str().unwrap().starts_with(&prefix));
        of_kind.map(|object| object.path()).collect()
    }

    /// Runs statements on the server's SQLite database.
    pub fn sql(&self, statements: &str) {
        let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
        let mut python = Command::new("python3");
        Output::of(python.args(["-c", script]).arg(self.data.join("hearth.db")).arg(statements)).success();
    }

    /// Keeps the server from saving sandboxes when they go idle. A test needs this if it depends on which snapshots exist,
    /// because it may at any point be slow enough for such a save.
    pub fn without_idle_saves(&self) -> &Self {
        self.arm("no-idle-saves", "");
        self
    }

    /// Arms one of the server's fail points, and returns its file.
    ///
    /// The actions `fail` and `crash` happen once. With `wait`, the server waits there until the file is removed.
    pub fn arm(&self, point: &str, action: &str) -> PathBuf {
        let file = self.root.path().join(point);
        fs::write(&file, action).unwrap();
        file
    }
}
