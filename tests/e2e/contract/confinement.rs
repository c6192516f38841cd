//! Even root stays inside its sandbox, and inside the sandbox's limits.

use hearth_harness::eventually;
use serde_json::json;

use super::SERVER;
use crate::*;

/// The settings of a sandbox whose limits are quickly reached.
fn small() -> Value {
    json!({"memory": "128MiB", "disk": "16MiB"})
}

#[test]
fn root_sees_nothing_of_the_host() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(small());
    let line = "touch /etc/mine; ls /sys/class/net; ls /dev | grep -E '^(vd|mem|kmsg|console|ttyS|vsock)'; hostname";

    let found = server.exec(&sandbox, json!({"command": line, "user": "root"}));

    // Only some runtimes list the loopback interface.
    assert_eq!(found["stdout"].as_str().unwrap().replace("lo\n", ""), "sandbox\n");
}

#[test]
fn root_has_no_power_over_the_sandboxs_kernel() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(small());
    for forbidden in [
        "mknod /disk b 254 0 && head -c1 /disk",
        "unshare -Um true",
        "ls /proc/1/root/disk/upper",
        "echo /x > /proc/sys/kernel/core_pattern",
        "echo h > /proc/sysrq-trigger",
        "date -s @0",
    ] {
        assert_ne!(server.exec(&sandbox, json!({"command": forbidden, "user": "root"}))["exit_code"], 0, "{forbidden}");
    }
}

#[test]
fn the_disk_fills_at_its_limit() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(small());

    let filled = server.exec(&sandbox, json!({"command": "head -c 40M /dev/zero > big; wc -c < big; rm big"}));

    let written: u64 = filled["stdout"].as_str().unwrap().trim().parse().unwrap();
    assert!((15 << 20..17 << 20).contains(&written), "{filled}");
    assert_contains(filled["stderr"].as_str().unwrap(), "No space");
}

#[test]
fn a_sandbox_serves_again_after_it_ran_out_of_memory() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(small());
    let hog = "python3 -c \"import time; b = b'x' * (400 << 20); time.sleep(600)\"";

    // Either the command alone is killed, or the whole sandbox is.
    let killed = server.try_act(&sandbox, "exec", json!({"command": hog}));
    assert!(killed.json()["out_of_memory"] == true || killed.text().contains("out of memory at 128MiB"), "{killed:?}");

    eventually(|| server.try_act(&sandbox, "exec", json!({"command": "true"})), |reply| reply.status == 200);
}

#[test]
fn writing_a_snapshot_does_not_count_against_the_sandboxs_memory() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"memory": "384MiB"}));
    let hold = "import time; b = b'x' * (300 << 20); open('held', 'w'); time.sleep(6000)";
    let start = format!("python3 -c \"{hold}\" >/dev/null 2>&1 & echo $! >pid; until [ -e held ]; do sleep 0.2; done");
    server.run(&sandbox, &start);

    server.act(&sandbox, "suspend");

    assert_eq!(server.run(&sandbox, "cat /proc/$(cat pid)/comm; kill $(cat pid)"), "python3\n");
}
