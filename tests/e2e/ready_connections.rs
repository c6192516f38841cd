//! A paused session has a connection ready for its next request, but only where that cannot harm the program.

use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Shared, eventually};

use crate::*;

static SERVER: Shared<Server> = Shared::new(started);

/// After this long without a request, the server has seen whether the program keeps its connection open.
const IDLE_TIME: Duration = Duration::from_millis(300);
const SHORT_PAUSE: Duration = Duration::from_secs(2);
/// A pause proves 30 s less than its own length.
const LONG_PAUSE: Duration = Duration::from_secs(45);

side_by_side!(
    a_program_that_has_tolerated_a_long_pause_gets_its_request_on_the_ready_connection,
    a_program_that_has_proved_nothing_gets_its_request_on_a_new_connection,
    a_program_that_times_connections_out_is_not_trusted_after_a_long_pause,
    a_program_that_gives_up_on_a_ready_connection_is_no_longer_trusted,
    a_long_body_goes_on_a_new_connection,
    a_program_that_closes_each_connection_gets_no_unused_one_at_a_pause,
);

/// A deployed copy of `ready_connections.py`.
struct Program<'a> {
    server: &'a Server,
    name: &'a str,
}

impl<'a> Program<'a> {
    fn deploy(server: &'a Server, name: &'a str, variables: &str) -> Self {
        let settings = format!("pool.warm = 0\nenv = {{ {variables} }}");
        let files = [("main.py", include_str!("ready_connections.py")), ("hearth.toml", &settings)];
        server.deploy_folder(&server.folder(name, &files)).success();
        Self { server, name }
    }

    fn post(&self, session: &str, path: &str, body: &[u8]) -> Reply {
        self.server.send(&format!("POST /fn/{}{path}", self.name), &[("Hearth-Session", session)], body)
    }

    /// Calls a session at `path`, and then leaves it paused for `duration`.
    fn call_and_pause(&self, session: &str, path: &str, duration: Duration) {
        let reply = self.post(session, path, b"").expect(200);
        sleep(IDLE_TIME);
        self.server.act(&Sandbox(reply.header("hearth-sandbox").into()), "pause");
        sleep(duration);
    }

    /// Gives the program the chance to prove that it tolerates a long pause.
    fn pause_long(&self) {
        self.call_and_pause("main", "/", LONG_PAUSE);
        self.post("main", "/", b"").expect(200);
        sleep(SHORT_PAUSE);
    }

    /// Returns whether any of three requests with this body, each after a short pause, comes on a ready connection. A
    /// program that is slow at one pause gets none that time.
    fn gets_ready_connection(&self, body: &[u8]) -> bool {
        (0..3).any(|_| {
            self.call_and_pause("main", "/", SHORT_PAUSE);
            let answer = self.post("main", "/", body).expect(200).json();
            answer["idle_seconds"].as_f64().unwrap() >= SHORT_PAUSE.as_secs_f64()
        })
    }

    /// Pauses the program until it is trusted, and returns whether it is. One that is slow at the wrong moment proves
    /// nothing that time.
    fn earns_trust(&self) -> bool {
        (0..5).any(|_| {
            self.pause_long();
            self.gets_ready_connection(b"small")
        })
    }

    fn unused_connections(&self) -> u64 {
        self.post("main", "/", b"").expect(200).json()["unused_connections"].as_u64().unwrap()
    }
}

fn a_program_that_has_tolerated_a_long_pause_gets_its_request_on_the_ready_connection() {
    assert!(Program::deploy(&SERVER.get(), "patient", "").earns_trust());
}

fn a_program_that_has_proved_nothing_gets_its_request_on_a_new_connection() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "unknown", "");
    let unused_before = program.unused_connections();
    assert!(!program.gets_ready_connection(b""));
    // Each of the three pauses has opened at least two connections.
    eventually(|| program.unused_connections(), |&unused| unused >= unused_before + 6);
}

fn a_program_that_times_connections_out_is_not_trusted_after_a_long_pause() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "timing", "IDLE_TIMEOUT = '20'");
    program.pause_long();
    assert!(!program.gets_ready_connection(b""));
}

fn a_program_that_gives_up_on_a_ready_connection_is_no_longer_trusted() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "fickle", "");
    assert!(program.earns_trust());
    for _ in 0..3 {
        program.call_and_pause("other", "/impatient", SHORT_PAUSE);
        // The first of these to get the ready connection may be answered with a 408.
        program.post("other", "/", b"");
    }
    assert!(!program.gets_ready_connection(b""));
}

fn a_long_body_goes_on_a_new_connection() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "uploads", "");
    assert!(program.earns_trust());
    assert!(!program.gets_ready_connection(&[b'x'; 20_000]));
}

fn a_program_that_closes_each_connection_gets_no_unused_one_at_a_pause() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "closing", "CLOSES = '1'");
    // A new sandbox may get an unused connection of its own accord, so the count begins after a first pause.
    program.call_and_pause("main", "/", SHORT_PAUSE);
    let unused_before = program.unused_connections();
    program.call_and_pause("main", "/", SHORT_PAUSE);
    assert_eq!(program.unused_connections(), unused_before);
}
