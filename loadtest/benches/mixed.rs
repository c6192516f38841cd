//! Runs sessions, webhooks and stateless calls at once, while sandboxes and the server are killed at random.
//!
//! - A session may not lose what a suspend has saved, or lose anything else without reporting it.
//! - Every acknowledged webhook must run.
//! - Nothing may be left in the store at the end.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use hearth_harness::{Output, Server, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::setup::{free_address, github_signature, unstarted_server};

const MINUTES: u64 = 20;
const SESSIONS: usize = 6;
const SECRET: &str = "only-for-this-run";
const SETTINGS: &str =
    "concurrency = 4\npool.max = 3\nretry = { attempts = 1000, backoff = '200ms', max_backoff = '2s' }
    session = { pause_after = '1s', suspend_after = '3s', checkpoint_every = '5s' }
    webhook = [{ scheme = 'github', secret = 'hook' }]";
/// At the end, a session counts as lost after this many calls in a row without an answer.
const MAX_FINAL_ATTEMPTS: u64 = 10;
const MAX_PRINTED_FAULTS: usize = 20;

pub fn run() -> bool {
    let mut server = unstarted_server();
    // The address is fixed, so that it survives the restarts.
    server.set_variable("HEARTH_LISTEN", free_address().to_string()).allow_warning(" WARN ").start();
    server.api("PUT /secrets/hook", json!({"value": SECRET})).expect(200);
    let folder = server.folder("app", &[("main.py", include_str!("../src/function.py")), ("hearth.toml", SETTINGS)]);
    server.deploy_folder(&folder).success();

    let trial = &Trial { address: server.address.clone(), key: server.key.clone(), ..Trial::default() };
    let (kills, deliveries) = std::thread::scope(|scope| {
        for number in 0..SESSIONS {
            scope.spawn(move || trial.use_session(number));
        }
        let sender = scope.spawn(|| trial.send_webhooks_and_calls());
        let kills = trial.kill_at_random(&mut server);
        (kills, sender.join().unwrap())
    });

    eventually(
        || server.get("/v1/functions/app").json()["invocations"].take(),
        |counts| counts["queued"] == 0 && counts["running"] == 0,
    );
    let lost = deliveries.iter().filter(|delivery| !delivery.has_run(&server)).count();

    server.cli(&["function", "rm", "app", "--force"]).success();
    eventually(|| ["snap", "snapshot", "code"].map(|kind| server.stored(kind).len()), |counts| *counts == [0; 3]);
    server.stop();

    let faults = trial.faults.lock().unwrap();
    println!(
        "{} answers in {MINUTES} minutes, with {} sandboxes and {} servers killed, and nothing left",
        trial.answers.load(SeqCst),
        kills.sandboxes,
        kills.servers
    );
    println!(
        "sessions: {} suspends, {} recoveries that were told, {} faults",
        trial.suspends.load(SeqCst),
        trial.recoveries.load(SeqCst),
        faults.len()
    );
    for fault in faults.iter().take(MAX_PRINTED_FAULTS) {
        println!("{fault}");
    }
    println!("webhooks: {} acknowledged, {lost} lost", deliveries.len());
    faults.is_empty() && lost == 0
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
    /// A description of each time that a session broke a guarantee.
    faults: Mutex<Vec<String>>,
}

/// A successful response with a JSON body.
struct Answer {
    body: Value,
    /// The list of values of each header, by its name in lower case.
    headers: Value,
}

/// What a client knows about its session, whose function counts its calls.
#[derive(Default)]
struct Session {
    /// The sandbox's id, or "" before the first answer.
    id: String,
    /// The counter in the last answer.
    count: u64,
    /// The counter at the last successful suspend.
    saved_count: u64,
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
        let invocation = server.get(&format!("/v1/invocations/{}", self.invocation)).json();
        let response = invocation["response"]["body"].as_str().unwrap_or_default();
        serde_json::from_str::<Value>(response).is_ok_and(|response| response["echo"] == self.body)
    }
}

#[derive(Default)]
struct Kills {
    sandboxes: usize,
    servers: usize,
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

    /// Calls one session until the trial is over, and then until it answers once more.
    fn use_session(&self, number: usize) {
        let mut session = Session::default();
        let mut is_over = false;
        while !is_over || (1..MAX_FINAL_ATTEMPTS).contains(&session.unanswered_calls) {
            is_over = self.is_over.load(SeqCst);
            // Some pauses are long enough for the session to be paused or suspended.
            sleep_up_to(if rand::random_ratio(1, 8) { 6000 } else { 800 });

            session.unanswered_calls += 1;
            if let Some(answer) = self.post("/fn/app", &[format!("Hearth-Session: s{number}")], "count") {
                self.check_answer(&mut session, &answer);
                if rand::random_ratio(1, 10) {
                    self.suspend(&mut session);
                }
            }
        }
        if session.unanswered_calls > 0 {
            self.faults.lock().unwrap().push(format!("{} no longer answers", session.id));
        }
    }

    /// Records a fault if an answer's counter or sandbox is impossible, and updates `session` from the answer.
    fn check_answer(&self, session: &mut Session, answer: &Answer) {
        let count = answer.body["count"].as_u64().unwrap();
        let id = answer.headers["hearth-sandbox"][0].as_str().unwrap();
        let reports_recovery = !answer.headers["hearth-recovered"].is_null();

        // Only a killed sandbox may go back, and it must report that. The report may have been in a lost answer.
        let may_have_reported = reports_recovery || session.unanswered_calls > 1;
        let may_go_back = may_have_reported && self.killed_sandboxes.lock().unwrap().contains(id);
        let lowest_count = 1 + if may_go_back { session.saved_count } else { session.count };
        let highest_count = session.count + session.unanswered_calls;
        let has_changed_sandbox = !session.id.is_empty() && session.id != id;
        if !(lowest_count..=highest_count).contains(&count) || has_changed_sandbox {
            self.faults.lock().unwrap().push(format!(
                "{} went from {}, with {} saved, to {count}: {}",
                session.id, session.count, session.saved_count, answer.headers
            ));
        }

        if reports_recovery {
            self.recoveries.fetch_add(1, SeqCst);
        }
        session.id = id.into();
        session.count = count;
        session.unanswered_calls = 0;
    }

    fn suspend(&self, session: &mut Session) {
        if let Some(answer) = self.post(&format!("/v1/sandboxes/{}/suspend", session.id), &[], "")
            && answer.body["state"] == "suspended"
        {
            session.saved_count = session.count;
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

    /// Kills a sandbox or the server every few seconds for `MINUTES`, and then ends the trial.
    fn kill_at_random(&self, server: &mut Server) -> Kills {
        let start = Instant::now();
        let mut kills = Kills::default();
        while start.elapsed() < Duration::from_secs(MINUTES * 60) {
            sleep_up_to(8000);
            let sentries = server.sentries();
            if rand::random_ratio(1, 8) {
                server.crash();
                sleep_up_to(1000);
                server.start();
                kills.servers += 1;
            } else if !sentries.is_empty() {
                let sentry = &sentries[rand::random_range(0..sentries.len())];
                // A sentry's last argument is its sandbox's id.
                if let Some(id) = sentry.arguments.split(' ').next_back() {
                    self.killed_sandboxes.lock().unwrap().insert(id.into());
                }
                sentry.signal(Signal::KILL);
                kills.sandboxes += 1;
            }
        }
        self.is_over.store(true, SeqCst);
        kills
    }
}

fn sleep_up_to(millis: u64) {
    sleep(Duration::from_millis(rand::random_range(0..millis)));
}
