//! Which headers pass, and which Hearth removes or adds.

use super::*;

/// What a caller claims about the proxies that its request has passed.
const CLAIMS: [(&str, &str); 6] = [
    ("X-Forwarded-For", "192.0.2.1"),
    ("X-Forwarded-Proto", "https"),
    ("X-Forwarded-Host", "outer.test"),
    ("X-Forwarded-Prefix", "/outer"),
    ("X_Forwarded_For", "192.0.2.2"),
    ("Forwarded", "for=192.0.2.3"),
];

/// Sends the claims, and returns what the function sees under each of their names.
fn claims_as_seen(server: &Server) -> [String; 6] {
    let seen = server.send("GET /fn/probe/a", &CLAIMS, b"").expect(200).json();
    CLAIMS.map(|(name, _)| seen["headers"][name.to_lowercase()][0].as_str().unwrap_or_default().to_owned())
}

#[test]
fn a_requests_headers_pass_but_for_those_of_one_hop() {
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
    let mut seen = SERVER.get().send("GET /fn/probe", &sent, b"").expect(200).json()["headers"].take();
    seen.as_object_mut().unwrap().retain(|name, _| !name.starts_with("hearth-") && !name.starts_with("x-forwarded-"));

    let expected = json!({"host": ["hearth.test"], "x-twice": ["a", "b, c"], "x-empty": [""], "range": ["bytes=1-2"]});
    assert_eq!(seen, expected);
}

#[test]
fn a_responses_headers_pass_but_for_those_of_one_hop() {
    let cookies = ["b=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT", "a=2", "c=3; HttpOnly"];
    let cookie_lines = cookies.map(|cookie| format!(r"Set-Cookie: {cookie}\r\n")).concat();
    let other_lines = r"Content-Range: bytes 1-2/9\r\nConnection: x-hop\r\nX-Hop: 1\r\nContent-Length: 2\r\n";
    let script = raw(&format!(r"206 Part\r\n{cookie_lines}{other_lines}\r\nbc"));

    let reply = SERVER.get().script("GET", &[], &script).reply().expect(206);
    assert_eq!(reply.all("set-cookie"), cookies);
    assert_eq!(reply.header("content-range"), "bytes 1-2/9");
    assert_eq!(reply.text(), "bc");
    assert_eq!(reply.header("x-hop"), "");
    assert_eq!(reply.header("content-type"), "");
}

#[test]
fn a_callers_forwarding_headers_are_replaced() {
    assert_eq!(claims_as_seen(&SERVER.get()), ["127.0.0.1", "http", "hearth.test", "/fn/probe", "", ""]);
}

#[test]
fn a_trusted_proxys_forwarding_headers_are_extended() {
    let mut server = unstarted();
    server.set_variable("HEARTH_TRUSTED_PROXIES", "127.0.0.0/8").start().deploy("pool.warm = 0").success();
    assert_eq!(claims_as_seen(&server)[..4], ["192.0.2.1, 127.0.0.1", "https", "outer.test", "/outer/fn/probe"]);
}
