//! `hearth loadtest`. Times are checked only from below, where a busy machine cannot change the verdict.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_harness::Shared;
use serde_json::json;

use crate::quotas::Org;
use crate::*;

/// Gets a request's number and its head, and returns the status and further headers.
type Answer = fn(usize, &str) -> &'static str;

/// A web server that answers one request at a time. Every response has the body `<script>`.
struct Target {
    url: String,
    answer: Mutex<Answer>,
    requests: AtomicUsize,
}

impl Target {
    fn start(answer: Answer) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let target = Arc::new(Self { url, answer: Mutex::new(answer), requests: AtomicUsize::new(0) });
        let accepting = target.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let serving = accepting.clone();
                std::thread::spawn(move || serving.serve(&socket));
            }
        });
        target
    }

    fn serve(&self, mut socket: &TcpStream) {
        let mut lines = BufReader::new(socket).lines().map_while(Result::ok).peekable();
        while lines.peek().is_some() {
            let head: String = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            let status = self.answer.lock().unwrap()(self.requests.fetch_add(1, Ordering::Relaxed), &head);
            let _ = socket.write_all(format!("HTTP/1.1 {status}\r\nContent-Length: 8\r\n\r\n<script>").as_bytes());
        }
    }

    fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}

/// Runs `hearth loadtest --json` with arguments that are separated by spaces.
fn loadtest(server: &Server, arguments: &str) -> Output {
    let mut words = vec!["loadtest", "--json"];
    words.extend(arguments.split(' '));
    server.cli(&words)
}

#[track_caller]
fn report_of(output: &Output) -> Value {
    serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error} in {output:?}"))
}

#[test]
fn a_stall_counts_against_every_request_that_was_due_in_it_even_if_that_could_not_be_sent() {
    let target = Target::start(|number, _| {
        if number == 0 {
            std::thread::sleep(Duration::from_secs(2));
        }
        "200 OK"
    });
    let arguments = format!("{} --rate 100 --duration 2s --max-in-flight 1 --threshold p50<900ms", target.url);
    let output = loadtest(&unstarted(), &arguments);

    output.failure(1, "not met: p50<900ms");
    assert_contains(&output.stderr, "requests waited for --max-in-flight");
    let report = report_of(&output);
    assert_eq!(target.requests(), 200);
    assert_eq!(report["requests"], 200);
    assert_eq!(report["errors"], 0);
    assert!(report["latency_ms"]["p50"].as_f64().unwrap() >= 990.0, "{report}");
    assert!(report["latency_ms"]["max"].as_f64().unwrap() >= 2000.0, "{report}");
}

/// Runs a file of two runs, with 4 and 8 requests, against a target that fails half of them.
///
/// The file is as Windows saves it. The target refuses a request that has Hearth's key or lacks the file's header.
fn run_file(server: &mut Server, flags: &str) -> Output {
    let target = Target::start(|number, head| match number % 4 {
        _ if head.contains("hth_") || !head.contains("x-team: a") => "403 No",
        0 => "500 No",
        1 => "429 No\r\nHearth-Error: overloaded",
        _ => "200 OK\r\nHearth-Start: <i>",
    });
    let url = &target.url;
    let run = format!("[[run]]\r\nurl = '{url}'\r\nheaders = ['X-Team: a']\r\nthresholds = ['errors<=50%']\r\n");
    let file = format!("\u{feff}{run}name = 'trace'\r\nreplay = 'times.csv'\r\n{run}name = '<b>'\r\nburst = 8\r\n");
    server.folder("load", &[("runs.toml", &file), ("times.csv", "time\r\n0\r\n0.1\r\n0.1\r\n0.3\r\n")]);
    server.set_variable("HEARTH_API_KEY", "hth_00");
    loadtest(server, format!("-f functions/load/runs.toml {flags}").trim_end())
}

#[test]
fn a_report_adds_up_all_runs_of_a_file() {
    let output = run_file(&mut unstarted(), "");
    assert_eq!(output.code, 0, "{output:?}");
    assert_eq!(report_of(&output)["requests"], 12);
    assert_eq!(report_of(&output)["errors"], 6);
}

#[test]
fn a_report_groups_requests_by_their_outcome() {
    let burst = report_of(&run_file(&mut unstarted(), ""))["runs"][1].take();
    assert_eq!(burst["by_start"]["<i>"]["requests"], 4);
    assert_eq!(burst["by_error"]["http_500"]["requests"], 2);
    assert_eq!(burst["by_error"]["overloaded"]["requests"], 2);
}

#[test]
fn the_page_shows_the_results_with_all_outside_text_escaped() {
    let mut server = unstarted();
    run_file(&mut server, "--html page.html").success();
    let page = fs::read_to_string(server.root.path().join("page.html")).unwrap();
    assert_contains(&page, "Latency over time");
    assert_contains(&page, "http_500: &lt;script&gt;");
    for unwanted in ["NaN", "<script", "<i>", "<h2><b>"] {
        assert!(!page.contains(unwanted), "the page has {unwanted}");
    }
}

