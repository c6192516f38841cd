//! Suspends, snapshots and forks, on each kind of store.

use std::fs;

use hearth_harness::{at_once, eventually};
use serde_json::json;

use crate::*;

on_both_stores!(
    five_rounds_with_an_emptied_cache_lose_nothing_and_store_little,
    children_keep_unsynced_files_after_their_parent_is_collected,
    a_streaming_exec_goes_on_through_three_forks,
    fifty_requests_cause_one_wake_and_one_during_a_suspend_is_served,
    a_suspend_that_fails_at_any_step_leaves_the_same_sandbox_serving
);

fn five_rounds_with_an_emptied_cache_lose_nothing_and_store_little(mut server: Server) {
    let main = format!("filled = bytearray(b'\\xaa' * (16 << 20))\n{PROBE}");
    server.start();
    server.deploy_folder(&server.folder("probe", &[("main.py", &main)])).success();
    server.in_session("a", "filled.__setitem__(slice(None), bytes(16 << 20))");
    let session = server.session("a");
    server.run(&session, "head -c 20M /dev/urandom > ~/noise");
    for round in 1..=5 {
        assert_eq!(server.in_session("a", &format!("sh('echo {round} >> ~/notes') or len(calls) - 1")), round);
        // In one round the server's stop must do the suspending.
        if round != 3 {
            let stored = server.act(&session, "suspend")["last_snapshot"]["stored_bytes"].as_u64().unwrap();
            // The file is in the image and in the saved files, and is stored once.
            assert!(
                if round == 1 { (20 << 20..26 << 20).contains(&stored) } else { stored < 3 << 20 },
                "{stored} in round {round}"
            );
        }
        fs::remove_dir_all(server.stop().data.join("cache")).unwrap();
        assert_eq!(server.start().show(&session)["state"], "suspended");
    }
    assert_eq!(
        server.in_session("a", "[sh('cat ~/notes'), any(filled), len(filled)]"),
        json!(["1\n2\n3\n4\n5\n", false, 16 << 20])
    );
    server.delete(&session);
    eventually(|| server.stored("snap"), Vec::is_empty);
}

fn children_keep_unsynced_files_after_their_parent_is_collected(mut server: Server) {
    let parent = server.start().create(json!({"env": {"KEPT": "yes"}, "memory": "256MiB"}));
    server.run(&parent, "mkdir many && cd many && for n in $(seq 500); do echo $n > $n; done");
    server.act(&parent, "pause");
    let children: Vec<_> =
        ["full", "disk"].iter().flat_map(|kind| server.fork(&parent, json!({"kind": kind, "count": 2}))).collect();
    assert_eq!(server.show(&parent)["state"], "paused");
    server.run(&parent, "rm -r many");
    let last = server.act(&parent, "suspend")["last_snapshot"]["id"].take();
    server.delete(&parent);
    eventually(
        || server.stored("snap"),
        |objects| objects.iter().all(|object| !object.ends_with(last.as_str().unwrap())),
    );
    for child in &children {
        server.run(child, &format!("echo {} > who", child.0));
    }
    server.stop().start();
    for child in &children {
        assert_eq!(
            server.run(child, "cat many/* | sort -u | wc -l; cat who; echo $KEPT"),
            format!("500\n{}\nyes\n", child.0)
        );
        assert_eq!(server.show(child)["memory"], "256MiB");
    }
}

fn a_streaming_exec_goes_on_through_three_forks(mut server: Server) {
    let parent = server.start().create(json!({}));
    let mut stream = stream(
        &server,
        &parent,
        json!({"command": "n=0; until [ -e stop ]; do n=$((n+1)); echo $n; sleep 0.02; done; echo $n >&2"}),
    );
    let children = [(); 3].map(|()| server.fork(&parent, json!({})).remove(0));
    server.run(&parent, "touch stop");
    let (stdout, stderr, last) = stream.rest();
    let count: u32 = stderr.trim().parse().unwrap();
    assert_eq!((stdout, &last["exit_code"]), ((1..=count).map(|number| format!("{number}\n")).collect(), &json!(0)));
    let listed = server.api(&format!("GET /sandboxes/{}/processes", children[0].0), Value::Null).expect(200).json();
    assert_eq!((&listed["items"][0]["pid"], &listed["items"][0]["running"]), (&stream.pid, &json!(true)));
}

