//! Work that goes on after a response is finished, or else the log says that it was cut short.

use std::net::TcpListener;
use std::sync::LazyLock;

use hearth_harness::{Shared, eventually};

use crate::*;

/// Sandboxes reach this as `slow.test`.
static UPSTREAM: LazyLock<TcpListener> = LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());

static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    let config = server.root.path().join("server.toml");
    std::fs::write(&config, format!("gateway.hosts.'slow.test:80' = '{}'", UPSTREAM.local_addr().unwrap())).unwrap();
    server.set_variable("HEARTH_CONFIG", config).allow_warning("was cut short").start();
    server
});

/// Returns an expression that runs `work` in a thread, which then prints `finished`.
fn afterwards(work: &str) -> String {
    format!("threading.Thread(target=lambda: ({work}, print('fini' + 'shed'))).start()")
}

/// Returns an expression that keeps the CPU busy for this many seconds of the CPU's time.
fn spin(seconds: u32) -> String {
    format!("any(time.thread_time() > {seconds} for _ in itertools.count())")
}

fn await_log(server: &Server, function: &str, words: &str) {
    eventually(|| server.cli(&["logs", function]).success(), |log| log.contains(words));
}

side_by_side!(
    a_pooled_sandbox_lingers_through_a_deploy,
    a_lingering_sandbox_does_not_keep_the_new_version_waiting,
    a_pooled_sandbox_that_uses_the_cpu_runs_past_linger,
    a_single_use_sandbox_finishes_its_outgoing_request,
    a_pooled_sandbox_gets_sigterm_before_it_ends,
    an_idle_connection_is_closed_while_the_program_still_runs,
    the_log_says_when_a_pooled_sandbox_runs_out_of_background,
    a_session_that_uses_the_cpu_is_not_paused,
    the_log_says_when_a_session_runs_out_of_background,
    a_session_that_merely_polls_is_paused,
);

fn a_pooled_sandbox_lingers_through_a_deploy() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "lingers", "pool.warm = 0");
    probe.eval(&afterwards("time.sleep(8)"));
    probe.deploy("pool.warm = 0").success();
    await_log(&server, "lingers", "finished");
}

fn an_idle_connection_is_closed_while_the_program_still_runs() {
    let server = SERVER.get();
    let code = "require('node:http').createServer({keepAliveTimeout: 0}, (request, response) => {
        request.socket.on('close', () => console.log('the connection has ended'));
        response.end();
    }).listen(process.env.PORT);";
    let files = [("index.js", code), ("hearth.toml", "pool = { warm = 0, linger = '1h' }")];
    server.deploy_folder(&server.folder("idle", &files)).success();
    server.get("/fn/idle").expect(200);
    await_log(&server, "idle", "the connection has ended");
}

fn a_lingering_sandbox_does_not_keep_the_new_version_waiting() {
    let server = SERVER.get();
    let settings = "pool = { warm = 0, max = 1, linger = '1h' }";
    let probe = NamedProbe::deployed(&server, "single", settings);
    probe.call().expect(200);
    probe.deploy(settings).success();
    assert_eq!(probe.call().expect(200).header("hearth-version"), "2");
}

fn a_pooled_sandbox_that_uses_the_cpu_runs_past_linger() {
    let server = SERVER.get();
    NamedProbe::deployed(&server, "spins", "pool = { warm = 0, linger = '1s' }").eval(&afterwards(&spin(3)));
    await_log(&server, "spins", "finished");
}

fn a_single_use_sandbox_finishes_its_outgoing_request() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "waits", &format!("{UNUSED}pool.warm = 0"));
    let connect = "calls.insert(0, __import__('socket').create_connection(('127.0.0.1', 1023)))";
    let ask = r"calls[0].sendall(b'GET http://slow.test/ HTTP/1.1\r\nHost: slow.test\r\n\r\n')";
    probe.eval(&format!("[{connect}, {ask}, {}]", afterwards("calls[0].recv(1)")));

    let (mut connection, _) = UPSTREAM.accept().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(3));
    std::io::Write::write_all(&mut connection, b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    await_log(&server, "waits", "finished");
}

fn a_pooled_sandbox_gets_sigterm_before_it_ends() {
    let server = SERVER.get();
    let handler = "import os, signal, time\n\
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print('cleaned' + ' up'), os._exit(0)))\n";
    let files = [("main.py", &*format!("{handler}{PROBE}")), ("hearth.toml", &format!("{UNUSED}pool.warm = 0"))];
    server.deploy_folder(&server.folder("term", &files)).success();
    server.get("/fn/term").expect(200);
    await_log(&server, "term", "cleaned up");
}

fn the_log_says_when_a_pooled_sandbox_runs_out_of_background() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "cut", "background = '2s'\npool = { warm = 0, linger = '0s' }");
    probe.eval(&afterwards(&spin(600)));
    await_log(&server, "cut", "still working when `background` ran out");
}

fn a_session_that_uses_the_cpu_is_not_paused() {
    let server = SERVER.get();
    let probe =
        NamedProbe::deployed(&server, "works", "pool.warm = 0\nsession = { pause_after = '1s', durable = 'none' }");
    probe.in_session("a", &afterwards(&spin(3)));
    await_log(&server, "works", "finished");
    server.await_state(&probe.session("a"), "paused");
}

fn the_log_says_when_a_session_runs_out_of_background() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "paused", "background = '2s'\npool.warm = 0\nsession.pause_after = '1s'");
    probe.in_session("a", &afterwards(&spin(600)));
    await_log(&server, "paused", "it is paused until its next use; raise `background`");
}

fn a_session_that_merely_polls_is_paused() {
    let server = SERVER.get();
    let probe =
        NamedProbe::deployed(&server, "polls", "pool.warm = 0\nsession = { pause_after = '1s', durable = 'none' }");
    probe.in_session("a", &afterwards("any(time.sleep(0.05) for _ in itertools.count())"));
    server.await_state(&probe.session("a"), "paused");
}

#[test]
fn a_stopping_server_lets_a_pooled_sandbox_finish_its_work() {
    let mut server = with_probe("pool.warm = 0");
    server.eval(&afterwards(&spin(2)));
    server.stop().start();
    await_log(&server, "probe", "finished");
}

#[test]
fn a_session_that_a_restart_has_interrupted_finishes_its_work_without_a_request() {
    let mut server = with_probe("pool.warm = 0");
    server.in_session("a", &afterwards(&format!("(time.sleep(0.1), {}, print('half' + 'way'), {})", spin(2), spin(5))));
    await_log(&server, "probe", "halfway");
    server.stop().start();
    await_log(&server, "probe", "finished");
}
