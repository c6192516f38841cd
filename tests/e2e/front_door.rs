//! Keys, Hearth's own headers and errors, streaming, and the metrics of failures.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hearth_harness::Shared;
use serde_json::json;

use crate::observability::await_log;
use crate::*;

/// A server with the private function `probe`, and the public function `open`.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = with_probe("");
    server.allow_warning("exited with code 7").allow_warning("did not answer").allow_warning("not valid HTTP");
    NamedProbe::deployed(&server, "open", "public = true\npool.warm = 0");
    server
});

/// Sends a `GET` that has only the given headers, and so no key unless they hold one.
fn get_with(server: &Server, target: &str, headers: &[(&str, &str)]) -> Reply {
    server.wire().exchange(&format!("GET {target}"), headers, b"")
}

#[test]
fn a_missing_or_wrong_key_is_refused() {
    let server = SERVER.get();
    let wrong_key = format!("hth_{}", "0".repeat(48));
    for target in ["/fn/probe", "/o/default/fn/probe", "/v1/functions", "/v1/functions/probe/logs", "/v1/other"] {
        get_with(&server, target, &[]).expect_error(401, "unauthorized", "needs a key");
        get_with(&server, target, &[("X-API-Key", &wrong_key)]).expect_error(401, "unauthorized", "not valid");
    }
}

#[test]
fn a_function_is_not_found_under_another_orgs_path() {
    let server = SERVER.get();
    let bearer = format!("bearer {}", server.key);
    get_with(&server, "/o/other/fn/probe", &[("Authorization", &bearer)]).expect_error(404, "not_found", "other");
    get_with(&server, "/o/other/fn/open", &[]).expect_error(404, "not_found", "no function");
}

#[test]
fn only_the_header_with_hearths_key_is_kept_from_the_function() {
    let server = SERVER.get();
    let bearer = format!("bearer {}", server.key);
    let headers = [("Authorization", &*bearer), ("X-API-Key", "the-apps-own")];
    let seen = get_with(&server, "/fn/probe", &headers).expect(200).json();
    assert_eq!(seen["headers"]["authorization"], Value::Null);
    assert_eq!(seen["headers"]["x-api-key"], json!(["the-apps-own"]));
}

#[test]
fn a_public_function_gets_its_callers_own_authorization() {
    let seen = get_with(&SERVER.get(), "/o/default/fn/open", &[("Authorization", "Basic b3du")]).expect(200).json();
    assert_eq!(seen["headers"]["authorization"], json!(["Basic b3du"]));
}

#[test]
fn the_database_does_not_hold_the_key() {
    let mut server = started();
    let database = fs::read(server.stop().data.join("hearth.db")).unwrap();
    let part_of_key = &server.key.as_bytes()[4..20];
    assert!(!database.windows(part_of_key.len()).any(|bytes| bytes == part_of_key));
}

#[test]
fn only_its_owner_can_read_the_key_file_or_the_database() {
    let server = SERVER.get();
    for name in ["api-key", "hearth.db"] {
        assert_eq!(fs::metadata(server.data.join(name)).unwrap().permissions().mode() & 0o777, 0o600, "{name}");
    }
}

#[test]
fn deleting_the_key_file_replaces_the_operators_key() {
    let mut server = started();
    let old_key = server.key.clone();
    fs::remove_file(server.stop().data.join("api-key")).unwrap();

    server.start().get("/v1/functions").expect(200);
    get_with(&server, "/v1/functions", &[("X-API-Key", &old_key)]).expect_error(401, "unauthorized", "not valid");
}

#[test]
fn a_caller_cannot_forge_hearths_headers() {
    let forged = [
        ("Hearth-Invocation", "forged"),
        ("Hearth_Trigger", "forged"),
        ("Hearth-Attempt", "9"),
        ("Connection", "hearth-trigger"),
    ];
    let reply = SERVER.get().send("GET /fn/probe", &forged, b"").expect(200);
    let seen = &reply.json()["headers"];
    assert!(!seen.to_string().contains("forged"), "{seen}");
    assert_eq!(seen["hearth-invocation"], json!([reply.header("hearth-invocation")]));
    assert_eq!(seen["hearth-trigger"], json!(["http"]));
    assert_eq!(seen["hearth-attempt"], json!(["1"]));
}

