//! The server is killed at random moments while webhook deliveries arrive and run.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hearth_harness::{at_once, eventually, fresh_postgres_database, timeout};
use serde_json::json;

use crate::outside::set_secret;
use crate::webhooks::github_signature;
use crate::*;

const DELIVERIES: usize = 2000;
const SENDERS: usize = 8;
const KILLS: usize = 6;
/// A delivery whose number is a multiple of this goes to a session. One sender sends these, so they have an order.
const SESSION_STEP: usize = 10 * SENDERS;
const HOOK_SECRET: &str = "a secret";
const SETTINGS: &str = "concurrency = 8
pool = { warm = 0, max = 2 }
retry.attempts = 1
[[webhook]]
scheme = 'github'
secret = 'hook'
path = '/eval'
session = 'header:X-Thread'";

/// The answer that belongs to each invocation id. A delivery's answer is its own number.
type Answers = HashMap<String, String>;

/// Sends one delivery, and returns its invocation id if the server acknowledged it.
fn try_deliver(address: &str, number: usize) -> Option<String> {
    let session = if number.is_multiple_of(SESSION_STEP) { "X-Thread: one\r\n" } else { "" };
    let body = format!("calls.append({number}) or {number}");
    let signature = github_signature(HOOK_SECRET, body.as_bytes());
    let request = format!(
        "POST /hooks/probe HTTP/1.1\r\nHost: h\r\nConnection: close\r\n{session}X-GitHub-Delivery: {number}\r\n\
         X-Hub-Signature-256: {signature}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );

    let mut socket = TcpStream::connect(address).ok()?;
    socket.set_read_timeout(Some(timeout())).ok()?;
    socket.write_all(request.as_bytes()).ok()?;
    let mut reply = String::new();
    // A reset that follows a whole acknowledgement does not undo it.
    let _ = socket.read_to_string(&mut reply);

    let (_, body) = reply.strip_prefix("HTTP/1.1 202")?.split_once("\r\n\r\n")?;
    let acknowledgement: Value = serde_json::from_str(body).ok()?;
    acknowledgement["id"].as_str().map(Into::into)
}

/// Sends each delivery until it is acknowledged, and meanwhile kills and restarts the server.
fn deliver_all_despite_kills(server: &mut Server) -> Answers {
    let address = RwLock::new(server.address.clone());
    let acknowledged = AtomicUsize::new(0);
    let deliver = |number: usize| {
        let try_once = || try_deliver(&address.read().unwrap().clone(), number);
        let id = eventually(try_once, Option::is_some).unwrap();
        acknowledged.fetch_add(1, Ordering::Relaxed);
        (id, number.to_string())
    };
    let run_sender = |sender: usize| Vec::from_iter((sender..DELIVERIES).step_by(SENDERS).map(deliver));

    let mut moments = [(); KILLS].map(|()| rand::random_range(0..DELIVERIES));
    moments.sort();
    println!("killed after these many acknowledgements: {moments:?}");

    std::thread::scope(|scope| {
        let senders = scope.spawn(|| at_once(SENDERS, run_sender));
        for moment in moments {
            eventually(|| acknowledged.load(Ordering::Relaxed), |&count| count >= moment);
            std::thread::sleep(Duration::from_micros(rand::random_range(0..20_000)));
            server.crash().start();
            *address.write().unwrap() = server.address.clone();
        }
        senders.join().unwrap().into_iter().flatten().collect()
    })
}

/// Reads every page of the list of invocations.
fn recorded_answers(server: &Server) -> Answers {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut answers = Answers::new();
    let mut next_page = json!("");
    while let Some(cursor) = next_page.as_str() {
        let mut page = server.get(&format!("/v1/invocations?limit=1000&after={cursor}")).expect(200).json();
        for item in page["items"].as_array().unwrap() {
            answers.insert(text(&item["id"]), text(&item["response"]["body"]));
        }
        next_page = page["next"].take();
    }
    answers
}

fn assert_every_acknowledged_delivery_runs(mut server: Server) {
    // On a shared address, another test's server could get a port that the senders still use.
    let own_address = format!("127.77.{}.{}:0", rand::random::<u8>(), rand::random_range(1..255));
    server.set_variable("HEARTH_LISTEN", own_address).start();
    set_secret(&server, "hook", HOOK_SECRET);
    server.deploy(SETTINGS).success();

    let sent = deliver_all_despite_kills(&mut server);
    let nothing_left = json!({"queued": 0, "delayed": 0, "running": 0, "failed": 0});
    eventually(|| server.get("/v1/functions/probe").json()["invocations"].take(), |left| *left == nothing_left);

    // Each invocation has the answer that only its own body gives, and no delivery was accepted twice.
    let ran = recorded_answers(&server);
    assert!(sent.len() == DELIVERIES && ran == sent, "{} were acknowledged, and {} ran", sent.len(), ran.len());

    // A kill may repeat a session's delivery, but never changes their order.
    let first_runs = server.in_session("one", "list(dict.fromkeys(call for call in calls if isinstance(call, int)))");
    assert_eq!(first_runs, Value::from_iter((0..DELIVERIES).step_by(SESSION_STEP)));
}

#[test]
fn on_sqlite_every_acknowledged_delivery_runs() {
    assert_every_acknowledged_delivery_runs(unstarted());
}

#[test]
fn on_postgres_every_acknowledged_delivery_runs() {
    let mut server = unstarted();
    server.set_variable("HEARTH_DATABASE", fresh_postgres_database());
    assert_every_acknowledged_delivery_runs(server);
}
