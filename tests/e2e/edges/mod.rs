//! The limits in `docs/limits.md` that are counts or lengths: each is met exactly, and then passed by one.

mod crowds;
mod sizes;
mod waits;

use serde_json::json;

use crate::outside::{bearer, connected, curl};
use crate::queue::ASYNC;
use crate::*;

/// A limit, the words of its refusal, and a request of a given size.
type Edge<'a> = (usize, &'a str, &'a dyn Fn(usize) -> Reply);

const HTTP2_CLIENT: &str = include_str!("http2.py");

/// What one of that client's checks prints at the front door.
fn http2(server: &Server, path: &str, check: &str, number: usize) -> String {
    let mut python = std::process::Command::new("python3");
    let url = format!("http://{}{path}", server.address);
    Output::of(python.args(["-c", HTTP2_CLIENT, &url, check, &number.to_string()])).success().trim().into()
}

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
        let at = ask(limit);
        let past = ask(limit + 1);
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

#[test]
fn heads_commands_and_ancestors_reach_their_limits_and_no_further() {
    let mut server = with_probe("pool.warm = 0");
    server.allow_warning("failed: ");
    // Both counts include `Host`, the key and `Content-Length`.
    let with_headers = |count: usize| {
        let names = Vec::from_iter((3..count).map(|at| format!("x-{at}")));
        server.send("POST /v1/keys", &Vec::from_iter(names.iter().map(|name| (&**name, "1"))), b"{}").status
    };
    assert_eq!([96, 97].map(with_headers), [201, 431]);
    assert_eq!([65_534, 65_535].map(|length| server.get(&format!("/healthz?{}", text(length - 9))).status), [200, 400]);
    for (target, encoded) in [("?<", "?%3C"), ("?>", "?%3E"), ("?\"", "?%22"), ("/`", "/%60")] {
        assert_eq!([encoded, target].map(|rest| server.get(&format!("/fn/probe{rest}")).status), [200, 400]);
    }
    assert_eq!([127, 129].map(|kib| http2(&server, "/healthz", "head", kib << 10)), ["200", "431"]);
    let unframed = |head: &str| {
        let mut wire = server.wire();
        let mut answer = String::new();
        wire.write(format!("POST /v1/keys HTTP/1.0\r\n{head}\r\n").as_bytes());
        std::io::BufRead::read_line(&mut wire.0, &mut answer).map(|_| answer[9..12].to_owned()).unwrap()
    };
    assert_eq!(["Content-Length: 0\r\n", ""].map(unframed), ["401", "400"]);
    let answering = |count: usize| {
        let script =
            format!(r"write(b'HTTP/1.1 200 OK\r\nContent-Length: 0\r\n' + b'x: 1\r\n' * {} + b'\r\n')", count - 1);
        server.script("GET", &[], &script).reply().status
    };
    assert_eq!([500, 501].map(answering), [200, 502]);
    let padding = |kib: usize| {
        let script = format!(r"write(b'HTTP/1.1 204 OK\r\nx: ' + b'1' * ({kib} << 10) + b'\r\n\r\n')");
        server.script("GET", &[], &script).reply().status
    };
    assert_eq!([400, 800].map(padding), [204, 502]);

    let sandbox = server.create(json!({"memory": "2GiB"}));
    let sleeper = json!({"command": ["sleep", "600"], "background": true});
    (0..256).for_each(|_| _ = server.exec(&sandbox, sleeper.clone()));
    server.try_act(&sandbox, "exec", sleeper).expect_error(400, "invalid", "256 commands");
    server.delete(&sandbox);

    let descend = |depth: usize| {
        let parent = if depth == 1 { "base".into() } else { format!("t{}:latest", depth - 1) };
        server.build(&format!("t{depth}"), &format!("from = '{parent}'\nsteps = ['touch /{depth}']"))
    };
    (1..=7).for_each(|depth| _ = descend(depth).success());
    descend(8).failure(1, "up to 7 ancestors");
}

