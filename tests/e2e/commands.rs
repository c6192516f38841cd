//! Commands in a sandbox.

use std::io::Write;
use std::process::{Command, Stdio};

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

on_both_stores!(
    outputs_are_apart_and_capped_and_nothing_waits_needlessly,
    a_background_command_is_fed_and_followed_across_a_suspend
);

const RUNNING: &str = r"cat /proc/[0-9]*/cmdline | tr '\0' ' '";

fn outputs_are_apart_and_capped_and_nothing_waits_needlessly(mut server: Server) {
    let sandbox = server.start().create(json!({"env": {"A": "a"}}));
    let exec = |options| {
        let done = server.exec(&sandbox, options);
        json!([done["exit_code"], done["stdout"], done["stderr"], done["timed_out"], done["truncated"]])
    };
    let set = json!({"command": "echo $A $B $PWD $USER; cat >&2; exit 7", "env": {"B": "b"}, "cwd": "/usr", "user": "root", "stdin": "in"});
    assert_eq!(exec(set), json!([7, "a b /usr root\n", "in", false, false]));
    assert_eq!(
        exec(json!({"command": ["cat"], "stdin": "AP8=", "encoding": "base64"})),
        json!([0, "AP8=", "", false, false])
    );
    assert_eq!(exec(json!({"command": "cat"})), json!([0, "", "", false, false]));
    assert_eq!(
        exec(json!({"command": "(sleep 0.5; echo late; touch survived; sleep 600) & echo hi"})),
        json!([0, "hi\n", "", false, false])
    );
    eventually(|| server.run(&sandbox, "ls"), |files| files == "survived\n");
    assert_eq!(
        exec(json!({"command": "echo hi; sleep 3017; echo late", "timeout": "3s"})),
        json!([137, "hi\n", "", true, false])
    );
    eventually(|| server.run(&sandbox, RUNNING), |running| !running.contains("sleep 3017"));

    let ten = |letter: &str| letter.repeat(10 << 20);
    assert!(exec(json!({"command": "cat", "stdin": ten("x")})) == json!([0, ten("x"), "", false, false]));
    let flood = r"head -c 50M /dev/zero | tr '\0'";
    assert!(
        exec(json!({"command": format!("{flood} o; {flood} e >&2; exit 5")}))
            == json!([5, ten("o"), ten("e"), false, true])
    );

    for (options, cause) in [
        (json!({"command": ["absent"]}), "no such program"),
        (json!({"command": "true", "cwd": "/absent"}), "no folder /absent"),
        (json!({"command": "true", "user": "ghost"}), "no user `ghost`"),
        (json!({"command": "true", "timeout": 5}), "timeout: 5 is not a duration"),
        (json!({"cmd": "true"}), "unknown field `cmd`"),
    ] {
        server.try_act(&sandbox, "exec", options).expect_error(400, "invalid", cause);
    }
}

