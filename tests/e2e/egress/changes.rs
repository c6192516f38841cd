//! Rules that change while a sandbox runs.

use hearth_harness::{Internet, Shared};
use serde_json::json;

use crate::outside::{connected, curl, held_outcomes, hold_connections};
use crate::*;

const UPSTREAMS: [&str; 2] = ["plain", "other"];

static SERVER: Shared<(Server, Internet)> = Shared::new(|| connected(&UPSTREAMS));

/// Returns the names of the upstreams that a sandbox can reach.
fn reachable(server: &Server, sandbox: &Sandbox) -> Vec<&'static str> {
    let answers = |name: &&str| curl(server, sandbox, &format!("https://{name}.mock.test")) == "from upstream";
    UPSTREAMS.into_iter().filter(answers).collect()
}

/// Deploys a function, and starts its session `a`.
fn start_session(server: &Server, function: &str) -> Sandbox {
    let function = NamedProbe::deployed(server, function, "pool.warm = 0");
    function.in_session("a", "0");
    function.session("a")
}

/// Asserts that `deny` cuts a sandbox's open connections to `plain` and refuses new ones, until `lift` is called.
fn assert_deny_acts_at_once(server: &Server, sandbox: &Sandbox, deny: impl Fn() -> Output, lift: impl Fn() -> Output) {
    hold_connections(server, sandbox);

    deny().success();
    assert_eq!(held_outcomes(server, sandbox), "ConnectionResetError ".repeat(2));
    assert_eq!(reachable(server, sandbox), ["other"]);

    lift().success();
    assert_eq!(reachable(server, sandbox), UPSTREAMS);
    server.delete(sandbox);
}

#[test]
fn a_new_deny_of_the_org_cuts_open_connections() {
    let (server, _internet) = connected(&UPSTREAMS);
    let session = start_session(&server, "probe");
    let set_deny = |hosts| server.cli(&["org", "set", "default", "--deny", hosts]);

    assert_deny_acts_at_once(&server, &session, || set_deny("plain.mock.test"), || set_deny("none"));
}

#[test]
fn a_new_deny_of_the_function_cuts_open_connections() {
    let (server, _) = &*SERVER.get();
    let session = start_session(server, "redeployed");
    let set_deny =
        |hosts| NamedProbe::new(server, "redeployed").deploy(&format!("pool.warm = 0\negress.deny = {hosts}"));

    assert_deny_acts_at_once(server, &session, || set_deny("['plain.mock.test']"), || set_deny("[]"));
}

#[test]
fn a_new_deny_of_the_sandbox_cuts_open_connections() {
    let (server, _) = &*SERVER.get();
    let session = start_session(server, "patched");
    let set_deny = |hosts| server.cli(&["sandbox", "set", "patched/a", "--deny", hosts]);

    assert_deny_acts_at_once(server, &session, || set_deny("plain.mock.test"), || set_deny("none"));
}

#[test]
fn a_sandboxs_own_rules_follow_it_everywhere() {
    let (mut server, internet) = connected(&UPSTREAMS);
    let session = start_session(&server, "probe");
    server.deploy("pool.warm = 0").success();
    server.cli(&["sandbox", "set", "probe/a", "--allow", "plain.mock.test"]).success();

    // The rules must survive each kind of fork, an upgrade to the new version, and a wake on a restarted server.
    let full_child = server.fork(&session, json!({})).remove(0);
    let disk_child = server.fork(&session, json!({"kind": "disk"})).remove(0);
    server.act(&session, "upgrade");
    server.stop().start();

    for sandbox in [&full_child, &disk_child, &session] {
        assert_eq!(reachable(&server, sandbox), ["plain"]);
    }
    assert_eq!(internet["other"].connections(), 0);
    let log = server.cli(&["logs", "--egress", "--sandbox", &full_child.0]).success();
    assert_contains(&log, "the sandbox's `egress.allow`");
}
