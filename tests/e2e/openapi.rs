//! The API's description, as schemathesis reads it and tries it.

use std::process::Command;

use serde_json::json;

use crate::*;

/// A fork of a hundred is valid, and slow.
const HOOKS: &str = "import schemathesis
@schemathesis.hook
def map_body(context, body):
    return {**body, 'count': 1} if isinstance(body, dict) and body.get('count') in range(2, 101) else body
";

/// `TEST_API_EXAMPLES` sets how many requests each operation gets.
#[test]
fn generated_requests_get_no_5xx_and_answers_match_their_description() {
    let mut server = unstarted();
    // The commands and the rules that it makes up must reach nothing.
    server.set_variable("HEARTH_GATEWAY__DENY", "*").set_variable("HEARTH_LIMITS__MEMORY", "2GiB").start();
    server.deploy("pool.warm = 0").success();
    server.build("tools", "from = 'base'\nsteps = ['true']").success();
    let sandbox = server.create(json!({}));
    let invocation = server.enqueue("1", &[]);
    let snapshot = server.try_act(&sandbox, "snapshots", json!({"kind": "disk"})).expect(201).json()["id"].take();
    let pid = server.exec(&sandbox, json!({"command": "true", "background": true}))["pid"].take();
    let document = server.wire().exchange("GET /v1/openapi.json", &[], b"").expect(200).json();
    assert!(document["paths"]["/v1/sandboxes/{id}/fork"]["post"]["requestBody"].is_object());

    // Made-up ids would find nothing. Deletions keep them, so that the rest has something to work on.
    let real = [
        ("sandboxes", format!("id = '{}', pid = {pid}", sandbox.0)),
        ("snapshots", format!("id = {snapshot}")),
        ("invocations", format!("id = '{invocation}'")),
        ("functions", "name = 'probe'".into()),
        ("templates", "name = 'tools'".into()),
        ("nodes", format!("id = '{}'", server.node())),
    ];
    let bind = |(kind, values): (&str, String)| {
        format!(
            "[[operations]]\ninclude-path-regex = '^/v1/{kind}/'\nexclude-method = 'DELETE'\nparameters = {{ {values} }}\n"
        )
    };
    std::fs::write(server.root.path().join("schemathesis.toml"), real.map(bind).concat()).unwrap();
    std::fs::write(server.root.path().join("hooks.py"), HOOKS).unwrap();
    let examples = std::env::var("TEST_API_EXAMPLES").unwrap_or("12".into());
    let mut run = Command::new(format!("{}/bin/schemathesis", test_tools()));
    run.args([
        "run",
        &format!("http://{}/v1/openapi.json", server.address),
        "-H",
        &format!("X-API-Key: {}", server.key),
    ]);
    run.args(["--max-examples", &examples, "--seed", "1", "--phases", "fuzzing", "--generation-database", "none"]);
    run.args([
        "--checks",
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
    ]);
    // A port's answer is that of whatever listens there, and 502 if nothing does.
    run.args([
        "--exclude-path-regex",
        "/ports/",
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "120",
        "--no-color",
    ]);
    let outcome = Output::of(run.current_dir(&server.root).env("no_proxy", "*").env("SCHEMATHESIS_HOOKS", "hooks"));
    assert!(outcome.code == 0 && outcome.stdout.contains("generated"), "{}{}", outcome.stdout, outcome.stderr);
    println!("{}", outcome.stdout);
}
