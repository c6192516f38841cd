//! Measures warm calls under wrk. The peer is nginx, with keep-alive connections into `runsc --network=host`. Each side
//! has one sandbox. The peer has no CPU limit. Hearth's sandbox has the default one, unless a title says otherwise.

use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command};

use hearth_harness::Server;
use hearth_harness::processes::Process;
use rustix::process::Signal;

use crate::load::{loadtest, wrk};
use crate::measure::{Figure, Target, check_ratio, is_tiny, median_round, sized};
use crate::runsc::Runsc;
use crate::setup::{HELLO, ONE_SANDBOX, await_listener, free_address, hello_url, started_server};

const ROUNDS: usize = 9;
const FASTAPI_APP: &str = "from fastapi import FastAPI
app = FastAPI()
@app.get('/')
async def hello():
    return 'Hello, world!'";

pub fn run() -> bool {
    let is_met = check_node();
    // The tiny run needs no package index.
    if is_tiny() {
        return is_met;
    }
    is_met
        & check_fastapi("Warm calls to FastAPI against nginx: rate", "")
        & check_fastapi("The same, with no CPU limit on either side", "cpus = 256")
}

fn check_node() -> bool {
    let server = started_server();
    let settings = format!("warmup = ['/']\n{ONE_SANDBOX}");
    server.deploy_folder(&server.folder("hello", &[("index.js", HELLO), ("hearth.toml", &settings)])).success();
    let (_container, address) = Runsc::on_template(&server, "node").boot_listening();
    let nginx = Nginx::start(&server, address);
    let rate_is_met = check_rate("Warm calls to Node against nginx: rate", &server, &nginx);

    let median_of = |url: &String| wrk(&server, url, 1).median_micros;
    let (ours, theirs) = median_round(sized(ROUNDS, 1), &hello_url(&server), &nginx.url(), median_of);
    let title = "Warm calls to Node against nginx: median";
    let latency_is_met = check_ratio(title, "µs", Figure("Hearth", ours), Figure("nginx", theirs), Target::AtMost(1.5));

    report_server_cpu(&server);
    compare_generators(&server, &nginx.url());
    rate_is_met && latency_is_met
}

fn check_fastapi(title: &str, cpu_setting: &str) -> bool {
    let server = started_server();
    let settings = format!("{cpu_setting}\n{ONE_SANDBOX}");
    let files = [("main.py", FASTAPI_APP), ("requirements.txt", "fastapi"), ("hearth.toml", &settings)];
    server.deploy_folder(&server.folder("hello", &files)).success();

    // The peer runs the same installation, with the command that Hearth chooses for such a project.
    server.send("GET /fn/hello", &[("Hearth-Session", "look")], b"").expect(200);
    let python = server.cli(&["sandbox", "exec", "hello/look", "command -v python3"]).success();
    server.cli(&["sandbox", "rm", "hello/look"]).success();
    let command = format!("exec {} -m uvicorn main:app --port $PORT --no-access-log", python.trim());
    let runsc = Runsc::on_template(&server, "base").with_function_of(&server);
    let (_container, address) = runsc.boot_program_listening(&["/bin/sh", "-c", &command]);
    check_rate(title, &server, &Nginx::start(&server, address))
}

fn check_rate(title: &str, server: &Server, nginx: &Nginx) -> bool {
    let rate_of = |url: &String| wrk(server, url, 32).requests_per_second;
    let (ours, theirs) = median_round(sized(ROUNDS, 1), &hello_url(server), &nginx.url(), rate_of);
    check_ratio(title, "a second", Figure("Hearth", ours), Figure("nginx", theirs), Target::AtLeast(0.8))
}

/// Prints how much CPU time the server itself takes for a call, and for a probe, which passes only through actix.
fn report_server_cpu(server: &Server) {
    let micros_for = |url: String| {
        let before = server.process().cpu_time();
        let requests = wrk(server, &url, 32).requests_per_second * sized(4, 1) as f64;
        (server.process().cpu_time() - before).as_secs_f64() * 1e6 / requests
    };
    let call = micros_for(hello_url(server));
    let probe = micros_for(format!("http://{}/healthz", server.address));
    println!("the server's CPU time: {call:.0} µs for a call, and {probe:.0} µs for /healthz");
}

/// Prints what `hearth loadtest` and wrk measure on the same target, as a check on the load harness.
fn compare_generators(server: &Server, nginx_url: &str) {
    let by_harness = loadtest(server, &format!("{nginx_url} -c 8 --duration {}s", sized(4, 1)));
    let by_wrk = wrk(server, nginx_url, 8);
    println!(
        "on nginx with 8 connections, hearth loadtest saw {:.0} a second and a median of {} ms; wrk saw {:.0} and {} ms",
        by_harness["rate"].as_f64().unwrap(),
        by_harness["latency_ms"]["p50"],
        by_wrk.requests_per_second,
        by_wrk.median_micros / 1000.0
    );
}

/// A running nginx. Dropping it stops it.
struct Nginx {
    child: Child,
    address: SocketAddr,
}

impl Nginx {
    fn url(&self) -> String {
        format!("http://{}/", self.address)
    }

    /// Starts nginx as a reverse proxy for `upstream`, with its files in the server's temporary folder.
    fn start(server: &Server, upstream: SocketAddr) -> Self {
        let address = free_address();
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off;
             pid pid;
             worker_processes auto;
             events {{}}
             http {{
                 access_log off;
                 {temp_paths}
                 keepalive_requests 1000000;
                 upstream it {{ server {upstream}; keepalive 64; keepalive_requests 1000000; }}
                 server {{
                     listen {address};
                     location / {{ proxy_pass http://it; proxy_http_version 1.1; proxy_set_header Connection ''; }}
                 }}
             }}"
        );
        let folder = server.root.path().join("nginx");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("nginx.conf"), config).unwrap();

        let child = Command::new("nginx").args(["-e", "log", "-c", "nginx.conf", "-p"]).arg(folder).spawn().unwrap();
        // The value is made before the wait, so that a panic in the wait stops nginx.
        let nginx = Self { child, address };
        await_listener(address);
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        // SIGTERM makes the master stop its workers, which SIGKILL would leave running.
        if let Some(master) = Process::find(self.child.id() as i32) {
            master.signal(Signal::TERM);
        }
        let _ = self.child.wait();
    }
}
