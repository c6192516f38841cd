//! A secret goes only where its rule says.

use hearth_harness::TemporarySandbox;
use serde_json::json;

use super::SERVER;
use crate::outside::{DIRECT, SECRET, bearer, curl};
use crate::*;

/// Creates a sandbox whose secret may go only to `NAME.mock.test`, beneath `/v1`, with two methods.
fn sandbox_with_narrow_rule<'a>(server: &'a Server, name: &str) -> TemporarySandbox<'a> {
    let mut rule = bearer(name);
    rule["path_prefix"] = json!("/v1");
    rule["methods"] = json!(["get", "PROPFIND"]);
    server.create_temporary(json!({"credentials": [rule]}))
}

fn patch(server: &Server, sandbox: &Sandbox, changes: Value) -> Reply {
    server.api(&format!("PATCH /sandboxes/{}", sandbox.0), changes)
}

/// Returns whether the gateway, and not the upstream, answers the sandbox's TLS handshake with `NAME.mock.test`.
fn is_intercepted(server: &Server, sandbox: &Sandbox, name: &str) -> bool {
    curl(server, sandbox, &format!("-v https://{name}.mock.test")).contains("Hearth gateway authority")
}

#[test]
fn a_request_outside_the_rule_passes_without_the_secret() {
    let (server, internet) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "paths");

    // The last of these is a POST.
    for path in ["/admin", "/v1x", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "/v1/posted -d x"] {
        assert_eq!(curl(server, &sandbox, &format!("--path-as-is https://paths.mock.test{path}")), "from upstream");
    }

    assert_eq!(internet["paths"].saw(SECRET), Vec::<String>::new());
}

#[test]
fn a_secret_is_never_sent_without_tls() {
    let (server, internet) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "cleartext");

    curl(server, &sandbox, "http://cleartext.mock.test/v1/plain");
    curl(server, &sandbox, "http://cleartext.mock.test:443/v1/plain");

    assert_eq!(internet["cleartext"].saw(SECRET), Vec::<String>::new());
}

#[test]
fn a_secret_does_not_follow_a_redirect() {
    let (server, internet) = &*SERVER.get();
    let narrow_rule = json!({"host": "redirect.mock.test", "path_prefix": "/v1", "secret": "key"});
    let matching_rule = json!({"host": "redirect.mock.test", "path_prefix": "/redirect", "secret": "key"});
    let sandbox = server.create_temporary(json!({"credentials": [narrow_rule, matching_rule]}));

    curl(server, &sandbox, "-L 'https://redirect.mock.test/redirect?https://landing.mock.test/landed'");

    assert_eq!(internet["redirect"].saw(SECRET), ["GET /redirect?https://landing.mock.test/landed"]);
    assert_eq!(internet["landing"].last().line, "GET /landed");
    assert_eq!(internet["landing"].saw(SECRET), Vec::<String>::new());
}

#[test]
fn the_upstream_gets_the_normalized_path_that_the_rule_matched() {
    let (server, internet) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "normalized");

    curl(server, &sandbox, "--path-as-is -X PROPFIND 'https://normalized.mock.test/x/../v1/%61?b=/../c'");

    assert_eq!(internet["normalized"].saw(SECRET), ["PROPFIND /v1/a?b=/../c"]);
}

#[test]
fn a_secret_is_sent_only_if_every_name_of_the_host_agrees() {
    let (server, internet) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "right");
    let names = ["right", "wrong"];

    // A request names its host three times: for the connection, in the TLS handshake, and in its `Host` header.
    for target in names {
        for sni in names {
            for host in names {
                let flags = format!("-k --connect-to ::{target}.mock.test:443 -H 'Host: {host}.mock.test'");
                for way in ["--http1.1", "--http2", DIRECT] {
                    curl(server, &sandbox, &format!("{way} {flags} https://{sni}.mock.test/v1/{target}-{sni}-{host}"));
                }
            }
        }
    }

    assert_eq!(internet["right"].saw(SECRET), ["GET /v1/right-right-right"; 3]);
    assert_eq!(internet["wrong"].saw(SECRET), Vec::<String>::new());
}

#[test]
fn an_upstream_with_the_wrong_certificate_gets_no_request() {
    let (server, internet) = &*SERVER.get();
    let sandbox = server.create_temporary(json!({"credentials": [bearer("untrusted")]}));

    assert_contains(&curl(server, &sandbox, "https://untrusted.mock.test"), "upstream_failed");
    assert!(internet["untrusted"].seen().is_empty());
}

#[test]
fn headers_that_could_misdirect_a_secret_are_dropped() {
    let (server, internet) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "headers");
    let headers = [
        "Authorization: a",
        "Authorization: b",
        "X-Forwarded-Host: x",
        "X_HTTP_Method_Override: PUT",
        "X-Original-URL: /admin",
        "Proxy-Authorization: x",
        "Connection: authorization",
        "Connection: x-hop",
        "X-Hop: 1",
        "X-Kept: 1",
    ];
    let flags = headers.map(|header| format!("-H '{header}'")).join(" ");

    curl(server, &sandbox, &format!("--http1.1 {flags} https://headers.mock.test/v1"));

    let received = internet["headers"].last().headers;
    let mut names: Vec<_> = received.iter().map(|(name, _)| name.as_str()).collect();
    names.sort();
    assert_eq!(names, ["accept", "accept-encoding", "authorization", "host", "user-agent", "x-kept"]);
    assert_eq!(received["authorization"], format!("Bearer {SECRET}"));
}

#[test]
fn only_a_host_with_a_credential_is_intercepted() {
    let (server, _) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "api");

    assert!(is_intercepted(server, &sandbox, "api"));
    assert!(!is_intercepted(server, &sandbox, "other"));
}

#[test]
fn no_intercept_may_not_cover_a_whole_credential() {
    let (server, _) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "api");

    let refusal = patch(server, &sandbox, json!({"egress": {"no_intercept": ["*.mock.test"]}}));

    refusal.expect_error(400, "invalid", "could never be injected");
    assert!(is_intercepted(server, &sandbox, "api"));
}

#[test]
fn no_intercept_exempts_a_host_from_a_wildcard_credential() {
    let (server, _) = &*SERVER.get();
    let sandbox = sandbox_with_narrow_rule(server, "api");
    let wildcard = json!({"host": "*.mock.test", "path_prefix": "/redirect", "secret": "key"});

    let changes = json!({"credentials": [wildcard], "egress": {"no_intercept": ["api.mock.test"]}});
    patch(server, &sandbox, changes).expect(200);

    assert!(!is_intercepted(server, &sandbox, "api"));
    assert!(is_intercepted(server, &sandbox, "other"));
}