#[test]
fn a_function_cannot_forge_hearths_headers() {
    let script = r"write(b'HTTP/1.1 204 No\r\nHearth-Error: timeout\r\nHearth-Version: 7\r\n\r\n')";
    assert_eq!(SERVER.get().script("GET", &[], script).reply().expect(204).all("hearth-version"), ["1"]);
}

#[test]
fn a_response_says_how_long_the_function_took() {
    assert_contains(SERVER.get().get("/fn/probe").expect(200).header("server-timing"), "function;dur=");
}

#[test]
fn even_an_unknown_route_gets_an_invocation_id() {
    assert!(SERVER.get().get("/elsewhere").header("hearth-invocation").starts_with("inv-"));
}

#[test]
fn bodies_stream_both_ways_at_once() {
    let server = SERVER.get();
    // The chunks come back as they are, so each must be delivered before the next is sent.
    let echo = format!("{STREAM}; [write(line) for line in iter(self.rfile.readline, b'')]");
    let mut wire = server.script("POST", &[("Transfer-Encoding", "chunked")], &echo);
    wire.head().expect(200);
    for word in ["one", "two"] {
        assert_eq!(wire.write(format!("3\r\n{word}\r\n").as_bytes()).chunk().unwrap(), word.as_bytes());
    }
    assert_eq!(wire.write(b"0\r\n\r\n").chunk().unwrap(), b"");
}

#[test]
fn a_program_that_exits_gives_a_502_that_the_servers_log_explains() {
    let server = SERVER.get();
    let reply = server.try_eval("os._exit(7)");
    reply.expect_error(502, "function_failed", "exited with code 7");
    let invocation = reply.header("hearth-invocation");
    assert!(server.log().lines().any(|line| line.contains(invocation) && line.contains("code 7")));
}

#[test]
fn a_functions_log_keeps_the_last_words_of_a_program_that_exits() {
    let server = SERVER.get();
    server.try_eval("print('last words') or os._exit(7)");
    await_log(&server, "probe", "stdout last words");
    await_log(&server, "probe", "hearth the program exited");
}

#[test]
fn a_response_that_is_not_http_gives_a_502() {
    let reply = SERVER.get().script("GET", &[], r"write(b'nonsense\r\n\r\n')").reply();
    reply.expect_error(502, "function_failed", "not valid HTTP");
}

#[test]
fn the_public_address_does_not_serve_metrics() {
    SERVER.get().get("/metrics").expect_error(404, "not_found", "no such route");
}

/// What was seen as the function `sleeper` timed out once, answered once, and was removed.
struct Timeout {
    reply: Reply,
    next_reply: Reply,
    metrics: String,
    metrics_after_removal: String,
}

static TIMEOUT: Shared<Timeout> = Shared::new(|| {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "sleeper", "timeout = '3s'");
    let reply = probe.try_eval("time.sleep(600)");
    let next_reply = probe.call();
    let metrics = server.metrics_text();
    server.cli(&["function", "rm", "sleeper"]).success();
    Timeout { reply, next_reply, metrics, metrics_after_removal: server.metrics_text() }
});

#[test]
fn a_timeout_fails_only_its_own_request() {
    let timeout = TIMEOUT.get();
    timeout.reply.expect_error(504, "timeout", "within 3s; raise `timeout`");
    timeout.next_reply.clone().expect(200);
}

#[test]
fn the_metrics_count_each_outcome_of_a_function() {
    let metrics = &TIMEOUT.get().metrics;
    let series: String = metrics.split_inclusive('\n').filter(|line| line.contains("sleeper")).collect();
    assert_contains(&series, r#"hearth_errors_total{code="timeout",function="sleeper",org="default"} 1"#);
    assert_contains(&series, r#"status="2xx"} 1"#);
    assert_contains(&series, "hearth_pool_sandboxes{");
}

#[test]
fn the_metrics_forget_a_removed_function() {
    let metrics = &TIMEOUT.get().metrics_after_removal;
    assert!(!metrics.contains("sleeper"), "{metrics}");
}
