//! Logs, traces, metrics, and the files in `deploy/` that read the metrics.

use std::fs;
use std::process::Command;

use hearth_harness::{Helper, Internet, Seen, Shared, eventually};
use serde_json::json;

use crate::outside::{connected, set_secret};
use crate::queue::{ASYNC, accepted};
use crate::*;

/// Returns what `hearth logs` prints for a function.
pub fn function_log(server: &Server, function: &str) -> String {
    server.cli(&["logs", function]).success()
}

/// Waits until a function's log contains `words`.
#[track_caller]
pub fn await_log(server: &Server, function: &str, words: &str) {
    eventually(|| function_log(server, function), |log| log.contains(words));
}

/// With a credential for the upstream, the gateway reads the requests to it, and so can trace them.
const SETTINGS: &str = "pool.warm = 0\n[[credential]]\nhost = 'api.mock.test'\nsecret = 'key'";
const CALLERS_SPAN: &str = "b7ad6b7169203331";

fn traceparent(trace: &str, span: &str) -> String {
    format!("00-{trace}-{span}-01")
}

/// Calls the probe within `trace`. Like a traced program, the probe passes its trace headers on to the upstream,
/// at the path `/TRACE`. It answers with the `traceparent` that it got.
fn call_traced(server: &Server, trace: &str, more_headers: &[(&str, &str)]) -> Reply {
    let curl = format!(r#"curl -sH "traceparent: %s" -H "tracestate: %s" https://api.mock.test/{trace}"#);
    let script = format!(
        "given = self.headers['traceparent']; sh('{curl}' % (given, self.headers['tracestate'])); self.answer(given)"
    );
    let parent = traceparent(trace, CALLERS_SPAN);
    let headers = [("traceparent", &*parent), ("tracestate", "a=b"), ("X-Script", &script)];
    server.send("GET /fn/probe", &[&headers, more_headers].concat(), b"")
}

/// Returns the request that reached the upstream at `/PATH`.
fn upstream_request(internet: &Internet, path: &str) -> Seen {
    internet["api"].seen().into_iter().find(|seen| seen.line == format!("GET /{path}")).unwrap()
}

/// Parses each whole line of the server's log, and panics if one is not JSON.
fn json_log(server: &Server) -> Vec<Value> {
    let log = server.log();
    let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole_lines.map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn without_a_collector_a_trace_passes_unchanged() {
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let (server, internet) = connected(&["api"]);
    server.deploy(SETTINGS).success();
    assert_eq!(call_traced(&server, trace, &[]).json(), traceparent(trace, CALLERS_SPAN));
    assert_eq!(upstream_request(&internet, trace).headers["traceparent"], traceparent(trace, CALLERS_SPAN));
}

/// A server that logs JSON, and sends its spans to a collector. Each test uses a trace id of its own.
struct Traced {
    server: Server,
    internet: Internet,
    collector: Helper,
}

static TRACED: Shared<Traced> = Shared::new(Traced::start);

impl Traced {
    fn start() -> Self {
        let mut server = unstarted();
        fs::write(server.root.path().join("collector.py"), include_str!("collector.py")).unwrap();
        let python = format!("{}/bin/python", test_tools());
        let collector = Helper::start(&server, &[&python, "collector.py"], "listening on ");
        let internet = Internet::new(&server, &["api"]);

        server.set_variable("HEARTH_TRACES__ENDPOINT", format!("http://{}", collector.address));
        server.set_variable("OTEL_BSP_SCHEDULE_DELAY", "50").set_variable("HEARTH_LOG_FORMAT", "json");
        internet.connect(&mut server);
        set_secret(&server, "key", "value");
        server.deploy(SETTINGS).success();
        Self { server, internet, collector }
    }

    /// Waits until the collector has a child of the span `parent`, and returns that child.
    fn child_of(&self, trace: &str, parent: &str) -> Value {
        let find = || {
            let spans = Wire::connect(&self.collector.address).exchange("GET /", &[], b"").json();
            spans.as_array().unwrap().iter().rfind(|span| span["parent"] == parent && span["trace"] == trace).cloned()
        };
        eventually(find, Option::is_some).unwrap()
    }
}

fn id_of(span: &Value) -> &str {
    span["id"].as_str().unwrap()
}

#[test]
fn an_invocations_span_joins_the_caller_to_the_function() {
    let trace = &"1".repeat(32);
    let traced = TRACED.get();
    let reply = call_traced(&traced.server, trace, &[]).expect(200);

    let span = traced.child_of(trace, CALLERS_SPAN);
    assert_eq!(span["name"], "invoke probe");
    assert_eq!(span["hearth.invocation"], reply.header("hearth-invocation"));
    assert_eq!(span["hearth.start"], reply.header("hearth-start"));
    assert_eq!(span["http.response.status_code"], 200);
    assert_eq!(reply.json(), traceparent(trace, id_of(&span)));
}

#[test]
fn an_egress_span_joins_the_function_to_its_upstream() {
    let trace = &"2".repeat(32);
    let traced = TRACED.get();
    call_traced(&traced.server, trace, &[]).expect(200);

    let invocation = traced.child_of(trace, CALLERS_SPAN);
    let egress = traced.child_of(trace, id_of(&invocation));
    assert_eq!(egress["name"], "egress");
    assert_eq!(egress["server.address"], "api.mock.test:443");
    let headers = upstream_request(&traced.internet, trace).headers;
    assert_eq!(headers["traceparent"], traceparent(trace, id_of(&egress)));
    assert_eq!(headers["tracestate"], "a=b");
}

#[test]
fn a_queued_attempts_span_is_a_child_of_the_call_that_queued_it() {
    let trace = &"3".repeat(32);
    let traced = TRACED.get();
    let invocation = accepted(call_traced(&traced.server, trace, &[ASYNC]));

    let queueing = traced.child_of(trace, CALLERS_SPAN);
    assert_eq!(queueing["http.response.status_code"], 202);
    let attempt = traced.child_of(trace, id_of(&queueing));
    assert_eq!(traced.server.answer(&invocation), traceparent(trace, id_of(&attempt)));
}

#[test]
fn untraced_egress_gets_no_trace_header() {
    let traced = TRACED.get();
    traced.server.shell("curl -s https://api.mock.test/untraced");
    assert!(!upstream_request(&traced.internet, "untraced").headers.contains_key("traceparent"));
}

#[test]
fn a_json_log_gives_each_field_its_own_key() {
    let lines = json_log(&TRACED.get().server);
    let is_about_probe = |line: &Value| line["level"] == "INFO" && line["function"] == "probe";
    assert!(lines.iter().any(|line| is_about_probe(line) && line["timestamp"].is_string()), "{lines:?}");
}

#[test]
fn a_collector_that_goes_down_costs_only_spans() {
    let traced = Traced::start();
    drop(traced.collector);
    let call_and_read_log = || {
        traced.server.eval("1");
        Value::from(json_log(&traced.server)).to_string()
    };
    eventually(call_and_read_log, |log| log.contains("spans are dropped"));
}

const ALERTS: &str = include_str!("../../deploy/alerts.yaml");
const GRAFANA: &str = include_str!("../../deploy/grafana.json");

/// The metrics of a server after a failed call, a queued call, a webhook delivery and an egress request.
static METRICS: Shared<String> = Shared::new(|| {
    let mut server = with_probe("[[webhook]]\nscheme = 'github'\nsecret = 'hook'");
    server.allow_warning("exited with code 7").allow_warning("webhook");
    server.try_eval("os._exit(7)").expect_error(502, "function_failed", "code 7");
    server.answer(&server.enqueue("1", &[]));
    server.send("POST /hooks/probe", &[], b"");
    server.shell("curl -sx $http_proxy --noproxy '' http://a.localhost");
    server.metrics_text()
});

/// Asserts that promtool succeeds in a folder with `alerts.yaml`. It gets `input` as its stdin and as the file `input`.
#[track_caller]
fn assert_promtool_accepts(arguments: &str, input: &str) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("alerts.yaml"), ALERTS).unwrap();
    fs::write(folder.path().join("input"), input).unwrap();
    let stdin = fs::File::open(folder.path().join("input")).unwrap();
    Output::of(Command::new("promtool").args(arguments.split(' ')).current_dir(&folder).stdin(stdin)).success();
}

