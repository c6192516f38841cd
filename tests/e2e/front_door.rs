//! Keys, Hearth's own headers and errors, streaming, and metrics.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

#[test]
fn keys_are_checked_stored_hashed_and_kept_from_the_function() {
    let mut server = with_probe("");
    let bearer = format!("bearer {}", server.key);
    let wrong = format!("hth_{}", "0".repeat(48));
    let call = |target: &str, headers: &[(&str, &str)]| server.wire().exchange(&format!("GET {target}"), headers, b"");
    for target in ["/fn/probe", "/o/default/fn/probe", "/v1/functions", "/v1/functions/probe/logs", "/v1/other"] {
        call(target, &[]).expect_error(401, "unauthorized", "needs a key");
        call(target, &[("X-API-Key", &wrong)]).expect_error(401, "unauthorized", "not valid");
    }
    call("/o/other/fn/probe", &[("Authorization", &bearer)]).expect_error(404, "not_found", "other");
    let seen = call("/fn/probe", &[("Authorization", &bearer), ("X-API-Key", "the-apps-own")]).expect(200).json();
    assert_eq!(
        (&seen["headers"]["authorization"], &seen["headers"]["x-api-key"]),
        (&json!(null), &json!(["the-apps-own"]))
    );

    server.deploy("public = true").success();
    let seen = call("/o/default/fn/probe", &[("Authorization", "Basic b3du")]).expect(200).json();
    assert_eq!(seen["headers"]["authorization"], json!(["Basic b3du"]));
    call("/o/other/fn/probe", &[]).expect_error(404, "not_found", "no function");

    let old = server.stop().key.clone();
    assert!(!fs::read(server.data.join("hearth.db")).unwrap().windows(16).any(|bytes| bytes == &old.as_bytes()[4..20]));
    for name in ["api-key", "hearth.db"] {
        assert_eq!(fs::metadata(server.data.join(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    fs::remove_file(server.data.join("api-key")).unwrap();
    server.start().get("/v1/functions").expect(200);
    server.wire().exchange("GET /v1/functions", &[("X-API-Key", &old)], b"").expect_error(
        401,
        "unauthorized",
        "not valid",
    );
}

#[test]
fn hearths_headers_cannot_be_forged_from_either_side() {
    let server = with_probe("");
    let forged = [
        ("Hearth-Invocation", "forged"),
        ("Hearth_Trigger", "forged"),
        ("Hearth-Attempt", "9"),
        ("Connection", "hearth-trigger"),
    ];
    let reply = server.send("GET /fn/probe", &forged, b"").expect(200);
    let told = &reply.json()["headers"];
    assert!(!told.to_string().contains("forged"), "{told}");
    assert_eq!(told["hearth-invocation"], json!([reply.header("hearth-invocation")]));
    assert_eq!((&told["hearth-trigger"], &told["hearth-attempt"]), (&json!(["http"]), &json!(["1"])));
    assert!(reply.header("server-timing").contains("function;dur="));

    let script = r"write(b'HTTP/1.1 204 No\r\nHearth-Error: timeout\r\nHearth-Version: 7\r\n\r\n')";
    assert_eq!(server.script("GET", &[], script).reply().expect(204).all("hearth-version"), ["1"]);
    assert!(server.get("/elsewhere").header("hearth-invocation").starts_with("inv-"));
}

#[test]
fn bodies_stream_both_ways_at_once() {
    let server = with_probe("");
    // The chunks come back as they are, so each must be delivered before the next is sent.
    let echo = format!("{STREAM}; [write(line) for line in iter(self.rfile.readline, b'')]");
    let mut wire = server.script("POST", &[("Transfer-Encoding", "chunked")], &echo);
    wire.head().expect(200);
    for word in ["one", "two"] {
        assert_eq!(wire.write(format!("3\r\n{word}\r\n").as_bytes()).chunk().unwrap(), word.as_bytes());
    }
    assert_eq!(wire.write(b"0\r\n\r\n").chunk().unwrap(), b"");
}

#[test]
fn failures_are_told_to_the_caller_traced_and_counted() {
    let mut server = with_probe("timeout = '3s'");
    server.allow_warning("exited with code 7").allow_warning("did not answer").allow_warning("not valid HTTP");
    let exited = server.try_eval("print('last words') or os._exit(7)");
    exited.expect_error(502, "function_failed", "exited with code 7");
    server.try_eval("time.sleep(600)").expect_error(504, "timeout", "within 3s; raise `timeout`");
    server.script("GET", &[], r"write(b'nonsense\r\n\r\n')").reply().expect_error(
        502,
        "function_failed",
        "not valid HTTP",
    );
    server.get("/fn/probe").expect(200);
    assert!(
        server.log().lines().any(|line| line.contains(exited.header("hearth-invocation")) && line.contains("code 7"))
    );
    eventually(
        || server.cli(&["logs", "probe"]).success(),
        |log| log.contains("stdout last words") && log.contains("hearth the program exited"),
    );

    let metrics = || Wire::connect(&server.admin_address).exchange("GET /metrics", &[], b"").expect(200).text();
    for series in [
        r#"hearth_errors_total{code="timeout",function="probe",org="default"} 1"#,
        "hearth_pool_sandboxes{",
        r#"status="2xx"} 1"#,
    ] {
        assert!(metrics().contains(series), "no {series} in {}", metrics());
    }
    server.get("/metrics").expect_error(404, "not_found", "no such route");
    server.cli(&["function", "rm", "probe"]).success();
    assert!(!metrics().contains("probe"));
}
