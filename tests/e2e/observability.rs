//! Traces, JSON logs, metrics, and the files in `deploy/` that read them.

use std::fs;
use std::process::Command;

use hearth_harness::{Helper, Internet, eventually};
use serde_json::json;

use crate::outside::connected;
use crate::queue::ASYNC;
use crate::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";
/// Calls out as a traced program would, and answers with what it was given.
const CALL_OUT: &str = r#"given = self.headers['traceparent']; sh('curl -sH "traceparent: %s" -H "tracestate: %s" https://api.mock.test' % (given, self.headers['tracestate'])); self.answer(given)"#;

fn call(server: &Server, more: &[(&str, &str)]) -> Reply {
    let parent = format!("00-{TRACE}-{CALLER}-01");
    server.send(
        "GET /fn/probe",
        &[&[("traceparent", &*parent), ("tracestate", "a=b"), ("X-Script", CALL_OUT)], more].concat(),
        b"",
    )
}

#[test]
fn without_a_collector_a_trace_passes_unchanged() {
    let (server, internet) = connected(&["api"]);
    server.deploy("pool.warm = 0\n[[credential]]\nhost = 'api.mock.test'\nsecret = 'key'").success();
    assert_eq!(call(&server, &[]).json(), format!("00-{TRACE}-{CALLER}-01"));
    assert_eq!(internet["api"].last().headers["traceparent"], format!("00-{TRACE}-{CALLER}-01"));
}

#[test]
fn spans_join_the_caller_the_function_and_its_upstream_and_logs_are_json() {
    let mut server = unstarted();
    fs::write(server.root.path().join("collector.py"), include_str!("collector.py")).unwrap();
    let collector = Helper::start(&server, &[&format!("{}/bin/python", test_tools()), "collector.py"], "listening on ");
    let internet = Internet::new(&server, &["api"]);
    server.set_variable("HEARTH_TRACES__ENDPOINT", format!("http://{}", collector.address));
    internet.connect(server.set_variable("OTEL_BSP_SCHEDULE_DELAY", "50").set_variable("HEARTH_LOG_FORMAT", "json"));
    crate::outside::set_secret(&server, "key", "value");
    server.deploy("pool.warm = 0\n[[credential]]\nhost = 'api.mock.test'\nsecret = 'key'").success();
    let spans = || Wire::connect(&collector.address).exchange("GET /", &[], b"").json();
    let child_of = |parent: &Value| {
        let find = || {
            spans()
                .as_array()
                .unwrap()
                .iter()
                .rfind(|span| span["parent"] == *parent && span["trace"] == TRACE)
                .cloned()
        };
        eventually(find, Option::is_some).unwrap()
    };
    let header = |span: &Value| format!("00-{TRACE}-{}-01", span["id"].as_str().unwrap());

    let reply = call(&server, &[]).expect(200);
    let served = child_of(&CALLER.into());
    let about = ["name", "hearth.invocation", "hearth.start", "http.response.status_code"].map(|key| &served[key]);
    assert_eq!(json!(about), json!(["invoke probe", reply.header("hearth-invocation"), "restore", 200]));
    assert_eq!(reply.json(), header(&served));
    let out = child_of(&served["id"]);
    let upstream = internet["api"].last().headers;
    assert_eq!([&out["name"], &out["server.address"]], ["egress", "api.mock.test:443"]);
    assert_eq!([&upstream["traceparent"], &upstream["tracestate"]], [&header(&out), "a=b"]);

    let id = crate::queue::accepted(call(&server, &[ASYNC]));
    let queued = eventually(|| child_of(&CALLER.into()), |span| span["http.response.status_code"] == 202);
    assert_eq!(server.answer(&id), header(&child_of(&queued["id"])));
    server.eval("sh('curl -s https://api.mock.test')");
    assert!(!internet["api"].last().headers.contains_key("traceparent"));

    drop(collector);
    eventually(|| (server.eval("1"), server.log()).1, |log| log.contains("spans are dropped"));
    let lines = Vec::from_iter(server.log().lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "INFO" && line["function"] == "probe" && line["timestamp"].is_string())
    );
}

#[test]
fn promtool_accepts_the_metrics_and_every_query_in_deploy() {
    let mut server = with_probe("[[webhook]]\nscheme = 'github'\nsecret = 'hook'");
    server.allow_warning("exited with code 7").allow_warning("webhook").try_eval("os._exit(7)").expect_error(
        502,
        "function_failed",
        "code 7",
    );
    server.answer(&server.enqueue("1", &[]));
    server.send("POST /hooks/probe", &[], b"");
    server.shell("curl -sx $http_proxy --noproxy '' http://a.localhost");
    let metrics = Wire::connect(&server.admin_address).exchange("GET /metrics", &[], b"").text();
    let promtool = |name: &str, content: &str, line: &str| {
        let file = server.root.path().join(name);
        fs::write(&file, content).unwrap();
        let mut command = Command::new("promtool");
        Output::of(command.args(line.split(' ')).current_dir(&server.root).stdin(fs::File::open(file).unwrap()))
            .success()
    };
    promtool("metrics", &metrics, "check metrics");

    let alerts = include_str!("../../deploy/alerts.yaml");
    let grafana = include_str!("../../deploy/grafana.json");
    promtool("alerts.yaml", alerts, "check rules alerts.yaml");
    let panels = serde_json::from_str::<Value>(grafana).unwrap()["panels"].take();
    let queries = panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |query: &Value| json!({"record": "a", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let rules = json!({"groups": [{"name": "panels", "rules": Value::from_iter(queries.map(rule))}]});
    promtool("panels.json", &rules.to_string(), "check rules --lint=none panels.json");
    for text in [alerts, grafana] {
        for name in text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("hearth_"))
        {
            assert!(metrics.contains(&format!("\n{name}")), "{name} is no metric");
        }
    }

    // A function that has never answered has no series of responses.
    let errors = json!({"series": r#"hearth_errors_total{org="a",function="b",code="timeout"}"#, "values": "0+5x20"});
    let firing = json!({"expr": "count by (alertname) (ALERTS{alertstate='firing'})", "eval_time": "18m", "exp_samples": [{"labels": r#"{alertname="HearthFunctionFailing"}"#, "value": 1}]});
    let test = json!({"rule_files": ["alerts.yaml"], "tests": [{"interval": "1m", "input_series": [errors], "promql_expr_test": [firing]}]});
    promtool("test.json", &test.to_string(), "test rules test.json");
}