#[test]
fn promtool_accepts_the_metrics() {
    assert_promtool_accepts("check metrics", &METRICS.get());
}

#[test]
fn promtool_accepts_the_alerts() {
    assert_promtool_accepts("check rules alerts.yaml", "");
}

#[test]
fn promtool_accepts_every_query_of_the_grafana_dashboard() {
    let dashboard: Value = serde_json::from_str(GRAFANA).unwrap();
    let mut rules = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for query in panel["targets"].as_array().unwrap() {
            let expression = query["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
            rules.push(json!({"record": "a", "expr": expression}));
        }
    }
    let file = json!({"groups": [{"name": "panels", "rules": rules}]});
    assert_promtool_accepts("check rules --lint=none input", &file.to_string());
}

#[test]
fn the_files_in_deploy_name_only_metrics_that_exist() {
    let metrics = METRICS.get();
    for text in [ALERTS, GRAFANA] {
        let words = text.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
        for name in words.filter(|word| word.starts_with("hearth_")) {
            assert!(metrics.contains(&format!("\n{name}")), "{name} is no metric");
        }
    }
}

/// Such a function has a series of errors, but none of responses.
#[test]
fn the_alert_fires_for_a_function_that_has_never_answered() {
    let errors = json!({"series": r#"hearth_errors_total{org="a",function="b",code="timeout"}"#, "values": "0+5x20"});
    let firing = json!({
        "expr": "count by (alertname) (ALERTS{alertstate='firing'})",
        "eval_time": "18m",
        "exp_samples": [{"labels": r#"{alertname="HearthFunctionFailing"}"#, "value": 1}],
    });
    let test = json!({
        "rule_files": ["alerts.yaml"],
        "tests": [{"interval": "1m", "input_series": [errors], "promql_expr_test": [firing]}],
    });
    assert_promtool_accepts("test rules input", &test.to_string());
}
