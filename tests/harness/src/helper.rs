//! A real server of another project's, which a test needs.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use crate::{Server, eventually};

/// Dropping it ends it.
pub struct Helper {
    child: Child,
    pub address: String,
}

impl Helper {
    /// It must choose a port on loopback, and print its address after `announcement`.
    pub fn start(beside: &Server, words: &[&str], announcement: &str) -> Self {
        let path = beside.root.path().join(format!("{}.log", words[0].rsplit('/').next().unwrap()));
        let log = File::create(&path).unwrap();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir(&beside.root)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("{}: {error}; run this test through tests/run", words[0]));
        let mut helper = Self { child, address: String::new() };
        let find =
            || Some(fs::read_to_string(&path).ok()?.split_once(announcement)?.1.split_once(['\n', '"'])?.0.to_owned());
        helper.address = eventually(find, Option::is_some).unwrap();
        helper
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
