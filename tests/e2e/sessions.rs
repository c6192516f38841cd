//! Sessions: their state, timers, versions and memory.

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

#[test]
fn each_session_has_its_own_state_and_outlives_its_program_and_a_timeout() {
    let mut server = with_probe("public = true\ntimeout = '3s'\nafter_restore = '/reseed'");
    server.allow_warning("did not answer").allow_warning("exited with code 7");
    assert_eq!(["a", "a", "grüß/&", "a"].map(|name| server.in_session(name, "next(counter)")), [0, 1, 0, 2]);
    assert_eq!(server.eval("next(counter)"), 0);
    server.wire().exchange("GET /fn/probe", &[("Hearth-Session", "a")], b"").expect_error(
        401,
        "unauthorized",
        "needs a key",
    );
    server.try_in_session("", "1").expect_error(400, "invalid", "1 to 256 bytes");
    assert!(server.cli(&["invoke", "probe", "--session", "a"]).success().contains(r#""hearth-session": ["a"]"#));

    let session = server.session("a");
    server.fork(&session, json!({"session": "copy"}));
    server.try_act(&session, "fork", json!({"session": "copy"})).expect_error(409, "conflict", "exists");
    assert_ne!(server.in_session("a", "random.random()"), server.in_session("copy", "random.random()"));

    server.try_in_session("a", "time.sleep(600)").expect_error(504, "timeout", "within 3s");
    assert_eq!(server.in_session("a", "sh('echo kept > notes') or next(counter)"), 3);
    server.try_in_session("a", "os._exit(7)").expect_error(502, "function_failed", "exited with code 7");
    for (count, restarted) in [(0, "true"), (1, "")] {
        let reply = server.try_in_session("a", "[sh('cat notes'), next(counter)]").expect(200);
        assert_eq!((reply.json(), reply.header("hearth-restarted")), (json!(["kept\n", count]), restarted));
    }

    server.cli(&["function", "rm", "probe"]).failure(1, "has 3 sessions");
    server.cli(&["function", "rm", "probe", "--force"]).success();
    eventually(|| (server.sandboxes(), server.stored("snap")), |(live, stored)| live.is_empty() && stored.is_empty());
}

#[test]
fn a_forced_removal_also_ends_a_session_that_is_made_during_it() {
    let server = with_probe("");
    server.in_session("early", "1");
    let early = server.session("early");
    let point = server.arm("capture-halted", "wait");
    std::thread::scope(|scope| {
        // The removal waits for this suspend.
        scope.spawn(|| server.act(&early, "suspend"));
        await_arrival(&point);
        scope.spawn(|| server.api("DELETE /functions/probe?force=true", Value::Null).expect(204));
        (0..3).for_each(|number| _ = server.try_in_session(&format!("late{number}"), "time.sleep(0.3)"));
        std::fs::remove_file(&point).unwrap();
    });
    let listed = server.cli(&["sandbox", "list", "--json"]).success();
    assert!(!listed.contains("sb-"), "{listed}");
    eventually(|| (server.sandboxes(), server.stored("snap")), |(live, stored)| live.is_empty() && stored.is_empty());
}

#[test]
fn timers_pause_suspend_and_delete_but_not_while_a_background_command_runs() {
    let server =
        with_probe("pool.warm = 0\n[session]\npause_after = '1s'\nsuspend_after = '1h'\ncheckpoint_every = '1s'");
    server.in_session("a", "next(counter)");
    let session = server.session("a");
    let pid = server.exec(&session, json!({"command": "sleep 600", "background": true}))["pid"].take();
    let checkpoint = || server.show(&session)["last_snapshot"]["id"].take();
    let first = eventually(checkpoint, Value::is_string);
    for _ in 0..2 {
        let before = checkpoint();
        eventually(checkpoint, |id| *id != before && *id != first);
    }
    assert_eq!(server.show(&session)["state"], "running");
    server.api(&format!("DELETE /sandboxes/{}/processes/{pid}", session.0), Value::Null).expect(204);

    let amend = |timers| server.api(&format!("PATCH /sandboxes/{}", session.0), timers).expect(200);
    for (count, state, start, timers) in [
        (1, "paused", "resume", json!({"suspend_after": "2s"})),
        (2, "suspended", "wake", json!({"delete_after": "3s"})),
    ] {
        server.await_state(&session, state);
        assert_eq!(server.sandboxes().len(), usize::from(state == "paused"));
        let reply = server.try_in_session("a", "next(counter)").expect(200);
        assert_eq!((reply.json(), reply.header("hearth-start")), (count.into(), start));
        amend(timers);
    }
    eventually(|| server.api("GET /sandboxes", Value::Null).json(), |list| list["items"] == json!([]));
}

#[test]
fn a_session_has_its_own_concurrency_and_queue() {
    let server = with_probe("session.concurrency = 1\npool.queue = 0");
    let mut held = server.script("GET", &[("Hearth-Session", "a")], &format!("{STREAM}; time.sleep(600)"));
    held.head().expect(200);
    server.try_in_session("a", "1").expect_error(429, "overloaded", "raise `session.concurrency`");
    server.in_session("b", "1");
    drop(held);
    assert_eq!(eventually(|| server.try_in_session("a", "len(calls)"), |reply| reply.status == 200).json(), 2);
}

#[test]
fn an_upgrade_brings_new_code_and_keeps_the_files_or_changes_nothing() {
    let server = started();
    let deploy = |edition: &str, command: &str| {
        let files = [
            ("main.py", PROBE),
            ("edition", edition),
            ("hearth.toml", &format!("command = '{command}python3 main.py'")),
        ];
        server.deploy_folder(&server.folder("probe", &files)).success();
    };
    let state = || server.in_session("a", "[sh('cat edition ~/notes; ls mine 2>&-'), next(counter)]");
    deploy("old ", "");
    server.in_session("a", "sh('echo kept > ~/notes; touch mine')");
    deploy("bad ", "test ! -e ~/notes && ");
    server.cli(&["sandbox", "upgrade", "probe/a"]).failure(1, "the session stays on version 1");
    assert_eq!(state(), json!(["old kept\nmine\n", 0]));
    deploy("new ", "");
    assert_eq!(state(), json!(["old kept\nmine\n", 1]));
    assert!(server.cli(&["sandbox", "upgrade", "probe/a"]).success().ends_with("is at version 3\n"));
    assert_eq!(state(), json!(["new kept\n", 0]));
    server.act(&server.session("a"), "suspend");
    assert_eq!(state(), json!(["new kept\n", 1]));
}

#[test]
fn under_memory_pressure_the_least_recently_used_session_is_suspended() {
    let mut server = unstarted();
    // Each holds about 175 MiB.
    server.set_variable("HEARTH_LIMITS__MEMORY", "610MiB").start().deploy("pool.warm = 0").success();
    for name in ["a", "b", "c", "a", "d"] {
        server.in_session(
            name,
            "sys.__dict__.setdefault('ballast', b'x' * (150 << 20) if len(calls) == 1 else 0) and next(counter)",
        );
    }
    server.await_state(&server.session("b"), "suspended");
    assert!(["a", "c", "d"].iter().all(|name| server.show(&server.session(name))["state"] != "suspended"));
    assert_eq!(server.in_session("b", "[len(sys.ballast), next(counter)]"), json!([150 << 20, 1]));
}

/// Two pipes that were ready together are linked inside gVisor, and one of them is then taken out.
#[test]
fn after_a_wake_epoll_reports_the_files_that_it_still_has_and_no_others() {
    let server = with_probe("pool.warm = 0");
    let prepare = "import select
sys.poll, sys.pipes = select.epoll(), [os.pipe(), os.pipe()]
for reader, writer in sys.pipes:
    sys.poll.register(reader, select.EPOLLIN), os.write(writer, b'x'), os.read(reader, 1)
sys.poll.poll(0)
sys.poll.unregister(sys.pipes[1][0]), os.write(sys.pipes[1][1], b'x')";
    server.in_session("a", &format!("exec({})", Value::from(prepare)));
    for _ in 0..2 {
        server.act(&server.session("a"), "suspend");
        assert_eq!(server.in_session("a", "sys.poll.poll(0)"), json!([]));
    }
    let heard = "os.write(sys.pipes[0][1], b'x') and sys.poll.poll(0) == [(sys.pipes[0][0], 1)]";
    assert_eq!(server.in_session("a", heard), true);
}
