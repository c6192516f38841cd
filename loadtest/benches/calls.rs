//! Measures warm calls under wrk. The peer is nginx, with keep-alive connections into `runsc --network=host`. Each side
//! has one sandbox.

use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command};

use hearth_harness::Server;
use hearth_harness::processes::Process;
use rustix::process::Signal;

use crate::load::{loadtest, wrk};
use crate::measure::{Figure, Target, check_ratio, medians_in_turns, sized};
use crate::runsc::Runsc;
use crate::setup::{ONE_SANDBOX, await_listener, deploy_hello, free_address, hello_url, started_server};

pub fn run() -> bool {
    let server = started_server();
    deploy_hello(&server, "hello", ONE_SANDBOX);
    let (_container, address) = Runsc::on_template(&server, "node").boot_listening();
    let nginx = Nginx::start(&server, address);
    let hearth_url = hello_url(&server);
    let nginx_url = format!("http://{}/", nginx.address);
    let rounds = sized(5, 1);

    let (ours, theirs) =
        medians_in_turns(rounds, &hearth_url, &nginx_url, |url| wrk(&server, url, 32).requests_per_second);
    let rate_is_met = check_ratio(
        "32 connections",
        "a second",
        Figure("Hearth", ours),
        Figure("nginx", theirs),
        Target::AtLeast(0.8),
    );

    let (ours, theirs) = medians_in_turns(rounds, &hearth_url, &nginx_url, |url| wrk(&server, url, 1).median_micros);
    let latency_is_met =
        check_ratio("1 connection, median", "µs", Figure("Hearth", ours), Figure("nginx", theirs), Target::AtMost(2.0));

    compare_generators(&server, &nginx_url);
    rate_is_met && latency_is_met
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
