//! Compares the code interpreter with its own kernel, which Jupyter's client starts and calls inside a sandbox.

use std::time::Duration;

use hearth_harness::{Sandbox, Server, Wire};
use serde_json::{Value, json};

use crate::measure::{Figure, Target, check_ratio, median, median_round, time_seconds};
use crate::setup::started_server;

const FIRST_RESULT_ROUNDS: usize = 7;
/// The round trips are taken in many short turns, because the machine's speed can change within seconds.
const TURNS: usize = 61;
const ROUND_TRIPS_PER_TURN: usize = 30;
const FIRST_CODE: &str = "import pandas; int(pandas.DataFrame({'a': [20, 22]}).a.sum())";
const WARM_CODE: &str = "20 + 22";
const KERNEL_TIMES: &str = include_str!("kernel_times.py");
/// Long enough for the warm pool to fill, so that no start runs during a measurement.
const SETTLE: Duration = Duration::from_secs(3);

pub fn run() -> bool {
    let server = started_server();
    server.build("no-kernel", "from = 'code-interpreter-v1'\nwarm = 0\nstart.command = 'true'").success();
    // The template's first sandbox opens its pool.
    time_first_result(&server, json!({}));
    check_first_result(&server) & check_round_trip(&server)
}

fn check_first_result(server: &Server) -> bool {
    let mut pooled = Vec::new();
    let mut restored = Vec::new();
    let mut kernel = Vec::new();
    for _ in 0..FIRST_RESULT_ROUNDS {
        pooled.push(time_first_result(server, json!({})));
        // A sandbox with another memory limit does not come from the pool.
        restored.push(time_first_result(server, json!({"memoryMB": 2000})));
        kernel.push(time_kernels_first_result(server));
    }

    let [pooled, restored, kernel] = [pooled, restored, kernel].map(|seconds| 1000.0 * median(seconds));
    println!("first result without the warm pool: {restored:.0} ms, which is {:.2} times sooner", kernel / restored);
    let start = Figure("starting the kernel", kernel);
    check_ratio("first result", "ms", start, Figure("Hearth", pooled), Target::AtLeast(10.0))
}

/// Returns the seconds that it takes to create a sandbox and to run code in it.
fn time_first_result(server: &Server, options: Value) -> f64 {
    std::thread::sleep(SETTLE);
    let mut wire = server.wire();
    let mut created = Value::Null;
    let seconds = time_seconds(|| {
        created = create(server, &mut wire, options);
        execute(&mut wire, &created, FIRST_CODE);
    });
    server.delete(&Sandbox(created["sandboxID"].as_str().unwrap().into()));
    seconds
}

/// The time is taken inside the sandbox, so it leaves out the sandbox's start, and that of Jupyter's client.
fn time_kernels_first_result(server: &Server) -> f64 {
    let sandbox = server.create_temporary(json!({"template": "no-kernel"}));
    std::thread::sleep(SETTLE);
    let outcome =
        server.exec(&sandbox, json!({"command": ["python3", "-c", KERNEL_TIMES, FIRST_CODE], "user": "root"}));
    outcome["stdout"].as_str().unwrap().trim().parse().unwrap_or_else(|_| panic!("{outcome}"))
}

/// Who calls the kernel.
enum Side {
    Hearth,
    JupyterClient,
}

fn check_round_trip(server: &Server) -> bool {
    let interpreter = create(server, &mut server.wire(), json!({}));
    execute(&mut server.wire(), &interpreter, FIRST_CODE);

    let peer = server.create_temporary(json!({"template": "no-kernel"}));
    server.run(&peer, "mkfifo /dev/shm/begin /dev/shm/median");
    let command = ["python3", "-c", KERNEL_TIMES, FIRST_CODE, WARM_CODE, &ROUND_TRIPS_PER_TURN.to_string()];
    server.exec(&peer, json!({"command": command, "user": "root", "background": true}));

    let median_seconds = |side: &Side| match side {
        Side::Hearth => {
            let mut wire = server.wire();
            median((0..ROUND_TRIPS_PER_TURN).map(|_| time_seconds(|| execute(&mut wire, &interpreter, WARM_CODE))))
        }
        Side::JupyterClient => server.run(&peer, "echo >/dev/shm/begin; cat /dev/shm/median").parse().unwrap(),
    };
    let (ours, own) = median_round(TURNS, &Side::Hearth, &Side::JupyterClient, |side| 1000.0 * median_seconds(side));
    check_ratio(
        "round trip of code",
        "ms",
        Figure("Hearth", ours),
        Figure("the kernel's own", own),
        Target::AtMost(1.5),
    )
}

/// Creates a code interpreter through E2B's API, and returns the API's answer.
fn create(server: &Server, wire: &mut Wire, mut options: Value) -> Value {
    options["templateID"] = "code-interpreter-v1".into();
    loop {
        let reply = wire.exchange("POST /sandboxes", &[("X-API-Key", &server.key)], options.to_string().as_bytes());
        // The answer is 503 until the template is ready.
        if reply.status != 503 {
            return reply.expect(201).json();
        }
    }
}

fn execute(wire: &mut Wire, sandbox: &Value, code: &str) {
    let headers = [
        ("E2b-Sandbox-Id", sandbox["sandboxID"].as_str().unwrap()),
        ("E2b-Sandbox-Port", "49999"),
        ("X-Access-Token", sandbox["envdAccessToken"].as_str().unwrap()),
    ];
    let events =
        wire.exchange("POST /execute", &headers, json!({"code": code}).to_string().as_bytes()).expect(200).text();
    assert!(events.contains(r#""text": "42""#), "{events}");
}
