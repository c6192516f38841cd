//! End-to-end tests, through the real program and real sandboxes. Each has a server of its own, and dropping that
//! server checks that nothing was left behind.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

#[macro_use]
mod kept;

mod app;
mod backups;
mod blocking_calls;
mod callers;
mod cli;
mod clients;
mod cluster;
mod commands;
mod contract;
mod copies;
mod credentials;
mod dashboard;
mod deploys;
mod e2b;
mod edges;
mod egress;
mod faults;
mod files;
mod forwarding;
mod front_door;
mod images;
mod isolation;
mod killed;
mod lambda;
mod lifecycle;
mod limits;
mod loadtest;
mod machine_size;
mod microvms;
mod observability;
mod openapi;
mod outside;
mod pools;
mod prefork_servers;
mod projects;
mod proxy;
mod queue;
mod quotas;
mod randomness;
mod readiness;
mod recipes;
mod runtime;
mod secrets;
mod sessions;
mod snapshot_point;
mod snapshots;
mod spares;
mod stdio;
mod tenants;
mod tls;
mod tutorial;
mod upgrades;
mod webhooks;
mod websockets;

use hearth_harness::{Output, Reply, Sandbox, Server, Wire};
use serde_json::Value;

use crate::app::App;
use crate::kept::{SAVING, Sessions, await_arrival, stream};
use crate::queue::Queue;

const PROBE: &str = include_str!("probe.py");
const UNUSED: &str = "isolation = 'request'\n";

/// The folder with other makers' libraries.
fn test_tools() -> String {
    std::env::var("TEST_TOOLS").expect("this test needs libraries that tests/run installs: run it through that")
}

fn unstarted() -> Server {
    Server::new(env!("CARGO_BIN_EXE_hearth"))
}

fn started() -> Server {
    let mut server = unstarted();
    server.start();
    server
}

/// A server on which the probe is deployed with these settings.
fn with_probe(settings: &str) -> Server {
    let server = started();
    server.deploy(settings).success();
    server
}

/// The probe, as the function `probe`.
trait Probe {
    fn deploy(&self, settings: &str) -> Output;
    fn try_eval(&self, expression: &str) -> Reply;
    /// Sends a request's head, and leaves the rest to `script`.
    fn script(&self, method: &str, headers: &[(&str, &str)], script: &str) -> Wire;

    #[track_caller]
    fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).expect(200).json()
    }

    /// What a shell line prints, on stdout or stderr.
    #[track_caller]
    fn shell(&self, line: &str) -> String {
        self.eval(&format!("sh({})", Value::from(line))).as_str().unwrap().into()
    }

    /// Holds room in a sandbox until the connection is dropped.
    fn occupy(&self) -> Wire {
        let mut wire = self.script("GET", &[], &format!("{STREAM}; time.sleep(600)"));
        wire.head().expect(200);
        wire
    }
}

/// Begins a chunked response in a script.
const STREAM: &str = r"write(b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n')";

impl Probe for Server {
    fn deploy(&self, settings: &str) -> Output {
        self.deploy_folder(&self.folder("probe", &[("main.py", PROBE), ("hearth.toml", settings)]))
    }

    fn try_eval(&self, expression: &str) -> Reply {
        self.send("POST /fn/probe/eval", &[], expression.as_bytes())
    }

    fn script(&self, method: &str, headers: &[(&str, &str)], script: &str) -> Wire {
        let mut wire = self.wire();
        wire.send_head(
            &format!("{method} /fn/probe"),
            &[headers, &[("X-API-Key", &self.key), ("X-Script", script)]].concat(),
        );
        wire
    }
}
