//! No answer reaches its caller before the work behind it is saved.

use hearth_harness::{at_once, eventually};
use serde_json::json;

use super::*;

/// The fail points that a small commit passes, in order.
const COMMITTING: [&str; 3] = ["commit-fetched", "commit-written", "gate-passed"];

/// Starts a server whose fail points no other test uses, with the probe on it.
fn own_server(settings: &str) -> Server {
    let mut server = with_probe(&format!("pool.warm = 0\n{settings}"));
    server.allow_warnings(RECOVERY_WARNINGS).allow_warnings(&["the fail point", "the response was cut off"]);
    server.without_idle_saves();
    server
}

#[test]
fn every_answered_write_of_many_callers_survives() {
    let server = SERVER.get();
    at_once(8, |caller| (0..5).for_each(|number| drop(server.in_session("many", &append(caller * 5 + number)))));
    kill(&server, &server.session("many"));

    let mut numbers: Vec<usize> = notes(&*server, "many").iter().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..40));
}

#[test]
fn with_durable_none_an_answered_write_is_lost() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "none", "pool.warm = 0\nsession.durable = 'none'");
    probe.in_session("a", &append(1));
    kill(&server, &probe.session("a"));
    assert_eq!(notes(&probe, "a"), [""; 0]);
}

#[test]
fn with_durable_memory_an_answered_count_survives() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "memory", "pool.warm = 0\nsession.durable = 'memory'");
    at_once(3, |_| probe.in_session("a", "next(counter)"));
    kill(&server, &probe.session("a"));
    assert_eq!(probe.in_session("a", "next(counter)"), 3);
}

#[test]
fn durable_can_be_switched_on_in_a_running_sandbox() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"durable": "none"}));
    server.run(&sandbox, "touch early");
    server.api(&format!("PATCH /sandboxes/{}", sandbox.0), json!({"durable": "files"})).expect(200);
    server.run(&sandbox, "touch late");
    kill(&server, &sandbox);
    assert_eq!(server.run(&sandbox, "ls"), "early\nlate\n");
}

#[test]
fn the_write_of_a_succeeded_invocation_survives() {
    let server = SERVER.get();
    server.answer(&server.enqueue(&append(1), &[("Hearth-Session", "queued")]));
    kill(&server, &server.session("queued"));
    assert_eq!(notes(&*server, "queued"), ["1"]);
}

#[test]
fn a_write_just_before_the_end_of_a_stream_survives() {
    let server = SERVER.get();
    let script = format!(r"{STREAM}; write(b'1\r\na\r\n'); read(1); {}; write(b'0\r\n\r\n')", append(1));
    let mut wire = server.script("POST", &[("Hearth-Session", "end"), ("Transfer-Encoding", "chunked")], &script);
    wire.write(b"1\r\nx\r\n0\r\n\r\n");
    wire.head().expect(200);
    while wire.chunk().is_ok_and(|chunk| !chunk.is_empty()) {}
    kill(&server, &server.session("end"));
    assert_eq!(notes(&*server, "end"), ["1"]);
}

/// Sends a request whose `head` begins a response that never ends, after which the session silently writes a line.
/// Returns the session's notes once a commit has come by itself and the session has been killed.
fn notes_after_an_open_stream(headers: &[(&str, &str)], head: &str) -> Vec<String> {
    let server = own_server("");
    let headers = [headers, &[("Hearth-Session", "a")]].concat();
    let script = format!("{head}; gate.acquire(); time.sleep(0.5); {}; time.sleep(600)", append(1));
    let mut wire = server.script("GET", &headers, &script);
    wire.head();
    server.in_session("a", "gate.release()");

    let committed = server.arm("commit-written", "wait");
    await_arrival(&committed);
    std::fs::remove_file(committed).unwrap();
    kill(&server, &server.session("a"));
    notes(&server, "a")
}

#[test]
fn a_write_during_a_stream_is_committed_before_its_end() {
    assert_eq!(notes_after_an_open_stream(&[], STREAM), ["1"]);
}

#[test]
fn a_write_during_a_websocket_is_committed_before_its_end() {
    let headers = [("Connection", "Upgrade"), ("Upgrade", "websocket"), ("Sec-WebSocket-Key", "a2V5")];
    let accept = r"write(b'HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n')";
    assert_eq!(notes_after_an_open_stream(&headers, accept), ["1"]);
}

