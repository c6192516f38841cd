//! Warm calls under wrk, against nginx with keep-alive into `runsc --network=host`. Each side has one sandbox.

use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command};

use hearth_harness::processes::Process;
use hearth_harness::{Output, Server};
use rustix::process::Signal;
use serde_json::Value;

use crate::peer::{Peer, await_listener, free_address};
use crate::{Must, deploy_hello, judge, median, sized, started};

pub const ONE_SANDBOX: &str = "concurrency = 64\npool = { warm = 0, max = 1 }";

struct Nginx(Child, SocketAddr);

impl Nginx {
    fn before(server: &Server, upstream: SocketAddr) -> Self {
        let address = free_address();
        let folder = server.root.path().join("nginx");
        let places = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let settings = format!(
            "daemon off; pid pid; worker_processes auto; events {{}} http {{ access_log off; {places} keepalive_requests 1000000;
             upstream it {{ server {upstream}; keepalive 64; keepalive_requests 1000000; }}
             server {{ listen {address}; location / {{ proxy_pass http://it; proxy_http_version 1.1; proxy_set_header Connection ''; }} }} }}"
        );
        fs::create_dir(&folder).and_then(|()| fs::write(folder.join("nginx.conf"), settings)).unwrap();
        let nginx = Self(
            Command::new("nginx").args(["-e", "log", "-c", "nginx.conf", "-p"]).arg(folder).spawn().unwrap(),
            address,
        );
        await_listener(address);
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        Process::find(self.0.id() as i32).inspect(|master| master.signal(Signal::TERM));
        let _ = self.0.wait();
    }
}

/// Requests a second, and the median in microseconds.
pub fn wrk(server: &Server, url: &str, connections: usize) -> [f64; 2] {
    wrk_with(server, url, connections, "Accept: */*")
}

pub fn wrk_with(server: &Server, url: &str, connections: usize, header: &str) -> [f64; 2] {
    let script = server.root.path().join("figures.lua");
    let done = "function done(s, l) local e = s.errors
        print('figures', s.requests * 1e6 / s.duration, l:percentile(50), e.status + e.connect + e.read + e.write) end";
    fs::write(&script, done).unwrap();
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", &format!("-c{connections}"), &format!("-d{}s", sized(4, 1)), "--timeout=30s", "-s"]).arg(script);
    let report = Output::of(wrk.args(["-H", header, "-H", &format!("X-API-Key: {}", server.key), url])).success();
    let figures: Vec<f64> =
        report.split("figures").last().unwrap().split_whitespace().map(|it| it.parse().unwrap()).collect();
    assert_eq!(figures[2], 0.0, "requests failed: {report}");
    [figures[0], figures[1]]
}

pub fn loadtest(server: &Server, line: &str) -> Value {
    let output = server.cli(&Vec::from_iter(["loadtest", "--json"].into_iter().chain(line.split(' '))));
    serde_json::from_str::<Value>(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))["runs"][0].take()
}

pub fn run() -> bool {
    let server = started();
    deploy_hello(&server, "hello", ONE_SANDBOX);
    let (_sandbox, address) = Peer::new(&server).listening();
    let nginx = Nginx::before(&server, address);
    let urls = [format!("http://{}/fn/hello", server.address), format!("http://{}/", nginx.1)];
    let in_turn = |connections, figure: usize| {
        let rounds =
            Vec::from_iter((0..sized(5, 1)).map(|_| urls.each_ref().map(|url| wrk(&server, url, connections)[figure])));
        let [ours, theirs] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
        [("Hearth", ours), ("nginx", theirs)]
    };
    let verdicts = [
        judge("32 connections", "a second", in_turn(32, 0), Must::AtLeast(0.8)),
        judge("1 connection, median", "µs", in_turn(1, 1), Must::AtMost(2.0)),
    ];

    let own = loadtest(&server, &format!("{} -c 8 --duration {}s", urls[1], sized(4, 1)));
    let [rate, micros] = wrk(&server, &urls[1], 8);
    println!(
        "on nginx with 8 connections, hearth loadtest saw {:.0} a second and a median of {} ms; wrk saw {rate:.0} and {} ms",
        own["rate"].as_f64().unwrap(),
        own["latency_ms"]["p50"],
        micros / 1000.0
    );
    verdicts == [true; 2]
}
