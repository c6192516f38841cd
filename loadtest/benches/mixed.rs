//! Runs sessions, webhooks, alarms and stateless calls at once, while sandboxes and the server are killed at random.
//!
//! - A session may not lose a row that it has answered for, or lose its memory without reporting that.
//! - Every acknowledged webhook and alarm must run, and every callback must arrive.
//! - Nothing may be left in the store at the end.
//!
//! One more session has `durable = "none"`. It must lose rows, which shows that the first check can fail.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use hearth_harness::{Internet, Ledger, Output, Promises, Server, eventually};
use rand::seq::IndexedRandom;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::setup::{PROBE, free_address, github_signature, unstarted_server};

const MINUTES: u64 = 20;
const SESSIONS: usize = 6;
const SECRET: &str = "only-for-this-run";
const SETTINGS: &str = "concurrency = 4\npool.max = 3\npermissions.invoke = ['self']
    retry = { attempts = 1000, backoff = '200ms', max_backoff = '2s' }
    session = { pause_after = '1s', suspend_after = '3s', checkpoint_every = '5s', upgrade = 'idle' }
    webhook = [{ scheme = 'github', secret = 'hook', path = '/eval' }]";
const UNGATED_SETTINGS: &str = "pool.warm = 0\nsession.durable = 'none'";
/// The fail points of a commit and of an upgrade.
const FAIL_POINTS: [&str; 6] =
    ["commit-fetched", "commit-written", "gate-passed", "store-written", "save-committed", "upgrade-booted"];
const FAIL_POINT_TIMEOUT: Duration = Duration::from_secs(20);
/// At the end, a session counts as lost after this many calls in a row without an answer.
const MAX_FINAL_ATTEMPTS: u64 = 10;
const MAX_PRINTED_FAULTS: usize = 20;

pub fn run() -> bool {
    let mut server = unstarted_server();
    // The address is fixed, so that it survives the restarts.
    server.set_variable("HEARTH_LISTEN", free_address().to_string()).allow_warning(" WARN ");
    let internet = Internet::new(&server, &["receiver"]);
    internet.connect(&mut server);
    server.api("PUT /secrets/hook", json!({"value": SECRET})).expect(200);
    deploy(&server, "app", SETTINGS);
    deploy(&server, "ungated", UNGATED_SETTINGS);

    let trial = &Trial { address: server.address.clone(), key: server.key.clone(), ..Trial::default() };
    let (kills, deliveries, promises, ledgers, ungated) = std::thread::scope(|scope| {
        let sessions: Vec<_> =
            (0..SESSIONS).map(|number| scope.spawn(move || trial.use_session("app", number))).collect();
        let ungated = scope.spawn(|| trial.use_session("ungated", 0));
        let sender = scope.spawn(|| trial.send_webhooks_and_calls());
        let promiser = scope.spawn(|| trial.set_alarms_and_callbacks());
        let kills = trial.kill_at_random(&mut server);
        let ledgers: Vec<_> = sessions.into_iter().map(|session| session.join().unwrap()).collect();
        (kills, sender.join().unwrap(), promiser.join().unwrap(), ledgers, ungated.join().unwrap())
    });

    let broken_promises = promises.broken(&server, &internet["receiver"]);
    eventually(
        || server.get("/v1/functions/app").json()["invocations"].take(),
        |counts| counts["queued"] == 0 && counts["running"] == 0,
    );
    let lost_webhooks = deliveries.iter().filter(|delivery| !delivery.has_run(&server)).count();

    for function in ["app", "ungated"] {
        server.cli(&["function", "rm", function, "--force"]).success();
    }
    eventually(|| ["snap", "snapshot", "code"].map(|kind| server.stored(kind).len()), |counts| *counts == [0; 3]);
    server.stop();

    let faults = trial.faults.lock().unwrap();
    let answered_rows: usize = ledgers.iter().map(Ledger::answered_rows).sum();
    let lost_rows: usize = ledgers.iter().map(|ledger| ledger.lost.len()).sum();
    println!("{} answers in {MINUTES} minutes, and nothing left. Killed: {kills:?}", trial.answers.load(SeqCst));
    println!("rows: {answered_rows} answered, {lost_rows} lost");
    println!("rows without the gate: {} answered, {} lost", ungated.answered_rows(), ungated.lost.len());
    println!(
        "sessions: {} suspends, {} recoveries that were told, {} faults",
        trial.suspends.load(SeqCst),
        trial.recoveries.load(SeqCst),
        faults.len()
    );
    for fault in faults.iter().take(MAX_PRINTED_FAULTS) {
        println!("{fault}");
    }
    println!("webhooks: {} acknowledged, {lost_webhooks} lost", deliveries.len());
    let Promises { alarms, callbacks } = promises;
    println!("{} alarms and {} callbacks acknowledged, {} lost", alarms.len(), callbacks.len(), broken_promises.len());
    for promise in broken_promises.iter().take(MAX_PRINTED_FAULTS) {
        println!("{promise}");
    }
    let are_promises_kept = broken_promises.is_empty() && !alarms.is_empty() && !callbacks.is_empty();
    faults.is_empty() && are_promises_kept && lost_rows == 0 && !ungated.lost.is_empty() && lost_webhooks == 0
}

