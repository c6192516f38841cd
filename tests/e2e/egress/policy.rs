//! Which requests the gateway refuses, and how it reports them.

use std::collections::HashMap;

use hearth_harness::{Internet, Shared};
use serde_json::json;

use crate::outside::DIRECT;
use crate::*;

/// The upstreams that the probe is refused: by the server's deny, the org's deny, its own deny, and its allow list.
const REFUSED: [&str; 4] = ["banned", "orgs", "own", "unlisted"];

/// A server whose probe has called `open` and each of [`REFUSED`] in four ways: with and without TLS, and with and
/// without the proxy.
struct Called {
    server: Server,
    internet: Internet,
    /// For each upstream, the four responses with their heads. The last two were made without the proxy.
    responses: HashMap<&'static str, [String; 4]>,
    /// The key of a second org, `acme`.
    acme_key: String,
}

static CALLED: Shared<Called> = Shared::new(|| {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["open", "banned", "orgs", "own", "unlisted"]);
    internet.settings = "deny = ['banned.mock.test']".into();
    internet.connect(&mut server);
    server.cli(&["org", "set", "default", "--allow", "*.mock.test", "--deny", "orgs.mock.test"]).success();
    let allowed = ["open", "banned", "orgs", "own"].map(|name| format!("{name}.mock.test"));
    server.deploy(&format!("[egress]\nallow = {allowed:?}\ndeny = ['own.mock.test']")).success();

    let ways = ["https://", "http://", &format!("{DIRECT} https://"), &format!("{DIRECT} http://")];
    let mut responses = HashMap::new();
    for name in REFUSED.into_iter().chain(["open"]) {
        responses.insert(name, ways.map(|way| server.shell(&format!("curl -sSi {way}{name}.mock.test"))));
    }
    let acme_key = server.cli(&["org", "create", "acme"]).success().trim().into();
    Called { server, internet, responses, acme_key }
});

impl Called {
    fn send_as_acme(&self, line: &str, body: &str) -> Reply {
        self.server.wire().exchange(line, &[("X-API-Key", &self.acme_key)], body.as_bytes())
    }
}

/// Asserts that the upstream `name` was never reached, and that each refusal names `setting`.
#[track_caller]
fn assert_refused(name: &str, setting: &str) {
    let called = CALLED.get();
    for response in &called.responses[name] {
        assert_contains(response, " 403");
        assert_contains(response, "egress_denied");
        assert_contains(response, setting);
    }
    assert_eq!(called.internet[name].connections(), 0);
}

#[test]
fn an_allowed_host_is_reached() {
    for response in &CALLED.get().responses["open"] {
        assert!(response.ends_with("\nfrom upstream"), "{response}");
    }
}

#[test]
fn the_servers_deny_beats_an_allow() {
    assert_refused("banned", "the server's `gateway.deny`");
}

#[test]
fn the_orgs_deny_beats_an_allow() {
    assert_refused("orgs", "the org's `egress.deny`");
}

#[test]
fn the_functions_deny_beats_an_allow() {
    assert_refused("own", "the function's `egress.deny`");
}

#[test]
fn a_host_outside_the_allow_list_is_refused() {
    assert_refused("unlisted", "to the function's `egress.allow`");
}

#[test]
fn a_refusal_closes_a_direct_connection() {
    let called = CALLED.get();
    for name in REFUSED {
        for response in &called.responses[name][2..] {
            assert_contains(response, "Connection: close");
        }
    }
}

#[test]
fn the_egress_log_has_every_decision() {
    let log = CALLED.get().server.cli(&["logs", "probe", "--egress"]).success();
    assert_eq!(log.matches(" egress allowed open.mock.test:").count(), 4, "{log}");
    assert_eq!(log.matches(" egress_denied ").count(), 16, "{log}");
}

#[test]
fn the_egress_log_says_who_asked_under_which_rule() {
    let log = CALLED.get().server.cli(&["logs", "probe", "--egress"]).success();
    assert_contains(&log, " v1 sb-");
    assert_contains(&log, "80 GET /: \"open.mock.test\" in the function's `egress.allow`");
}

#[test]
fn a_refusal_shows_in_the_functions_own_log() {
    assert_contains(&CALLED.get().server.cli(&["logs", "probe"]).success(), "unlisted.mock.test:443 is not allowed");
}

#[test]
fn refusals_are_counted_in_the_metrics() {
    let series = r#"hearth_egress_decisions_total{function="probe",org="default",outcome="egress_denied"} 16"#;
    assert_contains(&CALLED.get().server.metrics_text(), series);
}

#[test]
fn an_org_cannot_change_its_own_rules() {
    CALLED.get().send_as_acme("PATCH /v1/orgs/acme", "{}").expect_error(401, "unauthorized", "operator");
}

#[test]
fn an_org_cannot_read_another_orgs_rules() {
    CALLED.get().send_as_acme("GET /v1/orgs/default", "").expect_error(404, "not_found", "no org");
}

#[test]
fn an_org_cannot_read_another_orgs_egress_log() {
    CALLED.get().send_as_acme("GET /v1/functions/probe/egress", "").expect_error(404, "not_found", "no function");
}

#[test]
fn an_orgs_rules_outlast_a_restart() {
    let mut server = started();
    server.cli(&["org", "set", "default", "--deny", "orgs.mock.test"]).success();

    server.stop().start();

    assert_eq!(server.get("/v1/orgs/default").json()["egress"]["deny"], json!(["orgs.mock.test"]));
}
