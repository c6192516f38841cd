//! Measures what sessions cost to save, to wake and to keep, and what a large file transfer costs the server.

use std::time::{Duration, Instant};

use hearth_harness::{Reply, Sandbox, Server, at_once, eventually};
use serde_json::json;

use crate::measure::MIB;
use crate::setup::{PROBE, unstarted_server};

/// How often an old session has been suspended before its wake is timed.
const OLD_SESSION_WAKES: usize = 50;
/// Single wakes are noisy, so this many new and old sessions are timed, and their medians are compared.
const TIMED_SESSIONS: usize = 9;
const SETTLING_TIME: Duration = Duration::from_millis(300);
const SUSPENDED_SESSIONS: usize = 1000;
const SUSPENDING_THREADS: usize = 4;

pub fn run() -> bool {
    let mut is_met = crate::durability::run();

    let mut server = unstarted_server();
    // Without the cache, every wake reads its snapshot from the store.
    server.set_variable("HEARTH_STORE__CACHE", "0B").start();
    server.deploy_folder(&server.folder("probe", &[("main.py", PROBE), ("hearth.toml", "pool.warm = 0")])).success();

    is_met &= check_file_transfer(&server);
    is_met &= check_incremental_snapshot(&server);
    is_met &= check_wake_time(&server);
    is_met &= check_suspended_cost(&server);
    is_met
}

fn evaluate(server: &Server, session: &str, expression: &str) -> Reply {
    server.send("POST /fn/probe/eval", &[("Hearth-Session", session)], expression.as_bytes()).expect(200)
}

/// Suspends the session that sent `reply`, and returns how many bytes its snapshot added to the store.
fn suspend(server: &Server, reply: &Reply) -> f64 {
    let session = Sandbox(reply.header("hearth-sandbox").into());
    server.act(&session, "suspend")["last_snapshot"]["stored_bytes"].as_f64().unwrap()
}

/// Checks that the server streams a file of 1 GiB up and down without holding much of it in memory.
fn check_file_transfer(server: &Server) -> bool {
    const FILL_BYTE: u8 = 7;
    let sandbox = server.create(json!({"disk": "2GiB"}));
    let process = server.process();
    let path = format!("/v1/sandboxes/{}/files/tmp/large", sandbox.0);
    let mebibyte = vec![FILL_BYTE; 1 << 20];

    // Writing 5 resets the process's peak memory, which `VmHWM` reports.
    std::fs::write(format!("/proc/{}/clear_refs", process.pid), "5").unwrap();
    let peak_before = process.memory_bytes("VmHWM");

    let start = Instant::now();
    let mut wire = server.wire();
    wire.send_head(&format!("PUT {path}"), &[("X-API-Key", &server.key), ("Content-Length", "1073741824")]);
    for _ in 0..1024 {
        wire.write(&mebibyte);
    }
    wire.reply().expect(200);
    let upload_time = start.elapsed();

    wire.send_head(&format!("GET {path}"), &[("X-API-Key", &server.key)]).head().expect(200);
    let mut correct_bytes = 0;
    loop {
        let chunk = wire.chunk().unwrap();
        if chunk.is_empty() {
            break;
        }
        correct_bytes += chunk.iter().filter(|&&byte| byte == FILL_BYTE).count();
    }
    assert_eq!(correct_bytes, 1 << 30);

    let growth = (process.memory_bytes("VmHWM") - peak_before) as f64 / MIB;
    println!(
        "1 GiB up in {upload_time:.1?} and down in {:.1?}: the server's peak grew by {growth:.1} MiB (under 64)",
        start.elapsed() - upload_time
    );
    server.delete(&sandbox);
    growth < 64.0
}

