//! The dashboard, and how text from untrusted sources is shown there and in a terminal.

use std::process::{Command, Stdio};

use hearth_harness::Shared;
use serde_json::json;

use crate::queue::answering;
use crate::*;

/// Text that would run a script, or turn bold, if a page took it for HTML.
const HOSTILE_HTML: &str = "<img src=x onerror=alert(1)><b>ann</b>";
/// Text that would set a terminal's title.
const HOSTILE_ESCAPE: &str = "\u{1b}]0;owned\u{7}";

/// A server with the probe, and a sandbox with a hostile label.
static SERVER: Shared<(Server, Sandbox)> = Shared::new(|| {
    let mut server = with_probe("pool.warm = 0\nretry.attempts = 1");
    let sandbox = server.allow_warning("has failed for good").create(json!({"labels": {"a": HOSTILE_ESCAPE}}));
    (server, sandbox)
});

fn get_from_admin_address(server: &Server, target: &str, key: &str) -> Reply {
    Wire::connect(&server.admin_address).exchange(&format!("GET {target}"), &[("X-API-Key", key)], b"")
}

#[track_caller]
fn assert_shown_harmlessly(output: &Output) {
    assert_contains(&output.stdout, "owned");
    assert!(!output.stdout.contains(['\u{1b}', '\u{7}']), "{output:?}");
}

/// `dashboard.mjs` drives Chromium through every page. It leaves screenshots in `target/tmp`.
#[test]
fn every_page_works_in_a_browser_with_hostile_text_on_it() {
    let mut server = with_probe("egress.allow = []\nretry.attempts = 1\nsession.pause_after = 'never'");
    server.allow_warning("has failed for good");

    // Each page gets something to show: a session, a log line, a denied request, a failed invocation, and traffic.
    server.in_session(HOSTILE_HTML, &format!("print({HOSTILE_HTML:?}, flush=True)"));
    server.shell("curl -s https://nowhere.test");
    let fails_only_once = answering("[0, 500, 200][attempt]");
    server.await_invocation(&server.enqueue(HOSTILE_HTML, &[("X-Script", &fails_only_once)]), "failed");
    let mut load = server.command(&["loadtest", "--function", "probe", "--rate", "5", "--duration", "3m"]);
    let mut load = load.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

    let url = format!("http://{}/", server.admin_address);
    let mut browser = Command::new("node");
    browser.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/e2e/dashboard.mjs"));
    let outcome = Output::of(browser.args([&url, &server.key, HOSTILE_HTML, env!("CARGO_TARGET_TMPDIR")]));

    load.kill().unwrap();
    load.wait().unwrap();
    outcome.success();
}

#[test]
fn the_dashboards_data_needs_a_key() {
    let (server, _) = &*SERVER.get();
    get_from_admin_address(server, "/v1/stats", "").expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn the_dashboards_origin_serves_nothing_that_a_sandbox_wrote() {
    let (server, sandbox) = &*SERVER.get();
    let file = format!("/v1/sandboxes/{}/files/etc/passwd", sandbox.0);

    assert_eq!(get_from_admin_address(server, "/fn/probe", &server.key).status, 404);
    assert_eq!(get_from_admin_address(server, &file, &server.key).status, 404);
}

#[test]
fn a_label_cannot_control_the_terminal() {
    let (server, sandbox) = &*SERVER.get();
    assert_shown_harmlessly(&server.cli(&["sandbox", "list"]));
    assert_shown_harmlessly(&server.cli(&["sandbox", "show", &sandbox.0]));
}

#[test]
fn an_invocations_body_cannot_control_the_terminal() {
    let (server, _) = &*SERVER.get();
    let invocation = server.enqueue(HOSTILE_ESCAPE, &[("X-Script", &answering("400"))]);
    server.await_invocation(&invocation, "failed");

    assert_shown_harmlessly(&server.cli(&["invocation", "show", &invocation]));
}
