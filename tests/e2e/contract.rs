//! What every runtime must do. `tests/firecracker` runs these on microVMs, where a start may take minutes under
//! emulation, so each test covers much with one server.

use std::fs;
use std::time::{Duration, SystemTime};

use hearth_harness::eventually;
use serde_json::json;

use crate::outside::*;
use crate::*;

const SETTINGS: &str = "timeout = '5m'\npool.warm = 1";
const MEMORY: u64 = 512 << 20;

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

#[test]
fn a_session_from_the_pool_keeps_its_memory_its_zeros_and_an_unsynced_file() {
    let mut server = started();
    let main = format!("filled = bytearray(b'\\xaa' * (16 << 20))\n{PROBE}");
    server.deploy_folder(&server.folder("probe", &[("main.py", &main), ("hearth.toml", SETTINGS)])).success();
    server.await_warm("probe", 1);
    assert_eq!(server.try_eval("all(filled)").expect(200).header("hearth-start"), "warm");
    server.in_session("a", "filled.__setitem__(slice(None), bytes(16 << 20))");
    let session = server.session("a");
    assert_eq!(server.show(&session)["runtime"], hearth_harness::runtime());
    let step = |server: &Server, count: usize, start: &str| {
        let note =
            format!("open('notes', 'a').write('{count}') and [next(counter), open('notes').read(), filled.count(0)]");
        let reply = server.try_in_session("a", &note).expect(200);
        assert_eq!((reply.json(), reply.header("hearth-start")), (json!([count, &"01234"[..=count], 16 << 20]), start));
    };
    step(&server, 0, "reuse");
    for round in 1..=3 {
        let stored = server.act(&session, "suspend")["last_snapshot"]["stored_bytes"].as_u64().unwrap();
        println!("suspend {round} stored {stored} bytes, with {MEMORY} of memory");
        assert!(stored < MEMORY / 50, "{stored}");
        // The last wake has only what the store has.
        if round == 3 {
            fs::remove_dir_all(server.stop().data.join("cache")).unwrap();
            server.start();
        }
        step(&server, round, "wake");
    }
    server.act(&session, "pause");
    step(&server, 4, "resume");
}

#[test]
fn the_children_of_a_fork_have_their_own_disks_the_right_time_and_other_randomness() {
    let server = started();
    let parent = server.create(json!({}));
    let bytes: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let file = |sandbox: &Sandbox| format!("/v1/sandboxes/{}/files/home/sandbox/data", sandbox.0);
    assert!(server.send(&format!("PUT {}", file(&parent)), &[], &bytes).status < 300);
    assert_eq!(server.run(&parent, "wc -c < data"), "1048576\n");
    let mut stream = stream(&server, &parent, json!({"command": "echo before; cat", "keep_stdin": true}));

    server.try_act(&parent, "snapshots", json!({"name": "old"})).expect(201);
    let mut children = server.fork(&parent, json!({"count": 2}));
    std::thread::sleep(Duration::from_secs(3));
    children.push(server.create(json!({"snapshot": "old"})));
    children.extend(server.fork(&parent, json!({"kind": "disk"})));
    let mut randoms = std::collections::HashSet::new();
    for (number, child) in children.iter().enumerate() {
        let before = now();
        let seen = server.run(child, "date +%s.%N; od -An -N16 -tx1 /dev/urandom");
        let (time, random) = seen.split_once('\n').unwrap();
        assert!((before - 1.0..now() + 1.0).contains(&time.parse().unwrap()), "{time} is not about {before}");
        assert!(randoms.insert(random.to_owned()));
        server.run(child, "cat /run/hearth/sandbox-id > who; sync");
        let has_memory = server.run(child, "cat /proc/[0-9]*/cmdline").contains("echo before");
        assert_eq!(has_memory, number < 3);
    }
    for child in &children {
        assert_eq!(server.run(child, "dd if=who iflag=nocache count=0 status=none; cat who").trim(), child.0);
        assert!(server.get(&file(child)).body == bytes);
    }
    assert_eq!(server.run(&parent, "ls"), "data\n");
    server
        .send(&format!("POST /v1/sandboxes/{}/processes/{}/stdin?close=true", parent.0, stream.pid), &[], b"after")
        .expect(204);
    assert_eq!(stream.rest().0, "before\nafter");
    children.iter().for_each(|child| server.delete(child));
}

#[test]
fn running_and_paused_sandboxes_are_adopted_with_their_memory() {
    let mut server = with_probe(SETTINGS);
    let count = |server: &Server| ["a", "b"].map(|name| server.in_session(name, "next(counter)"));
    assert_eq!(count(&server), [0, 0]);
    server.act(&server.session("b"), "pause");
    fs::remove_dir_all(server.crash().data.join("cache")).unwrap();
    server.start();
    assert_eq!(["a", "b"].map(|name| server.show(&server.session(name))["state"].take()), ["running", "paused"]);
    assert_eq!(count(&server), [1, 1]);
    // A capture that is thrown away must not leave a gap in the next.
    server.arm("capture-done", "fail");
    server.try_act(&server.session("a"), "suspend", json!({})).expect_error(503, "unavailable", "capture-done");
    assert_eq!(count(server.stop().start()), [2, 2]);
}

