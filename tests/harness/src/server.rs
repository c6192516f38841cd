//! One server, with its own data dir and ports.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::processes::{self, Process};
use crate::{Reply, Wire, eventually, prepared};

const NOBODY: u32 = 65534;
/// Nothing listens on this port, so no test fetches gVisor's release from the internet.
const NO_RELEASE: &str = "http://127.0.0.1:1";

/// The settings for the programs that `TEST_FIRECRACKER` and `TEST_RUNSC` name.
fn runtime_variables() -> Vec<(String, OsString)> {
    let named = [("TEST_FIRECRACKER", "HEARTH_FIRECRACKER__BINARY"), ("TEST_RUNSC", "HEARTH_GVISOR__BINARY")];
    let named = named.into_iter().filter_map(|(test, setting)| Some((setting.into(), std::env::var_os(test)?)));
    named.chain([("HEARTH_GVISOR__RELEASE_URL".into(), NO_RELEASE.into())]).collect()
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn failure(&self, code: i32, words: &str) {
        assert!(
            self.code == code && self.stderr.contains(words),
            "expected exit code {code} and {words:?}, got {self:?}"
        );
    }
}

/// Dropping it stops the server, and fails the test if anything is left or the log has a warning that was not allowed.
pub struct Server {
    pub root: TempDir,
    pub data: PathBuf,
    pub address: String,
    pub admin_address: String,
    pub key: String,
    pub s3: Option<crate::S3Server>,
    /// The file of a network namespace that it and its command line run in.
    pub network: Option<PathBuf>,
    /// The hard limit on its open files.
    pub open_files: Option<u32>,
    program: PathBuf,
    uid: Option<u32>,
    variables: Vec<(String, OsString)>,
    allowed_warnings: Vec<&'static str>,
    child: Option<Child>,
    /// What the server had when it was told to stop.
    processes: Vec<Process>,
    cgroups: Vec<PathBuf>,
}

