//! What a call from a sandbox takes over from the call that the sandbox is serving: its trace, its depth, and who
//! waits.

use super::*;

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// A script for `X-Script` with which the probe queues the same script again, and answers with the response to that.
fn queue_again(more_headers: &str) -> String {
    format!(
        "self.answer(inside('POST /fn/probe', {{'Prefer': 'respond-async', 'X-Script': self.headers['X-Script'], \
         'Hearth-Invocation': self.headers['Hearth-Invocation'], **{more_headers}}}))"
    )
}

/// Follows the calls that [`queue_again`] queues, up to `limit` of them. Returns their number, and the last response.
fn follow_chain(server: &Server, script: &str, limit: usize) -> (usize, Value) {
    let mut response = server.send("GET /fn/probe", &[("X-Script", script)], b"").json();
    for length in 0..limit {
        let Some(id) = response["body"]["id"].as_str() else { return (length, response) };
        response = server.answer(id);
    }
    (limit, response)
}

#[test]
fn a_call_carries_the_trace_without_the_programs_help() {
    let (server, _) = &*SERVER.get();
    let call = |headers| {
        let expression = inside("GET /fn/tool", headers, "");
        let headers = [("traceparent", TRACEPARENT), ("Hearth-Session", "traced")];
        server.send("POST /fn/probe/eval", &headers, expression.as_bytes()).json()["body"].take()
    };
    assert_eq!(call(&[])["headers"]["traceparent"], json!([TRACEPARENT]));
    let queued = server.answer(call(&[ASYNC])["id"].as_str().unwrap());
    assert_eq!(queued["headers"]["traceparent"], json!([TRACEPARENT]));
}

#[test]
fn a_chain_of_queued_calls_ends_after_16() {
    let (server, _) = &*SERVER.get();
    let (length, response) = follow_chain(server, &queue_again("{}"), 20);
    assert_eq!(length, 16);
    assert_refused(&response, 409, "16 calls in a row");
}

#[test]
fn a_delay_of_a_second_begins_a_new_chain() {
    let (server, _) = &*SERVER.get();
    // The delayed call only answers with its headers.
    let delay_the_17th = "({'Hearth-Delay': '1s', 'X-Script': 'self.answer(dict(self.headers))'} \
                          if self.headers['Hearth-Depth'] == '16' else {})";
    let (length, headers) = follow_chain(server, &queue_again(delay_the_17th), 20);
    assert_eq!(length, 17);
    assert_eq!(headers.as_object().unwrap().keys().find(|name| name.eq_ignore_ascii_case("hearth-depth")), None);
}

#[test]
fn a_chain_of_waiting_calls_ends_after_16() {
    let (server, _) = &*SERVER.get();
    let probe = NamedProbe::deployed(server, "deep", "pool.warm = 0\nconcurrency = 20\npermissions.invoke = ['self']");
    let script =
        "self.answer(inside('GET /fn/deep', {name: self.headers[name] for name in ['X-Script', 'Hearth-Invocation']}))";

    let response = probe.script("GET", &[], script).reply().json();

    assert_refused(response.pointer(&"/body".repeat(16)).unwrap(), 409, "16 calls in a row");
}

#[test]
fn a_session_cannot_wait_for_itself() {
    let (server, _) = &*SERVER.get();
    let call_back = inside("GET /fn/probe", &[("Hearth-Session", "waiter")], "");
    assert_refused(&server.in_session("waiter", &call_back), 409, "its own sandbox");

    let through_tool = server.in_session("waiter", &inside("POST /fn/tool/eval", &[], &call_back));
    assert_refused(&through_tool["body"], 409, "its own sandbox");
}

#[test]
fn a_pool_cannot_wait_for_itself() {
    let (server, _) = &*SERVER.get();
    let probe = NamedProbe::deployed(server, "narrow", "pool = { warm = 0, max = 2 }\npermissions.invoke = ['self']");
    let twice = inside("POST /fn/narrow/eval", &[], &inside("GET /fn/narrow", &[], ""));
    assert_refused(&probe.eval(&twice)["body"], 409, "raise `pool.max`");
}

#[test]
fn two_pools_cannot_wait_for_each_other() {
    let (server, _) = &*SERVER.get();
    let settings = "pool = { warm = 0, max = 1 }\npermissions.invoke = ['ping', 'pong']";
    // Each request holds its function's only sandbox, and then waits for a byte before it calls the other function.
    let mut wires = [("ping", "pong"), ("pong", "ping")].map(|(name, other)| {
        let script = format!("read(1); self.answer(inside('GET /fn/{other}')['status'])");
        let wire = NamedProbe::deployed(server, name, settings).script("POST", &[("Content-Length", "1")], &script);
        eventually(|| server.pool(name), |pool| pool["busy"] == 1);
        wire
    });

    for wire in &mut wires {
        wire.write(b"x");
    }

    let mut statuses = wires.map(|mut wire| wire.reply().json().as_u64().unwrap());
    statuses.sort();
    assert_eq!(statuses, [200, 409]);
}

#[test]
fn a_call_cannot_wait_for_the_quota_that_its_caller_holds() {
    let (server, _) = &*SERVER.get();
    let org = Org::create(server, "single");
    org.deploy("pool.warm = 0\npermissions = { invoke = ['self'], sessions = true }").success();
    org.set("--sandboxes 1");
    for headers in [&[][..], &[("Hearth-Session", "new")]] {
        assert_refused(&org.eval(&inside("GET /fn/probe", headers, "")), 409, "whole quota");
    }
}
