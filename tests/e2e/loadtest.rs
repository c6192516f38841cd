//! `hearth loadtest`. Times are checked only from below, where a busy machine cannot change the verdict.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use crate::*;

/// Serves one request at a time. `answer` gets its number and its head, and gives the status and further headers.
fn mock(answer: impl Fn(usize, &str) -> &'static str + Send + Sync + 'static) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let count = Arc::new(AtomicUsize::new(0));
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let counter = count.clone();
    let answer = Arc::new(Mutex::new(answer));
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let counter = counter.clone();
            let answer = answer.clone();
            std::thread::spawn(move || {
                let mut lines = BufReader::new(&socket).lines().map_while(Result::ok).peekable();
                while lines.peek().is_some() {
                    let head: String = lines.by_ref().take_while(|line| !line.is_empty()).collect();
                    let status = answer.lock().unwrap()(counter.fetch_add(1, Ordering::Relaxed), &head);
                    let _ = (&socket)
                        .write_all(format!("HTTP/1.1 {status}\r\nContent-Length: 8\r\n\r\n<script>").as_bytes());
                }
            });
        }
    });
    (url, count)
}

fn loadtest(server: &Server, line: &str) -> (Output, Value) {
    let output = server.cli(&Vec::from_iter(["loadtest", "--json"].into_iter().chain(line.split(' '))));
    let report = serde_json::from_str(&output.stdout).unwrap_or_default();
    (output, report)
}

#[test]
fn a_stall_counts_against_every_request_that_was_due_in_it_even_if_that_could_not_be_sent() {
    let (url, count) = mock(|number, _| {
        std::thread::sleep(Duration::from_secs(if number == 0 { 2 } else { 0 }));
        "200 OK"
    });
    let (output, report) =
        loadtest(&unstarted(), &format!("{url} --rate 100 --duration 2s --max-in-flight 1 --threshold p50<900ms"));
    output.failure(1, "not met: p50<900ms");
    assert_eq!([&report["requests"], &report["errors"]], [count.load(Ordering::Relaxed), 0]);
    let [p50, max] = ["p50", "max"].map(|name| report["latency_ms"][name].as_f64().unwrap());
    assert!(report["requests"] == 200 && p50 >= 990.0 && max >= 2000.0, "{report}");
    assert!(output.stderr.contains("requests waited for --max-in-flight"), "{output:?}");
}

#[test]
fn a_file_of_runs_is_split_by_start_and_error_and_gives_a_page_and_a_comparison() {
    let mut server = unstarted();
    server.set_variable("HEARTH_API_KEY", "hth_00");
    let (url, count) = mock(|number, head| match number % 4 {
        _ if head.contains("hth_") || !head.contains("x-team: a") => "403 No",
        0 => "500 No",
        1 => "429 No\r\nHearth-Error: overloaded",
        _ => "200 OK\r\nHearth-Start: <i>",
    });
    let run = format!("[[run]]\r\nurl = '{url}'\r\nheaders = ['X-Team: a']\r\nthresholds = ['errors<=50%']\r\n");
    let file = format!("\u{feff}{run}name = 'trace'\r\nreplay = 'times.csv'\r\n{run}name = '<b>'\r\nburst = 8\r\n");
    server.folder(
        "load",
        &[("runs.toml", &file), ("times.csv", "time\r\n0\r\n0.1\r\n0.1\r\n0.3\r\n"), ("typo.toml", "[[run]]\nrat = 1")],
    );
    let (output, report) = loadtest(&server, "-f functions/load/runs.toml --html page.html");
    assert_eq!((output.code, &report["requests"], &report["errors"]), (0, &json!(12), &json!(6)), "{output:?}");
    let starts = &report["runs"][1]["by_start"];
    let errors = &report["runs"][1]["by_error"];
    assert_eq!([&starts["<i>"], &errors["http_500"], &errors["overloaded"]].map(|group| &group["requests"]), [4, 2, 2]);
    let page = fs::read_to_string(server.root.path().join("page.html")).unwrap();
    assert!(page.contains("Latency over time") && page.contains("http_500: &lt;script&gt;") && !page.contains("NaN"));
    assert!(!page.contains("<script") && !page.contains("<i>") && !page.contains("<h2><b>"));
    fs::write(server.root.path().join("run.json"), output.stdout).unwrap();
    assert!(
        server
            .cli(&["loadtest", "--compare", "run.json", "run.json"])
            .success()
            .lines()
            .any(|line| line.contains("50.00%") && line.ends_with("+0.0%"))
    );
    loadtest(&server, "-f functions/load/runs.toml --expect else").0.failure(1, "no wrong answers");

    let before = count.load(Ordering::Relaxed);
    for (line, cause) in
        [("--rate 0", "from 0.001"), ("--rate 1 -c 2", "one of --rate"), ("--every 1s", "goes with --burst")]
    {
        loadtest(&server, &format!("{url} {line}")).0.failure(2, cause);
    }
    loadtest(&server, "-f functions/load/typo.toml").0.failure(2, "line 2: unknown key `rat`; did you mean `rate`?");
    assert_eq!(count.load(Ordering::Relaxed), before);
}

#[test]
fn the_tour_passes_through_a_remote_servers_front_door_and_leaves_nothing() {
    let mut server = started();
    let key = server.cli(&["org", "create", "acme"]).success();
    let url = format!("http://{}", server.address);
    server.set_variable("HEARTH_URL", url).set_variable("HEARTH_API_KEY", key.trim());
    let (output, report) = loadtest(&server, "--duration 1s --timeout 90s");
    assert_eq!(output.code, 0, "{output:?}");
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| &run["name"])),
        ["warm", "unused", "burst", "sessions", "create", "forks", "webhooks"]
    );
    assert!(runs.iter().all(|run| run["requests"] != 0) && runs[0]["pool"][0]["live"].as_u64() > Some(0), "{report}");
    assert_eq!([&runs[1]["by_start"]["reuse"], &runs[2]["requests"]], [&json!(null), &json!(16)]);

    // The check is real: this function gives one sandbox to many calls.
    loadtest(&server, "--scenario unused --set isolation='reuse' --set pool.max=1 --burst 2")
        .0
        .failure(1, "no wrong answers");
    loadtest(&server, "--scenario create --burst 4 --timeout 20ms").0.failure(1, "no errors");
    loadtest(&server, "--scenario forks --set pool.max=1").0.failure(2, "that deploys a function");
    for kind in ["function", "sandbox", "secret"] {
        assert!(server.cli(&[kind, "list", "--json"]).success().contains("\"items\": []"), "{kind}");
    }
}
