//! What sessions cost to save, wake and keep.

use std::time::{Duration, Instant};

use hearth_harness::{Reply, Sandbox, Server, at_once, eventually};
use serde_json::json;

const MIB: f64 = (1 << 20) as f64;
const WAKES: usize = 50;
/// Single wakes are noisy, so this many sessions take turns, and their medians are compared.
const WAKERS: usize = 9;

fn call(server: &Server, session: &str, expression: &str) -> Reply {
    server.send("POST /fn/probe/eval", &[("Hearth-Session", session)], expression.as_bytes()).expect(200)
}

/// Returns the bytes that this stored.
fn suspend(server: &Server, reply: &Reply) -> f64 {
    server.act(&Sandbox(reply.header("hearth-sandbox").into()), "suspend")["last_snapshot"]["stored_bytes"]
        .as_f64()
        .unwrap()
}

fn diff_size(server: &Server) -> bool {
    let fill = "setattr(sys, 'noise', [bytearray(os.urandom(1 << 20)) for _ in range(256)])";
    let reply = call(server, "large", fill);
    let began = Instant::now();
    let first = suspend(server, &reply) / MIB;
    println!("256 MiB of noise: {first:.1} MiB stored, in {:.2?}", began.elapsed());
    let change = "open('/dev/urandom', 'rb', 0).readinto(sys.noise[100])";
    let reply = call(server, "large", change);
    let began = Instant::now();
    let second = suspend(server, &reply) / MIB;
    println!("after 1 MiB has changed: {second:.2} MiB stored (under 3), in {:.2?}", began.elapsed());
    second < 3.0
}

/// First and 50th wakes alternate, so that both meet the same machine.
fn wake_time(server: &Server) -> bool {
    let round = |session: &str| {
        let began = Instant::now();
        let reply = call(server, session, "calls.append(os.urandom(1 << 16)) or next(counter)");
        let took = began.elapsed();
        suspend(server, &reply);
        (took, reply)
    };
    at_once(WAKERS, |number| (0..WAKES).for_each(|count| assert_eq!(round(&format!("old-{number}")).1.json(), count)));
    let pair = |number| {
        round(&format!("new-{number}"));
        [format!("new-{number}"), format!("old-{number}")].map(|session| {
            std::thread::sleep(Duration::from_millis(300));
            let (took, reply) = round(&session);
            assert_eq!(reply.header("hearth-start"), "wake");
            took
        })
    };
    let pairs: Vec<_> = (0..WAKERS).map(pair).collect();
    let [first, last] = [0, 1].map(|side| {
        let mut times: Vec<_> = pairs.iter().map(|pair| pair[side]).collect();
        times.sort();
        times[WAKERS / 2]
    });
    let ratio = last.as_secs_f64() / first.as_secs_f64();
    println!("first wake {first:.1?}, {WAKES}th {last:.1?}: {ratio:.2} times (at most 1.2)");
    ratio <= 1.2
}

fn at_rest(server: &Server, count: usize) -> bool {
    let before = server.process().memory_bytes("RssAnon");
    let stored = at_once(4, |lane| {
        (lane..count).step_by(4).map(|number| suspend(server, &call(server, &number.to_string(), "1"))).sum::<f64>()
    });
    eventually(|| server.sandboxes(), Vec::is_empty);
    std::thread::sleep(Duration::from_secs(1));
    let left = server.sentries().len();
    let grown = server.process().memory_bytes("RssAnon").saturating_sub(before) as f64 / MIB;
    let each = stored.iter().sum::<f64>() / count as f64 / 1024.0;
    println!(
        "{count} suspended sessions: {left} sandbox kernels (none), {each:.0} KiB stored for each; the server grew by {grown:.0} MiB"
    );
    left == 0
}

fn transfer(server: &Server) -> bool {
    let sandbox = server.create(json!({"disk": "2GiB"}));
    let process = server.process();
    let target = format!("/v1/sandboxes/{}/files/tmp/large", sandbox.0);
    let piece = vec![7; 1 << 20];
    std::fs::write(format!("/proc/{}/clear_refs", process.pid), "5").unwrap();
    let before = process.memory_bytes("VmHWM");
    let began = Instant::now();
    let mut wire = server.wire();
    wire.send_head(&format!("PUT {target}"), &[("X-API-Key", &server.key), ("Content-Length", "1073741824")]);
    (0..1024).for_each(|_| _ = wire.write(&piece));
    wire.reply().expect(200);
    let up = began.elapsed();
    wire.send_head(&format!("GET {target}"), &[("X-API-Key", &server.key)]).head().expect(200);
    let chunks = std::iter::from_fn(|| Some(wire.chunk().unwrap()).filter(|chunk| !chunk.is_empty()));
    assert_eq!(chunks.map(|chunk| chunk.iter().filter(|&&byte| byte == 7).count()).sum::<usize>(), 1 << 30);
    let grown = (process.memory_bytes("VmHWM") - before) as f64 / MIB;
    println!(
        "1 GiB up in {up:.1?} and down in {:.1?}: the server's peak grew by {grown:.1} MiB (under 64)",
        began.elapsed() - up
    );
    server.delete(&sandbox);
    grown < 64.0
}

pub fn run() -> bool {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    // Without the cache, every wake reads its snapshot from the store.
    server.set_variable("HEARTH_STORE__CACHE", "0B").start();
    server
        .deploy_folder(&server.folder(
            "probe",
            &[("main.py", include_str!("../../tests/e2e/probe.py")), ("hearth.toml", "pool.warm = 0")],
        ))
        .success();
    let verdicts = [transfer(&server), diff_size(&server), wake_time(&server), at_rest(&server, 1000)];
    verdicts == [true; 4]
}