impl Server {
    /// Not started yet.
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
            program: program.into(),
            uid: None,
            variables: runtime_variables(),
            allowed_warnings: vec!["cannot enforce", "lacks security fixes"],
            child: None,
            processes: Vec::new(),
            cgroups: Vec::new(),
        }
    }

    pub fn set_variable(&mut self, name: &str, value: impl Into<OsString>) -> &mut Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Not started yet, with a data dir of its own and this one's variables.
    pub fn sibling(&self) -> Self {
        let mut sibling = Self::new(self.program.to_str().unwrap());
        (sibling.variables, sibling.allowed_warnings) = (self.variables.clone(), self.allowed_warnings.clone());
        sibling
    }

    pub fn node(&self) -> String {
        fs::read_to_string(self.data.join("node-id")).unwrap().trim().into()
    }

    pub fn allow_warning(&mut self, words: &'static str) -> &mut Self {
        self.allowed_warnings.push(words);
        self
    }

    /// The paths of the runtime's program and of the base template, after one `hearth setup`.
    pub fn installed(&self) -> &'static [PathBuf; 2] {
        static PATHS: OnceLock<[PathBuf; 2]> = OnceLock::new();
        PATHS.get_or_init(|| self.set_up(runtime_variables()))
    }

    /// The runsc that tests run on without `TEST_RUNSC`.
    pub fn default_runsc(&self) -> PathBuf {
        let mut variables = runtime_variables();
        variables.push(("HEARTH_GVISOR__BINARY".into(), OsString::new()));
        let [runsc, _] = self.set_up(variables);
        runsc
    }

    fn set_up(&self, variables: Vec<(String, OsString)>) -> [PathBuf; 2] {
        let mut setup = Command::new(&self.program);
        setup.args(["setup", "--runtime", crate::runtime()]).envs(variables);
        let report = Output::of(&mut setup).success();
        [report.lines().next(), report.lines().last()].map(|line| line.unwrap().split_once(": ").unwrap().1.into())
    }

    /// Gives the server a cache folder of its own, with runsc in it. Returns where the base template belongs.
    pub fn use_own_cache(&mut self) -> PathBuf {
        let cache = self.root.path().join("cache");
        let [runsc, base] = self.installed();
        fs::create_dir(&cache).unwrap();
        fs::copy(runsc, cache.join("runsc")).unwrap();
        let helpers = runsc.with_file_name("gvisor-bin");
        if helpers.exists() {
            Output::of(Command::new("cp").arg("-r").arg(helpers).arg(&cache)).success();
        }
        if crate::runtime() == "firecracker" {
            Output::of(Command::new("cp").arg("-r").arg(base.with_file_name("kernel")).arg(&cache)).success();
        }
        self.set_variable("HEARTH_CACHE_DIR", &cache).set_variable("HEARTH_GVISOR__BINARY", "");
        cache.join(base.file_name().unwrap())
    }

    /// Under root, the server and the command line then run as `nobody`.
    pub fn drop_privileges(&mut self) -> &mut Self {
        if rustix::process::geteuid().is_root() {
            fs::copy(&self.installed()[1], self.use_own_cache()).unwrap();
            self.program = self.readable_program();
            chown(&self.root, Some(NOBODY), Some(NOBODY)).unwrap();
            self.uid = Some(NOBODY);
        }
        self
    }

    /// A copy of `hearth` that any account can run.
    pub fn readable_program(&self) -> PathBuf {
        let copy = self.root.path().join("hearth");
        // By another process: one that this process forks meanwhile would keep the file open for writing.
        Output::of(Command::new("cp").arg(&self.program).arg(&copy)).success();
        copy
    }

    /// `hearth`, pointed at this data dir.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut line: Vec<String> = Vec::new();
        line.extend(self.network.iter().flat_map(|file| ["nsenter".into(), format!("--net={}", file.display())]));
        line.extend(self.open_files.iter().flat_map(|count| ["prlimit".into(), format!("--nofile={count}")]));
        line.push(self.program.display().to_string());
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HEARTH_") && name != "HEARTH_CACHE_DIR")
        {
            command.env_remove(name);
        }
        command.args(arguments).current_dir(&self.root).stdin(Stdio::null());
        command.env("HEARTH_LISTEN", "127.0.0.1:0").env("HEARTH_ADMIN_LISTEN", "127.0.0.1:0");
        command.env("HEARTH_FAIL_POINTS", self.root.path()).env("HEARTH_RUNTIME", crate::runtime());
        command.env("HEARTH_DATA_DIR", &self.data).env("no_proxy", "127.0.0.1").envs(self.variables.clone());
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Output {
        Output::of(&mut self.command(arguments))
    }

    pub fn start(&mut self) -> &mut Self {
        let is_special = self.variables.iter().any(|(name, _)| prepared::shapes_the_data_dir(name));
        if !is_special && !self.data.exists() {
            prepared::copy_to(&self.data, &self.program);
        }
        self.start_with(&["serve"])
    }

    pub fn start_with(&mut self, arguments: &[&str]) -> &mut Self {
        self.installed();
        let seen = self.log().len();
        let log = File::options().append(true).create(true).open(self.root.path().join("log")).unwrap();
        let mut child = self.command(arguments).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let announcement = eventually(
            || {
                assert!(child.try_wait().unwrap().is_none(), "the server exited");
                self.log()[seen..]
                    .split_inclusive('\n')
                    .find(|line| line.contains("serving on") && line.ends_with('\n'))
                    .map(String::from)
            },
            Option::is_some,
        );
        self.child = Some(child);
        let announcement = announcement.unwrap();
        let mut addresses =
            announcement.split("://").skip(1).map(|rest| rest.split([',', '/']).next().unwrap().to_owned());
        (self.address, self.admin_address) = (addresses.next().unwrap(), addresses.next().unwrap());
        self.key = fs::read_to_string(self.data.join("api-key")).unwrap().trim().into();
        self
    }

    pub fn process(&self) -> Process {
        Process::find(self.child.as_ref().unwrap().id() as i32).unwrap()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.remember_processes();
        self.process().signal(signal);
    }

    /// For the check that nothing is left.
    pub fn remember_processes(&mut self) {
        self.processes.extend(processes::descendants(self.process().pid));
        for sandbox in self.folders() {
            let record = self.record_in(&sandbox);
            let places = record["cgroup"].as_object().into_iter().flat_map(|places| places.values());
            self.cgroups.extend(places.filter_map(|place| place["path"].as_str()).map(PathBuf::from));
        }
    }

    /// Returns whether it exited with 0.
    pub fn wait(&mut self) -> bool {
        let child = self.child.as_mut().unwrap();
        let status = eventually(|| child.try_wait().unwrap(), Option::is_some);
        self.child = None;
        status.unwrap().success()
    }

    pub fn stop(&mut self) -> &mut Self {
        self.signal(Signal::TERM);
        assert!(self.wait(), "the server failed as it stopped");
        self.assert_nothing_left();
        self
    }

    pub fn crash(&mut self) -> &mut Self {
        self.signal(Signal::KILL);
        self.wait();
        self
    }

    /// The ids of the sandboxes that have a folder.
    pub fn sandboxes(&self) -> Vec<String> {
        self.folders().iter().filter_map(|folder| self.sandbox_in(folder)).collect()
    }

    fn sandbox_in(&self, folder: &str) -> Option<String> {
        let named = folder.starts_with("sb-").then(|| folder.into());
        named.or_else(|| self.record_in(folder)["identity"]["id"].as_str().map(String::from))
    }

    fn record_in(&self, folder: &str) -> Value {
        let record = fs::read(self.data.join("sandboxes").join(folder).join("record.json")).unwrap_or_default();
        serde_json::from_slice(&record).unwrap_or_default()
    }

    /// The folders of the runsc processes that were started ahead, and wait for a sandbox.
    pub fn spares(&self) -> Vec<String> {
        let waits = |folder: &String| {
            let is_hook = |process: &Process| process.arguments.starts_with("sh -c");
            let runsc =
                self.strays().into_iter().find(|process| process.arguments.contains(&format!("image {folder}")));
            self.sandbox_in(folder).is_none()
                && runsc.is_some_and(|it| processes::descendants(it.pid).iter().any(is_hook))
        };
        self.folders().into_iter().filter(waits).collect()
    }

    /// Also those of spares.
    fn folders(&self) -> Vec<String> {
        let entries = fs::read_dir(self.data.join("sandboxes")).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    /// Each sandbox's kernel process, whoever its parent is now. Its `arguments` end with the sandbox's id.
    pub fn sentries(&self) -> Vec<Process> {
        let sentry = |process: Process| {
            let sandbox = self.sandbox_in(process.arguments.split_whitespace().last()?)?;
            let is_kernel = process.arguments.starts_with("runsc-sandbox") || process.arguments.contains("--api-sock");
            is_kernel.then(|| Process { arguments: format!("{} {sandbox}", process.arguments), ..process })
        };
        self.strays().into_iter().filter_map(sentry).collect()
    }

    pub fn strays(&self) -> Vec<Process> {
        let mark = format!("--root={}/", self.data.display());
        // Firecracker's arguments name neither the data dir nor the sandbox.
        let monitor = |name: String| {
            let pid = fs::read(self.data.join("sandboxes").join(&name).join("pid")).ok()?.try_into().ok()?;
            let process =
                Process::find(i32::from_le_bytes(pid)).filter(|process| process.arguments.contains("--id vm-"))?;
            Some(Process { arguments: process.arguments + &name, ..process })
        };
        let gvisors = processes::all().into_iter().filter(|process| process.arguments.contains(&mark));
        gvisors.chain(self.folders().into_iter().filter_map(monitor)).collect()
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let mut left = self.folders();
        left.extend(
            self.processes
                .iter()
                .chain(&self.strays())
                .filter(|process| process.is_alive())
                .map(|process| format!("{process:?}")),
        );
        left.extend(self.cgroups.iter().filter(|path| path.exists()).map(|path| path.display().to_string()));
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        left.extend(mounts.lines().filter(|line| line.contains(self.root.path().to_str().unwrap())).map(String::from));
        left.extend(
            ["control.sock", "cache/scratch"]
                .into_iter()
                .filter(|name| self.data.join(name).exists())
                .map(String::from),
        );
        assert!(left.is_empty(), "left behind: {left:#?}");
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.root.path().join("log")).unwrap_or_default()).into()
    }

    pub fn wire(&self) -> Wire {
        Wire::connect(&self.address)
    }

    /// With the operator's key. `line` is the method and the target.
    pub fn send(&self, line: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        self.wire().exchange(line, &[headers, &[("X-API-Key", &self.key)]].concat(), body)
    }

    pub fn get(&self, target: &str) -> Reply {
        self.send(&format!("GET {target}"), &[], b"")
    }

    /// Writes `files` into an empty folder named `name`.
    pub fn folder(&self, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.root.path().join("functions").join(name);
        let _ = fs::remove_dir_all(&folder);
        for (name, content) in files {
            fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            fs::write(folder.join(name), content).unwrap();
        }
        folder
    }

    pub fn deploy_folder(&self, folder: &Path) -> Output {
        self.cli(&["deploy", folder.to_str().unwrap()])
    }

    /// Writes the recipe `NAME.toml`, and builds it.
    pub fn build(&self, name: &str, recipe: &str) -> Output {
        fs::write(self.root.path().join(format!("{name}.toml")), recipe).unwrap();
        self.cli(&["template", "build", &format!("{name}.toml")])
    }

    pub fn pool(&self, function: &str) -> Value {
        self.get(&format!("/v1/functions/{function}")).expect(200).json()["pool"].take()
    }

    /// Waits until this many sandboxes are unused, and no other is left.
    pub fn await_warm(&self, function: &str, count: usize) {
        eventually(|| self.pool(function), |pool| pool["warm"] == count && pool["live"] == count);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.audit()));
            if let Err(panic) = checked {
                self.abandon();
                std::panic::resume_unwind(panic);
            }
        } else {
            self.abandon();
        }
    }
}

