//! Commands in a sandbox, through the API and through `hearth sandbox`.

use std::io::Write;
use std::process::{Command, Stdio};

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

/// The most that the API returns of a command's stdout, and of its stderr.
const MAX_OUTPUT: usize = 10 << 20;

/// A server, and a sandbox with the variable `A=a` for tests that leave nothing in it that others could notice.
static SERVER: Shared<(Server, Sandbox)> = Shared::new(|| {
    let mut server = started();
    let sandbox = server.allow_warning("out of memory").create(json!({"env": {"A": "a"}}));
    (server, sandbox)
});

/// How a command ended. The default is a silent success.
#[derive(Debug, Default, PartialEq, serde::Deserialize)]
struct Outcome {
    exit_code: i32,
    stdout: String,
    stderr: String,
    timed_out: bool,
    truncated: bool,
}

/// Runs a command in the shared sandbox.
fn exec(options: Value) -> Outcome {
    let (server, sandbox) = &*SERVER.get();
    serde_json::from_value(server.exec(sandbox, options)).unwrap()
}

/// Returns the outcome of a command that succeeded and printed only `stdout`.
fn printed(stdout: &str) -> Outcome {
    Outcome { stdout: stdout.into(), ..Outcome::default() }
}

#[track_caller]
fn assert_refused(options: Value, cause: &str) {
    let (server, sandbox) = &*SERVER.get();
    server.try_act(sandbox, "exec", options).expect_error(400, "invalid", cause);
}

/// Waits until no process in the sandbox has `words` in its command line.
fn await_no_process(server: &Server, sandbox: &Sandbox, words: &str) {
    eventually(|| server.run(sandbox, r"cat /proc/[0-9]*/cmdline | tr '\0' ' '"), |running| !running.contains(words));
}

#[test]
fn a_command_runs_as_its_options_say() {
    let options = json!({"command": "echo $A $B $PWD $USER", "env": {"B": "b"}, "cwd": "/usr", "user": "root"});
    assert_eq!(exec(options), printed("a b /usr root\n"));
}

#[test]
fn a_failed_command_returns_each_output_apart() {
    let outcome = exec(json!({"command": "echo out; cat >&2; exit 7", "stdin": "in"}));
    assert_eq!(outcome, Outcome { exit_code: 7, stderr: "in".into(), ..printed("out\n") });
}

#[test]
fn base64_carries_bytes_that_are_no_text() {
    assert_eq!(exec(json!({"command": ["cat"], "stdin": "AP8=", "encoding": "base64"})), printed("AP8="));
}

#[test]
fn stdin_is_closed_if_none_is_given() {
    assert_eq!(exec(json!({"command": "cat"})), printed(""));
}

#[test]
fn a_child_process_outlives_its_command_without_delaying_it() {
    let (server, sandbox) = &*SERVER.get();

    let outcome = exec(json!({"command": "(sleep 0.5; echo late; touch survived; sleep 600) & echo hi"}));

    assert_eq!(outcome, printed("hi\n"));
    eventually(|| server.run(sandbox, "ls"), |files| files.contains("survived"));
}

#[test]
fn a_timeout_kills_the_whole_command() {
    let (server, sandbox) = &*SERVER.get();

    let outcome = exec(json!({"command": "echo hi; sleep 3017; echo late", "timeout": "3s"}));

    assert_eq!(outcome, Outcome { exit_code: 137, timed_out: true, ..printed("hi\n") });
    await_no_process(server, sandbox, "sleep 3017");
}

#[test]
fn output_at_the_limit_comes_back_whole() {
    let input = "x".repeat(MAX_OUTPUT);
    // `assert_eq!` would print megabytes.
    assert!(exec(json!({"command": "cat", "stdin": input})) == printed(&input));
}

#[test]
fn output_beyond_the_limit_is_cut_while_the_command_goes_on() {
    let flood = r"head -c 50M /dev/zero | tr '\0'";

    let outcome = exec(json!({"command": format!("{flood} o; {flood} e >&2; exit 5")}));

    let stderr = "e".repeat(MAX_OUTPUT);
    assert!(outcome == Outcome { exit_code: 5, stderr, truncated: true, ..printed(&"o".repeat(MAX_OUTPUT)) });
}

#[test]
fn a_missing_program_is_refused() {
    assert_refused(json!({"command": ["absent"]}), "no such program");
}

#[test]
fn a_missing_working_directory_is_refused() {
    assert_refused(json!({"command": "true", "cwd": "/absent"}), "no folder /absent");
}

#[test]
fn a_missing_user_is_refused() {
    assert_refused(json!({"command": "true", "user": "ghost"}), "no user `ghost`");
}

#[test]
fn a_timeout_without_a_unit_is_refused() {
    assert_refused(json!({"command": "true", "timeout": 5}), "timeout: 5 is not a duration");
}

#[test]
fn an_unknown_option_is_refused() {
    assert_refused(json!({"cmd": "true"}), "unknown field `cmd`");
}

#[test]
fn an_unknown_process_is_not_found() {
    let (server, sandbox) = &*SERVER.get();
    server.get(&format!("/v1/sandboxes/{}/processes/999999", sandbox.0)).expect_error(404, "not_found", "no command");
}

on_both_stores!(a_background_command_carries_on_across_a_suspend);

