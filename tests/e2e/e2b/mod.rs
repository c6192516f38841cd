//! E2B's own SDKs, set up by `hearth env e2b`.

use std::process::Command;

use hearth_harness::eventually;
use serde_json::json;

use crate::outside::{SECRET, connected};
use crate::*;

fn sdk(server: &Server, program: &str) -> Command {
    let mut command = Command::new(program);
    let exports = server.cli(&["env", "e2b"]).success();
    let variables = exports.lines().map(|line| shlex::split(line).unwrap().remove(1));
    let variables: Vec<_> = variables.collect();
    // Without them, an SDK would call the hosted service.
    assert_eq!(variables.len(), 3);
    command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("TEST_TOOLS", test_tools());
    command.envs(variables.iter().map(|pair| pair.split_once('=').unwrap())).current_dir(&server.root);
    command
}

fn python(server: &Server, kind: &str, checks: &str) {
    let mut command = sdk(server, &format!("{}/bin/python", test_tools()));
    command.env("SSL_CERT_FILE", if checks == "by_host" { "site.crt" } else { "/etc/ssl/certs/ca-certificates.crt" });
    std::fs::write(server.root.path().join("sdk.py"), include_str!("sdk.py")).unwrap();
    let ran = Output::of(command.args(["sdk.py", kind]).args(checks.split(' '))).success();
    assert_eq!(ran.split_whitespace().collect::<Vec<_>>().join(" "), checks);
}

fn python_works(kind: &str) {
    let (server, internet) = connected(&["api", "other"]);
    // Code that kills all that it lists must not see this one.
    let bystander = server.create(json!({}));
    python(&server, kind, "refusals lifecycle timeouts commands files ports network");
    assert_eq!(server.show(&bystander)["state"], "running");

    assert_eq!(internet["api"].saw("Bearer sk-given-inline"), ["GET /sdk"; 2]);
    assert_eq!(internet["api"].last().headers["x-from"], "upstream");
    assert_eq!(internet["other"].saw(&format!("a {SECRET}")), ["GET /sdk"]);
    let files = std::fs::read_dir(&server.data).unwrap().flatten().filter_map(|file| std::fs::read(file.path()).ok());
    let stored = String::from_utf8_lossy(&files.collect::<Vec<_>>().concat()).into_owned();
    assert!(stored.contains("e2b:api.mock.test:authorization") && !stored.contains("sk-given-inline"));
}

#[test]
fn the_python_sdk_works() {
    python_works("sync");
}

#[test]
fn the_async_python_sdk_works() {
    python_works("async");
}

#[test]
fn the_javascript_sdk_works() {
    let (server, _internet) = connected(&["api", "other"]);
    let script = server.folder("sdk", &[("sdk.mjs", include_str!("sdk.mjs"))]).join("sdk.mjs");
    assert_eq!(Output::of(sdk(&server, "node").arg(script)).success(), "done\n");
}

#[test]
fn an_sdk_that_has_only_a_domain_finds_its_sandbox_by_host() {
    python(&crate::tls::with_tls(), "sync", "by_host");
}

#[test]
fn a_term_and_a_token_outlast_the_server_and_no_other_org_sees_the_sandbox() {
    let mut server = started();
    let call = |server: &Server, line: &str, key: &str, body: Value| {
        server.wire().exchange(line, &[("X-API-Key", &key.replace("hth_", "e2b_"))], body.to_string().as_bytes())
    };
    let key = server.key.clone();
    let other = server.cli(&["org", "create", "other"]).success();
    // The first version of the route, as SDKs before 2.51 call it.
    let made = call(&server, "POST /sandboxes", &key, json!({"templateID": "base", "secure": true})).expect(201).json();
    let id = made["sandboxID"].as_str().unwrap();
    let token = made["envdAccessToken"].as_str().unwrap();
    assert!(call(&server, "POST /sandboxes", &key, json!({"secure": false})).expect(400).text().contains("secure"));
    assert!(call(&server, "POST /sandboxes", &key, json!({"novel": 1})).expect(400).text().contains("novel"));
    call(&server, &format!("GET /sandboxes/{id}"), other.trim(), json!({})).expect(404);
    call(&server, "GET /v1/sandboxes", &key, json!({})).expect_error(401, "unauthorized", "");

    let data = |server: &Server, line: &str, body: &[u8]| {
        server.wire().exchange(line, &[("E2b-Sandbox-Id", id), ("X-Access-Token", token)], body)
    };
    data(&server, "POST /files?path=note", b"kept").expect(200);
    server.stop().start();
    assert_eq!(call(&server, "GET /sandboxes", &key, json!({})).json()[0]["state"], "running");
    assert_eq!(data(&server, "GET /files?path=note", b"").expect(200).text(), "kept");
    call(&server, &format!("POST /sandboxes/{id}/connect"), &key, json!({})).expect(200);
    call(&server, &format!("POST /sandboxes/{id}/timeout"), &key, json!({"timeout": 2})).expect(204);
    server.crash().start();
    eventually(|| data(&server, "GET /health", b"").status, |&status| status == 502);
}
