//! The peer for Hearth's sandboxes: the same function on the same root filesystem, under runsc driven by hand.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use hearth_harness::processes::{self, Process};
use hearth_harness::{Output, Server};
use rustix::mount::UnmountFlags;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::measure::time_seconds;
use crate::setup::{HELLO, await_listener, free_address};

const NODE_COMMAND: [&str; 2] = ["/usr/local/bin/node", "index.js"];

/// Starts containers that run [`HELLO`].
pub struct Runsc {
    program: PathBuf,
    /// The folder that holds the root filesystem, the snapshot and each container's bundle.
    folder: PathBuf,
}

/// A running container. Dropping it kills it, which is the quickest way to remove it.
pub struct Container {
    bundle: PathBuf,
    /// The runsc process that started the container, and waits for it.
    child: Child,
    transport: Transport,
}

/// How a container's function receives its requests.
#[derive(Clone, Copy)]
enum Transport {
    /// The function listens on the host's network, which is runsc's quickest way to a port.
    HostPort(u16),
    /// The function serves one connection on stdin and stdout, because runsc cannot restore a socket of the host.
    Stdio,
    /// The program gets no requests. What it writes goes to a file on the host, as in Hearth's sandboxes.
    Writer,
}

impl Runsc {
    /// Builds the root filesystem from the layers of one of the server's templates, which must be installed.
    pub fn on_template(server: &Server, name: &str) -> Self {
        let template = server.get(&format!("/v1/templates/{name}")).expect(200).json();
        let folder = server.root.path().join("peer");
        let root = folder.join("root");
        fs::create_dir_all(root.join("app")).unwrap();
        for release in [&template["parent"], &template["release"]].into_iter().filter_map(Value::as_str) {
            let layer = server.data.join(format!("layers/root-{release}/."));
            Output::of(Command::new("cp").arg("-alf").arg(layer).arg(&root)).success();
        }
        fs::write(root.join("app/index.js"), HELLO).unwrap();
        Self { program: server.installed()[0].clone(), folder }
    }

    /// Adds all of the server's layers to the root filesystem. The server must have only one function.
    pub fn with_function_of(self, server: &Server) -> Self {
        for layer in fs::read_dir(server.data.join("layers")).unwrap().flatten() {
            let name = layer.file_name().into_string().unwrap();
            if layer.path().is_dir() && !name.starts_with("toolkit-") {
                let mut copy = Command::new("cp");
                Output::of(copy.arg("-alf").arg(layer.path().join(".")).arg(self.folder.join("root"))).success();
            }
        }
        self
    }

    /// Boots a container, and waits until it listens on the returned address.
    pub fn boot_listening(&self) -> (Container, SocketAddr) {
        self.boot_program_listening(&NODE_COMMAND)
    }

    /// Does the same for a program that listens on `$PORT`.
    pub fn boot_program_listening(&self, program: &[&str]) -> (Container, SocketAddr) {
        let address = free_address();
        let container = self.start_program(Transport::HostPort(address.port()), program, &["run"]);
        await_listener(address);
        (container, address)
    }

    /// Takes the snapshot for [`Self::restore`]. Like Hearth's base snapshot, it is taken after one request.
    pub fn take_snapshot(&self) {
        let mut container = self.start(Transport::Stdio, &["run"]);
        container.call();
        self.control(&container, &["checkpoint", "--compression=none", "--image-path=../image"]);
    }

    /// Restores a container from the snapshot. A single runsc process both creates and restores it.
    pub fn restore(&self) -> Container {
        self.start(Transport::Stdio, &["restore", "--image-path=../image"])
    }

    /// Boots a container whose root is writable, and waits until it has run `code`. It then stays idle.
    pub fn boot_after_python(&self, code: &str) -> Container {
        let program = format!("{code}\nprint(flush=True)\ninput()");
        let mut container = self.start_program(Transport::Writer, &["/usr/bin/python3", "-c", &program], &["run"]);
        container.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        container
    }

    /// Takes a snapshot of a container that keeps running, and returns how many seconds that took.
    pub fn time_checkpoint(&self, container: &Container) -> f64 {
        let arguments = ["checkpoint", "--leave-running", "--compression=none", "--image-path=image"];
        let seconds = time_seconds(|| self.control(container, &arguments));
        fs::remove_dir_all(container.bundle.join("image")).unwrap();
        seconds
    }

    /// Runs a runsc subcommand, such as `pause`, on a container.
    pub fn control(&self, container: &Container, subcommand: &[&str]) {
        Output::of(self.command(&container.bundle, container.transport).args(subcommand).arg("peer")).success();
    }

    fn start(&self, transport: Transport, subcommand: &[&str]) -> Container {
        self.start_program(transport, &NODE_COMMAND, subcommand)
    }

    fn start_program(&self, transport: Transport, program: &[&str], subcommand: &[&str]) -> Container {
        let variable = match transport {
            Transport::HostPort(port) => format!("PORT={port}"),
            Transport::Stdio | Transport::Writer => "ON_STDIO=1".into(),
        };
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": self.folder.join("root"), "readonly": !matches!(transport, Transport::Writer)},
            "process": {
                "args": program,
                "cwd": "/app",
                "env": [variable],
                "user": {"uid": 0, "gid": 0},
            },
        });
        let bundle = self.folder.join(format!("{:08x}", rand::random::<u32>()));
        fs::create_dir(&bundle).unwrap();
        fs::write(bundle.join("config.json"), config.to_string()).unwrap();

        let mut command = self.command(&bundle, transport);
        let child = command.args(subcommand).arg("peer").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Container { bundle, child, transport }
    }

    /// Returns a runsc command with the flags that come before the subcommand.
    fn command(&self, bundle: &Path, transport: Transport) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(bundle).stderr(Stdio::null());
        command.args(["--root=state", "--ignore-cgroups"]);
        command.args(match transport {
            Transport::HostPort(_) => ["--network=host".into(), "--overlay2=none".into()],
            Transport::Stdio => ["--network=none".into(), "--overlay2=none".into()],
            Transport::Writer => ["--network=none".into(), format!("--overlay2=root:dir={}", bundle.display())],
        });
        if !rustix::process::geteuid().is_root() {
            command.arg("--rootless");
        }
        command
    }
}

impl Container {
    /// Sends one request on stdin, and waits for the response on stdout.
    pub fn call(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"GET / HTTP/1.1\r\nHost: peer\r\n\r\n").unwrap();
        let mut lines = BufReader::new(self.child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "Hello, world!"), "the peer did not answer");
    }

    /// Finds the container's sentry, which is gVisor's kernel process, from runsc's state file.
    fn sentry(&self) -> Option<Process> {
        let state = fs::read(self.bundle.join("state/peer_sandbox:peer.state")).ok()?;
        let state: Value = serde_json::from_slice(&state).ok()?;
        let process = Process::find(state["sandbox"]["pid"].as_i64()? as i32)?;
        // If the sentry has exited, its id may belong to an unrelated process by now.
        (process.parent == self.child.id() as i32).then_some(process)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        match self.sentry() {
            Some(sentry) => sentry.signal(Signal::KILL),
            None => {
                for process in processes::descendants(self.child.id() as i32) {
                    process.signal(Signal::KILL);
                }
            }
        }
        let _ = self.child.wait();
        // A current runsc leaves its gofer's network namespace mounted, for the next container.
        let _ = rustix::mount::unmount(self.bundle.join("state/null-netns"), UnmountFlags::DETACH);
    }
}
