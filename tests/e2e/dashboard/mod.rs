//! The dashboard, and how text from untrusted sources is shown there and in a terminal.

use std::process::Command;

use hearth_harness::{Shared, eventually};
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

/// Runs the tests in one of this folder's scripts, which drive Chromium. They leave screenshots in `target/tmp`.
#[track_caller]
pub fn run_in_browser(script: &str, server: &Server, mut facts: Value) {
    facts["url"] = format!("http://{}/", server.admin_address).into();
    facts["frontDoor"] = format!("http://{}/", server.address).into();
    facts["key"] = server.key.clone().into();
    facts["screenshots"] = env!("CARGO_TARGET_TMPDIR").into();
    let path = format!("{}/../tests/e2e/dashboard/{script}", env!("CARGO_MANIFEST_DIR"));
    Output::of(Command::new("node").arg(path).env("FACTS", facts.to_string())).success();
}

/// Adds suspended sessions to a stopped server, named `user-0001` and so on. Each is a copy of the session `seed`.
fn add_sessions(server: &Server, count: u32) {
    server.sql(&format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
         INSERT INTO sandboxes (id, session, created_at, active_at, org, owner, epoch, state, start, snapshot, wakes_from,
                                function_name, version, release_id, toolkit, settings, news)
         SELECT printf('sb-%016x', n * 7919 % 10007), printf('user-%04d', n), created_at - 1000 * n, active_at - 1000 * n,
                org, owner, epoch, state, start, snapshot, wakes_from, function_name, version, release_id, toolkit,
                settings, news
         FROM numbers, sandboxes WHERE session = 'seed'"
    ));
}

/// Adds 20 minutes to the probe's history, which end half an hour ago and have an outage of two minutes.
fn add_history(server: &Server) {
    let sample = json!({"starts": {"warm": 50}, "server_errors": 10, "latencies": {"3100": 49, "320000": 1}});
    server.sql(&format!(
        "WITH RECURSIVE steps (n) AS (SELECT 180 UNION ALL SELECT n + 1 FROM steps WHERE n < 299)
         INSERT INTO history SELECT column1, column2, 10000, (strftime('%s') / 10 - n) * 10000, column3
         FROM steps, (VALUES ('', '', ''), ('default', 'probe', '{sample}')) WHERE n NOT BETWEEN 230 AND 241"
    ));
}

#[test]
fn the_pages_work_in_a_browser() {
    let mut server = with_probe("egress.allow = []\nretry.attempts = 1\nsession.pause_after = 'never'");
    server.allow_warnings(&["has failed for good", "callback"]);
    server.in_session("seed", "1");
    add_sessions(server.stop(), 5000);
    add_history(&server);
    server.start();

    server.in_session(HOSTILE_HTML, &format!("print({HOSTILE_HTML:?}, flush=True)"));
    server.in_session(HOSTILE_HTML, "sh('curl -s https://nowhere.test')");
    NamedProbe::deployed(&server, "twice", "pool.warm = 0").deploy("pool.warm = 0\nenv.NEW = '1'").success();
    let other_key = server.cli(&["org", "create", "acme"]).success();

    let facts = json!({"hostile": HOSTILE_HTML, "otherKey": other_key.trim(), "alwaysFails": answering("500")});
    run_in_browser("pages.mjs", &server, facts);
}

#[test]
fn the_link_that_up_prints_signs_in_once() {
    let mut server = unstarted();
    server.folder("../app", &[("main.py", PROBE)]);
    server.start_with(&["up", "app"]);
    let find_link = || server.log().split_whitespace().find(|word| word.contains("/#/sign-in/")).map(String::from);

    run_in_browser("sign_in.mjs", &server, json!({"link": eventually(find_link, Option::is_some)}));
}

#[test]
fn the_dashboards_data_needs_a_key() {
    let (server, _) = &*SERVER.get();
    get_from_admin_address(server, "/v1/history", "").expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn no_function_answers_on_the_dashboards_origin() {
    let (server, _) = &*SERVER.get();
    assert_eq!(get_from_admin_address(server, "/fn/probe", &server.key).status, 404);
}

#[test]
fn a_sandboxs_file_is_never_a_page_of_the_dashboards_origin() {
    let (server, sandbox) = &*SERVER.get();
    server.run(sandbox, "echo '<script>alert(1)</script>' >/tmp/page.html");
    let file = format!("/v1/sandboxes/{}/files/tmp/page.html", sandbox.0);

    assert_eq!(get_from_admin_address(server, &file, "").status, 401);
    assert_eq!(get_from_admin_address(server, &file, &server.key).header("content-type"), "application/octet-stream");
}

/// Posts the form that calls the probe.
fn call_from_form(server: &Server, path: &str, headers: Value) -> Reply {
    let form = json!({"method": "GET", "path": path, "headers": headers, "body": ""}).to_string();
    Wire::connect(&server.admin_address).exchange("POST /call/probe", &[("X-API-Key", &server.key)], form.as_bytes())
}

#[test]
fn the_form_can_call_nothing_but_its_function() {
    let (server, _) = &*SERVER.get();
    call_from_form(server, "/../../v1/keys", json!([])).expect_error(400, "invalid", "leads out of the function");
    call_from_form(server, "/", json!([["Host", "other.localhost"]])).expect_error(400, "invalid", "leave it out");
}

#[test]
fn the_form_gets_only_the_start_of_a_long_response() {
    let (server, _) = &*SERVER.get();
    let answer = call_from_form(server, "/", json!([["X-Script", "self.answer('x' * 100_000)"]])).expect(200).json();
    assert_eq!(answer["body"].as_str().unwrap().len(), 64 << 10);
    assert_eq!(answer["truncated"], true);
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
