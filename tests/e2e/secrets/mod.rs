//! Where secrets are kept, and where they are not.

mod aws;
mod in_variables;

use std::fs;
use std::path::Path;
use std::process::Command;

use hearth_harness::{Internet, Shared};
use serde_json::json;

use crate::outside::*;
use crate::quotas::Org;
use crate::*;

/// Returns whether a file, or any file in a folder, contains `text`. Unpacked templates are skipped, for speed.
fn is_found(text: &str, path: &Path) -> bool {
    let mut grep = Command::new("grep");
    Output::of(grep.args(["-rqaF", "-D", "skip", "--exclude-dir=layers", text]).arg(path)).code == 0
}

/// A server at debug level, whose suspended session has asked an upstream to send the secret back in three ways.
static REFLECTED: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    let internet = Internet::new(&server, &["api"]);
    internet.connect(server.set_variable("HEARTH_LOG", "debug"));
    set_secret(&server, "key", SECRET);
    server.deploy("[[credential]]\nhost = 'api.mock.test'\nsecret = 'key'\nenv = 'KEY'").success();

    // The session keeps each answer in its memory and in a file.
    for way in ["body", "header", "gzip"] {
        server.in_session(
            "a",
            &format!("calls.append(sh('curl -si https://api.mock.test/reflect/{way} | tee -a ~/kept'))"),
        );
    }
    assert_eq!(internet["api"].saw(SECRET).len(), 3);
    server.in_session("a", "calls.append('planted-' + 'marker')");
    server.act(&server.session("a"), "suspend");
    server
});

#[test]
fn no_file_of_the_server_has_a_secret() {
    let server = REFLECTED.get();
    // These two show that the search does see into the session's snapshot.
    assert!(is_found("planted-marker", &server.data.join("cache")));
    assert!(is_found("hearth-placeholder-", &server.data.join("cache")));
    assert!(!is_found(SECRET, server.root.path()));
}

#[test]
fn no_route_shows_a_secret() {
    let server = REFLECTED.get();
    for route in ["secrets", "secrets/key", "functions/probe", "functions/probe/egress"] {
        assert!(!server.get(&format!("/v1/{route}")).expect(200).text().contains(SECRET), "{route}");
    }
    assert!(!server.metrics_text().contains(SECRET));
}

#[test]
fn the_error_for_a_malformed_secret_does_not_quote_it() {
    let server = REFLECTED.get();
    for malformed in [json!(SECRET), json!({"value": [SECRET]}), json!({SECRET: ""})] {
        let reply = server.api("PUT /secrets/key", malformed);
        assert!(!reply.text().contains(SECRET), "{reply:?}");
    }
}

static CONNECTED: Shared<(Server, Internet)> = Shared::new(|| connected(&["api"]));

fn call_upstream(server: &Server, sandbox: &Sandbox) -> String {
    curl(server, sandbox, "https://api.mock.test")
}

/// Runs `hearth secret set` with these bytes on stdin.
fn set_from_stdin(server: &Server, name: &str, bytes: &[u8]) -> Output {
    let file = server.root.path().join(name);
    fs::write(&file, bytes).unwrap();
    Output::of(server.command(&["secret", "set", name, "--host", "*.mock.test"]).stdin(fs::File::open(file).unwrap()))
}

fn bearer_with(secret: &str) -> Value {
    let mut rule = bearer("api");
    rule["secret"] = secret.into();
    rule
}

#[test]
fn a_secret_from_stdin_is_the_same_however_the_shell_encodes_it() {
    let (server, internet) = &*CONNECTED.get();
    set_secret(server, "piped", "not yet");
    let sandbox = server.create_temporary(json!({"credentials": [bearer_with("piped")]}));
    let plain = &b"one\n"[..];
    let marked_utf_8 = b"\xef\xbb\xbfone\r\n";
    let utf_16 = b"\xff\xfeo\0n\0e\0\r\0\n\0";
    for bytes in [plain, marked_utf_8, utf_16] {
        set_from_stdin(server, "piped", bytes).success();
        // No other test's request reaches this upstream.
        assert_eq!(call_upstream(server, &sandbox), "from upstream");
        assert_eq!(internet["api"].last().headers["authorization"], "Bearer one");
    }
}

#[test]
fn an_empty_stdin_is_refused() {
    set_from_stdin(&CONNECTED.get().0, "empty", b"").failure(1, "stdin has no value");
}

#[test]
fn another_org_cannot_delete_a_secret() {
    let (server, _) = &*CONNECTED.get();
    Org::create(server, "deletes").api("DELETE /secrets/key", json!({})).expect_error(404, "not_found", "no secret");
}

#[test]
fn another_org_cannot_use_a_secret() {
    let (server, _) = &*CONNECTED.get();
    let other = Org::create(server, "uses");
    let sandbox = other.create_temporary(json!({"credentials": [bearer("api")]}));
    assert_contains(&call_upstream(&other, &sandbox), "there is no secret");
}

#[test]
fn a_removed_secret_stops_working_at_once() {
    let (server, _internet) = connected(&["api"]);
    let sandbox = server.create_temporary(json!({"credentials": [bearer("api")]}));
    assert_eq!(call_upstream(&server, &sandbox), "from upstream");
    server.cli(&["secret", "rm", "key"]).success();
    assert_contains(&call_upstream(&server, &sandbox), "there is no secret");
}
