//! A paused session has a connection ready for its next request, but only where that cannot harm the program.

use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Shared, at_once, eventually};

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
    a_program_that_closes_each_connection_gets_no_empty_one_at_a_pause,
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

    fn call(&self, session: &str) -> Reply {
        self.server.send(&format!("POST /fn/{}", self.name), &[("Hearth-Session", session)], b"").expect(200)
    }

    /// Calls a session, pauses it for `pause`, and calls it again. Returns both answers.
    fn call_around_pause(&self, session: &str, pause: Duration) -> [Value; 2] {
        let before = self.call(session);
        sleep(IDLE_TIME);
        self.server.act(&Sandbox(before.header("hearth-sandbox").into()), "pause");
        sleep(pause);
        let after = self.call(session);
        assert_eq!(after.header("hearth-start"), "resume");
        [before.json(), after.json()]
    }

    /// Gives the program the chance to prove that it tolerates a long pause. There are several sessions, because one that
    /// is slow at its pause gets no ready connection.
    fn pause_long(&self) {
        at_once(3, |number| {
            sleep(number as u32 * SHORT_PAUSE);
            self.call_around_pause(&format!("long-{number}"), LONG_PAUSE)
        });
        sleep(SHORT_PAUSE);
    }

    /// Returns whether the request after a short pause comes on a connection from before that pause.
    fn uses_ready_connection(&self) -> bool {
        let [_, after] = self.call_around_pause("short", SHORT_PAUSE);
        after["idle_seconds"].as_f64().unwrap() >= SHORT_PAUSE.as_secs_f64()
    }
}

fn a_program_that_has_tolerated_a_long_pause_gets_its_request_on_the_ready_connection() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "patient", "");
    program.pause_long();
    eventually(|| program.uses_ready_connection(), |&is_used| is_used);
}

fn a_program_that_has_proved_nothing_gets_its_request_on_a_new_connection() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "unknown", "");
    for _ in 0..3 {
        assert!(!program.uses_ready_connection());
    }
}

fn a_program_that_times_connections_out_is_not_trusted_after_a_long_pause() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "impatient", "IDLE_TIMEOUT = '20'");
    program.pause_long();
    for _ in 0..3 {
        assert!(!program.uses_ready_connection());
    }
}

fn a_program_that_closes_each_connection_gets_no_empty_one_at_a_pause() {
    let server = SERVER.get();
    let program = Program::deploy(&server, "closing", "CLOSES = '1'");
    // A new sandbox may get an empty connection of its own accord, so the first round does not count.
    program.call_around_pause("one", SHORT_PAUSE);
    let [before, after] = program.call_around_pause("one", SHORT_PAUSE);
    assert_eq!(before["empty_connections"], after["empty_connections"]);
}
