//! `cargo bench --bench warm_pool`: what a warm pool saves, and what it costs while idle. Exits with 1 on a miss.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed run")]

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use hearth_harness::{Output, Server, Wire, eventually, processes};
use serde_json::json;

const ROUNDS: usize = 30;
const IDLE_SANDBOXES: usize = 50;
const IDLE_TIME: Duration = Duration::from_secs(20);

/// The same function under plain runsc, on the same root. It uses the host's network, which is runsc's quickest way to a port.
struct Peer {
    runsc: PathBuf,
    bundle: PathBuf,
}

impl Peer {
    fn new(server: &Server, function: &Path) -> Self {
        let ([runsc, base], bundle) = (server.installed(), server.root.path().join("peer"));
        let root = bundle.join("root");
        fs::create_dir_all(root.join("app")).unwrap();
        Output::of(Command::new("tar").args(["--exclude=./dev/*", "-xf"]).arg(base).arg("-C").arg(&root)).success();
        fs::copy(function.join("main.py"), root.join("app/main.py")).unwrap();
        fs::write(root.join("etc/hosts"), "127.0.0.1 localhost\n").unwrap();
        Self { runsc: runsc.clone(), bundle }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.runsc);
        command.current_dir(&self.bundle).args([
            "--root=state",
            "--network=host",
            "--overlay2=none",
            "--ignore-cgroups",
        ]);
        command
            .args((!rustix::process::geteuid().is_root()).then_some("--rootless"))
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        command
    }

    fn first_response(&self) -> Duration {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let process = json!({"args": ["/usr/bin/python3", "main.py"], "cwd": "/app", "env": [format!("PORT={}", address.port())], "user": {"uid": 0, "gid": 0}});
        let config = json!({"ociVersion": "1.0.2", "root": {"path": "root", "readonly": true}, "process": process});
        fs::write(self.bundle.join("config.json"), config.to_string()).unwrap();
        let began = Instant::now();
        let mut sandbox = self.command().args(["run", "peer"]).spawn().unwrap();
        while TcpStream::connect(address).is_err() {
            assert!(sandbox.try_wait().unwrap().is_none() && began.elapsed().as_secs() < 60, "the peer did not start");
            std::thread::sleep(Duration::from_millis(1));
        }
        Wire::connect(&address.to_string()).exchange("GET /", &[], b"").expect(200);
        let took = began.elapsed();
        self.command().args(["kill", "peer", "KILL"]).status().unwrap();
        sandbox.wait().unwrap();
        took
    }
}

/// A new connection, a key check, a thaw, and the whole response.
fn first_warm_response(server: &Server) -> Duration {
    server.await_warm("hello", 2);
    std::thread::sleep(Duration::from_millis(200));
    let began = Instant::now();
    let reply = server.get("/fn/hello").expect(200);
    let took = began.elapsed();
    assert_eq!(reply.header("hearth-start"), "warm");
    server.await_warm("hello", 2);
    took
}

fn report(what: &str, mut times: Vec<Duration>) -> f64 {
    times.sort();
    let [median, p90] = [50, 90].map(|percent| times[times.len() * percent / 100]);
    println!("{what:<34} median {median:>9.2?}   90th percentile {p90:>9.2?}");
    median.as_secs_f64()
}

fn main() -> ExitCode {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    server.start().cli(&["new", "python", "hello"]).success();
    let function = server.root.path().join("hello");
    let starter = fs::read_to_string(function.join("hearth.toml")).unwrap();
    let deploy = |more: &str| {
        fs::write(function.join("hearth.toml"), format!("{starter}{more}")).unwrap();
        server.deploy_folder(&function).success();
    };

    deploy("isolation = 'request'");
    let peer = Peer::new(&server, &function);
    let (warm, cold) = (0..ROUNDS).map(|_| (first_warm_response(&server), peer.first_response())).unzip();
    let speed_up = report("runsc run to first response", cold) / report("warm pool to first response", warm);
    println!("{:<34} {speed_up:.0} times (at least 20)", "the warm pool is faster by");

    deploy(&format!("pool = {{ warm = {IDLE_SANDBOXES}, max = {IDLE_SANDBOXES} }}"));
    eventually(|| server.pool("hello"), |pool| pool["warm"] == IDLE_SANDBOXES);
    std::thread::sleep(Duration::from_secs(1));
    let all = [processes::descendants(server.process().pid), vec![server.process()]].concat();
    let used = || all.iter().map(processes::Process::cpu_time).collect::<Vec<_>>();
    let before = used();
    std::thread::sleep(IDLE_TIME);
    let spent: Duration = used().iter().zip(before).map(|(after, before)| after.saturating_sub(before)).sum();
    let percent = 100.0 * spent.as_secs_f64() / IDLE_TIME.as_secs_f64();
    println!(
        "{:<34} {percent:.3}% of one core (under 2%), in {} processes",
        format!("{IDLE_SANDBOXES} idle sandboxes and the server"),
        all.len()
    );
    assert_eq!(server.get("/fn/hello").expect(200).header("hearth-start"), "warm");

    if speed_up >= 20.0 && percent < 2.0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
