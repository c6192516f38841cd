//! A program cannot tell that it has stood still for a snapshot.

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

#[test]
fn no_snapshot_interrupts_a_blocking_call_or_sends_a_signal() {
    let server = started();
    let sandbox = server.create(json!({}));
    let program = include_str!("blocking_calls.py");
    server.run(&sandbox, &format!("cat >waits.py <<'END'\n{program}END\ntouch seen; python3 waits.py >>seen 2>&1 &"));
    eventually(|| server.run(&sandbox, "cat seen"), |seen| !seen.is_empty());

    server.try_act(&sandbox, "snapshots", json!({"kind": "disk"})).expect(201);
    let child = server.fork(&sandbox, json!({})).remove(0);
    server.act(&sandbox, "suspend");
    for sandbox in [sandbox, child] {
        assert_eq!(server.run(&sandbox, "sleep 0.5; cat seen"), "waiting\n");
    }
}
