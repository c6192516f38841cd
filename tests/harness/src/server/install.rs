//! The runtime and the base template that a server runs on, and the account that it runs as.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::{Server, runtime_variables};
use crate::Output;

/// The user id and group id of `nobody`.
const NOBODY: u32 = 65534;

impl Server {
    /// Returns the paths of the runtime's program and of the base template. The first call runs `hearth setup`.
    pub fn installed(&self) -> &'static [PathBuf; 2] {
        static PATHS: OnceLock<[PathBuf; 2]> = OnceLock::new();
        PATHS.get_or_init(|| self.set_up(runtime_variables()))
    }

    /// Returns the runsc that tests run on when `TEST_RUNSC` is not set.
    pub fn default_runsc(&self) -> PathBuf {
        let mut variables = runtime_variables();
        variables.push(("HEARTH_GVISOR__BINARY".into(), OsString::new()));
        let [runsc, _] = self.set_up(variables);
        runsc
    }

    /// Runs `hearth setup`, and returns the paths on the first and the last line of its report.
    fn set_up(&self, variables: Vec<(String, OsString)>) -> [PathBuf; 2] {
        let mut setup = Command::new(&self.program);
        setup.args(["setup", "--minimal", "--runtime", crate::runtime()]).envs(variables);
        let report = Output::of(&mut setup).success();

        let path_in = |line: &str| PathBuf::from(line.split_once(": ").unwrap().1);
        [path_in(report.lines().next().unwrap()), path_in(report.lines().last().unwrap())]
    }

    /// Gives the server a cache folder of its own, with runsc in it. Returns where the base template belongs.
    pub fn use_own_cache(&mut self) -> PathBuf {
        let cache = self.root.path().join("cache");
        let [runsc, base] = self.installed();
        fs::create_dir(&cache).unwrap();
        fs::copy(runsc, cache.join("runsc")).unwrap();

        let runsc_helpers = runsc.with_file_name("gvisor-bin");
        if runsc_helpers.exists() {
            copy_folder(&runsc_helpers, &cache);
        }
        if crate::runtime() == "firecracker" {
            copy_folder(&base.with_file_name("kernel"), &cache);
        }

        self.set_variable("HEARTH_CACHE_DIR", &cache).set_variable("HEARTH_GVISOR__BINARY", "");
        cache.join(base.file_name().unwrap())
    }

    /// Makes the server and its command line run as `nobody`, if the tests run as root.
    pub fn drop_privileges(&mut self) -> &mut Self {
        if rustix::process::geteuid().is_root() {
            let [_, base] = self.installed();
            fs::copy(base, self.use_own_cache()).unwrap();
            self.program = self.readable_program();
            chown(&self.root, Some(NOBODY), Some(NOBODY)).unwrap();
            self.uid = Some(NOBODY);
        }
        self
    }

    /// Makes a copy of `hearth` that any account can run, and returns its path.
    pub fn readable_program(&self) -> PathBuf {
        let copy = self.root.path().join("hearth");
        // Another process does the copying. If this one did, a child that it forked meanwhile would keep the file
        // open for writing, and the copy could not be run.
        Output::of(Command::new("cp").arg(&self.program).arg(&copy)).success();
        copy
    }
}

fn copy_folder(folder: &Path, into: &Path) {
    Output::of(Command::new("cp").arg("-r").arg(folder).arg(into)).success();
}
