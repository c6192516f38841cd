//! How cost grows: with ten times the functions or the suspended sessions, and under three times what a function can take.

use std::time::Duration;

use hearth_harness::{Sandbox, Server, at_once};

use crate::calls::{ONE_SANDBOX, loadtest, wrk};
use crate::{Must, deploy_hello, judge, median, sized, started};

fn add_functions(server: &Server, count: usize) {
    let folder = server.folder("idle", &[("hearth.toml", "protocol = 'stdio'\ncommand = 'true'\npool.warm = 0")]);
    at_once(2, |first| {
        for number in (first..count).step_by(2) {
            server.cli(&["deploy", folder.to_str().unwrap(), "--name", &format!("idle-{number}")]).success();
        }
    });
}

fn add_sessions(server: &Server, count: usize) {
    at_once(2, |first| {
        for number in (first..count).step_by(2) {
            let reply = server.send("GET /fn/idle-0", &[("Hearth-Session", &number.to_string())], b"").expect(200);
            server.act(&Sandbox(reply.header("hearth-sandbox").into()), "suspend");
        }
    });
}

/// Two servers take turns, as the machine's speed drifts in the time that it takes to fill one.
pub fn run() -> bool {
    let servers = [started(), started()];
    servers.iter().for_each(|server| deploy_hello(server, "hello", ONE_SANDBOX));
    let compare = |what: &str, counts: [usize; 2], add: fn(&Server, usize)| {
        servers.iter().zip(counts).for_each(|(server, count)| add(server, count));
        let latency = |server: &Server| wrk(server, &format!("http://{}/fn/hello", server.address), 1)[1];
        let rounds: Vec<_> = (0..sized(7, 1)).map(|_| servers.each_ref().map(latency)).collect();
        let [many, few] =
            [0, 1].map(|side| (format!("with {}", counts[side]), median(rounds.iter().map(|it| it[side]).collect())));
        judge(&format!("warm median beside {what}"), "µs", [(&many.0, many.1), (&few.0, few.1)], Must::AtMost(1.1))
    };
    compare("functions", [sized(500, 2), sized(50, 1)], add_functions)
        & compare("suspended sessions", [sized(5000, 2), sized(500, 1)], add_sessions)
}

pub fn overload() -> bool {
    let server = started();
    let code = "require('node:http').createServer((_, response) => { require('node:crypto').pbkdf2Sync('', '', 5000, 32, 'sha256'); response.end(); }).listen(8080)";
    let settings = "concurrency = 4\npool = { warm = 1, max = 1, queue = 64 }";
    server.deploy_folder(&server.folder("work", &[("index.js", code), ("hearth.toml", settings)])).success();
    let peak =
        loadtest(&server, &format!("--function work -c 8 --duration {}s", sized(15, 1)))["rate"].as_f64().unwrap();
    let seconds = sized(300, 1);
    let process = server.process();
    let (run, samples) = std::thread::scope(|scope| {
        let line =
            format!("--function work --rate {:.0} --arrivals poisson --duration {seconds}s", 3.0 * peak.max(1.0));
        let server = &server;
        let mut samples = Vec::new();
        let load = scope.spawn(move || loadtest(server, &line));
        while !load.is_finished() || samples.len() < 5 {
            samples.push([process.memory_bytes("RssAnon") as f64 / f64::from(1 << 20), process.descriptors() as f64]);
            std::thread::sleep(Duration::from_millis(100));
        }
        (load.join().unwrap(), samples)
    });
    let refused = &run["by_error"]["overloaded"];
    println!(
        "{} of {} were refused, 99% of those within {} ms",
        refused["requests"], run["requests"], refused["latency_ms"]["p99"]
    );
    let fifth = |number: usize, figure: usize| {
        median(samples[samples.len() / 5 * number..][..samples.len() / 5].iter().map(|it| it[figure]).collect())
    };
    let is_flat = |what, unit, figure| {
        judge(what, unit, [("last fifth", fifth(4, figure)), ("second fifth", fifth(1, figure))], Must::AtMost(1.15))
    };
    let rates = [("at three times", run["rate"].as_f64().unwrap()), ("at its peak", peak)];
    judge("answers", "a second", rates, Must::AtLeast(0.8))
        & is_flat("the server's heap", "MiB", 0)
        & is_flat("its descriptors", "open", 1)
        & (run["errors"] == refused["requests"] && refused["latency_ms"]["p99"].as_f64() < Some(50.0))
}
