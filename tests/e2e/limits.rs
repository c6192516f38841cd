//! A function that misbehaves harms only itself, and its caller is told how.

use std::fs;
use std::time::{Duration, Instant};

use hearth_harness::{Shared, eventually, processes};

use crate::observability::await_log;
use crate::*;

const SPIN: &str = "for i in 1 2; do (while :; do :; done) >/dev/null 2>&1 & done";

/// Starts the server with the function `neighbour`. Only functions whose names begin with `bad-` may cause warnings.
fn with_neighbour(mut server: Server) -> Server {
    server.allow_warning("function=\"bad-").start();
    NamedProbe::deployed(&server, "neighbour", "pool.max = 1\nconcurrency = 100\ntimeout = '1h'");
    server
}

static SERVER: Shared<Server> = Shared::new(|| with_neighbour(unstarted()));

/// A server that runs as an ordinary user, and so has no cgroups.
static WITHOUT_CGROUPS: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.drop_privileges();
    with_neighbour(server)
});

/// Deploys the probe as `name`, and runs `misbehave` while the neighbour is in the middle of a request.
/// That request must finish, and the probe must serve again afterwards.
fn assert_harms_only_itself(server: &Server, name: &str, settings: &str, misbehave: impl Fn(&NamedProbe)) {
    let probe = NamedProbe::deployed(server, name, &format!("pool.warm = 0\n{settings}"));
    let answer_after_body = format!(r"{STREAM}; read(5); write(b'2\r\nok\r\n0\r\n\r\n')");
    let neighbour = NamedProbe::new(server, "neighbour");
    let mut witness = neighbour.script("POST", &[("Transfer-Encoding", "chunked")], &answer_after_body);
    witness.head().expect(200);

    misbehave(&probe);

    assert_eq!(witness.write(b"0\r\n\r\n").chunk().unwrap(), b"ok");
    // Leaving before the end would make Hearth end the neighbour's sandbox, which other tests are using.
    assert_eq!(witness.chunk().unwrap(), b"");
    assert_eq!(probe.eval("6 * 7"), 42);
}

fn eat_memory(probe: &NamedProbe) {
    let in_the_program = "[(b'x' * (8 << 20), time.sleep(0.01)) for _ in range(200)] and time.sleep(600)";
    let in_a_child = format!("sh({})", Value::from(format!("python3 -c \"import time; {in_the_program}\"")));
    for hog in [in_the_program, &in_a_child] {
        probe.try_eval(hog).expect_error(502, "function_failed", "out of memory at 128MiB; raise `memory`");
    }
}

#[test]
fn a_memory_hog_is_stopped() {
    assert_harms_only_itself(&SERVER.get(), "bad-memory", "memory = '128MiB'", eat_memory);
}

#[test]
fn a_memory_hog_is_stopped_without_a_cgroup() {
    assert_harms_only_itself(&WITHOUT_CGROUPS.get(), "bad-memory", "memory = '128MiB'", eat_memory);
}

#[test]
fn a_disk_larger_than_memory_fills_up_exactly_to_its_limit() {
    assert_harms_only_itself(&SERVER.get(), "bad-disk", "memory = '128MiB'\ndisk = '300MiB'", |probe| {
        let filled = probe.shell("head -c 400M /dev/zero > /tmp/big; stat -c %s /tmp/big");
        assert_contains(&filled, "No space left");
        let size: u64 = filled.lines().last().unwrap().parse().unwrap();
        assert!((295 << 20..=300 << 20).contains(&size), "{size}");

        let write_more = "open('more', 'wb').write(bytes(8 << 20))";
        probe.try_eval(write_more).expect_error(502, "function_failed", "its disk is full at 300MiB; raise `disk`");
    });
}

fn fork_without_end(probe: &NamedProbe) {
    let forks = "[os.fork() or time.sleep(600) for _ in range(100000)]";
    probe.try_eval(forks).expect_error(502, "function_failed", "too many processes");
}

#[test]
fn endless_forks_are_stopped() {
    assert_harms_only_itself(&SERVER.get(), "bad-forks", "", fork_without_end);
}

#[test]
fn endless_forks_by_root_are_stopped() {
    assert_harms_only_itself(&SERVER.get(), "bad-root", "user = 'root'", fork_without_end);
}

