//! Measures what the output gate and snapshots cost in a session with many files.

use std::cell::RefCell;
use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Sandbox, Server, Wire, at_once};
use serde_json::{Value, json};

use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Figure, check_ratio, median, medians_in_turns, time_seconds};
use crate::runsc::Runsc;
use crate::setup::{PROBE, earlier_server, started_server};

const SETTINGS: &str = "pool.warm = 0\ndisk = '3GiB'\ntimeout = '10m'\nsession.pause_after = 'never'";
/// Python that writes 20,000 files, with 640 MiB in all.
const FILL: &str = "import os
for number in range(20000):
    os.makedirs(f'files/{number // 100}', exist_ok=True)
    with open(f'files/{number // 100}/{number}', 'wb') as file:
        file.write(os.urandom((640 << 20) // 20000))";
const APPEND: &str = "open('log', 'ab').write(os.urandom(4096))";
const CHANGE_TWO_BYTES: &str = "open('small', 'wb').write(os.urandom(2))";
/// Python that notes the time every 5 ms until `gate` is released, so that a gap shows how long the session stood still.
const START_TICKING: &str = "calls.clear() or threading.Thread(target=lambda: \
    [calls.append(time.time()) for _ in iter(lambda: gate.acquire(timeout=0.005), True)]).start()";
const LONGEST_GAP: &str =
    "gate.release() or max(b - a for a, b in itertools.pairwise(t for t in list(calls) if type(t) is float))";
const ROUNDS: usize = 5;
const CALLS_PER_ROUND: usize = 100;
const WRITERS: usize = 8;

pub fn run() -> bool {
    let server = started_server();
    deploy(&server);
    let large = Session::filled(&server);
    let empty = Session::new(&server, "empty");

    let mut is_met = check_reads(&large);
    is_met &= check_appends(&large, &empty);
    is_met &= check_disk_snapshots(&large, &empty);
    is_met &= check_standstill(&large);
    is_met &= check_fork_and_suspend(&large);
    server.delete(&large.sandbox);
    for mebibytes in [10, 1024] {
        report_sqlite(&server, mebibytes);
    }
    is_met
}

fn deploy(server: &Server) {
    server.deploy_folder(&server.folder("probe", &[("main.py", PROBE), ("hearth.toml", SETTINGS)])).success();
}

/// A session of the probe, with a connection of its own.
struct Session<'a> {
    server: &'a Server,
    name: &'a str,
    sandbox: Sandbox,
    wire: RefCell<Wire>,
}

impl<'a> Session<'a> {
    fn new(server: &'a Server, name: &'a str) -> Self {
        let reply = server.send("POST /fn/probe/eval", &[("Hearth-Session", name)], b"1").expect(200);
        Self { server, name, sandbox: Sandbox(reply.header("hearth-sandbox").into()), wire: server.wire().into() }
    }

    /// Returns a session with the files of [`FILL`], which has been saved once.
    fn filled(server: &'a Server) -> Self {
        let session = Self::new(server, "large");
        session.evaluate(&format!("exec({})", Value::from(FILL)));
        server.act(&session.sandbox, "suspend");
        session.evaluate("1");
        session
    }

    fn send(&self, expression: &str, more_headers: &[(&str, &str)], status: u16) -> Value {
        let headers = [&[("X-API-Key", &*self.server.key), ("Hearth-Session", self.name)], more_headers].concat();
        self.wire.borrow_mut().exchange("POST /fn/probe/eval", &headers, expression.as_bytes()).expect(status).json()
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.send(expression, &[], 200)
    }

    /// Returns the median time of `expression` in ms.
    fn latency(&self, expression: &str) -> f64 {
        median((0..CALLS_PER_ROUND).map(|_| 1000.0 * time_seconds(|| drop(self.evaluate(expression)))))
    }

    /// Changes two bytes, and returns how many ms it then takes to post to the sandbox's `action`.
    fn time_after_change(&self, action: &str, body: Value) -> f64 {
        *self.wire.borrow_mut() = self.server.wire();
        self.evaluate(CHANGE_TWO_BYTES);
        1000.0 * time_seconds(|| assert!(self.server.try_act(&self.sandbox, action, body).status < 300))
    }
}

/// Checks that the gate hardly slows a request that writes nothing.
fn check_reads(large: &Session) -> bool {
    let latency_under = |durable: &&str| {
        large.server.api(&format!("PATCH /sandboxes/{}", large.sandbox.0), json!({"durable": durable})).expect(200);
        large.latency("len(open('files/7/700', 'rb').read())")
    };
    let (ungated, gated) = medians_in_turns(3 * ROUNDS, &"none", &"files", latency_under);
    check_ratio("a request that only reads", "ms", Figure("files", gated), Figure("none", ungated), AtMost(1.3))
}

/// Checks what a small write costs, alone and beside other writers.
fn check_appends(large: &Session, empty: &Session) -> bool {
    let title = "a request that appends 4 KiB";
    let (in_large, in_empty) = medians_in_turns(ROUNDS, large, empty, |session| session.latency(APPEND));
    let mut is_met = check_ratio(title, "ms", Figure("large", in_large), Figure("empty", in_empty), AtMost(1.5));

    // Each of these calls waits for the one before it, which never ends. So none of them runs during the measurement.
    let blocked = Session::new(large.server, "blocked");
    let enqueue = || drop(blocked.send("time.sleep(600)", &[("Prefer", "respond-async")], 202));
    let mut appends = Vec::new();
    let mut acknowledgements = Vec::new();
    for _ in 0..ROUNDS {
        appends.push(large.latency(APPEND));
        acknowledgements.extend((0..CALLS_PER_ROUND).map(|_| 1000.0 * time_seconds(enqueue)));
    }
    let queued = Figure("an asynchronous call's 202", median(acknowledgements));
    is_met &= check_ratio(title, "ms", Figure("large", median(appends)), queued, AtMost(5.0));

    let Session { server, name, .. } = *large;
    let rate = |&writers: &usize| {
        large.evaluate("os.remove('log')");
        let seconds = time_seconds(|| drop(at_once(writers, |_| Session::new(server, name).latency(APPEND))));
        (writers * CALLS_PER_ROUND) as f64 / seconds
    };
    let (many, one) = medians_in_turns(ROUNDS, &WRITERS, &1, rate);
    is_met & check_ratio("appends", "a second", Figure("8 writers", many), Figure("one", one), AtLeast(1.2))
}

fn check_disk_snapshots(large: &Session, empty: &Session) -> bool {
    let snapshot = |session: &Session| session.time_after_change("snapshots", json!({"kind": "disk"}));
    // A suspend takes in the rows that the appends have left.
    for session in [large, empty] {
        session.server.act(&session.sandbox, "suspend");
    }
    let (of_large, of_empty) = medians_in_turns(3 * ROUNDS, large, empty, snapshot);
    check_ratio("a disk snapshot", "ms", Figure("large", of_large), Figure("empty", of_empty), AtMost(5.0))
}

/// Checks that a full snapshot stops the session's program hardly longer than runsc itself needs.
fn check_standstill(large: &Session) -> bool {
    let runsc = Runsc::on_template(large.server, "base");
    let container = runsc.boot_after_python(FILL);
    let mut standstills = Vec::new();
    let mut checkpoints = Vec::new();
    for _ in 0..ROUNDS {
        large.evaluate(START_TICKING);
        large.time_after_change("snapshots", json!({"kind": "full"}));
        standstills.push(1000.0 * large.evaluate(LONGEST_GAP).as_f64().unwrap());

        // A running command keeps the session from being saved for idleness while the peer is measured.
        let busy = large.server.exec(&large.sandbox, json!({"command": "sleep 600", "background": true}))["pid"].take();
        checkpoints.push(1000.0 * runsc.time_checkpoint(&container));
        large.server.api(&format!("DELETE /sandboxes/{}/processes/{busy}", large.sandbox.0), Value::Null);
    }
    let by_hand = Figure("runsc checkpoint", median(checkpoints));
    check_ratio("a full snapshot's standstill", "ms", Figure("Hearth", median(standstills)), by_hand, AtMost(1.3))
}

/// Prints the times of a fork and a suspend. If `COMPARE_WITH` names a release without deltas, checks them against it.
fn check_fork_and_suspend(large: &Session) -> bool {
    let fork = |session: &Session| {
        let millis = session.time_after_change("fork", json!({"session": "child"}));
        session.server.delete(&Session::new(session.server, "child").sandbox);
        settle(session);
        millis
    };
    let suspend = |session: &Session| session.time_after_change("suspend", Value::Null);
    let Some(earlier_server) = earlier_server() else {
        println!("a fork: {:.0} ms", median((0..ROUNDS).map(|_| fork(large))));
        println!("a suspend: {:.0} ms", median((0..ROUNDS).map(|_| suspend(large))));
        return true;
    };

    settle(large);
    deploy(&earlier_server);
    let earlier = Session::filled(&earlier_server);
    let check = |title, measure: &dyn Fn(&Session) -> f64| {
        let (now, before) = medians_in_turns(ROUNDS, large, &earlier, measure);
        check_ratio(title, "ms", Figure("this build", now), Figure("the earlier one", before), AtMost(0.5))
    };
    check("a fork", &fork) & check("a suspend", &suspend)
}

/// Suspends a session, so that it is not saved for idleness during another's turn, and waits for the clean-up.
fn settle(session: &Session) {
    session.server.act(&session.sandbox, "suspend");
    sleep(Duration::from_secs(1));
}

/// Prints how many answered SQLite transactions one caller gets a second, with each kind of journal.
fn report_sqlite(server: &Server, mebibytes: usize) {
    const SECONDS: f64 = 10.0;
    let session = Session::new(server, "sqlite");
    let connect = "__import__('sqlite3').connect('db', isolation_level=None, check_same_thread=False)";
    session.evaluate(&format!("setattr(sys, 'db', {connect})"));
    let execute = |sql: &str| session.evaluate(&format!("sys.db.execute('{sql}').fetchall()"));
    execute("CREATE TABLE t (value)");
    let numbers = format!("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {})", mebibytes << 8);
    execute(&format!("{numbers} INSERT INTO t SELECT randomblob(4000) FROM n"));

    for journal in ["delete", "wal"] {
        execute(&format!("PRAGMA journal_mode = {journal}"));
        let mut count = 0.0;
        let mut seconds = 0.0;
        while seconds < SECONDS {
            seconds += time_seconds(|| drop(execute("INSERT INTO t VALUES (randomblob(100))")));
            count += 1.0;
        }
        println!("SQLite of {mebibytes} MiB with the journal `{journal}`: {:.1} commits a second", count / seconds);
    }
    server.delete(&session.sandbox);
}
