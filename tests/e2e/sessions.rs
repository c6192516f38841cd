//! Sessions: their state, timers, versions and memory.

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

/// A server with a public probe. Each test uses sessions of its own.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = with_probe("public = true\nafter_restore = '/reseed'");
    server.allow_warning("did not answer").allow_warning("exited with code 7");
    server
});

/// An expression whose value counts how often this process has evaluated it.
const COUNT: &str = "next(counter)";

#[test]
fn each_session_has_its_own_state() {
    let server = SERVER.get();
    assert_eq!(["own", "own", "grüß/&", "own"].map(|name| server.in_session(name, COUNT)), [0, 1, 0, 2]);
    assert_eq!(server.eval(COUNT), 0);
}

#[test]
fn a_session_of_a_public_function_needs_a_key() {
    let reply = SERVER.get().wire().exchange("GET /fn/probe", &[("Hearth-Session", "keyless")], b"");
    reply.expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn an_empty_session_name_is_refused() {
    SERVER.get().try_in_session("", "1").expect_error(400, "invalid", "1 to 256 bytes");
}

#[test]
fn the_program_learns_its_sessions_name() {
    let seen = SERVER.get().cli(&["invoke", "probe", "--session", "named"]).success();
    assert_contains(&seen, r#""hearth-session": ["named"]"#);
}

#[test]
fn a_fork_cannot_take_the_name_of_a_session_that_exists() {
    let server = SERVER.get();
    server.in_session("taken", "1");
    let reply = server.try_act(&server.session("taken"), "fork", json!({"session": "taken"}));
    reply.expect_error(409, "conflict", "exists");
}

#[test]
fn a_forked_session_draws_its_own_random_numbers() {
    let server = SERVER.get();
    server.in_session("parent", "1");
    server.fork(&server.session("parent"), json!({"session": "child"}));
    assert_ne!(server.in_session("parent", "random.random()"), server.in_session("child", "random.random()"));
}

#[test]
fn a_session_outlives_a_timeout() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "hasty", "timeout = '3s'");
    assert_eq!(probe.in_session("a", COUNT), 0);
    probe.try_in_session("a", "time.sleep(600)").expect_error(504, "timeout", "within 3s");
    assert_eq!(probe.in_session("a", COUNT), 1);
}

#[test]
fn a_program_that_exits_is_restarted_on_the_sessions_files() {
    let server = SERVER.get();
    server.in_session("exits", "sh('echo kept > notes') or next(counter)");
    server.try_in_session("exits", "os._exit(7)").expect_error(502, "function_failed", "exited with code 7");

    // Only the first caller is told of the restart.
    for (count, restarted) in [(0, "true"), (1, "")] {
        let reply = server.try_in_session("exits", "[sh('cat notes'), next(counter)]").expect(200);
        assert_eq!(reply.json(), json!(["kept\n", count]));
        assert_eq!(reply.header("hearth-restarted"), restarted);
    }
}

