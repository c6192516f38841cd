//! Each way in which a sandbox comes to answer, against runsc by hand, and what a warm pool costs while idle.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hearth_harness::{Sandbox, Server, Wire, at_once, eventually, processes};

use crate::peer::Peer;
use crate::{Must, deploy_hello, judge, median, seconds, sized, started};

const UNUSED: &str = "isolation = 'request'\n";
/// So that what one side clears up or prepares does not slow the other.
const SETTLE: Duration = Duration::from_millis(500);

fn millis(work: impl FnOnce()) -> f64 {
    sleep(SETTLE / sized(1, 10) as u32);
    seconds(work) * 1000.0
}

/// A new connection, a key check, and the whole response.
fn call(server: &Server, function: &str, headers: &[(&str, &str)], start: &str) -> f64 {
    millis(|| {
        assert_eq!(server.send(&format!("GET /fn/{function}"), headers, b"").expect(200).header("hearth-start"), start)
    })
}

fn latencies(server: &Server, peer: &Peer) -> Vec<bool> {
    deploy_hello(server, "cold", &format!("{UNUSED}pool.warm = 0"));
    let in_session = [("Hearth-Session", "one")];
    let session = Sandbox(server.send("GET /fn/cold", &in_session, b"").expect(200).header("hearth-sandbox").into());
    let round = |_| {
        server.await_warm("hello", 2);
        let warm = call(server, "hello", &[], "warm");
        server.await_warm("hello", 2);
        let mut booted = None;
        let mut restored = None;
        let boot = millis(|| {
            drop(Wire::connect(&booted.insert(peer.listening()).1.to_string()).exchange("GET /", &[], b"").expect(200))
        });
        drop(booted);
        let miss = call(server, "cold", &[], "restore");
        let restore = millis(|| restored.insert(peer.restored()).call());
        let mut restored = restored.unwrap();
        peer.order(&restored, &["pause"]);
        let resume = millis(|| {
            peer.order(&restored, &["resume"]);
            restored.call();
        });
        drop(restored);
        server.act(&session, "pause");
        let resumed = call(server, "cold", &in_session, "resume");
        server.act(&session, "suspend");
        [warm, boot, miss, restore, resumed, resume, call(server, "cold", &in_session, "wake")]
    };
    let rounds: Vec<_> = (0..sized(15, 1)).map(round).collect();
    server.delete(&session);
    let [warm, boot, miss, restore, resumed, resume, woken] =
        std::array::from_fn(|at| median(rounds.iter().map(|it| it[at]).collect()));
    vec![
        judge("first response", "ms", [("runsc run", boot), ("the warm pool", warm)], Must::AtLeast(50.0)),
        judge("pool miss", "ms", [("Hearth", miss), ("runsc restore", restore)], Must::AtMost(0.6)),
        judge("paused session", "ms", [("runsc resume", resume), ("Hearth", resumed)], Must::AtLeast(8.0)),
        judge("suspended session", "ms", [("a wake", woken), ("a pool miss", miss)], Must::AtMost(1.3)),
    ]
}

fn two_at_a_time(work: impl Fn() + Sync) -> f64 {
    let began = Instant::now();
    let each = sized(40, 1);
    at_once(2, |_| (0..each).for_each(|_| work()));
    2.0 * each as f64 / began.elapsed().as_secs_f64()
}

/// What processes and their kernel structures hold on the whole machine, without cached files.
fn held_mebibytes() -> f64 {
    sleep(Duration::from_secs(sized(3, 0) as u64));
    let figure = |line: &str| {
        let (name, rest) = line.split_once(':')?;
        let is_held = ["AnonPages", "Shmem", "PageTables", "KernelStack", "SUnreclaim"].contains(&name);
        rest.trim_end_matches("kB").trim().parse::<f64>().ok().filter(|_| is_held)
    };
    fs::read_to_string("/proc/meminfo").unwrap().lines().filter_map(figure).sum::<f64>() / 1024.0
}

fn at_rest(server: &Server, peer: &Peer) -> [bool; 2] {
    let count = sized(100, 2);
    server.cli(&["function", "rm", "hello"]).success();
    eventually(|| server.sandboxes(), Vec::is_empty);
    let without_server = held_mebibytes() - (server.process().memory_bytes("RssAnon") >> 20) as f64;
    deploy_hello(server, "many", &format!("pool = {{ warm = {count}, max = {count} }}"));
    eventually(|| server.pool("many"), |pool| pool["warm"] == count);
    let ours = held_mebibytes() - without_server;

    let all = [processes::descendants(server.process().pid), vec![server.process()]].concat();
    let used = || all.iter().map(processes::Process::cpu_time).sum::<Duration>();
    let span = Duration::from_millis(sized(10_000, 100) as u64);
    let before = used();
    sleep(span);
    let percent = 100.0 * used().saturating_sub(before).div_duration_f64(span);
    println!("CPU of {count} idle sandboxes and the server: {percent:.3}% of one core (under 2%)");
    server.cli(&["function", "rm", "many"]).success();
    eventually(|| server.sandboxes(), Vec::is_empty);

    let before = held_mebibytes();
    let restore = |_| {
        let mut running = peer.restored();
        running.call();
        peer.order(&running, &["pause"]);
        running
    };
    let _by_hand: Vec<_> = (0..count).map(restore).collect();
    let figures = [("Hearth", ours), ("by hand", held_mebibytes() - before)];
    [percent < 2.0, judge(&format!("memory of {count} sandboxes"), "MiB", figures, Must::AtMost(1.2))]
}

pub fn run() -> bool {
    let server = started();
    deploy_hello(&server, "hello", UNUSED);
    let peer = Peer::new(&server);
    peer.take_snapshot();
    let mut verdicts = latencies(&server, &peer);
    let ours = two_at_a_time(|| drop(server.get("/fn/cold").expect(200)));
    server.await_warm("cold", 0);
    let figures = [("Hearth", ours), ("by hand", two_at_a_time(|| peer.restored().call()))];
    verdicts.push(judge("unused sandboxes", "a second", figures, Must::AtLeast(1.2)));
    verdicts.extend(at_rest(&server, &peer));
    !verdicts.contains(&false)
}
