//! Compares the code interpreter with its own kernel, which Jupyter's client starts and calls inside a sandbox.

use std::time::Duration;

use hearth_harness::{Sandbox, Server, Wire};
use serde_json::{Value, json};

use crate::measure::{Figure, Target, check_ratio, median, time_seconds};
use crate::setup::started_server;

const ROUNDS: usize = 7;
const ROUND_TRIPS: usize = 300;
const FIRST_CODE: &str = "import pandas; int(pandas.DataFrame({'a': [20, 22]}).a.sum())";
const WARM_CODE: &str = "20 + 22";
/// Long enough for the warm pool to fill, so that no start runs during a measurement.
const SETTLE: Duration = Duration::from_secs(3);

/// The seconds until the first result, and those of a later round trip.
struct Times {
    first: f64,
    warm: f64,
}

pub fn run() -> bool {
    let server = started_server();
    server.build("no-kernel", "from = 'code-interpreter-v1'\nwarm = 0\nstart.command = 'true'").success();
    // The template's first sandbox opens its pool.
    time_hearth(&server, json!({}));

    let mut pooled = Vec::new();
    let mut restored = Vec::new();
    let mut kernel = Vec::new();
    for _ in 0..ROUNDS {
        pooled.push(time_hearth(&server, json!({})));
        // A sandbox with another memory limit does not come from the pool.
        restored.push(time_hearth(&server, json!({"memoryMB": 2000})));
        kernel.push(time_kernel(&server));
    }

    let first = |times: &[Times]| 1000.0 * median(times.iter().map(|times| times.first));
    let warm = |times: &[Times]| 1000.0 * median(times.iter().map(|times| times.warm));
    let start = Figure("starting the kernel", first(&kernel));
    let is_first_met =
        check_ratio("first result", "ms", start, Figure("Hearth", first(&pooled)), Target::AtLeast(10.0));
    println!("without the warm pool {:.0} ms: {:.2} times", first(&restored), first(&kernel) / first(&restored));
    let own = Figure("the kernel's own", warm(&kernel));
    is_first_met & check_ratio("round trip of code", "ms", Figure("Hearth", warm(&pooled)), own, Target::AtMost(1.5))
}

/// Creates a sandbox through E2B's API, and runs code in it. The first time includes the creation.
fn time_hearth(server: &Server, mut options: Value) -> Times {
    std::thread::sleep(SETTLE);
    options["templateID"] = "code-interpreter-v1".into();
    let mut wire = server.wire();
    let mut created = Value::Null;
    let mut create_and_run = || {
        let reply = wire.exchange("POST /sandboxes", &[("X-API-Key", &server.key)], options.to_string().as_bytes());
        // The answer is 503 until the template is ready.
        if reply.status != 503 {
            created = reply.expect(201).json();
            execute(&mut wire, &created, FIRST_CODE);
        }
        !created.is_null()
    };
    let first = time_seconds(|| while !create_and_run() {});

    std::thread::sleep(SETTLE);
    let warm = median((0..ROUND_TRIPS).map(|_| time_seconds(|| execute(&mut wire, &created, WARM_CODE))));
    server.delete(&Sandbox(created["sandboxID"].as_str().unwrap().into()));
    Times { first, warm }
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

/// The times are taken inside the sandbox, so they leave out its start, and that of Jupyter's client.
fn time_kernel(server: &Server) -> Times {
    let sandbox = server.create_temporary(json!({"template": "no-kernel"}));
    std::thread::sleep(SETTLE);
    let command = ["python3", "-c", include_str!("kernel_times.py"), FIRST_CODE, WARM_CODE, &ROUND_TRIPS.to_string()];
    let outcome = server.exec(&sandbox, json!({"command": command, "user": "root"}));
    let seconds: Vec<f64> = outcome["stdout"].as_str().unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(seconds.len(), 2, "{outcome}");
    Times { first: seconds[0], warm: seconds[1] }
}