fn fifty_requests_cause_one_wake_and_one_during_a_suspend_is_served(mut server: Server) {
    server.start().deploy("session.concurrency = 50").success();
    let count = "next(counter)";
    at_once(10, |_| server.in_session("a", count));
    let session = server.session("a");
    let point = server.arm("store-written", "wait");
    let mut counts = at_once(52, |number| {
        if number == 0 {
            server.act(&session, "suspend");
            return None;
        }
        await_arrival(&point);
        if number == 1 {
            std::thread::sleep(std::time::Duration::from_millis(500));
            fs::remove_file(&point).unwrap();
            return None;
        }
        let reply = server.try_in_session("a", count).expect(200);
        assert_eq!(reply.header("hearth-sandbox"), session.0);
        reply.json().as_u64()
    });
    counts.sort();
    assert_eq!(counts.into_iter().flatten().collect::<Vec<_>>(), (10..60).collect::<Vec<_>>());
    assert_eq!(server.show(&session)["start"], "wake");
}

fn a_suspend_that_fails_at_any_step_leaves_the_same_sandbox_serving(mut server: Server) {
    server.start().deploy("").success();
    for (count, point) in SAVING.into_iter().enumerate() {
        let reply = server.try_in_session("a", "next(counter)").expect(200);
        assert_eq!(
            (reply.json(), reply.header("hearth-start")),
            (count.into(), if count == 0 { "warm" } else { "reuse" })
        );
        server.arm(point, "fail");
        server.try_act(&server.session("a"), "suspend", json!({})).expect_error(503, "unavailable", point);
    }
    assert_eq!(server.in_session("a", "next(counter)"), SAVING.len());
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn a_disk_snapshot_keeps_every_kind_of_file_and_what_was_removed() {
    let server = started();
    let source = server.create(json!({"disk": "64MiB"}));
    let make = r#"mkdir -p /d/e && cd /d && echo a > "$(printf 'n\377\nl')" && echo b > one && ln one e/two && ln -s ../nowhere link && mkfifo pipe
        truncate -s 200M sparse && echo end >> sparse && : > empty && chown 7:8 one && chmod 4710 one && chmod 1500 e && touch -d @1000000 one e
        rm /usr/bin/curl && rm -r /etc/ssl && mkdir /etc/ssl && echo new > /etc/ssl/only && echo changed >> /etc/debian_version"#;
    let survey = "find /d /etc/ssl /etc/debian_version ! -type d -printf '%p %y %m %U %G %n %s %l\\n' -o -printf '%p %m\\n' | sort; stat -c %Y /d/one /d/e; cksum /d/sparse /d/one; ls /usr/bin/curl";
    let as_root =
        |sandbox: &Sandbox, line| server.exec(sandbox, json!({"command": line, "user": "root", "encoding": "base64"}));
    assert_eq!(as_root(&source, make)["exit_code"], 0);
    let expected = as_root(&source, survey);
    assert_eq!(expected["exit_code"], 2);

    let take = |kind: &str| server.try_act(&source, "snapshots", json!({"kind": kind, "name": kind}));
    server.run(&source, "truncate -s 900G /tmp/vast");
    take("disk").expect_error(503, "unavailable", "cannot save /tmp/vast: sparse files");
    server.run(&source, "rm /tmp/vast");
    take("disk").expect(201);
    take("disk").expect_error(409, "conflict", "named \"disk\" already");
    server.act(&source, "suspend");
    assert!(take("full").expect(201).json()["stored_bytes"].as_u64() < Some(100_000));
    assert_eq!(server.show(&source)["state"], "suspended");
    server.delete(&source);
    server.api("POST /sandboxes", json!({"snapshot": "full", "disk": "1GiB"})).expect_error(
        400,
        "invalid",
        "fixes `disk`",
    );
    for (snapshot, start) in [("disk", "boot"), ("full", "restore")] {
        let copy = server.create(json!({"snapshot": snapshot}));
        server.cli(&["snapshot", "rm", snapshot]).success();
        server.api(&format!("GET /snapshots/{snapshot}"), Value::Null).expect_error(404, "not_found", "no snapshot");
        assert_eq!(server.show(&copy)["last_snapshot"]["name"], Value::Null);
        assert_eq!((&as_root(&copy, survey), &server.show(&copy)["start"]), (&expected, &json!(start)));
        server.delete(&copy);
    }
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn forks_that_wait_together_share_a_capture_that_began_after_they_asked() {
    let server = started();
    let source = server.create(json!({}));
    let point = server.arm("store-written", "wait");
    let snapshots = at_once(5, |number| {
        if number > 0 {
            await_arrival(&point);
            server.run(&source, &format!("touch {number}"));
        }
        if number == 4 {
            eventually(|| server.run(&source, "ls"), |files| files.lines().count() == 4);
            std::thread::sleep(std::time::Duration::from_secs(2));
            fs::remove_file(&point).unwrap();
            return Value::Null;
        }
        let child = server.fork(&source, json!({})).remove(0);
        assert_eq!(server.run(&child, "ls").is_empty(), number == 0);
        server.show(&child)["last_snapshot"]["id"].take()
    });
    assert!(
        snapshots[0] != snapshots[1] && snapshots[1] == snapshots[2] && snapshots[2] == snapshots[3],
        "{snapshots:?}"
    );
}

#[test]
fn a_damaged_snapshot_is_refused_and_kept_and_its_files_can_be_had() {
    let mut server = with_probe("");
    server.in_session("a", "sh('echo kept > ~/notes') or next(counter)");
    let session = server.session("a");
    let snapshot = server.act(&session, "suspend")["last_snapshot"]["id"].take();
    // The last block of a snapshot holds only its memory image's pages.
    let keys = fs::read_dir(&server.stop().stored("snap")[0]).unwrap().map(|key| key.unwrap().path());
    let pack = keys.filter(|key| !key.ends_with("manifest")).max().unwrap();
    let mut bytes = fs::read(&pack).unwrap();
    bytes.iter_mut().rev().take(8).for_each(|byte| *byte = !*byte);
    fs::write(pack, bytes).unwrap();

    server.allow_warning("cannot be restored here").start();
    server.try_in_session("a", "1").expect_error(503, "snapshot_unusable", "is damaged");
    server.try_act(&session, "fork", json!({})).expect_error(503, "snapshot_unusable", "of the kind `disk`");
    assert_eq!(server.api("GET /sandboxes", Value::Null).json()["items"][0]["last_snapshot"]["id"], snapshot);
    server.fork(&session, json!({"kind": "disk", "session": "b"}));
    server.cli(&["sandbox", "resume", "probe/a", "--kind", "disk"]).success();
    server.stop().start();
    for name in ["a", "b"] {
        assert_eq!(server.in_session(name, "[sh('cat ~/notes'), next(counter)]"), json!(["kept\n", 0]));
    }
}

#[test]
fn a_snapshot_of_another_cpu_or_guest_is_refused_with_the_cause() {
    let mut server = with_probe("pool.warm = 0");
    server.allow_warning("cannot be restored here").in_session("a", "sh('echo kept > ~/notes')");
    let snapshot = server.act(&server.session("a"), "suspend")["last_snapshot"]["id"].as_str().unwrap().to_owned();
    let path = server.data.join("store").join(&snapshot).join("manifest");
    let original: Value = serde_json::from_slice(&zstd::decode_all(&fs::read(&path).unwrap()[..]).unwrap()).unwrap();
    for (field, value, cause) in [
        ("cpu_features", json!(["abacus"]), "needs the CPU feature abacus"),
        ("architecture", json!("vax"), "on vax"),
        ("guest_version", json!(999), "the guest is version 999"),
    ] {
        // As another host would have written it.
        let mut manifest = original.clone();
        manifest["about"][field] = value;
        let bytes = zstd::encode_all(manifest.to_string().as_bytes(), 1).unwrap();
        let update = format!("UPDATE objects SET digest = '{}' WHERE id = '{snapshot}'", blake3::hash(&bytes));
        server.stop().sql(&update);
        fs::write(&path, bytes).unwrap();
        server.start().try_in_session("a", "1").expect_error(503, "snapshot_unusable", cause);
    }
    server.try_act(&server.session("a"), "resume", json!({"kind": "disk"})).expect(200);
    assert_eq!(server.in_session("a", "sh('cat ~/notes')"), "kept\n");
}

#[test]
fn a_session_outlives_a_change_of_runsc_and_a_cache_that_holds_nothing() {
    let mut server = unstarted();
    let base = server.use_own_cache();
    std::os::unix::fs::symlink(&server.installed()[1], &base).unwrap();
    server.set_variable("HEARTH_STORE__CACHE", "0B").set_variable("PATH", "/nonexistent").start().deploy("").success();
    server.in_session("a", "next(counter)");
    server.stop();
    Output::of(
        std::process::Command::new("sh")
            .args(["-c", "echo another build >> runsc"])
            .current_dir(base.parent().unwrap()),
    )
    .success();
    server.allow_warning("the base snapshot").start();
    for count in 1..3 {
        assert_eq!(server.in_session("a", "next(counter)"), count);
        server.act(&server.session("a"), "suspend");
    }
    assert_eq!(server.stored("toolkit").len(), 2);
}
