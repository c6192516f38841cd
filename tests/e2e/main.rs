//! End-to-end tests, through the real program and real sandboxes. There is a module for each feature.
//!
//! A test gets a [`Server`] from [`unstarted`], [`started`] or [`with_probe`]. Dropping the server checks that nothing
//! was left behind. A server costs seconds, so tests that cannot disturb each other use a
//! [`Shared`](hearth_harness::Shared) one. `quick.rs` has short examples.
//!
//! The modules import these helpers with `use crate::*`:
//!
//! - [`Probe`] deploys and calls a function that evaluates any Python. [`NamedProbe`] gives it another name.
//! - [`Sessions`] calls the probe's sessions, and [`Queue`] queues calls to it.
//! - [`App`] deploys a program of the test's own.
//!
//! `outside.rs` has the helpers for egress, and `tests/harness` has the server and the HTTP client.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

#[macro_use]
mod macros;

mod acme;
mod agents;
mod app;
mod audit;
mod background;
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
mod direct;
mod dockerfiles;
mod durable;
mod e2b;
mod edges;
mod egress;
mod encryption;
mod faults;
mod files;
mod forwarding;
mod front_door;
mod greedy;
mod history;
mod images;
mod isolation;
mod kept;
mod killed;
mod lambda;
mod lifecycle;
mod limits;
mod loadtest;
mod machine_size;
mod microvms;
mod minting;
mod observability;
mod openapi;
mod outside;
mod pgbouncer;
mod pools;
mod prefork_servers;
mod probe;
mod projects;
mod proxy;
mod queue;
mod quick;
mod quotas;
mod randomness;
mod readiness;
mod ready_connections;
mod recipes;
mod runtime;
mod saturation;
mod secrets;
mod serial_servers;
mod session_upgrades;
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
mod workflows;

use hearth_harness::{Output, Reply, Sandbox, Server, Wire};
use serde_json::Value;

use crate::app::App;
use crate::kept::{SAVING, Sessions, await_arrival, stream};
use crate::probe::{NamedProbe, PROBE, Probe, STREAM, UNUSED};
use crate::queue::Queue;

/// The setting that the tests of forwarding give every function. [`direct`] runs them again with the other kind.
const CONNECTION: &str = "connection = 'relay'";

/// Returns the folder in which `tests/run` has installed other projects' libraries.
fn test_tools() -> String {
    std::env::var("TEST_TOOLS").expect("this test needs libraries that tests/run installs: run it through that")
}

/// Makes a server that a test can configure before it starts.
fn unstarted() -> Server {
    Server::new(env!("CARGO_BIN_EXE_hearth"))
}

/// Starts a server with the default settings.
fn started() -> Server {
    let mut server = unstarted();
    server.start();
    server
}

/// Starts a server, and deploys the probe to it with `settings` as its `hearth.toml`.
fn with_probe(settings: &str) -> Server {
    let server = started();
    server.deploy(settings).success();
    server
}

/// Asserts that `text` contains `words`, and shows the text if it does not.
#[track_caller]
fn assert_contains(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in {text:?}");
}