fn deploy(server: &Server, name: &str, settings: &str) {
    server.deploy_folder(&server.folder(name, &[("main.py", PROBE), ("hearth.toml", settings)])).success();
}

/// The state that all threads share.
#[derive(Default)]
struct Trial {
    address: String,
    key: String,
    is_over: AtomicBool,
    answers: AtomicUsize,
    suspends: AtomicUsize,
    /// The number of answers that had `Hearth-Recovered`.
    recoveries: AtomicUsize,
    killed_sandboxes: Mutex<HashSet<String>>,
    /// A description of each time that a session broke a guarantee about its memory.
    faults: Mutex<Vec<String>>,
}

/// A successful response with a JSON body.
struct Answer {
    body: Value,
    /// The list of values of each header, by its name in lower case.
    headers: Value,
}

/// What a client knows about its session's memory, which counts its calls.
#[derive(Default)]
struct Session {
    /// The sandbox's id, or "" before the first answer.
    id: String,
    version: Value,
    /// The counter in the last answer.
    count: u64,
    /// The calls made since the last answer. Each may or may not have reached the session.
    unanswered_calls: u64,
}

/// A webhook that the server has acknowledged.
struct Delivery {
    invocation: String,
    body: String,
}

impl Delivery {
    fn has_run(&self, server: &Server) -> bool {
        server.get(&format!("/v1/invocations/{}", self.invocation)).json()["response"]["body"] == self.body
    }
}

#[derive(Debug, Default)]
struct Kills {
    sandboxes: usize,
    /// The kills of the server alone.
    servers: usize,
    /// The kills of the server together with all of its sandboxes.
    hosts: usize,
    /// How many of the kills of servers and hosts came at each of [`FAIL_POINTS`].
    at_fail_points: [usize; FAIL_POINTS.len()],
}

impl Trial {
    /// Sends a POST with curl. Returns `None` on any failure, because the server may be down.
    fn post(&self, path: &str, headers: &[String], body: &str) -> Option<Answer> {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--max-time", "120", "--noproxy", "*"]);
        // The response's headers are written to stderr, as JSON.
        curl.args(["--write-out", "%{stderr}%{header_json}", "--data", body]);
        curl.args(["--header", &format!("X-API-Key: {}", self.key)]);
        for header in headers {
            curl.args(["--header", header]);
        }

        let output = Output::of(curl.arg(format!("http://{}{path}", self.address)));
        if output.code != 0 {
            return None;
        }
        self.answers.fetch_add(1, SeqCst);
        let body = serde_json::from_str(&output.stdout).ok()?;
        let headers = serde_json::from_str(&output.stderr).ok()?;
        Some(Answer { body, headers })
    }

    /// Calls one session until the trial is over, and then until it answers once more. Each call adds a row.
    fn use_session(&self, function: &str, number: usize) -> Ledger {
        let mut session = Session::default();
        let mut ledger = Ledger::default();
        let mut is_over = false;
        while !is_over || (1..MAX_FINAL_ATTEMPTS).contains(&session.unanswered_calls) {
            is_over = self.is_over.load(SeqCst);
            // Some pauses are long enough for the session to be paused or suspended.
            sleep_up_to(if rand::random_ratio(1, 8) { 6000 } else { 800 });

            session.unanswered_calls += 1;
            let expression = format!("[next(counter) + 1, {}]", ledger.next_write());
            let headers = [format!("Hearth-Session: s{number}")];
            if let Some(answer) = self.post(&format!("/fn/{function}/eval"), &headers, &expression) {
                ledger.on_answer(&answer.body[1]);
                self.check_memory(&mut session, &answer, function == "app");
                if rand::random_ratio(1, 10) {
                    self.suspend(&session);
                }
            }
        }
        if session.unanswered_calls > 0 {
            self.faults.lock().unwrap().push(format!("{} no longer answers", session.id));
        }
        ledger
    }

    /// Records a fault if an answer's counter or sandbox is impossible, and updates `session` from the answer.
    fn check_memory(&self, session: &mut Session, answer: &Answer, is_gated: bool) {
        let count = answer.body[0].as_u64().unwrap();
        let id = answer.headers["hearth-sandbox"][0].as_str().unwrap();
        let version = &answer.headers["hearth-version"];
        let reports = |header: &str| !answer.headers[header].is_null();

        // Each call writes, so a gated session that comes back with its memory has lost none of it.
        let reports_loss = reports(if is_gated { "hearth-restarted" } else { "hearth-recovered" });
        // Only a killed sandbox may lose its memory, and it must report that. The report may have been in a lost answer.
        let may_have_reported = reports_loss || session.unanswered_calls > 1;
        let may_go_back = may_have_reported && self.killed_sandboxes.lock().unwrap().contains(id);
        let lowest_count = if may_go_back || *version != session.version { 1 } else { session.count + 1 };
        let highest_count = session.count + session.unanswered_calls;
        let has_changed_sandbox = !session.id.is_empty() && session.id != id;
        if !(lowest_count..=highest_count).contains(&count) || has_changed_sandbox {
            let fault = format!("{} went from {} to {count}: {}", session.id, session.count, answer.headers);
            self.faults.lock().unwrap().push(fault);
        }

        if reports("hearth-recovered") {
            self.recoveries.fetch_add(1, SeqCst);
        }
        *session = Session { id: id.into(), version: version.clone(), count, unanswered_calls: 0 };
    }

