//! Who a sandbox is at `hearth.internal`, and what it may do there.

use super::*;
use crate::outside::DIRECT;

#[test]
fn the_called_function_learns_who_calls_whatever_the_caller_claims() {
    let (server, _) = &*SERVER.get();
    let operator = r#"{"org": "default", "function": "forged", "session": null, "permissions": {}, "chain": {}}"#;
    let forged =
        [("Hearth-Caller", "forged"), ("Hearth-Calling-Sandbox", operator), ("Connection", "hearth-calling-sandbox")];

    let seen = server.in_session("ann", &inside("PUT /fn/tool/a%2Fb?c", &forged, "body"))["body"].take();

    assert_eq!(seen["target"], "/a%2Fb?c");
    assert_eq!(seen["body"], "body");
    assert_eq!(seen["headers"]["hearth-caller"], json!(["probe"]));
    assert_eq!(seen["headers"]["hearth-caller-session"], json!(["ann"]));
}

#[test]
fn a_caller_outside_cannot_pose_as_a_sandbox() {
    let (server, _) = &*SERVER.get();
    let claim = r#"{"org": "default", "function": "probe", "session": null, "permissions": {"invoke": ["tool"]},
        "chain": {"depth": 1, "waiting": []}}"#
        .replace('\n', "");
    let headers = [("Host", "hearth.internal"), ("Hearth-Calling-Sandbox", &claim)];
    server.wire().exchange("GET /fn/tool", &headers, b"").expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn every_way_of_connecting_reaches_the_front_door() {
    let (server, _) = &*SERVER.get();
    for flags in ["", DIRECT, "--proxytunnel"] {
        assert_eq!(
            server.shell(&format!("curl -sS {flags} -d 6*7 http://hearth.internal/fn/tool/eval")),
            "42",
            "{flags}"
        );
    }
}

#[test]
fn another_form_of_the_url_is_refused_with_the_right_one() {
    let (server, _) = &*SERVER.get();
    for url in ["https://hearth.internal/fn/tool", "http://tool.hearth.internal/"] {
        assert_contains(&server.shell(&format!("curl -sS {DIRECT} {url}")), "http://hearth.internal/fn/NAME");
    }
}

#[test]
fn a_response_streams() {
    let (server, _) = &*SERVER.get();
    // The response never ends, so its first piece can arrive only as part of a stream.
    let script = json!(format!(r"{STREAM}; write(b'5\r\nfirst\r\n'); time.sleep(600)"));
    let read_first = format!(
        "__import__('urllib.request').request.urlopen(__import__('urllib.request').request.Request(\
         'http://hearth.internal/fn/tool', headers={{'X-Script': {script}}})).read(5).decode()"
    );
    assert_eq!(server.eval(&read_first), "first");
}

#[test]
fn a_websocket_carries_bytes_both_ways() {
    let (server, _) = &*SERVER.get();
    let script =
        r"write(b'HTTP/1.1 101 Up\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n'); write(read(4).upper())";
    let head = format!(
        "GET /fn/tool HTTP/1.1\r\nHost: hearth.internal\r\nConnection: upgrade\r\nUpgrade: websocket\r\nX-Script: {script}\r\n\r\n"
    );
    let client = format!(
        "(lambda pipe: [pipe.write({}.encode()), list(iter(pipe.readline, b'\\r\\n')), pipe.write(b'ping'), pipe.read(4).decode()][-1])\
         (__import__('socket').create_connection(('hearth.internal', 80)).makefile('rwb', 0))",
        json!(head)
    );
    assert_eq!(server.eval(&client), "PING");
}