#[test]
fn root_is_confined_and_limits_hold() {
    let mut server = started();
    let sandbox = server.allow_warning("out of memory").create(json!({"memory": "128MiB", "disk": "16MiB"}));
    let as_root = |line: &str| server.exec(&sandbox, json!({"command": line, "user": "root"}));
    assert_eq!(
        as_root("touch /etc/mine; ls /sys/class/net; ls /dev | grep -E '^(vd|mem|kmsg|console|ttyS|vsock)'; hostname")
            ["stdout"]
            .as_str()
            .unwrap()
            .replace("lo\n", ""),
        "sandbox\n"
    );
    for forbidden in [
        "mknod /disk b 254 0 && head -c1 /disk",
        "unshare -Um true",
        "ls /proc/1/root/disk/upper",
        "echo /x > /proc/sys/kernel/core_pattern",
        "echo h > /proc/sysrq-trigger",
        "date -s @0",
    ] {
        assert_ne!(as_root(forbidden)["exit_code"], 0, "{forbidden}");
    }
    let filled = server.exec(&sandbox, json!({"command": "head -c 40M /dev/zero > big; wc -c < big; rm big"}));
    let bytes: u64 = filled["stdout"].as_str().unwrap().trim().parse().unwrap();
    assert!(
        (15 << 20..17 << 20).contains(&bytes) && filled["stderr"].as_str().unwrap().contains("No space"),
        "{filled}"
    );
    let eaten = server.try_act(
        &sandbox,
        "exec",
        json!({"command": "python3 -c \"import time; b = b'x' * (400 << 20); time.sleep(600)\""}),
    );
    assert!(eaten.json()["out_of_memory"] == true || eaten.text().contains("out of memory at 128MiB"), "{eaten:?}");
    eventually(|| server.try_act(&sandbox, "exec", json!({"command": "true"})), |reply| reply.status == 200);

    // The snapshot, on its way to the disk, must not count as the sandbox's memory.
    let full = server.create(json!({"memory": "384MiB"}));
    let hold = "import time; b = b'x' * (300 << 20); open('held', 'w'); time.sleep(6000)";
    server.run(
        &full,
        &format!("python3 -c \"{hold}\" >/dev/null 2>&1 & echo $! >pid; until [ -e held ]; do sleep 1; done"),
    );
    server.act(&full, "suspend");
    assert_eq!(server.run(&full, "cat /proc/$(cat pid)/comm; kill $(cat pid)"), "python3\n");
}

#[test]
fn egress_works_in_a_fork_and_after_a_wake_where_old_connections_fail_at_once() {
    let (server, internet) = connected(&["api", "plain", "closed"]);
    let parent = server.create(json!({"credentials": [bearer("api")], "egress": {"allow": ["plain.mock.test"]}}));
    let check = |sandbox: &Sandbox| {
        assert_eq!(held_outcomes(&server, sandbox), "ConnectionResetError ".repeat(2));
        for way in ["", DIRECT] {
            assert!(
                curl(&server, sandbox, &format!("{way} https://api.mock.test/reflect/body"))
                    .starts_with("Bearer hearth-")
            );
            assert_eq!(internet["api"].last().headers["authorization"], format!("Bearer {SECRET}"));
            assert!(curl(&server, sandbox, &format!("{way} http://closed.mock.test")).contains("egress_denied"));
        }
    };
    hold_connections(&server, &parent);
    check(&server.fork(&parent, json!({}))[0]);
    internet["plain"].gate.add_permits(2);
    assert_eq!(held_outcomes(&server, &parent).matches("second").count(), 2);
    hold_connections(&server, &parent);
    server.act(&parent, "suspend");
    check(&parent);
    assert_eq!(internet["closed"].connections(), 0);
}

#[test]
fn a_built_template_has_what_its_steps_wrote_and_lacks_what_they_removed() {
    let server = started();
    let steps = "rm -r /etc/debian_version /usr/share/common-licenses; mkdir /usr/share/common-licenses; \
                 echo new > /usr/share/common-licenses/a; ln /usr/share/common-licenses/a /b; truncate -s 1M /holes; echo x >> /holes";
    server.build("cut", &format!("from = 'base'\nsteps = [{steps:?}]")).success();
    let look = "ls /etc/debian_version /usr/share/common-licenses/* 2>&-; cat /b; tr -d '\\0' < /holes; wc -c < /holes";
    assert_eq!(
        server.run(&server.create(json!({"template": "cut"})), look),
        "/usr/share/common-licenses/a\nnew\nx\n1048578\n"
    );
}