impl Server {
    fn audit(&mut self) {
        if self.child.is_some() {
            let server = self.process().pid;
            let zombies = || processes::all().iter().filter(|child| child.parent == server && child.is_zombie).count();
            eventually(zombies, |&count| count == 0);
            self.stop();
        }
        self.assert_nothing_left();
        let log = self.log();
        let is_alarming = |line: &&str| [" WARN ", " ERROR ", "panicked"].iter().any(|word| line.contains(word));
        let mut warnings = log.lines().filter(is_alarming);
        let unexpected = warnings.find(|line| !self.allowed_warnings.iter().any(|words| line.contains(words)));
        assert_eq!(unexpected, None, "the server's log has a warning");
    }

    /// After a failure: shows the log, and ends whatever the server started.
    fn abandon(&mut self) {
        let log = self.log();
        eprintln!(
            "--- the server's log ---\n{}",
            log.lines().rev().take(40).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join("\n")
        );
        if let Some(mut child) = self.child.take() {
            for _ in 0..100 {
                if child.try_wait().is_ok_and(|status| status.is_none()) {
                    Process::find(child.id() as i32).inspect(|process| process.signal(Signal::TERM));
                    std::thread::sleep(std::time::Duration::from_millis(100));
                }
            }
            let _ = child.kill();
            let _ = child.wait();
        }
        self.strays().iter().for_each(|process| process.signal(Signal::KILL));
    }
}
