//! Suspends, snapshots and forks. The tests that depend on the store run on each kind of store.

mod named;
mod unusable;

use std::fs;
use std::time::Duration;

use hearth_harness::{at_once, eventually};
use serde_json::json;

use crate::runtime::link_own_cache;
use crate::*;

on_both_stores!(
    five_incremental_suspends_lose_nothing_without_the_cache,
    children_keep_unsynced_files_after_their_parent_is_collected,
    a_streaming_exec_goes_on_through_three_forks,
    fifty_requests_during_a_suspend_are_served_by_one_wake,
    a_suspend_that_fails_at_any_step_leaves_the_same_sandbox_serving
);

fn five_incremental_suspends_lose_nothing_without_the_cache(mut server: Server) {
    // The base snapshot has these pages filled, so a wake that took zeroed pages from it would show.
    let main = format!("filled = bytearray(b'\\xaa' * (16 << 20))\n{PROBE}");
    server.start().without_idle_saves();
    server.deploy_folder(&server.folder("probe", &[("main.py", &main)])).success();
    server.in_session("a", "filled.__setitem__(slice(None), bytes(16 << 20))");
    let session = server.session("a");
    server.run(&session, "head -c 20M /dev/urandom > ~/noise");
    let stored_bytes = |shown: Value| shown["last_snapshot"]["stored_bytes"].as_u64().unwrap();
    let mut stored_before = stored_bytes(server.show(&session));

    for round in 1..=5 {
        assert_eq!(server.in_session("a", &format!("sh('echo {round} >> ~/notes') or len(calls) - 1")), round);
        // In the third round, the server's stop must do the suspending.
        if round != 3 {
            let stored = std::mem::take(&mut stored_before) + stored_bytes(server.act(&session, "suspend"));
            // The noise is in the memory image and in the saved files, but it is stored only once.
            let expected = if round == 1 { 20 << 20..26 << 20 } else { 0..3 << 20 };
            assert!(expected.contains(&stored), "{stored} bytes in round {round}");
        }
        fs::remove_dir_all(server.stop().data.join("cache")).unwrap();
        assert_eq!(server.start().show(&session)["state"], "suspended");
    }

    let state = server.in_session("a", "[sh('cat ~/notes'), any(filled), len(filled)]");
    assert_eq!(state, json!(["1\n2\n3\n4\n5\n", false, 16 << 20]));
    server.delete(&session);
    eventually(|| server.stored("snap"), Vec::is_empty);
}

fn children_keep_unsynced_files_after_their_parent_is_collected(mut server: Server) {
    let parent = server.start().create(json!({"env": {"KEPT": "yes"}, "memory": "256MiB"}));
    server.run(&parent, "mkdir many && cd many && for n in $(seq 500); do echo $n > $n; done");
    server.act(&parent, "pause");
    let mut children = server.fork(&parent, json!({"kind": "full", "count": 2}));
    children.extend(server.fork(&parent, json!({"kind": "disk", "count": 2})));
    assert_eq!(server.show(&parent)["state"], "paused");

    server.run(&parent, "rm -r many");
    let last_snapshot = server.act(&parent, "suspend")["last_snapshot"]["id"].take();
    server.delete(&parent);
    let is_collected = || server.stored("snap").iter().all(|object| !object.ends_with(last_snapshot.as_str().unwrap()));
    eventually(is_collected, |&is_collected| is_collected);

    for child in &children {
        server.run(child, &format!("echo {} > who", child.0));
    }
    server.stop().start();
    for child in &children {
        let state = server.run(child, "cat many/* | sort -u | wc -l; cat who; echo $KEPT");
        assert_eq!(state, format!("500\n{}\nyes\n", child.0));
        assert_eq!(server.show(child)["memory"], "256MiB");
        server.delete(child);
    }
}

fn a_streaming_exec_goes_on_through_three_forks(mut server: Server) {
    server.start();
    let parent = server.create_temporary(json!({}));
    // This prints each number on stdout, and at the end the last one on stderr.
    let counter = "n=0; until [ -e stop ]; do n=$((n+1)); echo $n; sleep 0.02; done; echo $n >&2";
    let mut stream = stream(&server, &parent, json!({"command": counter}));
    let children = [(); 3].map(|()| server.fork_temporary(&parent, json!({})));
    server.run(&parent, "touch stop");

    let (stdout, stderr, last_line) = stream.rest();
    let last_number: u32 = stderr.trim().parse().unwrap();
    assert_eq!(stdout, (1..=last_number).map(|number| format!("{number}\n")).collect::<String>());
    assert_eq!(last_line["exit_code"], 0);

    let in_child = server.get(&format!("/v1/sandboxes/{}/processes", children[0].0)).expect(200).json();
    assert_eq!(in_child["items"][0]["pid"], stream.pid);
    assert_eq!(in_child["items"][0]["running"], true);
}

