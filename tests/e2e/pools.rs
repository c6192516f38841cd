//! Warm pools.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hearth_harness::{at_once, eventually, processes};
use rustix::process::Signal;
use serde_json::json;

use crate::*;

fn start_of_next_request(server: &Server) -> String {
    server.get("/fn/probe").expect(200).header("hearth-start").into()
}

#[test]
fn a_pool_answers_warm_then_reuses_and_refills() {
    let server = with_probe("");
    server.await_warm("probe", 2);
    assert_eq!([(); 3].map(|()| start_of_next_request(&server)), ["warm", "reuse", "reuse"]);
    eventually(|| server.pool("probe"), |pool| *pool == json!({"warm": 2, "busy": 0, "live": 3, "queued": 0}));

    server.deploy("pool.warm = 0").success();
    server.await_warm("probe", 0);
    assert_eq!([(); 2].map(|()| start_of_next_request(&server)), ["restore", "reuse"]);
}

fn idle_sandboxes_do_not_run(mut server: Server) {
    let spin = "command = 'while :; do sleep 0.01; done & exec python3 main.py'";
    server.start().deploy(spin).success();
    assert_eq!(
        server.shell("echo $(id -u) $HOME; echo '#' >> main.py; touch new && echo wrote"),
        "1000 /home/sandbox\nwrote\n"
    );
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 2);
    let used =
        || processes::descendants(server.process().pid).iter().map(|process| process.cpu_time()).sum::<Duration>();
    let stands_still = || {
        let before = used();
        std::thread::sleep(Duration::from_millis(500));
        used() == before
    };
    eventually(stands_still, |&is_still| is_still);
    assert_eq!(server.shell("ls new"), "new\n");
}

#[test]
fn unused_and_resting_sandboxes_are_frozen() {
    idle_sandboxes_do_not_run(unstarted());
}

#[test]
fn an_ordinary_users_sandboxes_are_frozen_too_even_in_a_deep_data_dir() {
    let mut server = unstarted();
    server.drop_privileges().data.push("a folder with a long name, ".repeat(5) + "for no socket's path to fit");
    idle_sandboxes_do_not_run(server);
}

#[test]
fn a_burst_never_gets_more_than_max_sandboxes() {
    let server = with_probe("pool = { warm = 1, max = 2 }");
    let sandboxes = at_once(100, |_| {
        let reply = server.try_eval("time.sleep(0.02)").expect(200);
        assert!(server.sandboxes().len() <= 2);
        reply.header("hearth-sandbox").to_owned()
    });
    assert!(sandboxes.into_iter().collect::<HashSet<_>>().len() <= 2);
}

#[test]
fn a_dead_sandbox_is_replaced() {
    let mut server = with_probe("");
    server.allow_warning("its process ended").await_warm("probe", 2);
    let dead = server.sandboxes();
    server.sentries().iter().for_each(|sentry| sentry.signal(Signal::KILL));
    eventually(|| server.sandboxes(), |sandboxes| sandboxes.iter().all(|sandbox| !dead.contains(sandbox)));
    server.await_warm("probe", 2);
    assert_eq!(start_of_next_request(&server), "warm");
}

#[test]
fn callers_do_not_notice_sandboxes_that_were_killed_just_before() {
    let mut server = with_probe("");
    server.allow_warning("the sandbox was lost");
    for _ in 0..5 {
        server.get("/fn/probe").expect(200);
        eventually(|| server.pool("probe"), |pool| pool["warm"] == 2 && pool["live"] == 3);
        server.sentries().iter().for_each(|sentry| sentry.signal(Signal::KILL));
        assert_eq!(server.eval("len(calls)"), 1);
    }
}

#[test]
fn a_request_that_reached_the_function_is_never_sent_again() {
    let mut server = with_probe("");
    server.allow_warning("exited with code 1").try_eval("print('ran') or os._exit(1)").expect_error(
        502,
        "function_failed",
        "exited",
    );
    server.stop().start();
    assert_eq!(server.cli(&["logs", "probe"]).success().matches("stdout ran").count(), 1);
}

#[test]
fn concurrency_and_the_queue_hold_exactly_and_waiters_are_served_in_order() {
    let server = with_probe("concurrency = 2\npool = { max = 1, queue = 3 }");
    let _held = server.occupy();
    let mut passing =
        server.script("POST", &[("Content-Length", "1")], &format!(r"{STREAM}; read(1); write(b'0\r\n\r\n')"));
    passing.head().expect(200);
    let waiters = [1, 2, 3].map(|place| {
        let waiter = server.script("GET", &[], "self.answer(len(calls))");
        eventually(|| server.pool("probe"), |pool| pool["queued"] == place);
        waiter
    });
    let refused = server.get("/fn/probe");
    refused.expect_error(429, "overloaded", "the queue is full");
    assert_eq!(refused.header("retry-after"), "1");
    passing.write(b"x");
    assert_eq!(waiters.map(|mut waiter| waiter.reply().expect(200).json()), [3, 4, 5]);
}

#[test]
fn deploys_and_rollbacks_under_load_fail_no_request() {
    let server = with_probe("pool.max = 3");
    let is_done = AtomicBool::new(false);
    let changes = [&["deploy", "functions/probe"][..], &["function", "rollback", "probe"]].repeat(2);
    at_once(5, |number| {
        while number > 0 && !is_done.load(Ordering::Relaxed) {
            server.eval("time.sleep(0.01)");
        }
        if number == 0 {
            let served =
                |change| (server.cli(change).code, server.get("/fn/probe").header("hearth-version").to_owned());
            let outcomes: Vec<_> = changes.iter().copied().map(served).collect();
            is_done.store(true, Ordering::Relaxed);
            assert_eq!(outcomes, ["2", "1", "3", "2"].map(|version| (0, version.into())));
        }
    });
}

/// Each sandbox of `probe` and `other` holds about 175 MiB, and the host has room for three.
fn on_a_small_host(settings: &str) -> Server {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__MEMORY", "790MiB").start();
    let main = format!("ballast = b'x' * (150 << 20)\n{PROBE}");
    for (name, settings) in [("other", "pool.warm = 0"), ("probe", settings)] {
        server.deploy_folder(&server.folder(name, &[("main.py", &main), ("hearth.toml", settings)])).success();
    }
    server
}

#[test]
fn idle_sandboxes_fill_only_the_memory_budget_and_make_way() {
    let server = on_a_small_host("pool.warm = 8");
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 3);
    let held = [(); 3].map(|()| {
        let mut wire = server.wire();
        let script = format!("{STREAM}; time.sleep(600)");
        wire.send_head("GET /fn/other", &[("X-API-Key", &server.key), ("X-Script", &script)]).head().expect(200);
        wire
    });
    assert!(server.sandboxes().len() <= 4);
    eventually(|| server.pool("probe"), |pool| pool["live"] == 0);
    drop(held);
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 3);
}

#[test]
fn a_busy_function_cannot_starve_another_of_memory() {
    let server = on_a_small_host("pool.warm = 0");
    let is_done = AtomicBool::new(false);
    at_once(9, |number| {
        while number > 0 && !is_done.load(Ordering::Relaxed) {
            server.eval("time.sleep(0.1)");
        }
        if number == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                eventually(|| server.pool("probe"), |pool| pool["busy"].as_u64() >= Some(3) && pool["queued"] != 0);
                server.get("/fn/other").expect(200);
            }));
            is_done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        }
    });
}
