//! Another project's server that a test needs, such as an image registry or a collector of traces.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::{Server, eventually};

/// A running helper server. Dropping it kills the process.
pub struct Helper {
    child: Child,
    pub address: String,
}

impl Helper {
    /// Runs the command `words` in the folder of the server `beside`.
    ///
    /// The program must choose a port on loopback, and print its address right after `announcement`.
    pub fn start(beside: &Server, words: &[&str], announcement: &str) -> Self {
        let program = words[0];
        let log_path = beside.root.path().join(format!("{}.log", program.rsplit('/').next().unwrap()));
        let log = File::create(&log_path).unwrap();

        let mut command = Command::new(program);
        command.args(&words[1..]).current_dir(&beside.root);
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("{program}: {error}; run this test through tests/run"));

        // The helper exists before the wait, so that the process is killed if the wait fails.
        let mut helper = Self { child, address: String::new() };
        helper.address = eventually(|| announced_address(&log_path, announcement), Option::is_some).unwrap();
        helper
    }
}

fn announced_address(log_path: &Path, announcement: &str) -> Option<String> {
    let log = fs::read_to_string(log_path).ok()?;
    let (_, rest) = log.split_once(announcement)?;
    let (address, _) = rest.split_once(['\n', '"'])?;
    Some(address.into())
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