fn fifty_requests_during_a_suspend_are_served_by_one_wake(mut server: Server) {
    server.start().without_idle_saves().deploy("session.concurrency = 50").success();
    at_once(10, |_| server.in_session("a", "next(counter)"));
    let session = server.session("a");
    let count = |_| {
        let reply = server.try_in_session("a", "next(counter)").expect(200);
        assert_eq!(reply.header("hearth-sandbox"), session.0);
        reply.json().as_u64().unwrap()
    };

    let storing = server.arm("store-written", "wait");
    let mut counts = std::thread::scope(|scope| {
        scope.spawn(|| server.act(&session, "suspend"));
        await_arrival(&storing);
        let requests = scope.spawn(|| at_once(50, count));
        // Nothing shows that the requests are waiting, so this gives them time to arrive.
        std::thread::sleep(Duration::from_millis(500));
        fs::remove_file(&storing).unwrap();
        requests.join().unwrap()
    });

    // A second wake of the same snapshot would repeat a number.
    counts.sort();
    assert_eq!(counts, Vec::from_iter(10..60));
    assert_eq!(server.show(&session)["start"], "wake");
}

fn a_suspend_that_fails_at_any_step_leaves_the_same_sandbox_serving(mut server: Server) {
    server.start().without_idle_saves().deploy("").success();
    for (count, point) in SAVING.into_iter().enumerate() {
        let reply = server.try_in_session("a", "next(counter)").expect(200);
        assert_eq!(reply.json(), count);
        assert_eq!(reply.header("hearth-start"), if count == 0 { "warm" } else { "reuse" });
        server.arm(point, "fail");
        server.try_act(&server.session("a"), "suspend", json!({})).expect_error(503, "unavailable", point);
    }
    assert_eq!(server.in_session("a", "next(counter)"), SAVING.len());
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn forks_that_wait_together_share_a_capture_that_began_after_they_asked() {
    let server = started();
    let source = server.without_idle_saves().create_temporary(json!({}));
    // This returns the child's files, and the id of the snapshot that it came from.
    let fork = || {
        let child = server.fork(&source, json!({})).remove(0);
        (server.run(&child, "ls"), server.show(&child)["last_snapshot"]["id"].take())
    };

    let storing = server.arm("store-written", "wait");
    let ((first_files, first_snapshot), waiters) = std::thread::scope(|scope| {
        let first = scope.spawn(fork);
        await_arrival(&storing);
        server.run(&source, "touch later");
        let waiters = scope.spawn(|| at_once(3, |_| fork()));
        // Nothing shows that the forks are waiting, so this gives them time to arrive.
        std::thread::sleep(Duration::from_secs(2));
        fs::remove_file(&storing).unwrap();
        (first.join().unwrap(), waiters.join().unwrap())
    });

    assert_eq!(first_files, "");
    for (files, snapshot) in &waiters {
        assert_eq!(files, "later\n");
        assert_ne!(*snapshot, first_snapshot);
        assert_eq!(*snapshot, waiters[0].1);
    }
}

#[test]
fn a_session_outlives_a_change_of_runsc_even_with_no_cache() {
    let mut server = unstarted();
    let runsc = link_own_cache(&mut server).join("runsc");
    server.set_variable("HEARTH_STORE__CACHE", "0B").set_variable("PATH", "/nonexistent").start().deploy("").success();
    server.in_session("a", "next(counter)");

    // Another process changes the file, because a child that this one forks meanwhile would keep it open for writing.
    server.stop();
    Output::of(std::process::Command::new("sh").args(["-c", r#"echo another build >> "$0""#]).arg(runsc)).success();
    server.allow_warning("the base snapshot").start();

    for count in [1, 2] {
        assert_eq!(server.in_session("a", "next(counter)"), count);
        server.act(&server.session("a"), "suspend");
    }
    assert_eq!(server.stored("toolkit").len(), 2);
}
