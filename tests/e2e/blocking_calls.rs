//! A program cannot tell that it was halted for a snapshot.

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

/// Waits in each blocking call. It writes `waiting` to the file `seen`, and then a line for each interruption.
const PROGRAM: &str = include_str!("blocking_calls.py");

#[test]
fn no_snapshot_disturbs_a_blocking_call() {
    let server = started();
    let parent = server.create_temporary(json!({}));
    server.run(&parent, &format!("cat >waits.py <<'END'\n{PROGRAM}END\ntouch seen; python3 waits.py >>seen 2>&1 &"));
    eventually(|| server.run(&parent, "cat seen"), |seen| !seen.is_empty());

    server.try_act(&parent, "snapshots", json!({"kind": "disk"})).expect(201);
    let child = server.fork_temporary(&parent, json!({}));
    server.act(&parent, "suspend");

    // The sleep gives an interrupted thread time to write its line.
    assert_eq!(server.run(&parent, "sleep 0.5; cat seen"), "waiting\n");
    assert_eq!(server.run(&child, "sleep 0.5; cat seen"), "waiting\n");
}
