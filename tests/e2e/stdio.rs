//! `protocol = "stdio"`, which runs a command for each request, as CGI does.

use hearth_harness::Shared;

use crate::forwarding::all_bytes;
use crate::observability::await_log;
use crate::*;

/// A server whose function `probe` is a shell.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = started();
    server.allow_warning("exited with code").allow_warning("did not answer");
    deploy_shell(&server, "probe", "env.HTTP_OWN = 'mine'");
    server
});

/// Deploys a function that runs the header `X-Script` in a shell.
fn deploy_shell(server: &Server, name: &str, settings: &str) {
    let settings = format!("protocol = 'stdio'\ncommand = 'eval \"$HTTP_X_SCRIPT\"'\n{settings}");
    server.deploy_folder(&server.folder(name, &[("hearth.toml", &settings)])).success();
}

fn run(script: &str, body: &[u8]) -> Reply {
    SERVER.get().send("POST /fn/probe", &[("X-Script", script)], body)
}

#[track_caller]
fn assert_has_line(text: &str, line: &str) {
    assert!(text.lines().any(|found| found == line), "no {line} in {text}");
}

#[test]
fn the_requests_head_is_in_variables() {
    let headers = [("X-Script", "env"), ("X-A", "$(id) 'q'"), ("Content-Type", "a/b")];
    let variables = SERVER.get().send("PUT /fn/probe/a%20b/c?x=%26", &headers, b"unread").expect(200).text();
    for line in [
        "REQUEST_METHOD=PUT",
        "PATH_INFO=/a b/c",
        "QUERY_STRING=x=%26",
        "SCRIPT_NAME=/fn/probe",
        "CONTENT_LENGTH=6",
        "CONTENT_TYPE=a/b",
        "HTTP_X_A=$(id) 'q'",
        "REMOTE_ADDR=127.0.0.1",
    ] {
        assert_has_line(&variables, line);
    }
}

#[test]
fn behind_a_trusted_proxy_the_remote_address_is_the_callers() {
    let mut server = unstarted();
    deploy_shell(server.set_variable("HEARTH_TRUSTED_PROXIES", "127.0.0.1").start(), "probe", "pool.warm = 0");
    let headers = [("X-Script", "echo $REMOTE_ADDR"), ("X-Forwarded-For", "192.0.2.1, 192.0.2.2")];
    assert_eq!(server.send("GET /fn/probe", &headers, b"").expect(200).text(), "192.0.2.2\n");
}

#[test]
fn a_header_cannot_replace_another_variable() {
    let headers = [("X-Script", "env"), ("X-A", "real"), ("X_A", "forged"), ("Own", "forged"), ("Proxy", "forged")];
    let variables = SERVER.get().send("GET /fn/probe", &headers, b"").expect(200).text();
    assert_has_line(&variables, "HTTP_X_A=real");
    assert_has_line(&variables, "HTTP_OWN=mine");
    assert!(!variables.contains("forged"), "{variables}");
}

#[test]
fn the_callers_key_is_in_no_variable() {
    let server = SERVER.get();
    assert!(!run("env", b"").expect(200).text().contains(&server.key));
}

#[test]
fn the_response_is_plain_text_by_default() {
    assert_eq!(run("echo text", b"").expect(200).header("content-type"), "text/plain; charset=utf-8");
}

#[test]
fn any_bytes_pass_from_stdin_to_stdout() {
    for size in [0, 1 << 20, 10 << 20] {
        let body = all_bytes(size);
        assert!(run("cat /dev/stdin", &body).expect(200).body == body, "{size} bytes were changed");
    }
}

#[test]
fn a_command_need_not_read_the_body() {
    assert_eq!(run("echo unread", &vec![0; 300 << 10]).expect(200).text(), "unread\n");
}

#[test]
fn the_response_does_not_wait_for_a_background_process() {
    assert_eq!(run("sleep 600 & echo soon", b"").expect(200).text(), "soon\n");
}

#[test]
fn a_head_request_gets_the_length_without_the_body() {
    let server = SERVER.get();
    let mut wire = server.wire();
    let head = wire.exchange("HEAD /fn/probe", &[("X-API-Key", &server.key), ("X-Script", "echo four")], b"");
    assert_eq!(head.expect(200).header("content-length"), "5");
    // A body would be taken for the start of this response.
    wire.exchange("GET /healthz", &[], b"").expect(200);
}

#[test]
fn a_command_that_fails_gives_a_502_with_its_stderr_in_the_log() {
    run("echo half; echo why >&2; exit 3", b"").expect_error(502, "function_failed", "exited with code 3");
    await_log(&SERVER.get(), "probe", "stderr why");
}

#[test]
fn a_command_that_fails_after_much_output_breaks_the_response_off() {
    let server = SERVER.get();
    let mut wire = server.script("GET", &[], "head -c 5000000 /dev/zero; exit 4");
    wire.head().expect(200);
    while let Ok(chunk) = wire.chunk() {
        assert!(!chunk.is_empty(), "the response ended as if it were whole");
    }
}

#[test]
fn only_a_command_that_hangs_ends_its_sandbox() {
    let server = SERVER.get();
    deploy_shell(&server, "single", "timeout = '3s'\npool.max = 1");
    let run = |script| server.send("POST /fn/single", &[("X-Script", script)], b"");

    let failed = run("exit 3");
    let hung = run("sleep 600");
    let next = run("true").expect(200);

    hung.expect_error(504, "timeout", "within 3s");
    assert_eq!(hung.header("hearth-sandbox"), failed.header("hearth-sandbox"));
    assert_ne!(next.header("hearth-sandbox"), hung.header("hearth-sandbox"));
    await_log(&server, "single", "failed: the function did not answer");
}

#[track_caller]
fn assert_greets(server: &Server, function: &str) {
    let answer = server.cli(&["invoke", function, "/a", "-d", "abc"]).success();
    assert_eq!(answer, "Hello from a shell! You sent POST /a, with 3 bytes.\n");
}

#[test]
fn the_shell_starter_works_as_written() {
    let server = SERVER.get();
    server.cli(&["new", "shell", "hello"]).success();
    server.cli(&["deploy", "hello"]).success();
    assert_greets(&server, "hello");
}

#[test]
fn the_shell_starter_works_as_windows_saves_it() {
    let server = SERVER.get();
    server.cli(&["new", "shell", "windows"]).success();
    let read = |name: &str| std::fs::read_to_string(server.root.path().join("windows").join(name)).unwrap();
    let script = format!("\u{feff}{}", read("run.sh").replace('\n', "\r\n"));
    let folder = server.folder("windows", &[("run.sh", &script), ("hearth.toml", &read("hearth.toml"))]);
    server.deploy_folder(&folder).success();
    assert_greets(&server, "windows");
}

#[test]
fn a_command_that_does_not_exist_fails_the_deploy() {
    let server = SERVER.get();
    let folder = server.folder("absent", &[("hearth.toml", "protocol = 'stdio'\ncommand = ['./absent']")]);
    server.deploy_folder(&folder).failure(1, "there is no such program");
}
