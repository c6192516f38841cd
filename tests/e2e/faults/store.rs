//! The store is unreachable or full.

use std::fs::{self, File};
use std::io;
use std::process::{Child, Command, Stdio};

use hearth_harness::{Shared, at_once, eventually};
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// What was seen, in this order, while S3 went down and came back.
struct Outage {
    suspend_and_fork: Vec<Reply>,
    count_after_refusals: Count,
    stopped_cleanly: bool,
    sentries_after_stop: usize,
    state_after_restart: Value,
    count_after_restart: Count,
    count_after_automatic_suspend: Count,
    start_on_another_prefix: Output,
    server_log: String,
}

static OUTAGE: Shared<Outage> = Shared::new(|| {
    let mut server = unstarted();
    server.use_s3().allow_warning("S3 cannot be reached").start().deploy("").success();
    let session = start_counting(&server);

    server.s3.as_mut().unwrap().stop();
    let suspend_and_fork = at_once(2, |number| server.try_act(&session, ["suspend", "fork"][number], json!({})));
    let count_after_refusals = next_count(&server);

    server.signal(Signal::TERM);
    let stopped_cleanly = server.wait();
    let sentries_after_stop = server.sentries().len();
    let state_after_restart = server.start().show(&session)["state"].take();
    let count_after_restart = next_count(&server);

    server.api(&format!("PATCH /sandboxes/{}", session.0), json!({"suspend_after": "1s"})).expect(200);
    eventually(|| server.cli(&["logs", "probe"]).success(), |log| log.contains("an automatic suspend failed"));
    server.s3.as_mut().unwrap().start();
    server.await_state(&session, "suspended");
    let count_after_automatic_suspend = next_count(&server);

    server.stop();
    let start_on_another_prefix = Output::of(server.command(&["serve"]).env("HEARTH_STORE__URL", "s3://bucket/other"));
    Outage {
        suspend_and_fork,
        count_after_refusals,
        stopped_cleanly,
        sentries_after_stop,
        state_after_restart,
        count_after_restart,
        count_after_automatic_suspend,
        start_on_another_prefix,
        server_log: server.start().log(),
    }
});

#[test]
fn with_s3_down_a_refused_save_leaves_the_sandbox_usable() {
    let outage = OUTAGE.get();
    for reply in &outage.suspend_and_fork {
        reply.expect_error(503, "unavailable", "S3 cannot be reached");
    }
    assert_eq!(outage.count_after_refusals, Count::unbroken(1));
}

#[test]
fn with_s3_down_a_stop_leaves_the_sandbox_paused_for_the_next_start() {
    let outage = OUTAGE.get();
    assert!(outage.stopped_cleanly);
    assert_eq!(outage.sentries_after_stop, 1);
    assert_eq!(outage.state_after_restart, "paused");
    assert_eq!(outage.count_after_restart, Count::unbroken(2));
}

#[test]
fn an_automatic_suspend_is_tried_again_until_s3_is_back() {
    assert_eq!(OUTAGE.get().count_after_automatic_suspend, Count::unbroken(3));
}

#[test]
fn a_server_refuses_to_start_on_another_s3_prefix() {
    OUTAGE.get().start_on_another_prefix.failure(1, "copy all of s3://bucket/a prefix there");
}

#[test]
fn an_outage_of_s3_is_not_taken_for_a_damaged_base_snapshot() {
    let log = &OUTAGE.get().server_log;
    assert!(!log.contains("rebuilt"), "{log}");
}

/// Moves a stopped server's store to a filesystem of 400 MiB, which lasts until the returned process's stdin closes.
///
/// The filesystem is mounted in a user namespace, so this needs no root. The server reaches it through `/proc`.
fn move_store_to_a_small_filesystem(server: &Server) -> Child {
    let store = server.data.join("store");
    let mount = server.root.path().join("small");
    let script = r#"mkdir "$1" && mount -t tmpfs -o size=400m tmpfs "$1" && cp -r "$0/." "$1" && rm -r "$0" &&
        ln -s "/proc/$$/root$1" "$0" && read -r _"#;
    let mut unshare = Command::new("unshare");
    unshare.args(["-Urm", "sh", "-c", script]).args([&store, &mount]).stdin(Stdio::piped());
    let holder = unshare.spawn().unwrap();
    eventually(|| store.is_symlink(), |&is_moved| is_moved);
    holder
}

#[test]
fn a_suspend_into_a_full_store_loses_nothing() {
    let mut server = with_probe("pool.warm = 0");
    let mut holder = move_store_to_a_small_filesystem(server.stop());
    let session = start_counting(server.allow_warning("No space left").start());

    let ballast = server.data.join("store/ballast");
    io::copy(&mut io::repeat(0), &mut File::create(&ballast).unwrap()).unwrap_err();
    server.try_act(&session, "suspend", json!({})).expect_error(503, "unavailable", "disk is full");
    assert_unbroken(&server, 1);
    eventually(|| server.stored("snap"), Vec::is_empty);

    fs::remove_file(ballast).unwrap();
    server.act(&session, "suspend");
    assert_unbroken(server.stop().start(), 2);
    server.stop();
    holder.wait().unwrap();
}
