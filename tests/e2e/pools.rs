//! Warm pools: how they fill, what they refuse, and how they share the host's memory.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hearth_harness::{Shared, at_once, eventually, processes};
use rustix::process::Signal;
use serde_json::json;

use crate::observability::function_log;
use crate::*;

/// A server for the tests that look only at their own function.
static SERVER: Shared<Server> = Shared::new(started);

/// Returns how the sandbox that serves the next request was started.
fn next_start(server: &Server, function: &str) -> String {
    server.get(&format!("/fn/{function}")).expect(200).header("hearth-start").into()
}

fn kill_all_sandboxes(server: &Server) {
    for sentry in server.sentries() {
        sentry.signal(Signal::KILL);
    }
}

/// Runs `check` while `callers` threads keep sending `expression` to the probe. Each of their calls must succeed.
fn under_load(server: &Server, callers: usize, expression: &str, check: impl FnOnce() + Send) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..callers {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    server.eval(expression);
                }
            });
        }
        // The check has a thread of its own, so that the callers stop even if it panics.
        let outcome = scope.spawn(check).join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_pool_replaces_the_one_warm_sandbox_that_serial_requests_take() {
    let server = SERVER.get();
    NamedProbe::deployed(&server, "serial", "");
    server.await_warm("serial", 2);
    assert_eq!([(); 3].map(|()| next_start(&server, "serial")), ["warm", "reuse", "reuse"]);
    eventually(|| server.pool("serial"), |pool| *pool == json!({"warm": 2, "busy": 0, "live": 3, "queued": 0}));
}

#[test]
fn without_warm_sandboxes_the_first_request_restores_one() {
    let server = SERVER.get();
    NamedProbe::deployed(&server, "cold", "pool.warm = 0");
    server.await_warm("cold", 0);
    assert_eq!([(); 2].map(|()| next_start(&server, "cold")), ["restore", "reuse"]);
}

fn assert_idle_sandboxes_are_frozen(mut server: Server) {
    let always_busy = "command = 'while :; do sleep 0.01; done & exec python3 main.py'";
    server.start().deploy(&format!("{always_busy}\nbackground = '0s'\npool.linger = '1s'")).success();
    let write = "echo $(id -u) $HOME; echo '#' >> main.py; touch new && echo wrote";
    assert_eq!(server.shell(write), "1000 /home/sandbox\nwrote\n");
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 2);

    let cpu_time =
        || processes::descendants(server.process().pid).iter().map(|process| process.cpu_time()).sum::<Duration>();
    let uses_no_cpu = || {
        let before = cpu_time();
        std::thread::sleep(Duration::from_millis(500));
        cpu_time() == before
    };
    eventually(uses_no_cpu, |&is_frozen| is_frozen);

    // The sandbox that was used was frozen, and not replaced.
    assert_eq!(server.shell("ls new"), "new\n");
}

#[test]
fn idle_sandboxes_are_frozen() {
    assert_idle_sandboxes_are_frozen(unstarted());
}

#[test]
fn an_ordinary_users_sandboxes_are_frozen_too_even_in_a_deep_data_dir() {
    let mut server = unstarted();
    server.drop_privileges().data.push("a folder with a long name, ".repeat(5) + "for no socket's path to fit");
    assert_idle_sandboxes_are_frozen(server);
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
    kill_all_sandboxes(&server);

    eventually(|| server.sandboxes(), |sandboxes| sandboxes.iter().all(|sandbox| !dead.contains(sandbox)));
    server.await_warm("probe", 2);
    assert_eq!(next_start(&server, "probe"), "warm");
}

#[test]
fn callers_do_not_notice_sandboxes_that_were_killed_just_before() {
    let mut server = with_probe("");
    server.allow_warning("the sandbox was lost");
    for _ in 0..5 {
        server.get("/fn/probe").expect(200);
        eventually(|| server.pool("probe"), |pool| pool["warm"] == 2 && pool["live"] == 3);
        kill_all_sandboxes(&server);
        assert_eq!(server.eval("len(calls)"), 1);
    }
}

#[test]
fn a_request_that_reached_the_function_is_never_sent_again() {
    let mut server = with_probe("");
    server.allow_warning("exited with code 1");
    server.try_eval("print('ran') or os._exit(1)").expect_error(502, "function_failed", "exited");
    // After a restart, the log holds all that any sandbox printed.
    server.stop().start();
    assert_eq!(function_log(&server, "probe").matches("stdout ran").count(), 1);
}

/// What was seen of a function with room for two requests and three waiters, when it got six requests.
struct Overload {
    sixth_reply: Reply,
    /// How many requests the function had got when it served each waiter.
    places_of_waiters: [Value; 3],
}

static OVERLOAD: Shared<Overload> = Shared::new(|| {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "full", "concurrency = 2\npool = { max = 1, queue = 3 }");
    let _first = probe.occupy();
    let end_after_one_byte = format!(r"{STREAM}; read(1); write(b'0\r\n\r\n')");
    let mut second = probe.script("POST", &[("Content-Length", "1")], &end_after_one_byte);
    second.head().expect(200);
    let waiters = [1, 2, 3].map(|place| {
        let waiter = probe.script("GET", &[], "self.answer(len(calls))");
        eventually(|| server.pool("full"), |pool| pool["queued"] == place);
        waiter
    });

    let sixth_reply = probe.call();
    second.write(b"x");
    Overload { sixth_reply, places_of_waiters: waiters.map(|mut waiter| waiter.reply().expect(200).json()) }
});

#[test]
fn a_full_queue_returns_429() {
    let reply = &OVERLOAD.get().sixth_reply;
    reply.expect_error(429, "overloaded", "the queue is full");
    assert_eq!(reply.header("retry-after"), "1");
}

#[test]
fn waiters_are_served_in_order() {
    assert_eq!(OVERLOAD.get().places_of_waiters, [3, 4, 5]);
}

#[test]
fn a_change_of_version_under_load_fails_no_request() {
    let server = with_probe("pool.max = 3");
    let deploy = &["deploy", "functions/probe"][..];
    let roll_back = &["function", "rollback", "probe"][..];
    under_load(&server, 4, "time.sleep(0.01)", || {
        for (change, version) in [(deploy, "2"), (roll_back, "1"), (deploy, "3"), (roll_back, "2")] {
            server.cli(change).success();
            assert_eq!(server.get("/fn/probe").header("hearth-version"), version);
        }
    });
}

/// Deploys `other`, and `probe` with these settings. Each of their sandboxes holds about 175 MiB, and three fit.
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
fn idle_sandboxes_use_only_the_memory_that_busy_ones_leave() {
    let server = on_a_small_host("pool.warm = 8");
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 3);

    let busy = [(); 3].map(|()| NamedProbe::new(&server, "other").occupy());
    assert!(server.sandboxes().len() <= 4);
    eventually(|| server.pool("probe"), |pool| pool["live"] == 0);

    drop(busy);
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 3);
}

#[test]
fn a_busy_function_cannot_starve_another_of_memory() {
    let server = on_a_small_host("pool.warm = 0");
    under_load(&server, 8, "time.sleep(0.1)", || {
        eventually(|| server.pool("probe"), |pool| pool["busy"].as_u64() >= Some(3) && pool["queued"] != 0);
        server.get("/fn/other").expect(200);
    });
}