/// Sends one request to a target, with these flags too. Returns the command's output and its page.
fn run_with_page(server: &Server, flags: &str) -> (Output, String) {
    let target = Target::start(|_, _| "200 OK");
    let url = target.url.trim_end_matches('/');
    let output = loadtest(server, &format!("{url}/search?token=private --burst 1 --html page.html {flags}"));
    (output, fs::read_to_string(server.root.path().join("page.html")).unwrap())
}

#[test]
fn the_page_names_its_method_path_date_and_version() {
    let (output, page) = run_with_page(&unstarted(), "-X PUT");
    let report = report_of(&output);
    let began = report["began"].as_str().unwrap();
    assert!(humantime::parse_rfc3339(began).is_ok());
    for part in ["<p>PUT http://", "/search</p>", began, concat!("Hearth ", env!("CARGO_PKG_VERSION"))] {
        assert_contains(&page, part);
    }
    assert!(!page.contains("private"));
}

#[test]
fn the_page_begins_with_the_threshold_that_was_missed() {
    let (_, page) = run_with_page(&unstarted(), "--threshold p99<1us");
    assert_contains(&page, "</h1><p class=bad>Failed, because this was not met: p99&lt;1us.");
}

#[test]
fn the_page_compares_a_run_with_a_baseline_from_the_first_release() {
    let server = unstarted();
    let mut earlier = report_of(&run_with_page(&server, "-X GET").0);
    earlier.as_object_mut().unwrap().retain(|name, _| name != "began" && name != "version");
    earlier["runs"][0].as_object_mut().unwrap().remove("target");
    earlier["runs"][0]["requests"] = 2.into();
    fs::write(server.root.path().join("before.json"), earlier.to_string()).unwrap();

    let (_, page) = run_with_page(&server, "--baseline before.json");

    assert_contains(&page, "<tr><td>requests<td>2<td>1<td>-50.0%");
}

#[test]
fn a_report_compared_with_itself_shows_no_change() {
    let mut server = unstarted();
    let report = run_file(&mut server, "").success();
    fs::write(server.root.path().join("run.json"), report).unwrap();
    let table = server.cli(&["loadtest", "--compare", "run.json", "run.json"]).success();
    assert!(table.lines().any(|line| line.contains("50.00%") && line.ends_with("+0.0%")), "{table}");
}

#[test]
fn an_answer_without_the_expected_text_fails_the_run() {
    run_file(&mut unstarted(), "--expect else").failure(1, "no wrong answers");
}

#[test]
fn bad_flags_are_refused_before_any_request() {
    let target = Target::start(|_, _| "200 OK");
    let cases = [("--rate 0", "from 0.001"), ("--rate 1 -c 2", "one of --rate"), ("--every 1s", "goes with --burst")];
    for (flags, cause) in cases {
        loadtest(&unstarted(), &format!("{} {flags}", target.url)).failure(2, cause);
    }
    assert_eq!(target.requests(), 0);
}

#[test]
fn a_misspelled_key_in_a_file_gets_a_suggestion() {
    let server = unstarted();
    server.folder("load", &[("typo.toml", "[[run]]\nrat = 1")]);
    loadtest(&server, "-f functions/load/typo.toml").failure(2, "line 2: unknown key `rat`; did you mean `rate`?");
}

/// The built-in scenarios. Each test runs them through the front door, as an org of its own.
mod scenarios {
    use super::*;

    static SERVER: Shared<Server> = Shared::new(started);

    /// Runs a load test, and asserts that it leaves nothing behind in its org.
    fn run_as(org: &str, arguments: &str) -> Output {
        let server = SERVER.get();
        let org = Org::create(&server, org);
        let output = loadtest(&org, arguments);
        for kind in ["function", "sandbox", "secret"] {
            assert_contains(&org.cli(&[kind, "list", "--json"]).success(), "\"items\": []");
        }
        output
    }

    #[test]
    fn the_tour_runs_every_scenario() {
        let output = run_as("tour", "--duration 1s --timeout 90s");
        assert_eq!(output.code, 0, "{output:?}");
        let report = report_of(&output);
        let runs = report["runs"].as_array().unwrap();

        let names = Vec::from_iter(runs.iter().map(|run| &run["name"]));
        assert_eq!(names, ["warm", "unused", "burst", "sessions", "create", "forks", "webhooks"]);
        assert!(runs.iter().all(|run| run["requests"] != 0), "{report}");
        let [warm, unused, burst, ..] = &runs[..] else { unreachable!() };
        assert!(warm["pool"][0]["live"].as_u64() > Some(0), "{report}");
        assert_eq!(unused["by_start"]["reuse"], json!(null));
        assert_eq!(burst["requests"], 16);
    }

    #[test]
    fn the_scenario_unused_notices_a_sandbox_that_is_reused() {
        let output = run_as("reuses", "--scenario unused --set isolation='reuse' --set pool.max=1 --burst 2");
        output.failure(1, "no wrong answers");
    }

    #[test]
    fn requests_that_time_out_fail_the_run() {
        run_as("times-out", "--scenario create --burst 4 --timeout 20ms").failure(1, "no errors");
    }

    #[test]
    fn a_scenario_without_a_function_refuses_settings() {
        run_as("sets", "--scenario forks --set pool.max=1").failure(2, "that deploys a function");
    }
}
