//! Checks that a warm call is no slower on a server with ten times the functions, or ten times the suspended sessions.

use hearth_harness::{Sandbox, Server, at_once};

use crate::load::wrk;
use crate::measure::{Figure, Target, check_ratio, medians_in_turns, sized};
use crate::setup::{ONE_SANDBOX, deploy_hello, hello_url, started_server};

const FILLING_THREADS: usize = 2;

pub fn run() -> bool {
    // Two servers take turns. Measuring one server before and after would not do, because the machine's speed drifts
    // in the time that it takes to fill a server.
    let large = started_server();
    let small = started_server();
    deploy_hello(&large, "hello", ONE_SANDBOX);
    deploy_hello(&small, "hello", ONE_SANDBOX);

    let check_growth = |things: &str, add: fn(&Server, usize), many: usize, few: usize| {
        add(&large, many);
        add(&small, few);
        let latency = |server: &Server| wrk(server, &hello_url(server), 1).median_micros;
        let (with_many, with_few) = medians_in_turns(sized(7, 1), &large, &small, latency);
        check_ratio(
            &format!("warm median beside {things}"),
            "µs",
            Figure(&format!("with {many}"), with_many),
            Figure(&format!("with {few}"), with_few),
            Target::AtMost(1.1),
        )
    };
    let mut is_met = check_growth("functions", add_functions, sized(500, 2), sized(50, 1));
    is_met &= check_growth("suspended sessions", add_suspended_sessions, sized(5000, 2), sized(500, 1));
    is_met
}

fn add_functions(server: &Server, count: usize) {
    let folder = server.folder("idle", &[("hearth.toml", "protocol = 'stdio'\ncommand = 'true'\npool.warm = 0")]);
    at_once(FILLING_THREADS, |thread| {
        for number in (thread..count).step_by(FILLING_THREADS) {
            server.cli(&["deploy", folder.to_str().unwrap(), "--name", &format!("idle-{number}")]).success();
        }
    });
}

/// Adds sessions to the first function that [`add_functions`] has deployed.
fn add_suspended_sessions(server: &Server, count: usize) {
    at_once(FILLING_THREADS, |thread| {
        for number in (thread..count).step_by(FILLING_THREADS) {
            let reply = server.send("GET /fn/idle-0", &[("Hearth-Session", &number.to_string())], b"").expect(200);
            server.act(&Sandbox(reply.header("hearth-sandbox").into()), "suspend");
        }
    });
}