/// Checks that a second snapshot of a large session stores little more than the memory that has changed.
fn check_incremental_snapshot(server: &Server) -> bool {
    let fill_memory = "setattr(sys, 'noise', [bytearray(os.urandom(1 << 20)) for _ in range(256)])";
    let reply = evaluate(server, "large", fill_memory);
    let start = Instant::now();
    let first_mebibytes = suspend(server, &reply) / MIB;
    println!("256 MiB of noise: {first_mebibytes:.1} MiB stored, in {:.2?}", start.elapsed());

    let change_one_mebibyte = "open('/dev/urandom', 'rb', 0).readinto(sys.noise[100])";
    let reply = evaluate(server, "large", change_one_mebibyte);
    let start = Instant::now();
    let second_mebibytes = suspend(server, &reply) / MIB;
    println!("after 1 MiB has changed: {second_mebibytes:.2} MiB stored (under 3), in {:.2?}", start.elapsed());
    second_mebibytes < 3.0
}

/// Checks that a session's 50th wake is hardly slower than its first.
fn check_wake_time(server: &Server) -> bool {
    at_once(TIMED_SESSIONS, |number| {
        for count in 0..OLD_SESSION_WAKES {
            let (reply, _) = call_and_suspend(server, &format!("old-{number}"));
            assert_eq!(reply.json(), count);
        }
    });

    // New and old sessions alternate, so that a drift in the machine's speed affects both alike.
    let mut first_wakes = Vec::new();
    let mut late_wakes = Vec::new();
    for number in 0..TIMED_SESSIONS {
        call_and_suspend(server, &format!("new-{number}"));
        first_wakes.push(time_wake(server, &format!("new-{number}")));
        late_wakes.push(time_wake(server, &format!("old-{number}")));
    }

    first_wakes.sort();
    late_wakes.sort();
    let first = first_wakes[TIMED_SESSIONS / 2];
    let late = late_wakes[TIMED_SESSIONS / 2];
    let ratio = late.as_secs_f64() / first.as_secs_f64();
    println!("first wake {first:.1?}, {OLD_SESSION_WAKES}th {late:.1?}: {ratio:.2} times (at most 1.2)");
    ratio <= 1.2
}

fn time_wake(server: &Server, session: &str) -> Duration {
    std::thread::sleep(SETTLING_TIME);
    let (reply, latency) = call_and_suspend(server, session);
    assert_eq!(reply.header("hearth-start"), "wake");
    latency
}

/// Makes a call that adds 64 KiB to a session's memory, and suspends the session. Returns the call's reply and latency.
fn call_and_suspend(server: &Server, session: &str) -> (Reply, Duration) {
    let start = Instant::now();
    let reply = evaluate(server, session, "calls.append(os.urandom(1 << 16)) or next(counter)");
    let latency = start.elapsed();
    suspend(server, &reply);
    (reply, latency)
}

/// Checks that suspended sessions leave no sandbox running, and prints what they cost in storage and memory.
fn check_suspended_cost(server: &Server) -> bool {
    let heap_before = server.process().memory_bytes("RssAnon");
    let stored_bytes_by_thread = at_once(SUSPENDING_THREADS, |thread| {
        let mut stored_bytes = 0.0;
        for number in (thread..SUSPENDED_SESSIONS).step_by(SUSPENDING_THREADS) {
            let reply = evaluate(server, &number.to_string(), "1");
            stored_bytes += suspend(server, &reply);
        }
        stored_bytes
    });
    eventually(|| server.sandboxes(), Vec::is_empty);
    std::thread::sleep(Duration::from_secs(1));

    let sentries = server.sentries().len();
    let growth = server.process().memory_bytes("RssAnon").saturating_sub(heap_before) as f64 / MIB;
    let kibibytes_each = stored_bytes_by_thread.iter().sum::<f64>() / SUSPENDED_SESSIONS as f64 / 1024.0;
    println!(
        "{SUSPENDED_SESSIONS} suspended sessions: {sentries} sandbox kernels (none), {kibibytes_each:.0} KiB stored for \
         each; the server grew by {growth:.0} MiB"
    );
    sentries == 0
}
