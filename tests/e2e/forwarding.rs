//! Requests and responses pass as they are.

use std::io::Read;
use std::time::Duration;

use serde_json::json;

use crate::*;

fn all_bytes(count: usize) -> Vec<u8> {
    (0..=255).cycle().take(count).collect()
}

/// A script that answers with these bytes, in Python's escapes.
fn raw(response: &str) -> String {
    format!("write(b'HTTP/1.1 {response}')")
}

#[test]
fn targets_and_bodies_pass_byte_for_byte() {
    let server = with_probe("");
    let target = "/items/a%2Fb/c%252F//d/../e;f?x=1&x=2&y=%26+z&";
    assert_eq!(server.get(&format!("/fn/probe{target}")).expect(200).json()["target"], target);

    let body = all_bytes(1 << 20);
    for kind in ["application/octet-stream", "text/plain", "multipart/form-data; boundary=x"] {
        let headers = [("Content-Type", kind), ("Content-Encoding", "gzip"), ("Accept-Encoding", "gzip, br")];
        let reply = server.send("POST /fn/probe/mirror", &headers, &body).expect(200);
        assert!(reply.body == body, "a body of {kind} was changed");
        assert_eq!((reply.header("content-type"), reply.header("content-encoding")), (kind, "gzip"));
    }

    let mut wire = server.wire();
    let body = all_bytes(2 << 20);
    let headers = [("X-API-Key", &*server.key), ("Expect", "100-continue"), ("Content-Length", "2097152")];
    wire.send_head("POST /fn/probe/mirror", &headers).head().expect(100);
    assert!(wire.write(&body).reply().expect(200).body == body);

    // The probe reads only `Content-Length`.
    wire.send_head("POST /fn/probe", &[("X-API-Key", &server.key), ("Transfer-Encoding", "chunked")]);
    let seen = wire.write(b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n").reply().expect(200).json();
    assert_eq!((&seen["body"], &seen["headers"]["content-length"]), (&json!("abc"), &json!(["3"])));
}

#[test]
fn headers_pass_but_for_those_of_one_hop() {
    let server = with_probe("");
    let sent = [
        ("X-Twice", "a"),
        ("X-Twice", "b, c"),
        ("X-Empty", ""),
        ("Range", "bytes=1-2"),
        ("Connection", "X-Hop"),
        ("X-Hop", "1"),
        ("Keep-Alive", "timeout=5"),
        ("Proxy-Authorization", "Basic eA=="),
    ];
    let mut seen = server.send("GET /fn/probe", &sent, b"").expect(200).json()["headers"].take();
    seen.as_object_mut().unwrap().retain(|name, _| !name.starts_with("hearth-") && !name.starts_with("x-forwarded-"));
    assert_eq!(
        seen,
        json!({"host": ["hearth.test"], "x-twice": ["a", "b, c"], "x-empty": [""], "range": ["bytes=1-2"]})
    );

    let cookies = ["b=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT", "a=2", "c=3; HttpOnly"];
    let lines = cookies.map(|cookie| format!(r"Set-Cookie: {cookie}\r\n")).concat();
    let partial = raw(&format!(
        r"206 Part\r\n{lines}Content-Range: bytes 1-2/9\r\nConnection: x-hop\r\nX-Hop: 1\r\nContent-Length: 2\r\n\r\nbc"
    ));
    let reply = server.script("GET", &[], &partial).reply().expect(206);
    assert_eq!(
        (reply.all("set-cookie"), reply.header("content-range"), &*reply.text()),
        (cookies.into(), "bytes 1-2/9", "bc")
    );
    assert_eq!((reply.header("x-hop"), reply.header("content-type")), ("", ""));
}

#[test]
fn responses_without_a_body_end_at_once_on_one_connection() {
    let server = with_probe("pool.max = 1");
    let mut wire = server.wire();
    let mut sandboxes = Vec::new();
    for (method, response, status, length) in [
        ("GET", r"204 None\r\n\r\n", 204, ""),
        ("GET", r"304 Same\r\nContent-Length: 7\r\n\r\n", 304, "7"),
        ("GET", r"302 Found\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n", 302, "0"),
        ("HEAD", r"200 OK\r\nContent-Length: 12345\r\n\r\n", 200, "12345"),
        ("HEAD", r"200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", 200, ""),
        ("GET", r"103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", 200, "0"),
        ("GET", r"204 None\r\n\r\n", 204, ""),
    ] {
        let headers = [("X-API-Key", &*server.key), ("X-Script", &raw(response))];
        let reply = wire.exchange(&format!("{method} /fn/probe"), &headers, b"").expect(status);
        assert_eq!(reply.header("content-length"), length, "{response}");
        assert_eq!(reply.header("location"), if status == 302 { "/elsewhere" } else { "" });
        sandboxes.push(reply.header("hearth-sandbox").to_owned());
    }
    sandboxes.dedup();
    assert_eq!(sandboxes.len(), 1, "an empty response counted as unfinished");
}

#[test]
fn a_body_that_ends_with_its_connection_is_whole_and_one_that_breaks_off_is_not() {
    let mut server = with_probe("timeout = '2s'");
    server.allow_warning("the response was cut off");
    let until_close = format!("{}; self.close_connection = True", raw(r"200 OK\r\n\r\nall of it"));
    assert_eq!(server.script("GET", &[], &until_close).reply().expect(200).text(), "all of it");

    let mut old_client = server.wire();
    let mut text = String::new();
    old_client.write(
        format!("GET /fn/probe HTTP/1.0\r\nX-API-Key: {}\r\nX-Script: {until_close}\r\n\r\n", server.key).as_bytes(),
    );
    old_client.0.read_to_string(&mut text).unwrap();
    assert!(text.starts_with("HTTP/1.0 200") && text.ends_with("\r\n\r\nall of it"), "{text}");

    for ending in ["self.close_connection = True", "time.sleep(600)"] {
        let mut wire = server.script("GET", &[], &format!(r"{STREAM}; write(b'4\r\nhalf\r\n'); {ending}"));
        wire.head().expect(200);
        assert_eq!(wire.chunk().unwrap(), b"half");
        assert!(wire.chunk().is_err());
    }
    assert!(server.cli(&["logs", "probe"]).success().contains("the function was silent for 2s; raise `timeout`"));
}

#[test]
fn each_event_arrives_before_the_next_is_written() {
    let server = with_probe("concurrency = 2\npool.max = 1");
    let events = format!(r"{STREAM}; [(write(b'9\r\ndata: %d\n\n\r\n' % n), gate.acquire()) for n in range(3)]");
    let mut wire = server.script("GET", &[], &events);
    wire.head().expect(200);
    for number in 0..3 {
        assert_eq!(wire.chunk().unwrap(), format!("data: {number}\n\n").as_bytes());
        server.eval("gate.release()");
    }
}

#[test]
fn a_function_that_ends_its_keep_alive_runs_each_post_once() {
    let server = with_probe("pool.max = 1\nenv.IDLE_SECONDS = 1");
    for (count, idle) in [0, 3000, 0, 450, 1000, 3000].into_iter().enumerate() {
        std::thread::sleep(Duration::from_millis(idle));
        assert_eq!(server.eval("len(calls)"), count + 1);
    }
}

#[test]
fn the_function_learns_the_way_and_only_a_trusted_proxy_may_add_to_it() {
    let mut server = with_probe("");
    let way = |server: &Server| {
        let claims = [
            ("X-Forwarded-For", "192.0.2.1"),
            ("X-Forwarded-Proto", "https"),
            ("X-Forwarded-Host", "outer.test"),
            ("X-Forwarded-Prefix", "/outer"),
            ("X_Forwarded_For", "192.0.2.2"),
            ("Forwarded", "for=192.0.2.3"),
        ];
        let seen = server.send("GET /fn/probe/a", &claims, b"").expect(200).json();
        claims.map(|(name, _)| seen["headers"][name.to_lowercase()][0].as_str().unwrap_or_default().to_owned())
    };
    assert_eq!(way(&server), ["127.0.0.1", "http", "hearth.test", "/fn/probe", "", ""]);
    server.stop().set_variable("HEARTH_TRUSTED_PROXIES", "127.0.0.0/8").start();
    assert_eq!(way(&server)[..4], ["192.0.2.1, 127.0.0.1", "https", "outer.test", "/outer/fn/probe"]);
}

#[test]
fn a_host_name_gives_a_function_every_path() {
    let mut server = unstarted();
    server.set_variable("HEARTH_DOMAIN", "fn.test").start().deploy("").success();
    for target in ["/", "/v1/functions", "/healthz", "/fn/other?a=%2F"] {
        let seen = server.send(&format!("GET {target}"), &[("Host", "Probe.fn.test:80")], b"").expect(200).json();
        assert_eq!((&seen["target"], &seen["headers"]["host"]), (&json!(target), &json!(["Probe.fn.test:80"])));
        assert_eq!(seen["headers"]["x-forwarded-prefix"], json!(null));
    }
    server.wire().exchange("GET /", &[("Host", "probe.fn.test")], b"").expect_error(401, "unauthorized", "needs a key");
    server.send("GET /v1/functions", &[("Host", "other.fn.test")], b"").expect_error(404, "not_found", "no function");
    server.send("GET /v1/functions", &[("Host", "api.fn.test")], b"").expect(200);
}

#[test]
fn a_program_that_closes_its_connection_without_warning_fails_no_later_request() {
    let server = started();
    let answer_then_close = |status: u16, after: f64| {
        let answer = raw(&format!(r"{status} X\r\nContent-Length: 0\r\n\r\n"));
        server
            .script("POST", &[], &format!("{answer}; time.sleep({after}); self.close_connection = True"))
            .reply()
            .status
    };
    // On a busy machine a close can come late enough to pass for keep-alive.
    let on_a_new_version =
        || (server.deploy("pool.max = 1").success(), [(); 3].map(|()| answer_then_close(200, 0.005))).1;
    hearth_harness::eventually(on_a_new_version, |statuses| *statuses == [200; 3]);
    // These show that it can keep a connection.
    assert_eq!([(); 3].map(|()| server.eval("len(calls)")), [4, 5, 6]);
    assert_eq!([(); 3].map(|()| answer_then_close(500, 0.2)), [500; 3]);
}

#[test]
fn a_body_that_the_program_leaves_unread_never_answers_the_next_caller() {
    let server = with_probe("pool.max = 1");
    (0..2).for_each(|_| drop(server.eval("1")));
    let smuggled = b"GET /smuggled HTTP/1.1\r\nX-Script: time.sleep(0.2); self.answer('wrong')\r\n\r\n";
    for (line, status) in [("GET /fn/probe", 200), ("POST /fn/probe", 403)] {
        server
            .send(line, &[("X-Script", &raw(&format!(r"{status} X\r\nContent-Length: 0\r\n\r\n")))], smuggled)
            .expect(status);
        assert_eq!(server.eval("'right'"), "right");
    }
}
