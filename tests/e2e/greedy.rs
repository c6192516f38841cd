//! In a kept sandbox, running out of memory kills the greedy process alone.

use hearth_harness::{Shared, at_once};
use serde_json::json;

use crate::*;

static SERVER: Shared<Server> = Shared::new(started);

/// Runs `command` three times in a sandbox of 256 MiB. It must be killed each time, and nothing else.
fn assert_dies_alone(server: &Server, command: &str) {
    let sandbox = server.create_temporary(json!({"memory": "256MiB"}));
    let bystander = server.exec(&sandbox, json!({"command": "sleep 600", "background": true}))["pid"].take();
    server.run(&sandbox, "echo kept > /tmp/file; truncate -s 700M /tmp/large");
    for _ in 0..3 {
        let done = server.exec(&sandbox, json!({"command": command}));
        assert_eq!([&done["exit_code"], &done["out_of_memory"]], [&json!(137), &json!(true)], "{done}");
        assert_eq!(server.run(&sandbox, &format!("kill -0 {bystander} && cat /tmp/file")), "kept\n");
    }
}

#[test]
fn a_process_that_fills_memory_dies_alone() {
    assert_dies_alone(&SERVER.get(), "python3 -c 'held = b\"x\" * (700 << 20)'");
}

#[test]
fn a_process_that_reads_a_large_file_in_one_call_dies_alone() {
    assert_dies_alone(&SERVER.get(), "python3 -c 'open(\"/tmp/large\", \"rb\").read()'");
}

#[test]
fn a_large_read_within_the_limit_returns_the_whole_file() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.run(&sandbox, "seq 3000000 > /tmp/large");
    let summary = server.run(&sandbox, "dd if=/tmp/large of=/tmp/copy bs=64M 2>&1 && cmp /tmp/large /tmp/copy");
    assert_contains(&summary, "0+1 records in");
}

#[test]
fn a_process_that_has_the_kernel_fill_its_memory_and_then_exits_dies_alone() {
    let populate = "import os; from mmap import *; held = mmap(-1, 900 << 20, MAP_PRIVATE | MAP_POPULATE); os._exit(0)";
    assert_dies_alone(&SERVER.get(), &format!("python3 -c '{populate}'"));
}

#[test]
fn a_process_that_has_the_kernel_fill_its_memory_and_then_frees_it_dies_alone() {
    let populate = "from mmap import *; mmap(-1, 900 << 20, MAP_PRIVATE | MAP_POPULATE).close()";
    assert_dies_alone(&SERVER.get(), &format!("python3 -c '{populate}'; exit $?"));
}

#[test]
fn a_process_that_grows_without_end_dies_alone_in_several_sandboxes_at_once() {
    let server = SERVER.get();
    at_once(3, |_| assert_dies_alone(&server, "tail /dev/zero"));
}

#[test]
fn a_process_within_the_limit_is_left_alone() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"memory": "256MiB"}));
    server.run(&sandbox, "python3 -c 'held = b\"x\" * (200 << 20); __import__(\"time\").sleep(1)'");
}

#[test]
fn a_command_whose_sandbox_dies_is_not_told_that_it_will_go_on() {
    let mut server = started();
    let sandbox = server.allow_warnings(kept::RECOVERY_WARNINGS).create(json!({}));
    let mut streamed = stream(&server, &sandbox, json!({"command": "sleep 600"}));
    kept::kill(&server, &sandbox);
    let detail = streamed.line()["error"]["detail"].to_string();
    assert!(detail.contains("was lost") && !detail.contains("suspended"), "{detail}");
}
