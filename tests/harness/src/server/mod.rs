//! A real `hearth serve`, with its own data dir and ports.
//!
//! This file configures, starts and stops the server. The child modules add the rest of its methods.

mod audit;
mod client;
mod inspect;
mod install;

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::processes::Process;
use crate::{Output, S3Server, eventually, prepared};

/// Warnings about the machine that the tests run on, which no test can avoid.
const MACHINE_WARNINGS: [&str; 2] = ["cannot enforce", "lacks security fixes"];

/// A Hearth server, which may or may not be running.
///
/// Dropping it stops the server. The test then fails if the server left anything behind, or logged a warning that
/// [`Server::allow_warning`] has not allowed.
pub struct Server {
    /// A temporary folder. It is the server's working directory, and holds its log and its fail points.
    pub root: TempDir,
    /// The data dir.
    pub data: PathBuf,
    /// The address of the front door, once the server has started.
    pub address: String,
    /// The address of the dashboard and the metrics, once the server has started.
    pub admin_address: String,
    /// The operator's API key, once the server has started.
    pub key: String,
    /// The server's store, after [`Server::use_s3`].
    pub s3: Option<S3Server>,
    /// The file of the network namespace that the server and its command line run in.
    pub network: Option<PathBuf>,
    /// The hard limit on the server's open files.
    pub open_files: Option<u32>,
    /// A line of `hearth.toml` that the tests add to each probe that they deploy here.
    pub probe_setting: &'static str,
    program: PathBuf,
    uid: Option<u32>,
    variables: Vec<(String, OsString)>,
    allowed_warnings: Vec<&'static str>,
    child: Option<Child>,
    /// The processes that the server had when it was told to stop. None of them may outlive it.
    processes: Vec<Process>,
    /// The cgroups of its sandboxes at that time.
    cgroups: Vec<PathBuf>,
}

impl Server {
    /// Makes a server that has not started. `program` is the path of `hearth`.
    pub fn new(program: &str) -> Self {
        let root = TempDir::with_prefix("hearth-test-").unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        Self {
            data: root.path().join("data"),
            root,
            address: String::new(),
            admin_address: String::new(),
            key: String::new(),
            s3: None,
            network: None,
            open_files: None,
            probe_setting: "",
            program: program.into(),
            uid: None,
            variables: runtime_variables(),
            allowed_warnings: MACHINE_WARNINGS.into(),
            child: None,
            processes: Vec::new(),
            cgroups: Vec::new(),
        }
    }

    /// Makes a server that has not started, with this server's variables and allowed warnings, and its own data dir.
    pub fn sibling(&self) -> Self {
        let mut sibling = Self::new(self.program.to_str().unwrap());
        sibling.variables = self.variables.clone();
        sibling.allowed_warnings = self.allowed_warnings.clone();
        sibling
    }

    /// Sets an environment variable for the next start, and for the command line.
    pub fn set_variable(&mut self, name: &str, value: impl Into<OsString>) -> &mut Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Undoes [`Server::set_variable`], also for a variable that every server begins with.
    pub fn remove_variable(&mut self, name: &str) -> &mut Self {
        self.variables.retain(|(set_name, _)| set_name != name);
        self
    }

    /// Starts an S3 server, and makes it this server's store.
    pub fn use_s3(&mut self) -> &mut Self {
        let s3 = S3Server::started();
        s3.configure(self);
        self.s3 = Some(s3);
        self
    }

    /// Lets the log have warnings and errors that contain `words`.
    pub fn allow_warning(&mut self, words: &'static str) -> &mut Self {
        self.allowed_warnings.push(words);
        self
    }

