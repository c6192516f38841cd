//! A function that misbehaves harms only itself, and its caller is told how.

use hearth_harness::eventually;

use crate::*;

/// Runs `misbehave` beside a neighbour, whose one sandbox must come through. Then the function must serve again.
fn harms_only_itself(mut server: Server, settings: &str, misbehave: impl Fn(&Server)) {
    server.allow_warning("function=\"probe\"").start().deploy(settings).success();
    server.deploy_folder(&server.folder("neighbour", &[("main.py", PROBE), ("hearth.toml", "pool.max = 1")])).success();
    let mut witness = server.wire();
    let script = format!(r"{STREAM}; read(5); write(b'2\r\nok\r\n0\r\n\r\n')");
    let headers = [("X-API-Key", &*server.key), ("Transfer-Encoding", "chunked"), ("X-Script", &script)];
    witness.send_head("POST /fn/neighbour", &headers).head().expect(200);
    misbehave(&server);
    assert_eq!(witness.write(b"0\r\n\r\n").chunk().unwrap(), b"ok");
    assert_eq!(server.eval("6 * 7"), 42);
}

fn as_ordinary_user() -> Server {
    let mut server = unstarted();
    server.drop_privileges();
    server
}

fn eat_memory(server: &Server) {
    let hog = "[(b'x' * (8 << 20), time.sleep(0.01)) for _ in range(200)] and time.sleep(600)";
    for eater in [hog.to_owned(), format!("sh({})", Value::from(format!("python3 -c \"import time; {hog}\"")))] {
        server.try_eval(&eater).expect_error(502, "function_failed", "out of memory at 128MiB; raise `memory`");
    }
}

#[test]
fn a_memory_hog_is_stopped() {
    harms_only_itself(unstarted(), "memory = '128MiB'", eat_memory);
}

#[test]
fn a_memory_hog_is_stopped_without_a_cgroup() {
    harms_only_itself(as_ordinary_user(), "memory = '128MiB'", eat_memory);
}

#[test]
fn a_disk_larger_than_memory_can_be_filled_and_no_further() {
    harms_only_itself(unstarted(), "memory = '128MiB'\ndisk = '300MiB'", |server| {
        let filled = server.shell("head -c 400M /dev/zero > /tmp/big; stat -c %s /tmp/big");
        assert!(filled.contains("No space left"), "{filled}");
        let size: u64 = filled.lines().last().unwrap().parse().unwrap();
        assert!((295 << 20..=300 << 20).contains(&size), "{size}");
        let write = "open('more', 'wb').write(bytes(8 << 20))";
        server.try_eval(write).expect_error(502, "function_failed", "its disk is full at 300MiB; raise `disk`");
    });
}

fn fork_without_end(server: &Server) {
    let bomb = "[os.fork() or time.sleep(600) for _ in range(100000)]";
    server.try_eval(bomb).expect_error(502, "function_failed", "too many processes");
}

#[test]
fn endless_forks_are_stopped() {
    harms_only_itself(unstarted(), "", fork_without_end);
}

#[test]
fn endless_forks_by_root_are_stopped() {
    harms_only_itself(unstarted(), "user = 'root'", fork_without_end);
}

#[test]
fn endless_forks_by_root_are_stopped_without_a_cgroup() {
    harms_only_itself(as_ordinary_user(), "user = 'root'", fork_without_end);
}

#[test]
fn a_fork_bomb_that_only_stalls_its_sandbox_is_named_too() {
    harms_only_itself(unstarted(), "timeout = '10s'\nmemory = '2GiB'", |server| {
        let reply = server.try_eval("sh('bash -c \"f() { f | f & }; f; sleep 600\"')");
        assert!(!reply.header("hearth-error").is_empty() && reply.text().contains("too many processes"), "{reply:?}");
    });
}

#[test]
fn endless_threads_meet_the_limit_on_processes() {
    harms_only_itself(unstarted(), "memory = '4GiB'", |server| {
        let threads = "[threading.Thread(target=time.sleep, args=[600]).start() for _ in range(2000)]";
        server.try_eval(threads).expect_error(502, "function_failed", "processes and threads (the limit is 1024)");
    });
}

#[test]
fn a_log_flood_is_dropped_and_the_log_keeps_any_bytes() {
    harms_only_itself(unstarted(), "timeout = '5s'", |server| {
        server.eval(r"sys.stdout.buffer.write(b'\0\xff\x1b' + b'y' * 100000 + b'\n')");
        let log = || server.command(&["logs", "probe"]).output().unwrap().stdout;
        let kept = eventually(|| log().iter().filter(|&&byte| byte == b'y').count(), |&count| count >= 100_000);
        assert!(kept == 100_000 && log().windows(4).any(|bytes| bytes == b"\0\xff\x1by"));

        server.try_eval("sh('yes a line of a flood > /proc/%d/fd/1' % os.getpid())").expect_error(
            504,
            "timeout",
            "flooding its log",
        );
        eventually(
            || server.cli(&["logs", "probe"]).success().contains("bytes of output were dropped"),
            |&is_told| is_told,
        );
        let files = std::fs::read_dir(server.data.join("logs/default/probe")).unwrap();
        assert!(files.map(|file| file.unwrap().metadata().map_or(0, |file| file.len())).sum::<u64>() <= 8 << 20);
    });
}

#[test]
fn a_spinner_gets_its_cpus_and_no_more_or_the_deploy_says_so() {
    let server = started();
    let deployed = server.deploy("cpus = 0.25\npool.max = 1");
    if deployed.stderr.contains("cannot enforce `cpus`") {
        return assert!(server.cli(&["doctor"]).success().contains("cannot enforce `cpus`"));
    }
    server.shell("for i in 1 2; do (while :; do :; done) >/dev/null 2>&1 & done");
    let _awake = server.occupy();
    // Not all that the server has started, as it may be making spares.
    let sentry = server.sentries().remove(0);
    let used = || {
        let programs = hearth_harness::processes::descendants(sentry.pid);
        programs.iter().chain([&sentry]).map(|process| process.cpu_time()).sum::<std::time::Duration>()
    };
    let began = std::time::Instant::now();
    let before = used();
    std::thread::sleep(std::time::Duration::from_secs(3));
    // An upper bound, which a busy machine only makes easier to keep.
    let share = used().saturating_sub(before).as_secs_f64() / began.elapsed().as_secs_f64();
    assert!(share > 0.0 && share < 0.35, "{share}");
}
