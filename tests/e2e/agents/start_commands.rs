//! A recipe's start command, its ready check, and its defaults for sandboxes.

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

/// The server takes a moment to listen, so a sandbox that is handed out too soon refuses connections.
const SITE: &str = r#"from = "base"
memory = "256MiB"
cpus = 0.5
disk = "2GiB"

[start]
command = "date +%s%N > started; sleep 0.5; exec python3 -u -m http.server 8000"
ready = "curl -sf localhost:8000"
"#;

static SERVER: Shared<Server> = Shared::new(|| {
    let server = started();
    server.build("site", SITE).success();
    server
});

/// Returns what `line` prints in each of two sandboxes of a template.
fn in_two_sandboxes(server: &Server, template: &str, line: &str) -> [String; 2] {
    [(); 2].map(|()| server.run(&server.create_temporary(json!({"template": template})), line))
}

#[test]
fn all_sandboxes_are_copies_of_one_in_which_the_command_is_ready() {
    let [one, other] = in_two_sandboxes(&SERVER.get(), "site", "curl -sSf localhost:8000/started");
    assert_eq!(one, other);
}

#[test]
fn a_command_that_draws_a_random_value_is_run_in_each_sandbox() {
    let server = SERVER.get();
    let recipe = "from = 'base'\n[start]\nready = 'test -s id'\ncommand = 'python3 -c \"import uuid; print(uuid.uuid4())\" > id'";
    assert_contains(&server.build("unique", recipe).stderr, "each sandbox runs the start command itself");
    let [one, other] = in_two_sandboxes(&server, "unique", "cat id");
    assert_ne!(one, other);
}

#[test]
fn a_sandbox_that_boots_runs_the_command_again() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"template": "site"}));
    let on_its_files = server.fork_temporary(&sandbox, json!({"kind": "disk"}));
    let fetch = "curl -sSf localhost:8000/started";
    assert_ne!(server.run(&on_its_files, fetch), server.run(&sandbox, fetch));
}

#[test]
fn a_child_inherits_the_start_command_and_the_limits() {
    let server = SERVER.get();
    server.build("child", "from = 'site'\ncpus = 1").success();
    let sandbox = server.create_temporary(json!({"template": "child"}));
    server.run(&sandbox, "curl -sSf localhost:8000");
    let shown = server.show(&sandbox);
    assert_eq!(json!([shown["memory"], shown["cpus"], shown["disk"]]), json!(["256MiB", 1.0, "2GiB"]));
}

#[test]
fn the_commands_output_is_in_the_sandboxs_log() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"template": "site"}));
    server.run(&sandbox, "curl -s localhost:8000/logged");
    eventually(|| server.get(&format!("/v1/sandboxes/{}/logs", sandbox.0)).text(), |log| log.contains("GET /logged"));
}

#[test]
fn a_command_that_fails_fails_the_build_and_makes_no_tag() {
    let server = SERVER.get();
    let build = server.build("broken", "from = 'base'\n[start]\ncommand = 'echo no port; exit 3'\nready = 'false'");
    build.failure(1, "the start command exited with code 3. Its last output:\nno port");
    server.get("/v1/templates/broken").expect_error(404, "not_found", "");
}

#[test]
fn a_check_that_never_passes_fails_the_build() {
    let server = started();
    server.arm("hurry", "600");
    let build = server.build("stuck", "from = 'base'\n[start]\ncommand = 'sleep 600'\nready = 'false'");
    build.failure(1, "the ready check has not passed");
}

#[test]
fn a_template_with_a_warm_pool_has_it_before_its_first_sandbox() {
    let mut server = started();
    server.build("ready", "from = 'base'\nwarm = 3").success();
    server.stop().start();
    eventually(|| server.sandboxes().len(), |&count| count == 3);
    eventually(
        || server.show(&server.create_temporary(json!({"template": "ready"})))["start"].take(),
        |start| start == "warm",
    );
}

#[test]
fn a_caller_of_e2bs_api_is_told_to_try_again_while_a_template_is_prepared() {
    let mut server = started();
    server.build("slow", "from = 'base'\n[start]\ncommand = 'true'\nready = 'sleep 2'").success();
    server.stop().start().arm("hurry", "20");
    let create = || crate::e2b::call(&server, "POST /sandboxes", &server.key, json!({"templateID": "slow"}));

    let refusal = create().expect(503);
    assert_contains(&refusal.text(), "is being prepared");
    assert_eq!(refusal.header("retry-after"), "1");
    let created = eventually(create, |reply| reply.status != 503).expect(201).json();
    server.delete(&Sandbox(created["sandboxID"].as_str().unwrap().into()));
}

#[test]
fn an_orgs_own_template_takes_the_place_of_one_for_agents_in_that_org_alone() {
    let server = SERVER.get();
    server.cli(&["template", "tag", "site", "code-interpreter-v1"]).success();
    let other_key = server.cli(&["org", "create", "other"]).success();
    let show =
        |key: &str| server.wire().exchange("GET /v1/templates/code-interpreter-v1", &[("X-API-Key", key)], b"").json();

    assert_eq!(show(&server.key)["release"], server.get("/v1/templates/site").json()["release"]);
    assert_eq!(show(other_key.trim())["release"], Value::Null);
}