/// Waits until the server has no sandbox, and its store has no snapshot of one.
fn await_nothing_left(server: &Server) {
    eventually(|| server.sandboxes(), Vec::is_empty);
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn only_force_removes_a_function_that_has_sessions() {
    let server = with_probe("");
    server.in_session("a", "1");
    server.fork(&server.session("a"), json!({"session": "copy"}));

    server.cli(&["function", "rm", "probe"]).failure(1, "has 2 sessions");
    server.cli(&["function", "rm", "probe", "--force"]).success();
    await_nothing_left(&server);
}

#[test]
fn a_forced_removal_also_ends_a_session_that_is_made_during_it() {
    let mut server = with_probe("");
    // The removal may end a late session in the middle of its call.
    server.allow_warning("suspended, deleted or shut down");
    server.without_idle_saves().in_session("early", "1");
    let early = server.session("early");
    let capture = server.arm("capture-halted", "wait");

    std::thread::scope(|scope| {
        // The removal waits for this suspend, which waits at the fail point.
        scope.spawn(|| server.act(&early, "suspend"));
        await_arrival(&capture);
        scope.spawn(|| server.api("DELETE /functions/probe?force=true", Value::Null).expect(204));
        for name in ["late0", "late1", "late2"] {
            server.try_in_session(name, "time.sleep(0.3)");
        }
        std::fs::remove_file(&capture).unwrap();
    });

    let listed = server.cli(&["sandbox", "list", "--json"]).success();
    assert!(!listed.contains("sb-"), "{listed}");
    await_nothing_left(&server);
}

#[test]
fn a_session_with_a_background_command_is_checkpointed_instead_of_paused() {
    let server = SERVER.get();
    let timers = "[session]\npause_after = '1s'\nsuspend_after = '1h'\ncheckpoint_every = '1s'";
    let probe = NamedProbe::deployed(&server, "working", &format!("pool.warm = 0\n{timers}"));
    probe.in_session("a", "1");
    let session = probe.session("a");
    let pid = server.exec(&session, json!({"command": "sleep 600", "background": true}))["pid"].take();

    // Three checkpoints take longer than `pause_after`.
    let mut checkpoint = Value::Null;
    for _ in 0..3 {
        checkpoint = eventually(|| server.show(&session)["last_snapshot"]["id"].take(), |id| *id != checkpoint);
    }
    assert_eq!(server.show(&session)["state"], "running");

    server.api(&format!("DELETE /sandboxes/{}/processes/{pid}", session.0), Value::Null).expect(204);
    server.await_state(&session, "paused");
    server.delete(&session);
}

#[test]
fn each_timer_takes_an_idle_session_one_state_further() {
    let server = SERVER.get();
    let probe =
        NamedProbe::deployed(&server, "idle", "pool.warm = 0\n[session]\npause_after = '1s'\nsuspend_after = '1h'");
    probe.in_session("a", COUNT);
    let session = probe.session("a");
    let set_timer = |timer| server.api(&format!("PATCH /sandboxes/{}", session.0), timer).expect(200);
    let assert_next_call = |count: u64, start: &str| {
        let reply = probe.try_in_session("a", COUNT).expect(200);
        assert_eq!(reply.json(), count);
        assert_eq!(reply.header("hearth-start"), start);
    };

    server.await_state(&session, "paused");
    assert!(server.sandboxes().contains(&session.0));
    assert_next_call(1, "resume");

    set_timer(json!({"suspend_after": "2s"}));
    server.await_state(&session, "suspended");
    assert!(!server.sandboxes().contains(&session.0));
    assert_next_call(2, "wake");

    set_timer(json!({"delete_after": "3s"}));
    eventually(|| server.get("/v1/sandboxes?function=idle").json(), |list| list["items"] == json!([]));
}

#[test]
fn a_busy_session_refuses_only_its_own_callers() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "narrow", "session.concurrency = 1\npool.queue = 0");
    let mut busy = probe.script("GET", &[("Hearth-Session", "a")], &format!("{STREAM}; time.sleep(600)"));
    busy.head().expect(200);

    probe.try_in_session("a", "1").expect_error(429, "overloaded", "raise `session.concurrency`");
    probe.in_session("b", "1");

    drop(busy);
    let next = eventually(|| probe.try_in_session("a", "len(calls)"), |reply| reply.status == 200);
    assert_eq!(next.json(), 2, "a refused call reached the program");
}

/// A function whose session `a` has written a file in its home folder, and one beside its code.
struct Upgradable<'a> {
    server: &'a Server,
    name: &'a str,
}

impl<'a> Upgradable<'a> {
    fn start(server: &'a Server, name: &'a str) -> Self {
        let function = Self { server, name };
        function.deploy("old ", "python3 main.py");
        NamedProbe::new(server, name).in_session("a", "sh('echo kept > ~/notes; touch mine')");
        function
    }

