//! Crashes, deaths and a store that is down lose nothing that was saved, and nothing silently.

use std::io::Read;
use std::process::{Command, Stdio};

use hearth_harness::{at_once, eventually};
use rustix::process::Signal;
use serde_json::json;

use crate::*;

/// The session `a` must have counted this far, with no recovery.
#[track_caller]
fn assert_unbroken(server: &Server, count: usize) {
    let reply = server.try_in_session("a", "next(counter)").expect(200);
    assert_eq!((reply.json(), reply.header("hearth-recovered")), (count.into(), ""));
}

fn kill(server: &Server, sandbox: &Sandbox) {
    server
        .sentries()
        .iter()
        .filter(|sentry| sentry.arguments.contains(&sandbox.0))
        .for_each(|sentry| sentry.signal(Signal::KILL));
}

fn adopts_after_kill_9(mut server: Server) {
    server.start().deploy("").success();
    assert_unbroken(&server, 0);
    let paused = server.create(json!({}));
    let pid =
        server.exec(&paused, json!({"command": "echo before; cat", "background": true, "keep_stdin": true}))["pid"]
            .take();
    server.act(&paused, "pause");
    std::fs::remove_dir_all(server.crash().data.join("cache")).unwrap();
    assert_eq!(server.start().show(&paused)["state"], "paused");
    assert_unbroken(&server, 1);
    assert_eq!(server.run(&server.session("a"), "ls"), "hearth.toml\nmain.py\n");
    let process = format!("/v1/sandboxes/{}/processes/{pid}", paused.0);
    server.send(&format!("POST {process}/stdin?close=true"), &[], b"after").expect(204);
    assert_eq!(server.get(&process).expect(200).json()["stdout"], "before\nafter");
    assert_unbroken(server.stop().start(), 2);
}

#[test]
fn running_and_paused_sandboxes_are_adopted_after_kill_9() {
    adopts_after_kill_9(unstarted());
}

#[test]
fn an_ordinary_users_sandboxes_are_adopted_too() {
    let mut server = unstarted();
    server.drop_privileges();
    adopts_after_kill_9(server);
}