#[test]
fn code_files_and_tags_reach_their_limits_and_no_further() {
    let server = started();
    // The settings are refused only once the archive has been accepted.
    let deploy = |entries: &[(&str, u64)]| {
        let mut archive = tar::Builder::new(Vec::new());
        for &(path, size) in [("hearth.toml", 1)].iter().chain(entries) {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(if path == "." { tar::EntryType::Directory } else { tar::EntryType::Regular });
            header.set_size(size);
            archive.append_data(&mut header, path, &b"?"[..size.min(1) as usize]).unwrap();
        }
        server.send("PUT /v1/functions/edge", &[], &archive.into_inner().unwrap())
    };
    let path = |length: usize| format!("{}{}", format!("{}/", text(199)).repeat(5), text(length - 1000));
    deploy(&[(&path(1024), 0)]).expect_error(400, "invalid", "hearth.toml");
    deploy(&[(&path(1025), 0)]).expect_error(400, "invalid", "longer than 1024 bytes");
    deploy(&vec![(".", 0); 99_999]).expect_error(400, "invalid", "hearth.toml");
    deploy(&vec![(".", 0); 100_000]).expect_error(413, "too_large", "100000 files");
    deploy(&[("cut", (1 << 30) - 1)]).expect_error(400, "invalid", "not a whole tar");
    deploy(&[("cut", 1 << 30)]).expect_error(413, "too_large", "1.0 GiB");

    let folder = server.root.path().join("many");
    let recipe = "from = 'absent'\n[files]\n'/many' = 'many'";
    for (count, cause) in [(10_000, "absent"), (10_001, "more than 10000")] {
        std::fs::create_dir_all(&folder).unwrap();
        (0..count).for_each(|at| std::fs::write(folder.join(at.to_string()), "").unwrap());
        server.build("files", recipe).failure(1, cause);
    }

    server.build("t", "from = 'base'\nsteps = ['true']").success();
    let tag = |number: usize| server.api("POST /templates/t/tags", json!({"name": format!("t:v{number}")}));
    // `base` and `t` have one each.
    (3..=1000).for_each(|number| _ = tag(number).expect(200));
    tag(1001).expect_error(409, "conflict", "up to 1000 tags");
}

#[test]
fn the_requests_that_the_gateway_reads_reach_their_limits_and_no_further() {
    let (server, _internet) = connected(&["api"]);
    let sandbox = server.create(json!({"credentials": [bearer("api")]}));
    let status =
        |arguments: &str| curl(&server, &sandbox, &format!("--http1.1 -o /dev/null -w '%{{http_code}}' {arguments}"));
    // curl adds three of its own.
    let sending = |count: usize| {
        status(&format!("https://api.mock.test {}", String::from_iter((3..count).map(|at| format!("-H x-{at}:1 ")))))
    };
    assert_eq!([100, 101].map(sending), ["200", "431"]);
    assert_eq!([200, 201].map(|count| status(&format!("https://api.mock.test/headers?{count}"))), ["200", "502"]);
    let padded = |kib: usize| {
        server.run(&sandbox, &format!("printf 'x: %0{}d' 0 >/tmp/head", kib << 10));
        status("-H @/tmp/head https://api.mock.test")
    };
    assert_eq!(padded(127), "200");
    assert!(padded(129).ends_with("431"));

    let http2 = |check: &str, number: usize| {
        let command = ["python3", "-c", HTTP2_CLIENT, "https://api.mock.test:443/events", check, &number.to_string()];
        let done = server.exec(&sandbox, json!({"command": command}));
        format!("{}{}", done["stdout"].as_str().unwrap().trim(), done["stderr"].as_str().unwrap())
    };
    assert_eq!(http2("crowd", 257), "{'200': 256, '502': 1}");
    // That crowd's connections take a moment to close.
    hearth_harness::eventually(|| http2("head", 127 << 10), |status| status == "200");
    assert_eq!([http2("head", 129 << 10), http2("streams", 101)], ["431", "101"]);
}