    fn deploy(&self, edition: &str, command: &str) {
        let settings = format!("pool.warm = 0\ncommand = '{command}'");
        let files = [("main.py", PROBE), ("edition", edition), ("hearth.toml", &settings)];
        self.server.deploy_folder(&self.server.folder(self.name, &files)).success();
    }

    fn upgrade(&self) -> Output {
        self.server.cli(&["sandbox", "upgrade", &format!("{}/a", self.name)])
    }

    /// Returns the session's edition with whichever of the two files it has, and its next count.
    fn state(&self) -> Value {
        let expression = "[sh('cat edition ~/notes; ls mine 2>&-'), next(counter)]";
        NamedProbe::new(self.server, self.name).in_session("a", expression)
    }
}

#[test]
fn an_upgrade_that_fails_changes_nothing() {
    let server = SERVER.get();
    let function = Upgradable::start(&server, "unlucky");
    // This version starts everywhere but in the session.
    function.deploy("bad ", "test ! -e ~/notes && python3 main.py");
    function.upgrade().failure(1, "the session stays on version 1");
    assert_eq!(function.state(), json!(["old kept\nmine\n", 0]));
}

#[test]
fn only_an_upgrade_gives_a_session_new_code() {
    let server = SERVER.get();
    let function = Upgradable::start(&server, "upgraded");
    function.deploy("new ", "python3 main.py");
    assert_eq!(function.state(), json!(["old kept\nmine\n", 0]));

    assert!(function.upgrade().success().ends_with("is at version 2\n"));
    assert_eq!(function.state(), json!(["new kept\nmine\n", 0]));
    server.act(&NamedProbe::new(&server, "upgraded").session("a"), "suspend");
    assert_eq!(function.state(), json!(["new kept\nmine\n", 1]));
}

#[test]
fn under_memory_pressure_the_least_recently_used_session_is_suspended() {
    let mut server = unstarted();
    // With its ballast, a session holds about 175 MiB, so three fit.
    server.set_variable("HEARTH_LIMITS__MEMORY", "610MiB").start().deploy("pool.warm = 0").success();
    let fill_once =
        "sys.__dict__.setdefault('ballast', b'x' * (150 << 20) if len(calls) == 1 else 0) and next(counter)";
    for name in ["a", "b", "c", "a", "d"] {
        server.in_session(name, fill_once);
    }

    server.await_state(&server.session("b"), "suspended");
    for name in ["a", "c", "d"] {
        assert_ne!(server.show(&server.session(name))["state"], "suspended", "{name}");
    }
    assert_eq!(server.in_session("b", "[len(sys.ballast), next(counter)]"), json!([150 << 20, 1]));
    // Otherwise the server's stop would spend seconds on saving the ballast.
    server.cli(&["function", "rm", "probe", "--force"]).success();
}

/// Makes two pipes ready together, which links them inside gVisor, and then takes the second out of the epoll set.
const UNREGISTER_A_PIPE: &str = "import select
sys.poll, sys.pipes = select.epoll(), [os.pipe(), os.pipe()]
for reader, writer in sys.pipes:
    sys.poll.register(reader, select.EPOLLIN), os.write(writer, b'x'), os.read(reader, 1)
sys.poll.poll(0)
sys.poll.unregister(sys.pipes[1][0]), os.write(sys.pipes[1][1], b'x')";

#[test]
fn after_a_wake_epoll_reports_only_the_files_that_it_still_has() {
    let server = SERVER.get();
    server.in_session("epoll", &format!("exec({})", Value::from(UNREGISTER_A_PIPE)));
    for _ in 0..2 {
        server.act(&server.session("epoll"), "suspend");
        assert_eq!(server.in_session("epoll", "sys.poll.poll(0)"), json!([]));
    }
    let reports_the_first = "os.write(sys.pipes[0][1], b'x') and sys.poll.poll(0) == [(sys.pipes[0][0], 1)]";
    assert_eq!(server.in_session("epoll", reports_the_first), true);
}
