//! The dashboard, in Chromium, and the same texts in a terminal.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::queue::answering;
use crate::*;

const HOSTILE: &str = "<img src=x onerror=alert(1)><b>ann</b>";

/// It leaves screenshots in `target/tmp`.
#[test]
fn a_person_can_watch_and_act_and_text_stays_text() {
    let mut server = with_probe("egress.allow = []\nretry.attempts = 1\nsession.pause_after = 'never'");
    server.allow_warning("has failed for good").in_session(HOSTILE, &format!("print({HOSTILE:?}, flush=True)"));
    server.shell("curl -s https://nowhere.test");
    let failing = server.enqueue(HOSTILE, &[("X-Script", &answering("[0, 500, 200][attempt]"))]);
    server.await_invocation(&failing, "failed");

    let admin = |line: &str, key: &str| Wire::connect(&server.admin_address).exchange(line, &[("X-API-Key", key)], b"");
    admin("GET /v1/stats", "").expect_error(401, "unauthorized", "needs a key");
    // Nothing that a sandbox wrote is served on this origin.
    for target in [
        "/fn/probe".into(),
        format!(
            "/v1/sandboxes/{}/files/etc/passwd",
            server.get("/v1/sandboxes").json()["items"][0]["id"].as_str().unwrap()
        ),
    ] {
        assert_eq!(admin(&format!("GET {target}"), &server.key).status, 404);
    }

    let mut load = server.command(&["loadtest", "--function", "probe", "--rate", "5", "--duration", "3m"]);
    let mut load = load.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut person = Command::new("node");
    person.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/e2e/dashboard.mjs"));
    let outcome = Output::of(person.args([
        &format!("http://{}/", server.admin_address),
        &server.key,
        HOSTILE,
        env!("CARGO_TARGET_TMPDIR"),
    ]));
    load.kill().and_then(|()| load.wait()).unwrap();
    outcome.success();

    let escape = "\u{1b}]0;owned\u{7}";
    let sandbox = server.create(json!({"labels": {"a": escape}}));
    let failed = server.enqueue(escape, &[("X-Script", &answering("400"))]);
    server.await_invocation(&failed, "failed");
    for words in [&["sandbox", "list"][..], &["sandbox", "show", &sandbox.0], &["invocation", "show", &failed]] {
        let shown = server.cli(words).stdout;
        assert!(shown.contains("owned") && !shown.contains(['\u{1b}', '\u{7}']), "{shown:?}");
    }
}
