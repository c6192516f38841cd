//! Runs the commands of `docs/tutorial.md` and checks the output that the page shows, so that the page cannot go stale.
//!
//! Each `sh` block after the section "Install" is a step, and a `text` block that follows it is its expected output.
//! The steps run as written, except that the page's ports are replaced with free ones.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use hearth_harness::{Server, eventually};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::TcpSocket;

use crate::unstarted;

const PAGE: &str = include_str!("../../docs/tutorial.md");
const FIRST_TESTED_HEADING: &str = "\n## Start the server\n";
const PAGE_ADDRESS: &str = "127.0.0.1:8080";
const PAGE_ADMIN_ADDRESS: &str = "127.0.0.1:8081";
/// The port of the stand-in API that the tutorial starts.
const PAGE_API_PORT: &str = "9443";
/// In expected output, this stands for any text within a line.
const WILDCARD: &str = "...";

#[test]
fn every_step_of_the_tutorial_prints_what_the_page_shows() {
    let mut server = unstarted();
    let mut shell = Shell::open(&server);
    let api_socket = reserve_port();
    let api_port = api_socket.local_addr().unwrap().port();

    for step in steps() {
        // The reader runs the server in a terminal of its own. Here the harness runs it, and so checks it for leaks.
        let output = if step.script.starts_with("hearth serve") {
            restart(&mut server, step.script)
        } else {
            shell.run(&with_real_ports(step.script, &server, api_port))
        };

        let expected = with_real_ports(step.expected, &server, api_port);
        if let Some(line) = first_missing_line(&expected, &output) {
            panic!("the page shows {line:?} after:\n{}\nbut the output was:\n{output}", step.script);
        }
    }
}

/// A shell block of the page, with the output that the page shows for it.
struct Step {
    script: &'static str,
    expected: &'static str,
}

fn steps() -> Vec<Step> {
    let (_, tested) = PAGE.split_once(FIRST_TESTED_HEADING).unwrap();
    let mut steps = Vec::new();

    // Splitting at the fences gives prose and code blocks in turn.
    for block in tested.split("```").skip(1).step_by(2) {
        let (language, content) = block.split_once('\n').unwrap();
        match language {
            "sh" => steps.push(Step { script: content, expected: "" }),
            "text" => steps.last_mut().unwrap().expected = content,
            other => panic!("the tutorial has a {other:?} block, which this test would not check"),
        }
    }
    assert!(!steps.is_empty(), "the tutorial has no steps");
    steps
}

/// Binds a free port without listening on it. The kernel then gives the port to no other test, while the tutorial's API
/// can still listen on it, because Python's HTTP server also sets `SO_REUSEADDR`.
fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    socket
}

fn with_real_ports(text: &str, server: &Server, api_port: u16) -> String {
    // The API's port goes first, because the server's real ports could contain its digits.
    text.replace(PAGE_API_PORT, &api_port.to_string())
        .replace(PAGE_ADDRESS, &server.address)
        .replace(PAGE_ADMIN_ADDRESS, &server.admin_address)
}

/// Stops the server if it is running, and starts it with the page's command line. Returns what it logged as it started.
fn restart(server: &mut Server, command_line: &str) -> String {
    let is_running = !server.address.is_empty();
    if is_running {
        server.stop();
    }

    let old_length = server.log().len();
    let arguments: Vec<_> = command_line.split_whitespace().skip(1).collect();
    server.start_with(&arguments);
    server.log().split_off(old_length)
}

/// Returns the first expected line that the output lacks. The lines must come in order, but the output may have others
/// between them, such as warnings that depend on the machine.
fn first_missing_line<'a>(expected: &'a str, output: &str) -> Option<&'a str> {
    let mut remaining = output.lines();
    expected
        .lines()
        .filter(|pattern| *pattern != WILDCARD)
        .find(|pattern| !remaining.any(|line| matches(pattern, line)))
}

/// Returns whether the whole line fits the pattern.
fn matches(pattern: &str, line: &str) -> bool {
    let Some((prefix, pattern_rest)) = pattern.split_once(WILDCARD) else {
        return pattern == line;
    };
    let Some(line_rest) = line.strip_prefix(prefix) else {
        return false;
    };
    (0..=line_rest.len()).filter_map(|skipped| line_rest.get(skipped..)).any(|tail| matches(pattern_rest, tail))
}

/// The reader's second terminal: one bash that keeps its variables and background jobs from step to step.
/// Dropping it kills bash and everything that the steps started.
struct Shell {
    bash: Child,
    folder: PathBuf,
}

impl Shell {
    /// Starts bash in the server's folder, with a `hearth` on its `PATH` that talks to that server.
    fn open(server: &Server) -> Self {
        let folder = server.root.path().to_owned();
        let mut command = Command::new("bash");
        command.args(["-e", "-o", "pipefail"]).current_dir(&folder).stdin(Stdio::piped()).process_group(0);

        for (name, value) in server.command(&[]).get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let program_folder = Path::new(env!("CARGO_BIN_EXE_hearth")).parent().unwrap();
        command.env("PATH", format!("{}:{}", program_folder.display(), std::env::var("PATH").unwrap()));

        Self { bash: command.spawn().unwrap(), folder }
    }

    /// Runs a script, and returns its stdout and stderr together. Panics if any of its commands fails.
    fn run(&mut self, script: &str) -> String {
        let done_file = self.folder.join("step.done");
        fs::write(self.folder.join("step.sh"), script).unwrap();
        let stdin = self.bash.stdin.as_mut().unwrap();
        writeln!(stdin, ". ./step.sh < /dev/null > step.out 2>&1; touch step.done").unwrap();

        // A command that fails makes bash exit before it creates the file.
        eventually(|| done_file.exists() || self.bash.try_wait().unwrap().is_some(), |has_ended| *has_ended);
        let output = fs::read_to_string(self.folder.join("step.out")).unwrap();
        assert!(done_file.exists(), "this step failed:\n{script}\nIts output was:\n{output}");

        fs::remove_file(done_file).unwrap();
        output
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.bash), Signal::KILL);
        let _ = self.bash.wait();
    }
}
