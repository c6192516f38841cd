//! The MCP server, with the official client. The checks themselves are in `mcp_client.py`.

use std::process::Command;

use hearth_harness::Shared;

use super::interpreter_port::with_fake_interpreter;
use crate::*;

const NEW_REVISION: &str = "2026-07-28";

static SERVER: Shared<Server> = Shared::new(|| {
    let server = with_fake_interpreter();
    server.deploy_folder(&server.folder("hello", &[("hearth.toml", "protocol = 'stdio'\ncommand = 'cat'")])).success();
    server
});

/// Runs a check, and returns the revision of the protocol that was spoken.
fn check(server: &Server, key: &str, arguments: [&str; 3]) -> String {
    let mut python = Command::new(format!("{}/bin/python", test_tools()));
    python.env_clear().env("HEARTH", env!("CARGO_BIN_EXE_hearth")).env("HEARTH_API_KEY", key);
    python.env("HEARTH_URL", format!("http://{}", server.address));
    Output::of(python.args(["-c", include_str!("mcp_client.py")]).args(arguments)).success().trim().into()
}

#[test]
fn a_task_runs_over_both_transports_in_the_new_revision() {
    let server = SERVER.get();
    for transport in ["http", "stdio"] {
        assert_eq!(check(&server, &server.key, [transport, "auto", "whole_task"]), NEW_REVISION);
    }
}

#[test]
fn a_task_runs_over_both_transports_after_an_initialize() {
    let server = SERVER.get();
    for transport in ["http", "stdio"] {
        assert_eq!(check(&server, &server.key, [transport, "legacy", "whole_task"]), "2025-11-25");
    }
}

#[test]
fn outputs_are_bounded_and_pictures_are_images() {
    let server = SERVER.get();
    check(&server, &server.key, ["http", "auto", "bounds_and_images"]);
}

#[test]
fn cancelling_a_call_kills_its_command() {
    let server = SERVER.get();
    for transport in ["http", "stdio"] {
        check(&server, &server.key, [transport, "auto", "cancelling"]);
    }
}

#[test]
fn a_limited_key_can_only_call_its_functions() {
    let server = SERVER.get();
    let key = server.cli(&["key", "create", "--name", "limited", "--function", "hello"]).success();
    check(&server, key.trim(), ["http", "auto", "limited_key"]);
}

#[test]
fn a_message_without_a_key_is_refused() {
    SERVER.get().wire().exchange("POST /mcp", &[], b"{}").expect_error(401, "unauthorized", "key");
}

#[test]
fn a_page_of_another_origin_is_refused() {
    SERVER.get().send("POST /mcp", &[("Origin", "https://other.test")], b"{}").expect(403);
}