#[test]
fn a_crash_at_any_step_of_a_suspend_wake_fork_or_collection_loses_nothing() {
    let mut server = with_probe("pool.warm = 0");
    assert_unbroken(&server, 0);
    let session = server.session("a");
    let suspending = SAVING.into_iter().chain([
        "save-committed",
        "collect-condemned",
        "collect-manifest-deleted",
        "collect-pack-deleted",
    ]);
    let waking = ["wake-fetched", "wake-restored", "wake-committed"].map(|point| ("resume", point));
    let forking = ["fork-saved", "fork-recorded"].map(|point| ("fork", point));
    for (count, (action, point)) in suspending.map(|point| ("suspend", point)).chain(waking).chain(forking).enumerate()
    {
        // The next snapshot then needs nothing of one of this one's packs.
        server.run(&session, if point == "collect-pack-deleted" { "head -c 40M /dev/urandom > noise" } else { "true" });
        if action == "resume" || point == "collect-pack-deleted" {
            server.act(&session, "suspend");
        }
        if point == "collect-pack-deleted" {
            server.run(&session, "rm noise");
        }
        server.remember_processes();
        server.arm(point, "crash");
        let mut wire = server.wire();
        wire.send_head(&format!("POST /v1/sandboxes/{}/{action}", session.0), &[("X-API-Key", &server.key)]);
        let _ = wire.0.read_to_end(&mut Vec::new());
        assert!(!server.wait(), "{point}");
        assert_unbroken(server.start(), count + 1);
    }
    let all = server.api("GET /sandboxes", Value::Null).json()["items"].take();
    assert_eq!(all.as_array().unwrap().len(), 2);
    for sandbox in all.as_array().unwrap().iter().map(Sandbox::of) {
        server.run(&sandbox, "true");
        server.delete(&sandbox);
    }
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn a_wake_a_fork_or_a_collection_that_fails_can_be_done_again() {
    let mut server = with_probe("pool.warm = 0");
    server.allow_warning("the fail point");
    assert_unbroken(&server, 0);
    let session = server.session("a");
    server.act(&session, "suspend");
    for (action, point) in
        [("resume", "wake-fetched"), ("resume", "wake-restored"), ("fork", "fork-saved"), ("fork", "wake-restored")]
    {
        server.arm(point, "fail");
        server.try_act(&session, action, json!({})).expect_error(503, "unavailable", point);
        assert_eq!(
            (
                server.sandboxes().len(),
                server.api("GET /sandboxes", Value::Null).json()["items"].as_array().unwrap().len()
            ),
            (0, 1)
        );
    }
    assert_unbroken(&server, 1);
    let point = server.arm("collect-manifest-deleted", "fail");
    server.act(&session, "suspend");
    eventually(|| point.exists(), |&is_armed| !is_armed);
    assert_unbroken(&server, 2);
    server.delete(&session);
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn a_sandbox_that_dies_goes_back_to_its_last_snapshot_and_says_so_once() {
    let mut server = with_probe("");
    server.allow_warning("Its next use goes back to");
    assert_unbroken(&server, 0);
    let session = server.session("a");
    let recover = |server: &Server| {
        let reply = server.try_in_session("a", "next(counter)").expect(200);
        (reply.json(), reply.header("hearth-recovered").to_owned())
    };
    kill(&server, &session);
    let told = [(); 2]
        .map(|()| server.try_act(&session, "exec", json!({"command": "true"})).header("hearth-recovered").to_owned());
    assert_eq!(told, ["none", ""]);
    assert_eq!(recover(&server), (0.into(), "none".into()));
    let snapshot =
        server.try_act(&session, "snapshots", json!({})).expect(201).json()["id"].as_str().unwrap().to_owned();
    assert_unbroken(&server, 1);
    kill(server.crash(), &session);
    assert_eq!(server.start().show(&session)["state"], "failed");
    assert!(server.stop().start().show(&session)["failure"].as_str().unwrap().contains("was lost"));
    // The program's caller is told even if the server ends between the wake and that call.
    assert_eq!(server.act(&session, "resume")["failure"], Value::Null);
    assert_eq!(recover(server.crash().start()), (1.into(), snapshot));
    assert_unbroken(server.stop().start(), 2);
}

#[test]
fn a_fork_tries_again_when_its_source_dies_and_then_says_so() {
    let mut server = started();
    let source = server.allow_warning("Its next use goes back to").create(json!({}));
    let fork_with_deaths = |deaths: usize| {
        let halted = "capture-halted";
        let saved = "capture-files-saved";
        let mut point = server.arm(halted, "wait");
        std::thread::scope(|scope| {
            let fork = scope.spawn(|| server.try_act(&source, "fork", json!({})));
            for death in 1..=deaths {
                await_arrival(&point);
                kill(&server, &source);
                // The next try stops at the other point, as this one is still in use.
                let next = (death < deaths).then(|| server.arm(if death % 2 == 1 { saved } else { halted }, "wait"));
                std::fs::remove_file(&point).unwrap();
                point = next.unwrap_or_default();
            }
            fork.join().unwrap()
        })
    };
    assert_eq!(fork_with_deaths(3).expect(201).header("hearth-recovered"), "none");
    fork_with_deaths(4).expect_error(409, "conflict", "each of 4 captures");
}

#[test]
fn with_s3_down_a_sandbox_stays_usable_and_is_saved_once_it_is_back() {
    let mut server = unstarted();
    server.use_s3().allow_warning("S3 cannot be reached").start().deploy("").success();
    assert_unbroken(&server, 0);
    let session = server.session("a");
    server.s3.as_mut().unwrap().stop();
    at_once(2, |number| {
        server.try_act(&session, ["suspend", "fork"][number], json!({})).expect_error(
            503,
            "unavailable",
            "S3 cannot be reached",
        )
    });
    assert_unbroken(&server, 1);

    server.signal(Signal::TERM);
    assert!(server.wait() && server.sentries().len() == 1);
    assert_eq!(server.start().show(&session)["state"], "paused");
    assert_unbroken(&server, 2);

    server.api(&format!("PATCH /sandboxes/{}", session.0), json!({"suspend_after": "1s"})).expect(200);
    eventually(|| server.cli(&["logs", "probe"]).success(), |log| log.contains("an automatic suspend failed"));
    server.s3.as_mut().unwrap().start();
    server.await_state(&session, "suspended");
    assert_unbroken(&server, 3);
    let moved = Output::of(server.stop().command(&["serve"]).env("HEARTH_STORE__URL", "s3://bucket/other"));
    moved.failure(1, "copy all of s3://bucket/a prefix there");
    assert!(!server.start().log().contains("rebuilt"), "an outage was taken for a damaged base snapshot");
}

#[test]
fn with_the_store_full_a_sandbox_stays_usable_and_is_saved_once_there_is_room() {
    let mut server = with_probe("pool.warm = 0");
    let store = server.stop().data.join("store");
    let mount = server.root.path().join("small");
    // A small filesystem that needs no root, reached through the process whose namespace has it.
    let script = r#"mkdir "$1" && mount -t tmpfs -o size=400m tmpfs "$1" && cp -r "$0/." "$1" && rm -r "$0" &&
        ln -s "/proc/$$/root$1" "$0" && read -r _"#;
    let mut holder = Command::new("unshare");
    let mut holder =
        holder.args(["-Urm", "sh", "-c", script]).args([&store, &mount]).stdin(Stdio::piped()).spawn().unwrap();
    eventually(|| store.is_symlink(), |&is| is);

    assert_unbroken(server.allow_warning("No space left").start(), 0);
    let session = server.session("a");
    let ballast = store.join("ballast");
    std::io::copy(&mut std::io::repeat(0), &mut std::fs::File::create(&ballast).unwrap()).unwrap_err();
    server.try_act(&session, "suspend", json!({})).expect_error(503, "unavailable", "No space left");
    assert_unbroken(&server, 1);
    eventually(|| server.stored("snap"), Vec::is_empty);
    std::fs::remove_file(ballast).unwrap();
    server.act(&session, "suspend");
    assert_unbroken(server.stop().start(), 2);
    server.stop();
    holder.wait().unwrap();
}
