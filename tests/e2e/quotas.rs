//! What keeps one org from starving another, and keys that may only invoke.

use hearth_harness::eventually;
use serde_json::json;

use crate::queue::{ASYNC, accepted};
use crate::*;

/// From now on, the server's helpers use this key. Returns the one before.
pub fn act_as(server: &mut Server, key: &str) -> String {
    let url = format!("http://{}", server.address);
    server.set_variable("HEARTH_URL", url).set_variable("HEARTH_API_KEY", key.trim());
    std::mem::replace(&mut server.key, key.trim().into())
}

#[test]
fn an_org_stays_within_its_quotas_and_others_do_not_notice() {
    let mut server = with_probe("pool.warm = 1");
    let key = server.cli(&["org", "create", "acme"]).success();
    let data = server.data.display().to_string();
    let operator = act_as(&mut server, &key);
    let set = |flags: &str| {
        server
            .cli(&[&["--data-dir", &data, "org", "set", "acme"], &flags.split(' ').collect::<Vec<_>>()[..]].concat())
            .success()
    };
    let usage = || server.get("/v1/orgs/acme").expect(200).json()["usage"].take();
    let neighbour = || {
        server
            .wire()
            .exchange("POST /fn/probe/eval", &[("X-API-Key", &operator), ("Hearth-Session", "n")], b"1")
            .expect(200)
    };
    server.api("PATCH /orgs/acme", json!({"quotas": {"sandboxes": 9}})).expect_error(401, "unauthorized", "operator");

    set("--sandboxes 2 --memory 1GiB");
    server.deploy("memory = '1025MiB'").failure(1, "1025MiB can never fit");
    server.deploy("memory = '128MiB'\npool.warm = 4").success();
    eventually(usage, |usage| usage["sandboxes"] == 2 && usage["memory_bytes"] == 256 << 20);
    // Idle sessions make way for each other, and lose nothing.
    for (name, count) in [("a", 0), ("b", 0), ("c", 0), ("a", 1), ("b", 1), ("c", 1)] {
        assert_eq!(server.in_session(name, "next(counter)"), count);
        assert!(server.pool("probe")["warm"].as_u64() <= Some(1));
    }
    assert!(!server.get("/v1/sandboxes?state=suspended").json()["items"][0].is_null());
    let hold = |name| {
        let mut wire = server.script("GET", &[("Hearth-Session", name)], &format!("{STREAM}; time.sleep(600)"));
        wire.head().expect(200);
        wire
    };
    let held = ["a", "b"].map(hold);
    server.try_in_session("c", "1").expect_error(429, "overloaded", "the org's quota of 2 live sandboxes");
    neighbour();
    set("--sandboxes none --memory 383MiB");
    server.try_in_session("c", "1").expect_error(429, "overloaded", "quota of 383MiB");
    set("--memory 384MiB");
    assert_eq!(server.in_session("c", "next(counter)"), 2);
    drop(held);

    // What a deleted snapshot's child still needs goes on counting.
    let session = server.session("c");
    let before = usage()["stored_bytes"].as_u64().unwrap();
    server.run(&session, "head -c 8000000 /dev/urandom > noise");
    for _ in 0..2 {
        server.in_session("c", "1");
        server.act(&session, "suspend");
    }
    eventually(
        || server.get(&format!("/v1/snapshots?sandbox={}", session.0)).json(),
        |list| list["items"][1].is_null(),
    );
    assert!(usage()["stored_bytes"].as_u64().unwrap() > before + 7_000_000);
    set(&format!("--storage {}KiB", (before + 5_000_000) >> 10));
    let refused = [
        server.try_in_session("d", "1"),
        server.try_act(&session, "fork", json!({})),
        server.try_act(&session, "snapshots", json!({})),
    ];
    refused.iter().for_each(|reply| reply.expect_error(413, "too_large", "`storage` quota"));
    server.deploy("").failure(1, "`storage` quota");
    assert_eq!(server.in_session("c", "next(counter)"), 3);
    server.act(&session, "suspend");
    server.delete(&session);
    eventually(|| server.try_in_session("d", "1").status, |&status| status == 200);

    set("--request-rate 1");
    let refusal = eventually(|| server.try_in_session("d", "1"), |reply| reply.status != 200);
    refusal.expect_error(429, "overloaded", "1 requests a second");
    assert_eq!(server.get("/v1/orgs/acme").expect(200).json()["quotas"]["request_rate"], 1);
    (0..5).for_each(|_| _ = neighbour());
    eventually(|| server.try_in_session("d", "1").status, |&status| status == 200);
}

#[test]
fn a_key_for_named_functions_can_invoke_those_and_do_nothing_else() {
    let mut server = with_probe("pool.warm = 0\n[[webhook]]\nscheme = 'github'\nsecret = 'hook'\npath = '/events'");
    let key = server.cli(&["key", "create", "--function", "probe,later"]).success();
    let other = server.cli(&["key", "create", "--function", "later"]).success();
    assert!(server.cli(&["key", "list"]).success().contains(r#"["probe","later"]"#));
    act_as(&mut server, &key);
    assert_eq!([server.eval("1"), server.in_session("a", "2")], [1, 2]);
    let id = accepted(server.send("POST /fn/probe/eval", &[ASYNC], b"3"));
    assert_eq!(server.answer(&id), 3);
    server.send("POST /fn/probe/events", &[], b"").expect_error(401, "unauthorized", "a webhook has this path");
    for line in [
        "GET /fn/other",
        "GET /v1/functions",
        "POST /v1/keys",
        "POST /v1/sandboxes",
        "GET /v1/invocations",
        "GET /v1/stats",
    ] {
        server.send(line, &[], b"").expect_error(401, "unauthorized", "may only invoke probe, later");
    }
    server.wire().exchange("GET /sandboxes", &[("X-API-Key", &server.key.replace("hth_", "e2b_"))], b"").expect(401);
    act_as(&mut server, &other);
    server.get(&format!("/v1/invocations/{id}")).expect_error(401, "unauthorized", "may only invoke later");
}
