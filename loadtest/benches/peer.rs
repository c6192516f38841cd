//! The same function under plain runsc, on the same root.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hearth_harness::processes::{self, Process};
use hearth_harness::{Output, Server, timeout};
use rustix::process::Signal;
use serde_json::json;

use crate::HELLO;

pub struct Peer {
    runsc: PathBuf,
    folder: PathBuf,
}

/// Dropping it kills it, which is the quickest way to be rid of it.
pub struct Running {
    bundle: PathBuf,
    /// The runsc that started it, and waits for it.
    child: Child,
    is_networked: bool,
}

pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

pub fn await_listener(address: SocketAddr) {
    let began = Instant::now();
    while TcpStream::connect(address).is_err() {
        assert!(began.elapsed() < timeout(), "the peer did not start");
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Peer {
    /// The server must have the template `node`.
    pub fn new(server: &Server) -> Self {
        let node = server.get("/v1/templates/node").expect(200).json();
        let folder = server.root.path().join("peer");
        let root = folder.join("root");
        fs::create_dir_all(root.join("app")).unwrap();
        for release in [&node["parent"], &node["release"]] {
            let layer = server.data.join(format!("layers/root-{}/.", release.as_str().unwrap()));
            Output::of(Command::new("cp").arg("-alf").arg(layer).arg(&root)).success();
        }
        fs::write(root.join("app/index.js"), HELLO).unwrap();
        Self { runsc: server.installed()[0].clone(), folder }
    }

    fn command(&self, bundle: &Path, is_networked: bool) -> Command {
        let mut command = Command::new(&self.runsc);
        command.current_dir(bundle).args(["--root=state", "--overlay2=none", "--ignore-cgroups"]);
        command.arg(if is_networked { "--network=host" } else { "--network=none" });
        command.args((!rustix::process::geteuid().is_root()).then_some("--rootless")).stderr(Stdio::null());
        command
    }

    fn start(&self, variable: &str, is_networked: bool, verb: &[&str]) -> Running {
        let bundle = self.folder.join(format!("{:08x}", rand::random::<u32>()));
        let process = json!({"args": ["/usr/bin/node", "index.js"], "cwd": "/app", "env": [variable], "user": {"uid": 0, "gid": 0}});
        let config = json!({"ociVersion": "1.0.2", "root": {"path": self.folder.join("root"), "readonly": true}, "process": process});
        fs::create_dir(&bundle).and_then(|()| fs::write(bundle.join("config.json"), config.to_string())).unwrap();
        let mut command = self.command(&bundle, is_networked);
        let child = command.args(verb).arg("peer").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Running { bundle, child, is_networked }
    }

    /// On the host's network, which is runsc's quickest way to a port.
    pub fn listening(&self) -> (Running, SocketAddr) {
        let address = free_address();
        let running = self.start(&format!("PORT={}", address.port()), true, &["run"]);
        await_listener(address);
        (running, address)
    }

    /// Like Hearth's base snapshot, it is taken after one request.
    pub fn take_snapshot(&self) {
        let mut running = self.start("ON_STDIO=1", false, &["run"]);
        running.call();
        self.order(&running, &["checkpoint", "--compression=none", "--image-path=../image"]);
    }

    /// One runsc both creates and restores it.
    pub fn restored(&self) -> Running {
        self.start("ON_STDIO=1", false, &["restore", "--image-path=../image"])
    }

    pub fn order(&self, running: &Running, words: &[&str]) {
        Output::of(self.command(&running.bundle, running.is_networked).args(words).arg("peer")).success();
    }
}

impl Running {
    pub fn call(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"GET / HTTP/1.1\r\nHost: peer\r\n\r\n").unwrap();
        let mut lines = BufReader::new(self.child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "Hello, world!"), "the peer did not answer");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let state = fs::read(self.bundle.join("state/peer_sandbox:peer.state")).unwrap_or_default();
        let state: serde_json::Value = serde_json::from_slice(&state).unwrap_or_default();
        let sentry = state["sandbox"]["pid"].as_i64().and_then(|pid| Process::find(pid as i32));
        match sentry.filter(|sentry| sentry.parent == self.child.id() as i32) {
            Some(sentry) => sentry.signal(Signal::KILL),
            None => {
                processes::descendants(self.child.id() as i32).iter().for_each(|process| process.signal(Signal::KILL))
            }
        }
        let _ = self.child.wait();
    }
}
