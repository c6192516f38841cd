//! Sessions, webhooks and stateless calls at once, while sandboxes and the server are killed at random. No session may
//! lose what a suspend has saved, or anything at all without saying so; every acknowledged webhook must run; and nothing
//! may be left behind.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use hearth_harness::{Output, Server, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::peer::free_address;

const MINUTES: u64 = 20;
const SESSIONS: usize = 6;
const SECRET: &str = "only-for-this-run";
const SETTINGS: &str =
    "concurrency = 4\npool.max = 3\nretry = { attempts = 1000, backoff = '200ms', max_backoff = '2s' }
    session = { pause_after = '1s', suspend_after = '3s', checkpoint_every = '5s' }
    webhook = [{ scheme = 'github', secret = 'hook' }]";

#[derive(Default)]
struct Run {
    address: String,
    key: String,
    is_over: AtomicBool,
    answered: AtomicUsize,
    suspends: AtomicUsize,
    recoveries: AtomicUsize,
    killed: Mutex<HashSet<String>>,
    faults: Mutex<Vec<String>>,
}

fn pause_up_to(millis: u64) {
    sleep(Duration::from_millis(rand::random_range(0..millis)));
}

impl Run {
    /// The body and the headers of a success.
    fn post(&self, path: &str, headers: &[String], body: &str) -> Option<(Value, Value)> {
        let mut curl = Command::new("curl");
        curl.args([
            "-sfm120",
            "--noproxy",
            "*",
            "-w",
            "%{stderr}%{header_json}",
            "-d",
            body,
            "-H",
            &format!("X-API-Key: {}", self.key),
        ]);
        let output = Output::of(
            curl.args(headers.iter().flat_map(|header| ["-H", header])).arg(format!("http://{}{path}", self.address)),
        );
        (output.code == 0).then(|| self.answered.fetch_add(1, SeqCst))?;
        serde_json::from_str(&output.stdout).ok().zip(serde_json::from_str(&output.stderr).ok())
    }

    fn keep_counting(&self, number: usize) {
        let mut id = String::new();
        let mut count = 0;
        let mut saved = 0;
        let mut in_doubt = 0;
        let mut is_last = false;
        while !is_last || (1..10).contains(&in_doubt) {
            is_last = self.is_over.load(SeqCst);
            pause_up_to(if rand::random_ratio(1, 8) { 6000 } else { 800 });
            in_doubt += 1;
            let Some((answer, headers)) = self.post("/fn/app", &[format!("Hearth-Session: s{number}")], "count") else {
                continue;
            };
            let now = answer["count"].as_u64().unwrap();
            let sandbox = headers["hearth-sandbox"][0].as_str().unwrap();
            // The answer that said so may be among those that were lost.
            let is_told = !headers["hearth-recovered"].is_null();
            let may_go_back = (is_told || in_doubt > 1) && self.killed.lock().unwrap().contains(sandbox);
            let floor = if may_go_back { saved } else { count };
            if !(floor + 1..=count + in_doubt).contains(&now) || !id.is_empty() && id != sandbox {
                self.faults
                    .lock()
                    .unwrap()
                    .push(format!("{id} went from {count}, with {saved} saved, to {now}: {headers}"));
            }
            self.recoveries.fetch_add(is_told.into(), SeqCst);
            (id, count, in_doubt) = (sandbox.into(), now, 0);
            if rand::random_ratio(1, 10)
                && let Some((shown, _)) = self.post(&format!("/v1/sandboxes/{id}/suspend"), &[], "")
                && shown["state"] == "suspended"
            {
                saved = count;
                self.suspends.fetch_add(1, SeqCst);
            }
        }
        self.faults.lock().unwrap().extend((in_doubt > 0).then(|| format!("{id} no longer answers")));
    }

    /// Returns those that were acknowledged, each with its body.
    fn keep_delivering(&self) -> Vec<(Value, String)> {
        let deliver = |number: u64| {
            pause_up_to(400);
            self.post("/fn/app", &[], "");
            let body = number.to_string();
            let signature =
                hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), body.as_bytes()));
            let headers = [format!("X-GitHub-Delivery: {number}"), format!("X-Hub-Signature-256: sha256={signature}")];
            Some((self.post("/hooks/app", &headers, &body)?.0["id"].take(), body))
        };
        (0..).take_while(|_| !self.is_over.load(SeqCst)).filter_map(deliver).collect()
    }

    /// Returns how many sandboxes and servers it has killed.
    fn keep_killing(&self, server: &mut Server) -> [usize; 2] {
        let began = Instant::now();
        let mut kills = [0; 2];
        while began.elapsed() < Duration::from_secs(MINUTES * 60) {
            pause_up_to(8000);
            let sentries = server.sentries();
            if rand::random_ratio(1, 8) {
                server.crash();
                pause_up_to(1000);
                server.start();
                kills[1] += 1;
            } else if let Some(sentry) = sentries.get(rand::random_range(0..sentries.len().max(1))) {
                self.killed.lock().unwrap().extend(sentry.arguments.split(' ').next_back().map(String::from));
                sentry.signal(Signal::KILL);
                kills[0] += 1;
            }
        }
        self.is_over.store(true, SeqCst);
        kills
    }
}

pub fn run() -> bool {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    server.set_variable("HEARTH_LISTEN", free_address().to_string()).allow_warning(" WARN ").start();
    server.api("PUT /secrets/hook", json!({"value": SECRET})).expect(200);
    server
        .deploy_folder(
            &server.folder("app", &[("main.py", include_str!("../src/function.py")), ("hearth.toml", SETTINGS)]),
        )
        .success();
    let run = &Run { address: server.address.clone(), key: server.key.clone(), ..Run::default() };
    let ([sandboxes, servers], acknowledged) = std::thread::scope(|scope| {
        (0..SESSIONS).for_each(|number| _ = scope.spawn(move || run.keep_counting(number)));
        let sender = scope.spawn(|| run.keep_delivering());
        (run.keep_killing(&mut server), sender.join().unwrap())
    });

    eventually(
        || server.get("/v1/functions/app").json()["invocations"].take(),
        |left| left["queued"] == 0 && left["running"] == 0,
    );
    let has_run = |(id, body): &&(Value, String)| {
        let shown = server.get(&format!("/v1/invocations/{}", id.as_str().unwrap())).json();
        serde_json::from_str::<Value>(shown["response"]["body"].as_str().unwrap_or_default())
            .is_ok_and(|it| it["echo"] == *body)
    };
    let lost = acknowledged.len() - acknowledged.iter().filter(has_run).count();
    let faults = run.faults.lock().unwrap();
    server.cli(&["function", "rm", "app", "--force"]).success();
    eventually(|| ["snap", "snapshot", "code"].map(|kind| server.stored(kind).len()), |left| *left == [0; 3]);
    server.stop();
    let [answered, suspends, recoveries] =
        [&run.answered, &run.suspends, &run.recoveries].map(|count| count.load(SeqCst));
    println!(
        "{answered} answers in {MINUTES} minutes, with {sandboxes} sandboxes and {servers} servers killed, and nothing left"
    );
    println!("sessions: {suspends} suspends, {recoveries} recoveries that were told, {} faults", faults.len());
    faults.iter().take(20).for_each(|fault| println!("{fault}"));
    println!("webhooks: {} acknowledged, {lost} lost", acknowledged.len());
    faults.is_empty() && lost == 0
}