fn a_background_command_carries_on_across_a_suspend(mut server: Server) {
    server.start();
    let sandbox = server.create_temporary(json!({}));
    let line = "head -c 1M /dev/zero; touch ready; read word; echo $word >&2; exec sleep 600";
    let pid = server.exec(&sandbox, json!({"command": line, "background": true, "keep_stdin": true}))["pid"].take();
    eventually(|| server.run(&sandbox, "ls"), |files| files == "ready\n");

    server.act(&sandbox, "suspend");

    let process = format!("/v1/sandboxes/{}/processes/{pid}", sandbox.0);
    server.send(&format!("POST {process}/stdin"), &[], b"woken\n").expect(204);
    await_no_process(&server, &sandbox, "read word");
    server.send(&format!("POST {process}/signal"), &[], br#"{"signal": "SIGTERM"}"#).expect(204);
    let ended = server.get(&process).expect(200).json();
    assert_eq!(ended["signal"], libc::SIGTERM);
    assert_eq!(ended["stderr"], "woken\n");
    // The guest has kept a part of the mebibyte that nobody read before the suspend.
    assert_eq!(ended["truncated"], true);
    assert!((100_000..400_000).contains(&ended["stdout"].as_str().unwrap().len()));
}

#[test]
fn a_stream_keeps_a_character_whole_that_was_written_in_two_parts() {
    let (server, sandbox) = &*SERVER.get();
    // The first three bytes are the euro sign, and the fourth is not UTF-8.
    let line = r"printf '\342\202'; sleep 0.3; printf '\254\377'";

    let (stdout, _, _) = stream(server, sandbox, json!({"command": line})).rest();

    assert_eq!(stdout, "€\u{fffd}");
}

#[test]
fn a_stream_loses_nothing_of_a_long_output() {
    let (server, sandbox) = &*SERVER.get();

    let (stdout, _, ending) = stream(server, sandbox, json!({"command": "seq 300000"})).rest();

    assert!(stdout == (1..=300_000).map(|number| format!("{number}\n")).collect::<String>());
    assert_eq!(ending["exit_code"], 0);
}

#[test]
fn a_caller_that_leaves_a_stream_ends_its_command() {
    let (server, sandbox) = &*SERVER.get();

    drop(stream(server, sandbox, json!({"command": "sleep 3018; true"})));

    await_no_process(server, sandbox, "sleep 3018");
}

#[test]
fn a_stream_says_that_its_sandbox_was_deleted() {
    let (server, _) = &*SERVER.get();
    let sandbox = server.create(json!({}));
    let mut sleeper = stream(server, &sandbox, json!({"command": "sleep 600"}));

    server.delete(&sandbox);

    let (_, _, ending) = sleeper.rest();
    assert_contains(ending["error"]["detail"].as_str().unwrap(), "deleted");
}

/// Runs `hearth sandbox create` with these flags.
fn create_by_cli(server: &Server, flags: &[&str]) -> Sandbox {
    Sandbox(server.cli(&[&["sandbox", "create"], flags].concat()).success().trim().into())
}

/// Runs `hearth sandbox exec -d`, and returns the command's pid.
fn start_by_cli(server: &Server, sandbox: &Sandbox, line: &str) -> String {
    server.cli(&["sandbox", "exec", "-d", &sandbox.0, line]).success().trim().into()
}

#[test]
fn sandbox_list_filters_by_label() {
    let (server, _) = &*SERVER.get();
    let sandbox = create_by_cli(server, &["-l", "team=x"]);

    assert_contains(&server.cli(&["sandbox", "list", "-l", "team=x"]).success(), &sandbox.0);
    assert!(!server.cli(&["sandbox", "list", "-l", "team=y"]).success().contains(&sandbox.0));
    server.delete(&sandbox);
}

#[test]
fn sandbox_exec_ends_as_its_command_does() {
    let (server, _) = &*SERVER.get();
    let sandbox = create_by_cli(server, &["-e", "A=a"]);

    server.cli(&["sandbox", "exec", &sandbox.0, "sh", "-c", "echo $A >&2; exit 9"]).failure(9, "a\n");
    server.delete(&sandbox);
}

#[test]
fn sandbox_exec_passes_on_its_stdin() {
    let (server, sandbox) = &*SERVER.get();
    let mut command = server.command(&["sandbox", "exec", "-i", &sandbox.0, "wc", "-c"]);
    let mut counter = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();

    counter.stdin.take().unwrap().write_all(&vec![0; 3 << 20]).unwrap();

    assert_eq!(counter.wait_with_output().unwrap().stdout, b"3145728\n");
}

#[test]
fn sandbox_ps_lists_a_detached_command() {
    let (server, sandbox) = &*SERVER.get();
    let pid = start_by_cli(server, sandbox, "sleep 3019; true");

    let table = server.cli(&["sandbox", "ps", &sandbox.0]).success();

    assert!(table.lines().any(|line| line.starts_with(&pid) && line.contains("sleep 3019")), "{table}");
}

#[test]
fn sandbox_attach_shows_how_a_signalled_command_ended() {
    let (server, sandbox) = &*SERVER.get();
    let line = "trap 'echo signalled; exit 4' USR1; echo begun; touch trapped; while :; do sleep 0.1; done";
    let pid = start_by_cli(server, sandbox, line);
    server.run(sandbox, "until [ -e trapped ]; do sleep 0.1; done");

    server.cli(&["sandbox", "kill", &sandbox.0, &pid, "--signal", "USR1"]).success();

    let attached = server.cli(&["sandbox", "attach", &sandbox.0, &pid]);
    assert_eq!(attached.code, 4);
    assert_eq!(attached.stdout, "begun\nsignalled\n");
}

#[test]
fn sandbox_exec_drives_a_terminal() {
    let (server, _) = &*SERVER.get();
    let sandbox = server.create_temporary(json!({}));

    let mut typist = Command::new("python3");
    typist.args(["-c", include_str!("terminal.py"), env!("CARGO_BIN_EXE_hearth"), &sandbox.0]);
    typist.env("HEARTH_DATA_DIR", &server.data).env_remove("HEARTH_URL");

    // The script ends by typing `exit 5`, and prints the exit code of `hearth`.
    assert_eq!(Output::of(&mut typist).success(), "5\n");
}