    fn suspend(&self, session: &Session) {
        if self.post(&format!("/v1/sandboxes/{}/suspend", session.id), &[], "").is_some() {
            self.suspends.fetch_add(1, SeqCst);
        }
    }

    /// Alternates stateless calls and webhooks until the trial is over. Returns the webhooks that were acknowledged.
    fn send_webhooks_and_calls(&self) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        let mut number = 0_u64;
        while !self.is_over.load(SeqCst) {
            sleep_up_to(400);
            self.post("/fn/app", &[], "");

            let body = number.to_string();
            let signature = github_signature(SECRET, &body);
            let headers = [format!("X-GitHub-Delivery: {number}"), format!("X-Hub-Signature-256: {signature}")];
            if let Some(answer) = self.post("/hooks/app", &headers, &body) {
                deliveries.push(Delivery { invocation: answer.body["id"].as_str().unwrap().into(), body });
            }
            number += 1;
        }
        deliveries
    }

    /// Has two sessions set alarms, and queues calls with callbacks, until the trial is over.
    fn set_alarms_and_callbacks(&self) -> Promises {
        let callback_headers = Promises::callback_headers().map(|(name, value)| format!("{name}: {value}"));
        let mut promises = Promises::default();
        while !self.is_over.load(SeqCst) {
            // Some pauses are long enough for an alarm to find its session suspended.
            sleep_up_to(if rand::random_ratio(1, 8) { 8000 } else { 800 });
            let session = format!("sleeper-{}", rand::random_range(0..2));
            let expression = Promises::set_alarm(&session, rand::random_range(1..15));
            if let Some(answer) = self.post("/fn/app/eval", &[format!("Hearth-Session: {session}")], &expression) {
                promises.alarms.push(answer.body.as_str().unwrap().into());
            }
            if let Some(answer) = self.post("/fn/app/eval", &callback_headers, "1") {
                promises.callbacks.push(answer.body["id"].as_str().unwrap().into());
            }
        }
        promises
    }

    /// Kills a sandbox, the server or both every few seconds for `MINUTES`, and then ends the trial.
    fn kill_at_random(&self, server: &mut Server) -> Kills {
        let start = Instant::now();
        let mut kills = Kills::default();
        while start.elapsed() < Duration::from_secs(MINUTES * 60) {
            sleep_up_to(8000);
            if rand::random_ratio(3, 4) {
                kills.sandboxes += self.kill_sandboxes(server, 1);
                continue;
            }

            // One more turn than there are fail points leaves some kills to come at any moment.
            let turn = (kills.servers + kills.hosts) % (FAIL_POINTS.len() + 1);
            if let Some(point) = FAIL_POINTS.get(turn) {
                kills.at_fail_points[turn] += usize::from(stop_at(server, point));
            }
            server.crash();
            if rand::random() {
                self.kill_sandboxes(server, usize::MAX);
                kills.hosts += 1;
            } else {
                kills.servers += 1;
            }
            for point in FAIL_POINTS {
                let _ = std::fs::remove_file(server.root.path().join(point));
            }
            sleep_up_to(1000);
            server.start();
        }
        self.is_over.store(true, SeqCst);
        kills
    }

    /// Kills up to `count` sandboxes, and returns how many that were.
    fn kill_sandboxes(&self, server: &Server, count: usize) -> usize {
        let sentries = server.sentries();
        for sentry in sentries.sample(&mut rand::rng(), count) {
            // A sentry's last argument is its sandbox's id.
            self.killed_sandboxes.lock().unwrap().extend(sentry.arguments.split(' ').next_back().map(String::from));
            sentry.signal(Signal::KILL);
        }
        sentries.len().min(count)
    }
}

/// Has the server wait at a fail point, and returns whether it got there in time.
fn stop_at(server: &Server, point: &str) -> bool {
    let file = server.arm(point, "wait");
    if point == "upgrade-booted" {
        deploy(server, "app", SETTINGS);
    }
    let start = Instant::now();
    while std::fs::read_to_string(&file).unwrap() != "waiting" && start.elapsed() < FAIL_POINT_TIMEOUT {
        sleep(Duration::from_millis(5));
    }
    start.elapsed() < FAIL_POINT_TIMEOUT
}

fn sleep_up_to(millis: u64) {
    sleep(Duration::from_millis(rand::random_range(0..millis)));
}
