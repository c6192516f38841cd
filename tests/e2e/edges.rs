//! The limits in `docs/limits.md` that are counts or lengths: each is met exactly, and then passed by one.

use serde_json::json;

use crate::queue::ASYNC;
use crate::*;

/// A limit, the words of its refusal, and a request of a given size.
type Edge<'a> = (usize, &'a str, &'a dyn Fn(usize) -> Reply);

fn text(length: usize) -> String {
    "a".repeat(length)
}

#[test]
fn the_api_takes_each_limit_and_refuses_one_more() {
    let server = with_probe("pool.warm = 0");
    let sandbox = server.create(json!({}));
    let patch = |body| server.api(&format!("PATCH /sandboxes/{}", sandbox.0), body);
    let many = |count, one: &dyn Fn(usize) -> Value| Value::from_iter((0..count).map(one));
    let padded = |line: &str, json: &str, length: usize| {
        server.send(line, &[], format!("{json}{}", " ".repeat(length - json.len())).as_bytes())
    };
    let org = server.api("POST /orgs", json!({"name": "full"})).expect(201).json()["name"].take();
    (2..1000).for_each(|_| _ = server.api("POST /keys?org=full", json!({})).expect(201));
    let edges: [Edge<'_>; 20] = [
        (63, "up to 63", &|n| server.api("POST /orgs", json!({"name": text(n)}))),
        (256, "1 to 256 bytes", &|n| server.try_in_session(&text(n), "1")),
        (128, "up to 128", &|n| server.try_act(&sandbox, "snapshots", json!({"kind": "disk", "name": text(n)}))),
        (200, "up to 200 bytes", &|n| server.api("POST /keys", json!({"name": text(n)}))),
        (100, "1 to 100 names", &|n| {
            server.api("POST /keys", json!({"functions": many(n, &|at| format!("f{at}").into())}))
        }),
        (1000, "at most 1000 keys", &|_| server.api(&format!("POST /keys?org={}", org.as_str().unwrap()), json!({}))),
        (512, "1 to 512 bytes", &|n| server.api(&format!("PUT /secrets/{}", text(n)), json!({"value": "v"}))),
        (64 << 10, "64 KiB", &|n| server.api("PUT /secrets/a", json!({"value": text(n)}))),
        (64, "up to 64 entries", &|n| {
            patch(json!({"labels": Value::from_iter((0..n).map(|at| (at.to_string(), "")))}))
        }),
        (1024, "1024 bytes", &|n| patch(json!({"labels": {"a": text(n - 1)}}))),
        (1000, "1000", &|n| patch(json!({"egress": {"deny": many(n, &|at| format!("h{at}.test").into())}}))),
        (64, "64", &|n| {
            patch(json!({"credentials": many(n, &|at| json!({"host": format!("h{at}.test"), "secret": "a"}))}))
        }),
        (3650, "never", &|n| patch(json!({"delete_after": format!("{n}days")}))),
        (1000, "1 to 1000", &|n| server.get(&format!("/v1/sandboxes?limit={n}"))),
        (10_000, "at most 10000", &|n| server.get(&format!("/v1/functions/probe/logs?limit={n}"))),
        (1024, "1024 bytes", &|n| server.send("GET /fn/probe", &[ASYNC, ("Idempotency-Key", &text(n))], b"")),
        (256 << 10, "256KiB", &|n| padded("POST /v1/keys", "{}", n)),
        (32 << 20, "32MiB", &|n| {
            padded(&format!("POST /v1/sandboxes/{}/exec", sandbox.0), r#"{"command": "true"}"#, n)
        }),
        (1_000_000, "1 to 1000000", &|n| server.api("PATCH /orgs/full", json!({"quotas": {"request_rate": n}}))),
        (64 << 10, "from 64MiB", &|n| {
            server.api("POST /sandboxes", json!({"memory": format!("{}KiB", (128 << 10) - n)}))
        }),
    ];
    for (limit, words, ask) in edges {
        let (at, past) = (ask(limit), ask(limit + 1));
        assert!(at.status < 300, "{words}: {at:?}");
        assert!((400..500).contains(&past.status) && past.text().contains(words), "{words}: {past:?}");
    }
    server.try_act(&sandbox, "fork", json!({"count": 101})).expect_error(400, "invalid", "1 to 100");
    for (bytes, is_cut) in [(10 << 20, false), ((10 << 20) + 1, true)] {
        assert_eq!(server.exec(&sandbox, json!({"command": format!("yes | head -c {bytes}")}))["truncated"], is_cut);
    }
}

#[test]
fn a_functions_settings_take_each_limit_and_refuse_one_more() {
    let server = unstarted();
    let tables = |count, one: &dyn Fn(usize) -> String| (0..count).map(one).collect::<String>();
    let edges: [(usize, &dyn Fn(usize) -> String); 15] = [
        (128 << 10, &|n| format!("#{}", text(n - 1))),
        (63, &|n| format!("name = '{}'", text(n))),
        (1000, &|n| format!("concurrency = {n}")),
        (1000, &|n| format!("session.concurrency = {n}")),
        (1000, &|n| format!("pool.max = {n}")),
        (100_000, &|n| format!("pool.queue = {n}")),
        (86_400, &|n| format!("timeout = '{n}s'")),
        (256, &|n| format!("cpus = {n}")),
        (1024, &|n| format!("memory = '{n}GiB'")),
        (1024, &|n| format!("disk = '{n}GiB'")),
        (10_000, &|n| format!("retry.attempts = {n}")),
        (100, &|n| format!("build = [{}]", "'true',".repeat(n))),
        (32, &|n| tables(n, &|at| format!("[[schedule]]\ncron = '{at} * * * *'\n"))),
        (32, &|n| tables(n, &|at| format!("[[webhook]]\nname = 'w{at}'\nscheme = 'github'\nsecret = 's'\n"))),
        (4, &|n| format!("[[webhook]]\nscheme = 'github'\nsecret = [{}]", tables(n, &|at| format!("'s{at}',")))),
    ];
    for (limit, settings) in edges {
        let check = |n| {
            let folder = server.folder("edge", &[("main.py", ""), ("hearth.toml", &settings(n))]);
            server.cli(&["deploy", "--dry-run", folder.to_str().unwrap()])
        };
        check(limit).success();
        check(limit + 1).failure(1, "hearth.toml");
    }
}
