//! The host's side of the code interpreter, against a small stand-in. `builtin_templates` tests the real one.

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::e2b::call;
use crate::*;

const RECIPE: &str = "from = 'base'
files = { '/fake.py' = 'fake.py' }
start = { command = 'python3 /fake.py', ready = 'curl -sf localhost:49999' }";

/// Starts a server that has the template `fake`.
pub fn with_fake_interpreter() -> Server {
    let server = started();
    std::fs::write(server.root.path().join("fake.py"), include_str!("fake_interpreter.py")).unwrap();
    server.build("fake", RECIPE).success();
    server
}

static SERVER: Shared<Server> = Shared::new(with_fake_interpreter);

fn run(server: &Server, body: Value) -> Value {
    server.try_act(&server.create_temporary(json!({"template": "fake"})), "run", body).expect(200).json()
}

#[test]
fn the_port_needs_one_of_the_sandboxs_own_tokens_although_other_ports_are_public() {
    let server = SERVER.get();
    let create = || call(&server, "POST /sandboxes", &server.key, json!({"templateID": "fake"})).expect(201).json();
    let [own, other] = [create(), create()];
    let status = |line: &str, header: &str, token: &Value| {
        let id = own["sandboxID"].as_str().unwrap();
        let headers = [("E2b-Sandbox-Id", id), ("E2b-Sandbox-Port", "49999"), (header, token.as_str().unwrap())];
        server.wire().exchange(line, &headers, br#"{"code": "[]"}"#).status
    };

    for line in ["POST /execute", "GET /contexts"] {
        for (header, field) in
            [("X-Access-Token", "envdAccessToken"), ("E2B-Traffic-Access-Token", "trafficAccessToken")]
        {
            assert_eq!(status(line, header, &own[field]), 200, "{line} {header}");
            assert_eq!(status(line, header, &other[field]), 403, "{line} {header}");
        }
        assert_eq!(status(line, "X-Other", &own["envdAccessToken"]), 403, "{line}");
    }
    for created in [own, other] {
        server.delete(&Sandbox(created["sandboxID"].as_str().unwrap().into()));
    }
}

#[test]
fn the_kernel_is_given_the_variables_of_the_sandbox_and_of_the_code() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"template": "fake", "env": {"A": "a"}}));
    let code = "[{'type': 'stdout', 'text': body['sandbox_env']['A'] + body['env_vars']['B']}]";
    assert_eq!(server.try_act(&sandbox, "run", json!({"code": code, "env": {"B": "b"}})).json()["stdout"], "ab");
}

#[test]
fn too_much_output_is_cut_off_and_the_error_is_kept() {
    let code = "[{'type': 'stdout', 'text': 'x' * size} for size in (5, 20 << 20, 5)] \
                + [{'type': 'error', 'name': 'Last', 'value': '', 'traceback': ''}]";
    let outcome = run(&SERVER.get(), json!({"code": code}));
    assert_eq!(
        json!([outcome["stdout"], outcome["truncated"], outcome["error"]["name"]]),
        json!(["xxxxx", true, "Last"])
    );
}

#[test]
fn a_timeout_interrupts_the_code() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"template": "fake"}));
    assert_eq!(server.try_act(&sandbox, "run", json!({"code": "hang", "timeout": "1s"})).json()["timed_out"], true);
    eventually(|| server.run(&sandbox, "ls /tmp"), |names| names.contains("interrupted"));
}

#[test]
fn a_file_that_the_code_wrote_survives_the_sandboxs_death() {
    let mut server = with_fake_interpreter();
    server.allow_warning("the sandbox was lost");
    server.allow_warning("has started again on its newest files");
    let sandbox = server.without_idle_saves().create_temporary(json!({"template": "fake", "memory": "300MiB"}));
    server.try_act(&sandbox, "run", json!({"code": "[open('kept', 'w').close()][:0]"})).expect(200);
    server.sentries().iter().for_each(|sentry| sentry.signal(rustix::process::Signal::KILL));
    server.await_state(&sandbox, "failed");
    assert_eq!(server.run(&sandbox, "ls"), "kept\n");
}

#[test]
fn a_sandbox_without_an_interpreter_is_told_which_template_has_one() {
    let server = SERVER.get();
    let refusal = server.try_act(&server.create_temporary(json!({})), "run", json!({"code": "1"}));
    refusal.expect_error(409, "conflict", "code-interpreter-v1");
}

#[test]
fn the_command_line_prints_the_output_and_fails_with_the_code() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"template": "fake"}));
    let code = "[{'type': 'stdout', 'text': 'out '}, {'type': 'result', 'text': '42'}, \
                {'type': 'error', 'name': 'Oops', 'value': 'no', 'traceback': ''}]";
    let output = server.cli(&["sandbox", "run", &sandbox.0, code]);
    assert_eq!(output.stdout, "out 42\n");
    output.failure(1, "Oops: no");
}
