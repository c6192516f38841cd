//! The server is killed at random moments while deliveries arrive and run.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use aws_lc_rs::hmac;
use hearth_harness::{at_once, eventually, fresh_postgres_database, timeout};
use serde_json::json;

use crate::outside::set_secret;
use crate::*;

const DELIVERIES: usize = 2000;
const SENDERS: usize = 8;
const KILLS: usize = 6;
/// A tenth of one sender's deliveries are for a session, so those have an order.
const IN_SESSION: usize = 10 * SENDERS;

/// The id, if it was acknowledged.
fn deliver(address: &str, number: usize) -> Option<String> {
    let session = if number.is_multiple_of(IN_SESSION) { "X-Thread: one\r\n" } else { "" };
    let body = format!("calls.append({number}) or {number}");
    let signature = hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"a secret"), body.as_bytes()));
    let request = format!(
        "POST /hooks/probe HTTP/1.1\r\nHost: h\r\nConnection: close\r\n{session}X-GitHub-Delivery: {number}\r\n\
         X-Hub-Signature-256: sha256={signature}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut socket = TcpStream::connect(address).ok()?;
    let mut reply = String::new();
    socket.set_read_timeout(Some(timeout())).and_then(|()| socket.write_all(request.as_bytes())).ok()?;
    let _ = socket.read_to_string(&mut reply);
    let acknowledgement: Value =
        serde_json::from_str(reply.strip_prefix("HTTP/1.1 202")?.split_once("\r\n\r\n")?.1).ok()?;
    acknowledgement["id"].as_str().map(Into::into)
}

fn every_acknowledged_delivery_runs(mut server: Server) {
    // Other tests' servers may get a port that this one has had.
    server
        .set_variable("HEARTH_LISTEN", format!("127.77.{}.{}:0", rand::random::<u8>(), rand::random_range(1..255)))
        .start();
    set_secret(&server, "hook", "a secret");
    let webhook = "[[webhook]]\nscheme = 'github'\nsecret = 'hook'\npath = '/eval'\nsession = 'header:X-Thread'";
    server.deploy(&format!("concurrency = 8\npool = {{ warm = 0, max = 2 }}\nretry.attempts = 1\n{webhook}")).success();
    let address = RwLock::new(server.address.clone());
    let acknowledged = AtomicUsize::new(0);
    let send = |number| {
        let id = eventually(|| deliver(&address.read().unwrap().clone(), number), Option::is_some).unwrap();
        acknowledged.fetch_add(1, Ordering::Relaxed);
        (id, number.to_string())
    };
    let mut moments = [(); KILLS].map(|()| rand::random_range(0..DELIVERIES));
    moments.sort();
    println!("killed after these many acknowledgements: {moments:?}");
    let sent: HashMap<_, _> = std::thread::scope(|scope| {
        let senders =
            scope.spawn(|| at_once(SENDERS, |first| Vec::from_iter((first..DELIVERIES).step_by(SENDERS).map(send))));
        for moment in moments {
            eventually(|| acknowledged.load(Ordering::Relaxed), |&count| count >= moment);
            std::thread::sleep(Duration::from_micros(rand::random_range(0..20_000)));
            let restarted = server.crash().start().address.clone();
            *address.write().unwrap() = restarted;
        }
        senders.join().unwrap().concat().into_iter().collect()
    });
    let nothing_left = json!({"queued": 0, "running": 0, "failed": 0});
    eventually(|| server.get("/v1/functions/probe").json()["invocations"].take(), |left| *left == nothing_left);

    // Each has the answer that only its own body gives, and none was taken twice.
    let mut ran = HashMap::new();
    let mut after = json!("");
    while let Some(cursor) = after.as_str() {
        let mut page = server.get(&format!("/v1/invocations?limit=1000&after={cursor}")).expect(200).json();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        ran.extend(
            page["items"].as_array().unwrap().iter().map(|item| (text(&item["id"]), text(&item["response"]["body"]))),
        );
        after = page["next"].take();
    }
    assert!(sent.len() == DELIVERIES && ran == sent, "{} were acknowledged, and {} ran", sent.len(), ran.len());
    let in_order = server.in_session("one", "list(dict.fromkeys(call for call in calls if isinstance(call, int)))");
    assert_eq!(in_order, Value::from_iter((0..DELIVERIES).step_by(IN_SESSION)));
}

#[test]
fn on_sqlite_every_acknowledged_delivery_runs() {
    every_acknowledged_delivery_runs(unstarted());
}

#[test]
fn on_postgres_every_acknowledged_delivery_runs() {
    let mut server = unstarted();
    server.set_variable("HEARTH_DATABASE", fresh_postgres_database());
    every_acknowledged_delivery_runs(server);
}