fn a_background_command_is_fed_and_followed_across_a_suspend(mut server: Server) {
    let sandbox = server.start().create(json!({}));
    let line = "head -c 1M /dev/zero; touch ready; read word; echo $word >&2; exec sleep 600";
    let pid = server.exec(&sandbox, json!({"command": line, "background": true, "keep_stdin": true}))["pid"].take();
    eventually(|| server.run(&sandbox, "ls"), |files| files == "ready\n");
    server.act(&sandbox, "suspend");
    let process = format!("/v1/sandboxes/{}/processes/{pid}", sandbox.0);
    server.send(&format!("POST {process}/stdin"), &[], b"woken\n").expect(204);
    eventually(|| server.run(&sandbox, RUNNING), |running| !running.contains("read word"));
    server.send(&format!("POST {process}/signal"), &[], br#"{"signal": "SIGTERM"}"#).expect(204);
    let done = server.get(&process).expect(200).json();
    assert_eq!(json!([done["signal"], done["stderr"], done["truncated"]]), json!([15, "woken\n", true]));
    assert!((100_000..400_000).contains(&done["stdout"].as_str().unwrap().len()));
    server.get(&format!("{process}0")).expect_error(404, "not_found", "no command");
}

#[test]
fn a_stream_keeps_characters_whole_and_a_caller_that_leaves_ends_its_command() {
    let server = started();
    let sandbox = server.create(json!({}));
    let split = r"printf '\342\202'; sleep 0.3; printf '\254\377'; seq 300000";
    let (stdout, _, last) = stream(&server, &sandbox, json!({"command": split})).rest();
    assert!(
        stdout == format!("€\u{fffd}{}", (1..=300_000).map(|number| format!("{number}\n")).collect::<String>())
            && last["exit_code"] == 0
    );
    drop(stream(&server, &sandbox, json!({"command": "sleep 3018; true"})));
    eventually(|| server.run(&sandbox, RUNNING), |running| !running.contains("sleep 3018"));

    let mut cut = stream(&server, &sandbox, json!({"command": "sleep 600"}));
    server.delete(&sandbox);
    assert!(cut.rest().2["error"]["detail"].as_str().unwrap().contains("deleted"));
}

#[test]
fn a_command_that_eats_all_memory_leaves_the_sandbox_or_says_that_it_did_not() {
    let mut server = started();
    let sandbox = server.allow_warning("out of memory").create(json!({"memory": "128MiB"}));
    server.run(&sandbox, "touch kept");
    let eaten = server.try_act(
        &sandbox,
        "exec",
        json!({"command": ["python3", "-c", "import time; b = b'x' * (400 << 20); time.sleep(600)"]}),
    );
    assert!(eaten.json()["out_of_memory"] == true || eaten.text().contains("out of memory at 128MiB"), "{eaten:?}");
    let after = server.try_act(&sandbox, "exec", json!({"command": "ls"})).expect(200);
    assert!(after.json()["stdout"] == "kept\n" || after.header("hearth-recovered") == "none", "{after:?}");
}

#[test]
fn the_command_line_passes_stdin_and_exit_codes_and_drives_a_terminal() {
    let server = started();
    let id = server.cli(&["sandbox", "create", "-e", "A=a", "-l", "team=x"]).success().trim().to_owned();
    assert!(server.cli(&["sandbox", "list", "-l", "team=x"]).success().contains(&id));
    assert!(!server.cli(&["sandbox", "list", "-l", "team=y"]).success().contains(&id));
    server.cli(&["sandbox", "exec", &id, "sh", "-c", "echo $A >&2; exit 9"]).failure(9, "a\n");
    let mut counter = server
        .command(&["sandbox", "exec", "-i", &id, "wc", "-c"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    counter.stdin.take().unwrap().write_all(&vec![0; 3 << 20]).unwrap();
    assert_eq!(counter.wait_with_output().unwrap().stdout, b"3145728\n");

    let waiter = "trap 'echo told; exit 4' USR1; echo begun; touch ready; while :; do sleep 0.1; done";
    let pid = server.cli(&["sandbox", "exec", "-d", &id, waiter]).success().trim().to_owned();
    assert!(
        server
            .cli(&["sandbox", "ps", &id])
            .success()
            .lines()
            .any(|line| line.starts_with(&pid) && line.contains("trap"))
    );
    server.run(&Sandbox(id.clone()), "until [ -e ready ]; do sleep 0.1; done");
    server.cli(&["sandbox", "kill", &id, &pid, "--signal", "USR1"]).success();
    let followed = server.cli(&["sandbox", "attach", &id, &pid]);
    assert_eq!((followed.code, &*followed.stdout), (4, "begun\ntold\n"));

    let mut typist = Command::new("python3");
    typist
        .args(["-c", include_str!("terminal.py"), env!("CARGO_BIN_EXE_hearth"), &id])
        .env("HEARTH_DATA_DIR", &server.data);
    assert_eq!(Output::of(typist.env_remove("HEARTH_URL")).success(), "5\n");
}
