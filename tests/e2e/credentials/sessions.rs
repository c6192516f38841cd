//! Credentials whose secret is named after the session, or is missing.

use std::sync::Arc;

use hearth_harness::{Internet, Shared};
use serde_json::json;

use super::SERVER;
use crate::outside::set_secret;
use crate::*;

/// No test calls `unreached.mock.test` from a session that has a secret.
const SETTINGS: &str = "
pool.warm = 0
egress.allow = []

[[credential]]
host = 'drive.mock.test'
secret = 'drive-{session}'

[[credential]]
host = 'unreached.mock.test'
secret = 'drive-{session}'

[[credential]]
host = 'optional.mock.test'
secret = 'absent'
env = 'KEY'
required = false
";

/// The shared server once the probe is deployed with [`SETTINGS`], and what that deploy printed.
struct Deployed {
    connected: Arc<(Server, Internet)>,
    output: Output,
}

static DEPLOYED: Shared<Deployed> = Shared::new(|| {
    let connected = SERVER.get();
    let output = connected.0.deploy(SETTINGS);
    assert_eq!(output.code, 0, "{output:?}");
    Deployed { connected, output }
});

/// Has a session call `url`, and returns what curl prints.
fn curl_in_session(server: &Server, session: &str, url: &str) -> String {
    server.in_session(session, &format!("sh('curl -sS {url}')")).as_str().unwrap().into()
}

/// Has a session call the upstream `drive`, and returns the credential that the upstream received.
fn credential_of(server: &Server, internet: &Internet, session: &str) -> String {
    curl_in_session(server, session, &format!("https://drive.mock.test/{session}"));
    let request = internet["drive"].seen().into_iter().rfind(|seen| seen.line == format!("GET /{session}")).unwrap();
    request.headers["authorization"].to_str().unwrap().into()
}

#[test]
fn a_deploy_warns_of_a_missing_secret() {
    let warning = "warning: the credential for optional.mock.test:443: there is no secret";
    assert_contains(&DEPLOYED.get().output.stderr, warning);
}

#[test]
fn a_sandbox_that_is_no_session_connects_nowhere() {
    let (server, internet) = &*DEPLOYED.get().connected;

    let refusal = server.shell("curl -sS https://unreached.mock.test");

    assert_contains(&refusal, "credential_unavailable");
    assert_contains(&refusal, "this sandbox is no session");
    assert_eq!(internet["unreached"].connections(), 0);
}

#[test]
fn a_session_without_its_secret_connects_nowhere() {
    let (server, internet) = &*DEPLOYED.get().connected;

    let refusal = curl_in_session(server, "new@home", "https://unreached.mock.test");

    assert_contains(&refusal, "credential_unavailable");
    assert_contains(&refusal, "drive-new@home");
    assert_eq!(internet["unreached"].connections(), 0);
}

#[test]
fn a_request_goes_out_bare_if_its_optional_secret_is_missing() {
    let (server, internet) = &*DEPLOYED.get().connected;

    assert_eq!(server.shell("curl -sS -H \"Authorization: $KEY\" https://optional.mock.test"), "from upstream");

    assert!(!internet["optional"].last().headers.contains_key("authorization"));
    assert_contains(&server.cli(&["logs", "probe", "--egress"]).success(), "no credential, as there is no secret");
}

#[test]
fn a_session_sends_the_latest_value_of_its_own_secret() {
    let (server, internet) = &*DEPLOYED.get().connected;
    for value in ["ann's", "ann's next"] {
        set_secret(server, "drive-ann%40home", value);
        assert_eq!(credential_of(server, internet, "ann@home"), value);
    }
}

#[test]
fn a_fork_keeps_using_its_parents_secret() {
    let (server, internet) = &*DEPLOYED.get().connected;
    set_secret(server, "drive-child", "the child's");
    server.in_session("parent", "1");
    let _child = server.fork_temporary(&server.session("parent"), json!({"session": "child"}));

    for value in ["the parent's", "the parent's next"] {
        set_secret(server, "drive-parent", value);
        assert_eq!(credential_of(server, internet, "child"), value);
    }

    let log = server.cli(&["logs", "--egress", "--sandbox", "probe/child"]).success();
    assert_eq!(log.matches(" injected ").count(), 2);
}

#[test]
fn a_secret_stays_bound_to_its_hosts_when_it_is_rotated() {
    let (server, internet) = &*DEPLOYED.get().connected;
    server.api("PUT /secrets/drive-bob", json!({"value": "bound", "hosts": ["elsewhere.test"]})).expect(200);

    set_secret(server, "drive-bob", "rotated, and still bound");

    assert_contains(&curl_in_session(server, "bob", "https://drive.mock.test"), "may not go to drive.mock.test:443");
    assert_eq!(internet["drive"].saw("bound"), Vec::<String>::new());
}