#[test]
fn a_function_that_is_not_listed_is_refused_even_with_a_key() {
    let (server, _) = &*SERVER.get();
    let response = NamedProbe::new(server, "tool").eval(&inside("GET /fn/tool", &[("X-API-Key", &server.key)], ""));
    assert_refused(&response, 403, r#"add "self" to `invoke` under `[permissions]`"#);
    assert_eq!(response["headers"]["hearth-error"], "forbidden");
    crate::observability::await_log(server, "tool", r#"a call to "tool" was refused"#);
}

#[test]
fn nothing_else_of_the_server_is_served() {
    let (server, _) = &*SERVER.get();
    for line in [
        "GET /v1/secrets",
        "GET /v1/invocations",
        "POST /hooks/probe",
        "GET /o/default/fn/tool",
        "GET /sandboxes",
        "POST /mcp",
    ] {
        assert_refused(&server.eval(&inside(line, &[("X-API-Key", &server.key)], "")), 404, "serves only");
    }
}

#[test]
fn a_webhooks_path_cannot_be_called() {
    let (server, _) = &*SERVER.get();
    assert_refused(&server.eval(&inside("POST /fn/probe/events", &[], "")), 403, "a webhook has this path");
}

#[test]
fn a_sandbox_of_no_function_can_call_nothing() {
    let (server, _) = &*SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    assert_contains(&server.run(&sandbox, "curl -s http://hearth.internal/fn/tool"), "only a function has");
}

#[test]
fn a_session_may_name_only_itself() {
    let (server, _) = &*SERVER.get();
    let call = |name| server.in_session("ann", &inside("GET /fn/tool", &[("Hearth-Session", name)], ""));
    assert_eq!(call("ann")["body"]["headers"]["hearth-session"], json!(["ann"]));
    assert_refused(&call("bob"), 403, "may name only itself");
}

#[test]
fn a_pooled_sandbox_may_name_a_session_only_with_that_permission() {
    let (server, _) = &*SERVER.get();
    let call = |function| inside(&format!("GET /fn/{function}"), &[("Hearth-Session", "ann")], "");
    assert_refused(&server.eval(&call("tool")), 403, "`sessions = true`");
    assert_eq!(NamedProbe::new(server, "tool").eval(&call("probe"))["status"], 200);
}

#[test]
fn a_fork_does_not_have_its_sources_name() {
    let (server, _) = &*SERVER.get();
    server.in_session("source", "1");
    server.fork(&server.session("source"), json!({"session": "copy"}));
    let response = server.in_session("copy", &inside("GET /fn/tool", &[("Hearth-Session", "source")], ""));
    assert_refused(&response, 403, "may name only itself");
}

#[test]
fn only_the_session_that_queued_a_call_can_see_or_cancel_it() {
    let (server, _) = &*SERVER.get();
    let queued = server.in_session("ann", &inside("POST /fn/tool", &[ASYNC, ("Hearth-Delay", "1h")], ""));
    let location = queued["headers"]["location"].as_str().unwrap();
    let [show, cancel] = ["GET", "DELETE"].map(|method| inside(&format!("{method} {location}"), &[], ""));

    for request in [&show, &cancel] {
        assert_eq!(server.in_session("bob", request)["status"], 404);
        assert_eq!(server.eval(request)["status"], 404);
        assert_eq!(NamedProbe::new(server, "tool").eval(request)["status"], 404);
    }
    assert_eq!(server.in_session("ann", &show)["body"]["caller"], "probe");
    assert_eq!(server.in_session("ann", &cancel)["status"], 204);
}

#[test]
fn each_session_has_its_own_idempotency_keys() {
    let (server, _) = &*SERVER.get();
    let queue = inside("POST /fn/tool", &[ASYNC, ("Idempotency-Key", "k")], "");
    let [first, repeated, other] =
        ["ann", "ann", "bob"].map(|name| server.in_session(name, &queue)["body"]["id"].take());
    assert_eq!(first, repeated);
    assert_ne!(first, other);
}

#[test]
fn a_sandbox_cannot_get_past_its_egress_rules_with_a_callback() {
    let (server, _) = &*SERVER.get();
    let response = server.eval(&inside("POST /fn/tool", &[ASYNC, ("Hearth-Callback", &inbox_url("smuggled"))], ""));
    assert_refused(&response, 403, "cannot ask for a callback");
}

#[test]
fn a_deploy_takes_a_permission_from_old_sessions_too() {
    let (server, _) = &*SERVER.get();
    let probe = NamedProbe::deployed(server, "trusted", "pool.warm = 0\npermissions.invoke = ['tool']");
    let call = || probe.in_session("old", &inside("GET /fn/tool", &[], ""))["status"].take();
    assert_eq!(call(), 200);

    let deploy = probe.deploy("pool.warm = 0\npermissions.invoke = ['toool']");

    assert_eq!(call(), 403);
    assert_contains(&deploy.stderr, r#""toool", which is not deployed"#);
}

#[test]
fn a_call_stays_within_its_org_and_counts_against_its_rate() {
    let (server, _) = &*SERVER.get();
    let org = Org::create(server, "limited");
    org.deploy("pool.warm = 0\npermissions.invoke = ['tool', 'self']").success();
    assert_eq!(org.eval(&inside("GET /fn/tool", &[], ""))["status"], 404);

    org.set("--request-rate 2");
    let queue = inside("POST /fn/probe", &[ASYNC, ("Hearth-Delay", "1h")], "");
    let statuses = org.eval(&format!("[{queue}['status'] for _ in range(50)]"));

    assert!(statuses.as_array().unwrap().contains(&json!(429)), "{statuses}");
}
