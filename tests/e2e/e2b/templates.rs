//! Templates that are built through E2B's API. The checks with its SDKs are in `builder.py` and `builder.mjs`.

use hearth_harness::{Shared, eventually};
use serde_json::json;

use super::{E2bSandbox, call, sdk_command};
use crate::*;

/// The default template is replaced by a small one, on which no build has to install anything.
static SERVER: Shared<Server> = Shared::new(|| {
    let server = started();
    server.build("agent-base", "from = 'base'\nuser = 'user'\nsudo = true").success();
    server
});

/// Makes a test of each check of `builder.py`.
macro_rules! checks {
    ($($test:ident: $check:literal,)+) => {
        $(#[test]
        fn $test() {
            let server = SERVER.get();
            let script = server.folder($check, &[("builder.py", include_str!("builder.py"))]).join("builder.py");
            let mut python = sdk_command(&server, &format!("{}/bin/python", test_tools()));
            Output::of(python.current_dir(script.parent().unwrap()).arg(script).arg($check)).success();
        })+
    };
}

checks! {
    files_folders_and_patterns_are_copied_with_their_owners_and_modes: "copies",
    a_builds_variables_reach_its_steps_and_its_start_command_alone: "variables",
    a_dockerfile_can_be_the_source: "dockerfile",
    steps_are_cached_until_one_is_forced: "cache",
    a_failure_points_to_the_line_that_made_its_step: "failure",
    tags_and_limits_work: "tags",
    the_id_of_a_recent_or_tagged_build_names_its_release: "build_ids",
    a_build_can_run_in_the_background: "background",
    a_name_that_a_snapshot_and_a_template_share_deletes_neither: "same_names",
    a_sandboxs_log_can_be_read_in_either_order: "log_order",
    metrics_show_what_a_sandbox_uses: "metrics",
}

#[test]
fn the_javascript_sdk_builds_templates() {
    let server = SERVER.get();
    let script = server.folder("node", &[("builder.mjs", include_str!("builder.mjs"))]).join("builder.mjs");
    Output::of(sdk_command(&server, "node").arg(script)).success();
}

/// Runs a build to its end, and returns the reason why it has failed.
pub fn failure_of(server: &Server, key: &str, body: Value) -> String {
    let build = call(server, "POST /v3/templates", key, json!({"name": "tried"})).expect(202).json();
    let path = format!("/templates/tried/builds/{}", build["buildID"].as_str().unwrap());
    call(server, &format!("POST /v2{path}"), key, body).expect(202);
    let status = || call(server, &format!("GET {path}/status"), key, json!({})).json();
    eventually(status, |status| status["status"] != "building")["reason"]["message"].to_string()
}

fn new_org(server: &Server, name: &str) -> String {
    server.cli(&["org", "create", name]).success().trim().into()
}

#[test]
fn another_org_cannot_make_the_server_pull_from_an_address_of_its_choice() {
    let server = SERVER.get();
    let failure = failure_of(&server, &new_org(&server, "puller"), json!({"fromImage": "127.0.0.1:1/app"}));
    assert_contains(&failure, "the server pulls only from docker.io");
}

#[test]
fn an_org_sees_neither_the_uploads_nor_the_builds_of_another() {
    let server = SERVER.get();
    let other_key = new_org(&server, "other");
    let locate = |key: &str| call(&server, "GET /templates/any/files/abc", key, json!({})).expect(201).json();
    let url = locate(&server.key)["url"].as_str().unwrap().to_owned();
    let target = &url[url.find("/templates").unwrap()..];
    server.wire().exchange(&format!("PUT {target}"), &[], b"tar").expect(200);
    server.wire().exchange(&format!("PUT {}", target.replace("org=default", "org=other")), &[], b"tar").expect(401);
    assert_eq!([&locate(&server.key)["present"], &locate(&other_key)["present"]], [true, false]);

    let build = call(&server, "POST /v3/templates", &server.key, json!({"name": "own"})).json();
    let status = format!("GET /templates/own/builds/{}/status", build["buildID"].as_str().unwrap());
    call(&server, &status, &other_key, json!({})).expect(404);
}

#[test]
fn a_sandboxs_log_has_only_its_own_entries() {
    let server = SERVER.get();
    let [own, other] = [E2bSandbox::create(&server), E2bSandbox::create(&server)];
    let read =
        |query: &str| call(&server, &format!("GET /v2/sandboxes/{}/logs?{query}", own.id.0), &server.key, json!({}));
    for query in ["", "direction=backward&search=created"] {
        let entries = read(query).expect(200).json()["logs"].take();
        assert_eq!(json!([entries[0]["message"], entries[1]]), json!(["created from base", null]));
    }
    assert_eq!(read("level=error").json()["logs"], json!([]));
    server.delete(&own.id);
    server.delete(&other.id);
}