    pub fn allow_warnings(&mut self, all_words: &[&'static str]) -> &mut Self {
        self.allowed_warnings.extend(all_words);
        self
    }

    /// Returns a `hearth` command that uses this server's data dir and variables.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut words = Vec::new();
        if let Some(namespace) = &self.network {
            words.extend(["nsenter".into(), format!("--net={}", namespace.display())]);
        }
        if let Some(count) = self.open_files {
            words.extend(["prlimit".into(), format!("--nofile={count}")]);
        }
        words.push(self.program.display().to_string());

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(arguments).current_dir(&self.root).stdin(Stdio::null());

        // A developer's own settings must not reach the tests. Only the cache of downloads is shared.
        for (name, _) in std::env::vars() {
            if name.starts_with("HEARTH_") && name != "HEARTH_CACHE_DIR" {
                command.env_remove(name);
            }
        }
        command.env("HEARTH_LISTEN", "127.0.0.1:0").env("HEARTH_ADMIN_LISTEN", "127.0.0.1:0");
        command.env("HEARTH_FAIL_POINTS", self.root.path()).env("HEARTH_RUNTIME", crate::runtime());
        command.env("HEARTH_DATA_DIR", &self.data).env("no_proxy", "127.0.0.1").envs(self.variables.clone());

        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    /// Runs `hearth` with these arguments, to its end.
    pub fn cli(&self, arguments: &[&str]) -> Output {
        Output::of(&mut self.command(arguments))
    }

    /// Starts the server, or starts it again, and waits until it serves.
    pub fn start(&mut self) -> &mut Self {
        let needs_own_data_dir = self.variables.iter().any(|(name, _)| prepared::changes_the_data_dir(name));
        // The copy is made of hard links, which cannot lead to another filesystem.
        if !needs_own_data_dir && self.data.starts_with(&self.root) && !self.data.exists() {
            prepared::copy_to(&self.data, &self.program);
        }
        self.start_with(&["serve"])
    }

    /// Starts the server with another command than `serve`, and waits until it serves.
    pub fn start_with(&mut self, arguments: &[&str]) -> &mut Self {
        self.installed();
        let old_log_length = self.log().len();
        let log = File::options().append(true).create(true).open(self.root.path().join("log")).unwrap();
        let mut child = self.command(arguments).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();

        let read_addresses = || {
            assert!(child.try_wait().unwrap().is_none(), "the server exited");
            announced_addresses(&self.log()[old_log_length..])
        };
        let (address, admin_address) = eventually(read_addresses, Option::is_some).unwrap();

        self.child = Some(child);
        self.address = address;
        self.admin_address = admin_address;
        self.key = fs::read_to_string(self.data.join("api-key")).unwrap().trim().into();
        self
    }

    /// Returns the process of the running server.
    pub fn process(&self) -> Process {
        Process::find(self.child.as_ref().unwrap().id() as i32).unwrap()
    }

    /// Sends a signal to the server, after noting what it must not leave behind.
    pub fn signal(&mut self, signal: Signal) {
        self.remember_processes();
        self.process().signal(signal);
    }

    /// Waits for the server to exit, and returns whether its exit code was 0.
    pub fn wait(&mut self) -> bool {
        let child = self.child.as_mut().unwrap();
        let status = eventually(|| child.try_wait().unwrap(), Option::is_some);
        self.child = None;
        status.unwrap().success()
    }

    /// Stops the server in good order, and asserts that it left nothing behind.
    pub fn stop(&mut self) -> &mut Self {
        self.signal(Signal::TERM);
        assert!(self.wait(), "the server failed as it stopped");
        self.assert_nothing_left();
        self
    }

    /// Kills the server, so that it can clean up nothing.
    pub fn crash(&mut self) -> &mut Self {
        self.signal(Signal::KILL);
        self.wait();
        self
    }

    /// Returns all that the server has logged, over all of its starts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.root.path().join("log")).unwrap_or_default()).into()
    }

    /// Returns the server's id as a host of a cluster.
    pub fn node(&self) -> String {
        fs::read_to_string(self.data.join("node-id")).unwrap().trim().into()
    }
}

/// Returns the settings that choose the runtime's program, from `TEST_FIRECRACKER` and `TEST_RUNSC`.
fn runtime_variables() -> Vec<(String, OsString)> {
    // Nothing listens on this port, so no test fetches gVisor's release from the internet.
    let mut variables = vec![("HEARTH_GVISOR__RELEASE_URL".into(), "http://127.0.0.1:1".into())];
    if let Some(program) = std::env::var_os("TEST_FIRECRACKER") {
        variables.push(("HEARTH_FIRECRACKER__BINARY".into(), program));
    }
    if let Some(program) = std::env::var_os("TEST_RUNSC") {
        variables.push(("HEARTH_GVISOR__BINARY".into(), program));
    }
    variables
}

/// Returns the front door's address and the admin address, once the log has the whole line that announces them.
fn announced_addresses(log: &str) -> Option<(String, String)> {
    let line = log.split_inclusive('\n').find(|line| line.contains("serving on") && line.ends_with('\n'))?;
    let mut addresses = line.split("://").skip(1).map(|rest| rest.split([',', '/']).next().unwrap().to_owned());
    Some((addresses.next().unwrap(), addresses.next().unwrap()))
}