#[test]
fn a_request_that_only_reads_commits_nothing() {
    let server = own_server("");
    let database = "__import__('sqlite3').connect('db', check_same_thread=False, isolation_level=None)";
    server.in_session("a", &format!("({}, calls.insert(0, {database}))", append(1)));
    server.in_session("a", "calls[0].executescript('PRAGMA journal_mode = wal; CREATE TABLE t (a)') and None");
    server.in_session("a", "calls[0].execute('SELECT * FROM t').fetchall()");

    // This fail point would turn any use of the gate into an error.
    server.arm("gate-passed", "fail");
    let read = "[open('/home/sandbox/notes').read(), calls[0].execute('SELECT * FROM t').fetchall()]";
    assert_eq!(server.in_session("a", read), json!(["1\n", []]));
}

#[test]
fn a_failed_commit_is_a_503_and_loses_no_later_write() {
    let server = own_server("");
    let mut expected = Vec::new();
    for point in COMMITTING {
        server.arm(point, "fail");
        server.try_in_session("a", &append("unanswered")).expect_error(503, "unavailable", "could not be saved");
        server.in_session("a", &append(point));
        expected.extend(["unanswered", point]);
    }
    kill(&server, &server.session("a"));
    assert_eq!(notes(&server, "a"), expected);
}

#[test]
fn a_failed_commit_cuts_a_stream_off() {
    let server = own_server("");
    let script = format!(r"{STREAM}; read(1); {}; write(b'0\r\n\r\n')", append(1));
    let mut wire = server.script("POST", &[("Hearth-Session", "a"), ("Transfer-Encoding", "chunked")], &script);
    wire.head().expect(200);
    server.arm("commit-written", "fail");
    wire.write(b"1\r\nx\r\n0\r\n\r\n");
    let mut rest = Vec::new();
    let _ = std::io::Read::read_to_end(&mut wire.0, &mut rest);
    assert_eq!(rest, b"");
}

#[test]
fn an_invocation_whose_commit_fails_is_tried_again() {
    let server = own_server("retry.backoff = '100ms'");
    server.arm("commit-fetched", "fail");
    server.answer(&server.enqueue(&append(1), &[("Hearth-Session", "a")]));
    assert_eq!(notes(&server, "a"), ["1", "1"]);
}

/// Crashes the server at `point` during `write`, and kills the session too if asked. Restarts the server.
fn crash_during(server: &mut Server, point: &str, write: &str, kills_session: bool) {
    let session = server.session("a");
    server.remember_processes();
    server.arm(point, "crash");
    let mut wire = server.script("GET", &[("Hearth-Session", "a")], &format!("{write}; self.answer(1)"));
    let mut answer = Vec::new();
    let _ = std::io::Read::read_to_end(&mut wire.0, &mut answer);
    assert_eq!(answer, b"", "the caller was answered before {point}");
    assert!(!server.wait());
    if kills_session {
        crate::kept::kill_now(server, &session);
    }
    server.start();
}

#[test]
fn a_crash_at_any_step_of_a_commit_loses_no_answered_row() {
    let mut server = own_server("");
    let execute =
        |sql: &str| format!("__import__('sqlite3').connect('db', isolation_level=None).execute('{sql}').fetchall()");
    let small = execute("INSERT INTO t VALUES (NULL, 1)");
    let large = execute("INSERT INTO t VALUES (NULL, randomblob(3000000))");
    server.in_session("a", &execute("CREATE TABLE t (answered, padding)"));

    let small_points = COMMITTING.map(|point| (point, &small));
    let large_points =
        ["capture-done", "store-reserved", "store-written", "save-committed"].map(|point| (point, &large));
    let mut answered = 0;
    for (point, write) in small_points.into_iter().chain(large_points) {
        for kills_session in [false, true] {
            server.in_session("a", &execute("INSERT INTO t VALUES (1, 1)"));
            answered += 1;
            crash_during(&mut server, point, write, kills_session);
            let count = eventually(
                || server.try_in_session("a", &execute("SELECT COUNT(answered) FROM t")),
                |reply| reply.status == 200,
            );
            assert_eq!(count.json(), json!([[answered]]), "after a crash at {point}");
        }
    }
    assert_eq!(server.in_session("a", &execute("PRAGMA integrity_check")), json!([["ok"]]));
}

#[test]
fn a_suspend_that_cuts_a_streams_commit_off_reports_no_loss() {
    let mut server = started();
    server.allow_warning("cut short").without_idle_saves();
    let sandbox = server.create(json!({}));
    let mut streamed = stream(&server, &sandbox, json!({"command": "sleep 600"}));
    let held = server.arm("store-written", "wait");

    std::thread::scope(|scope| {
        scope.spawn(|| server.act(&sandbox, "suspend"));
        eventually(|| std::fs::read_to_string(&held).unwrap(), |word| word == "waiting");
        // The stream's next commit begins meanwhile, and waits for the frozen guest.
        std::thread::sleep(std::time::Duration::from_secs(1));
        std::fs::remove_file(&held).unwrap();
    });

    assert_contains(&streamed.line().to_string(), "a suspended command goes on after the wake");
}
