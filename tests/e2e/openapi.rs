//! The API's description, as schemathesis reads it and tries it.

use std::process::Command;

use serde_json::json;

use crate::*;

/// Makes every generated fork ask for one child, because a fork of a hundred is valid but slow.
const HOOKS: &str = "import schemathesis
@schemathesis.hook
def map_body(context, body):
    return {**body, 'count': 1} if isinstance(body, dict) and body.get('count') in range(2, 101) else body
";

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";

#[test]
fn the_description_needs_no_key() {
    let document = started().wire().exchange("GET /v1/openapi.json", &[], b"").expect(200).json();
    assert!(document["paths"]["/v1/sandboxes/{id}/fork"]["post"]["requestBody"].is_object());
}

/// Creates one object of each kind, and returns schemathesis's settings that put their ids into its requests.
///
/// Made-up ids would find nothing. Deletions still use made-up ids, so that the other operations keep their objects.
fn create_objects(server: &Server) -> String {
    server.deploy("pool.warm = 0").success();
    server.build("tools", "from = 'base'\nsteps = ['true']").success();
    let sandbox = server.create(json!({}));
    let invocation = server.enqueue("1", &[]);
    let snapshot = server.try_act(&sandbox, "snapshots", json!({"kind": "disk"})).expect(201).json()["id"].take();
    let pid = server.exec(&sandbox, json!({"command": "true", "background": true}))["pid"].take();

    let mut settings = String::new();
    for (kind, parameters) in [
        ("sandboxes", format!("id = '{}', pid = {pid}", sandbox.0)),
        ("snapshots", format!("id = {snapshot}")),
        ("invocations", format!("id = '{invocation}'")),
        ("functions", "name = 'probe'".into()),
        ("templates", "name = 'tools'".into()),
        ("nodes", format!("id = '{}'", server.node())),
    ] {
        settings += &format!("[[operations]]\ninclude-path-regex = '^/v1/{kind}/'\nexclude-method = 'DELETE'\n");
        settings += &format!("parameters = {{ {parameters} }}\n");
    }
    settings
}

/// Runs schemathesis against the server. `TEST_API_EXAMPLES` sets how many requests each operation gets.
fn run_schemathesis(server: &Server, settings: &str) -> Output {
    std::fs::write(server.root.path().join("schemathesis.toml"), settings).unwrap();
    std::fs::write(server.root.path().join("hooks.py"), HOOKS).unwrap();
    let examples = std::env::var("TEST_API_EXAMPLES").unwrap_or("12".into());

    let mut run = Command::new(format!("{}/bin/schemathesis", test_tools()));
    run.args(["run", &format!("http://{}/v1/openapi.json", server.address)]);
    run.args(["-H", &format!("X-API-Key: {}", server.key), "--checks", CHECKS]);
    run.args(["--max-examples", &examples, "--seed", "1", "--phases", "fuzzing", "--generation-database", "none"]);
    run.args(["--suppress-health-check", "all", "--request-timeout", "120", "--no-color"]);
    // A port's answer is that of whatever listens there, and 502 if nothing does.
    run.args(["--exclude-path-regex", "/ports/"]);
    Output::of(run.current_dir(&server.root).env("no_proxy", "*").env("SCHEMATHESIS_HOOKS", "hooks"))
}

#[test]
fn generated_requests_get_only_answers_that_are_described() {
    let mut server = unstarted();
    // The commands and the rules that schemathesis makes up must reach nothing.
    server.set_variable("HEARTH_GATEWAY__DENY", "*").set_variable("HEARTH_LIMITS__MEMORY", "2GiB").start();
    let outcome = run_schemathesis(&server, &create_objects(&server));
    assert!(outcome.code == 0 && outcome.stdout.contains("generated"), "{}{}", outcome.stdout, outcome.stderr);
    println!("{}", outcome.stdout);
}