#[test]
fn endless_forks_by_root_are_stopped_without_a_cgroup() {
    assert_harms_only_itself(&WITHOUT_CGROUPS.get(), "bad-root", "user = 'root'", fork_without_end);
}

#[test]
fn a_fork_bomb_that_only_stalls_its_sandbox_is_named_too() {
    assert_harms_only_itself(&SERVER.get(), "bad-stall", "timeout = '10s'\nmemory = '2GiB'", |probe| {
        let reply = probe.try_eval("sh('bash -c \"f() { f | f & }; f; sleep 600\"')");
        assert!(!reply.header("hearth-error").is_empty(), "{reply:?}");
        assert_contains(&reply.text(), "too many processes");
    });
}

#[test]
fn endless_threads_meet_the_limit_on_processes() {
    assert_harms_only_itself(&SERVER.get(), "bad-threads", "memory = '4GiB'", |probe| {
        let threads = "[threading.Thread(target=time.sleep, args=[600]).start() for _ in range(2000)]";
        probe.try_eval(threads).expect_error(502, "function_failed", "processes and threads (the limit is 1024)");
    });
}

#[test]
fn the_log_keeps_any_bytes_of_a_long_line() {
    const LENGTH: usize = 100_000;
    let server = SERVER.get();
    let write = format!(r"sys.stdout.buffer.write(b'\0\xff\x1b' + b'y' * {LENGTH} + b'\n')");
    NamedProbe::new(&server, "neighbour").eval(&write);

    let read_log = || server.command(&["logs", "neighbour"]).output().unwrap().stdout;
    let kept = eventually(|| read_log().iter().filter(|&&byte| byte == b'y').count(), |&count| count >= LENGTH);
    assert_eq!(kept, LENGTH);
    assert!(read_log().windows(4).any(|bytes| bytes == b"\0\xff\x1by"));
}

#[test]
fn a_log_flood_is_dropped() {
    let server = SERVER.get();
    assert_harms_only_itself(&server, "bad-log", "timeout = '5s'", |probe| {
        let flood = "sh('yes a line of a flood > /proc/%d/fd/1' % os.getpid())";
        probe.try_eval(flood).expect_error(504, "timeout", "flooding its log");
        await_log(&server, "bad-log", "bytes of output were dropped");

        let files = fs::read_dir(server.data.join("logs/default/bad-log")).unwrap();
        let bytes: u64 = files.map(|file| file.unwrap().metadata().map_or(0, |metadata| metadata.len())).sum();
        assert!(bytes <= 8 << 20, "{bytes}");
    });
}

#[test]
fn a_spinner_gets_no_more_than_its_cpus_unless_the_deploy_warns() {
    let server = started();
    let deployed = server.deploy("cpus = 0.25\npool.max = 1");
    if deployed.stderr.contains("cannot enforce `cpus`") {
        assert_contains(&server.cli(&["doctor"]).success(), "cannot enforce `cpus`");
        return;
    }
    server.shell(SPIN);
    let _keeps_it_awake = server.occupy();
    assert_uses_a_quarter_core(&server);
}

#[test]
fn the_cpu_limit_holds_after_a_full_snapshot() {
    skip_unless_root!();
    let server = started();
    let sandbox = server.create(serde_json::json!({"cpus": 0.25, "pause_after": "never"}));
    server.try_act(&sandbox, "snapshots", serde_json::json!({"kind": "full"})).expect(201);
    server.exec(&sandbox, serde_json::json!({"command": format!("{SPIN}; wait"), "background": true}));
    assert_uses_a_quarter_core(&server);
}

fn assert_uses_a_quarter_core(server: &Server) {
    // Only this sandbox's processes count, because the server may be making spares.
    let sentry = server.sentries().remove(0);
    let cpu_time = || {
        let programs = processes::descendants(sentry.pid);
        programs.iter().chain([&sentry]).map(|process| process.cpu_time()).sum::<Duration>()
    };
    let began = Instant::now();
    let before = cpu_time();
    std::thread::sleep(Duration::from_secs(3));
    let share = cpu_time().saturating_sub(before).as_secs_f64() / began.elapsed().as_secs_f64();
    // This is an upper bound, which a busy machine only makes easier to keep.
    assert!(share > 0.0 && share < 0.35, "{share}");
}
