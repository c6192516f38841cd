//! The limits in `docs/limits.md`. A count or a length is met exactly, and then passed by one.

mod api;
mod code;
mod crowds;
mod gateway;
mod heads;
mod retention;
mod settings;
mod sizes;
mod waits;

use std::process::Command;

use hearth_harness::Shared;

use crate::*;

/// An HTTP/2 client that ignores its server's limits. Its arguments are a URL, the name of a check, and a number.
const HTTP2_CLIENT: &str = include_str!("http2.py");

/// A server with the probe, which anyone may call.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = with_probe("pool.warm = 0\npublic = true");
    // The server logs a response of the probe that it cannot read.
    server.allow_warning("failed: ");
    server
});

/// Runs a check of [`HTTP2_CLIENT`] against the front door, and returns what it prints.
fn http2(server: &Server, path: &str, check: &str, number: usize) -> String {
    let url = format!("http://{}{path}", server.address);
    let mut python = Command::new("python3");
    Output::of(python.args(["-c", HTTP2_CLIENT, &url, check, &number.to_string()])).success().trim().into()
}

/// Returns a text of `length` bytes.
fn text(length: usize) -> String {
    "a".repeat(length)
}
