//! What becomes of a sandbox's egress when it is forked, and when it wakes.

use hearth_harness::{Internet, Shared};
use serde_json::json;

use crate::outside::{DIRECT, SECRET, bearer, connected, curl, held_outcomes, hold_connections};
use crate::*;

/// What a sandbox saw that came from a snapshot with two open connections.
struct AfterSnapshot {
    /// How the two connections ended.
    old_connections: String,
    /// One try through the proxy, and one direct.
    tries: [Try; 2],
}

/// One call to a host with a credential, and one to a host that is not allowed.
struct Try {
    /// The `Authorization` header that the first host received.
    injected: String,
    /// That header, as it came back to the sandbox.
    reflected: String,
    refusal: String,
}

struct History {
    in_fork: AfterSnapshot,
    /// What the parent read from its two connections after the fork.
    parents_connections: String,
    after_wake: AfterSnapshot,
    connections_to_closed_host: usize,
}

static HISTORY: Shared<History> = Shared::new(|| {
    let (server, internet) = connected(&["api", "plain", "closed"]);
    let settings = json!({"credentials": [bearer("api")], "egress": {"allow": ["plain.mock.test"]}});
    let parent = server.create_temporary(settings);

    hold_connections(&server, &parent);
    let in_fork = observe(&server, &internet, &server.fork_temporary(&parent, json!({})));
    internet["plain"].gate.add_permits(2);
    let parents_connections = held_outcomes(&server, &parent);

    hold_connections(&server, &parent);
    server.act(&parent, "suspend");
    let after_wake = observe(&server, &internet, &parent);
    History { in_fork, parents_connections, after_wake, connections_to_closed_host: internet["closed"].connections() }
});

fn observe(server: &Server, internet: &Internet, sandbox: &Sandbox) -> AfterSnapshot {
    let old_connections = held_outcomes(server, sandbox);
    let tries = ["", DIRECT].map(|way| {
        let reflected = curl(server, sandbox, &format!("{way} https://api.mock.test/reflect/body"));
        let injected = internet["api"].last().headers["authorization"].to_str().unwrap().into();
        Try { injected, reflected, refusal: curl(server, sandbox, &format!("{way} http://closed.mock.test")) }
    });
    AfterSnapshot { old_connections, tries }
}

#[test]
fn connections_from_before_a_snapshot_fail_at_once() {
    let history = HISTORY.get();
    assert_eq!(history.in_fork.old_connections, "ConnectionResetError ".repeat(2));
    assert_eq!(history.after_wake.old_connections, "ConnectionResetError ".repeat(2));
}

#[test]
fn the_parent_of_a_fork_keeps_its_connections() {
    assert_eq!(HISTORY.get().parents_connections.matches("second").count(), 2);
}

#[test]
fn credentials_work_after_a_snapshot() {
    let history = HISTORY.get();
    for Try { injected, reflected, .. } in history.in_fork.tries.iter().chain(&history.after_wake.tries) {
        assert_eq!(*injected, format!("Bearer {SECRET}"));
        assert!(reflected.starts_with("Bearer hearth-"), "{reflected}");
    }
}

#[test]
fn other_hosts_stay_closed_after_a_snapshot() {
    let history = HISTORY.get();
    for Try { refusal, .. } in history.in_fork.tries.iter().chain(&history.after_wake.tries) {
        assert_contains(refusal, "egress_denied");
    }
    assert_eq!(history.connections_to_closed_host, 0);
}
