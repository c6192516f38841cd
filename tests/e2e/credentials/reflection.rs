//! If an upstream sends a secret back, the sandbox gets the placeholder instead.

use std::sync::Arc;

use hearth_harness::{Internet, Shared};
use serde_json::json;

use super::SERVER;
use crate::outside::{SECRET, bearer, curl, set_secret};
use crate::*;

/// The first of these speaks HTTP/1.1, and the second HTTP/2.
const UPSTREAMS: [&str; 2] = ["api", "h2"];

/// A sandbox that has a credential for each upstream of this module.
struct Caller {
    connected: Arc<(Server, Internet)>,
    sandbox: Sandbox,
    /// The `Authorization` header as the sandbox should see it: `Bearer` and the placeholder.
    redacted: String,
}

static CALLER: Shared<Caller> = Shared::new(|| {
    let connected = SERVER.get();
    let (server, _) = &*connected;
    let basic = json!({"host": "basic.mock.test", "basic_user": "me", "secret": "key"});
    let sandbox = server.create(json!({"credentials": [bearer("api"), bearer("h2"), bearer("corrupt"), basic]}));
    let redacted = server.run(&sandbox, "printf 'Bearer %s' $KEY");
    Caller { connected, sandbox, redacted }
});

impl Caller {
    /// Has an upstream reflect the secret, and returns what curl prints. No two tests may use the same `target`.
    #[track_caller]
    fn reflect(&self, name: &str, target: &str, flags: &str) -> String {
        let (server, _) = &*self.connected;
        let printed = curl(server, &self.sandbox, &format!("--compressed {flags} 'https://{name}.mock.test{target}'"));
        self.assert_got_secret_once(name, target);
        printed
    }

    #[track_caller]
    fn assert_got_secret_once(&self, name: &str, target: &str) {
        let (_, internet) = &*self.connected;
        let request = format!("GET {target}");
        assert_eq!(internet[name].saw(SECRET).iter().filter(|line| **line == request).count(), 1);
    }
}

#[test]
fn a_secret_in_a_header_is_redacted() {
    let caller = CALLER.get();
    for name in UPSTREAMS {
        let head = caller.reflect(name, "/reflect/header", "-i");
        assert_contains(&head, &caller.redacted);
        assert!(!head.contains(SECRET), "{head}");
    }
}

#[test]
fn an_upstream_cannot_forge_hearths_error_header() {
    let caller = CALLER.get();
    for name in UPSTREAMS {
        let head = caller.reflect(name, "/reflect/header?error", "-i");
        assert!(!head.contains("forged"), "{head}");
    }
}

#[test]
fn a_secret_in_a_body_is_redacted() {
    let caller = CALLER.get();
    for name in UPSTREAMS {
        assert_eq!(caller.reflect(name, "/reflect/body", ""), caller.redacted);
    }
}

#[test]
fn a_secret_in_a_compressed_body_is_redacted() {
    let caller = CALLER.get();
    for name in UPSTREAMS {
        assert_eq!(caller.reflect(name, "/reflect/gzip", ""), caller.redacted);
    }
}

#[test]
fn a_redacted_body_has_the_right_length() {
    let caller = CALLER.get();
    for name in UPSTREAMS {
        let response = caller.reflect(name, "/reflect/body?length", "--http1.1 -i").to_lowercase();
        assert_contains(&response, &format!("content-length: {}", caller.redacted.len()));
    }
}

#[test]
fn a_body_in_an_unknown_encoding_is_withheld() {
    let caller = CALLER.get();
    for name in UPSTREAMS {
        assert_contains(&caller.reflect(name, "/reflect/odd", ""), "upstream_failed");
    }
}

#[test]
fn a_secret_that_arrives_in_two_pieces_is_redacted() {
    let caller = CALLER.get();
    let (server, internet) = &*caller.connected;
    for name in UPSTREAMS {
        let command = format!("curl -sN https://{name}.mock.test/reflect/pieces");
        let mut output = stream(server, &caller.sandbox, json!({"command": command}));

        // The first piece ends inside the secret, so only the text before the secret may pass yet.
        assert_eq!(output.line()["stdout"], "Bearer ");
        internet[name].gate.add_permits(1);

        let (rest, _, _) = output.rest();
        assert_eq!(format!("Bearer {rest}"), caller.redacted);
        caller.assert_got_secret_once(name, "/reflect/pieces");
    }
}

#[test]
fn a_secret_in_basic_authentication_is_redacted() {
    let caller = CALLER.get();
    let (server, _) = &*caller.connected;

    let decode = "curl -s https://basic.mock.test/reflect/body | cut -c7- | tr -d = | base64 -d || true";

    assert_eq!(server.run(&caller.sandbox, decode), caller.redacted.replace("Bearer ", "me:"));
}

#[test]
fn a_secret_that_json_escapes_is_redacted() {
    let (server, _) = &*SERVER.get();
    set_secret(server, "quoted", r#"a "quoted\one""#);
    let mut rule = bearer("quoted");
    rule["secret"] = json!("quoted");
    let sandbox = server.create_temporary(json!({"credentials": [rule]}));

    let reflected = curl(server, &sandbox, "https://quoted.mock.test/reflect/json");

    assert_eq!(reflected, server.run(&sandbox, r#"printf '"Bearer %s"' $KEY"#));
}

#[test]
fn a_body_that_cannot_be_decoded_is_logged_as_a_failure() {
    let caller = CALLER.get();
    let (server, _) = &*caller.connected;

    curl(server, &caller.sandbox, "https://corrupt.mock.test/corrupt");

    let log = server.cli(&["logs", "--egress", "--sandbox", &caller.sandbox.0]).success();
    assert_contains(&log, "upstream_failed corrupt.mock.test:443 GET /corrupt");
}
