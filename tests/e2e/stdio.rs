//! `protocol = "stdio"`.

use crate::*;

/// Its script runs the header `X-Script`.
fn with_shell(settings: &str) -> Server {
    let server = started();
    let settings = format!("protocol = 'stdio'\ncommand = 'eval \"$HTTP_X_SCRIPT\"'\n{settings}");
    server.deploy_folder(&server.folder("probe", &[("hearth.toml", &settings)])).success();
    server
}

fn run(server: &Server, script: &str, body: &[u8]) -> Reply {
    server.send("POST /fn/probe", &[("X-Script", script)], body)
}

#[test]
fn the_request_is_in_variables_and_stdin_and_the_response_is_stdout() {
    let server = with_shell("env.HTTP_OWN = 'mine'");
    let headers = [
        ("X-Script", "env"),
        ("X-A", "$(id) 'q'"),
        ("X_A", "forged"),
        ("Own", "forged"),
        ("Proxy", "forged"),
        ("Content-Type", "a/b"),
    ];
    let reply = server.send("PUT /fn/probe/a%20b/c?x=%26", &headers, b"unread").expect(200);
    let told = reply.text();
    for line in [
        "REQUEST_METHOD=PUT",
        "PATH_INFO=/a b/c",
        "QUERY_STRING=x=%26",
        "SCRIPT_NAME=/fn/probe",
        "CONTENT_LENGTH=6",
        "CONTENT_TYPE=a/b",
        "HTTP_X_A=$(id) 'q'",
        "HTTP_OWN=mine",
        "REMOTE_ADDR=127.0.0.1",
    ] {
        assert!(told.lines().any(|found| found == line), "no {line} in {told}");
    }
    assert!(!told.contains("forged") && !told.contains(&server.key), "{told}");
    assert_eq!(reply.header("content-type"), "text/plain; charset=utf-8");

    for size in [0, 1 << 20, 10 << 20] {
        let body: Vec<u8> = (0..=255).cycle().take(size).collect();
        assert!(run(&server, "cat /dev/stdin", &body).expect(200).body == body, "{size} bytes were changed");
    }
    assert_eq!(run(&server, "echo unread", &vec![0; 300 << 10]).expect(200).text(), "unread\n");
    assert_eq!(run(&server, "sleep 600 & echo soon", b"").expect(200).text(), "soon\n");
    let mut wire = server.wire();
    let head =
        wire.exchange("HEAD /fn/probe", &[("X-API-Key", &server.key), ("X-Script", "echo four")], b"").expect(200);
    assert_eq!(head.header("content-length"), "5");
    wire.exchange("GET /healthz", &[], b"").expect(200);
}

#[test]
fn a_run_that_fails_is_an_error_and_one_that_hangs_ends_its_sandbox() {
    let mut server = with_shell("timeout = '3s'\npool.max = 1");
    server.allow_warning("exited with code").allow_warning("did not answer");
    let failed = run(&server, "echo half; echo why >&2; exit 3", b"");
    failed.expect_error(502, "function_failed", "exited with code 3");
    let hung = run(&server, "sleep 600", b"");
    hung.expect_error(504, "timeout", "within 3s");
    assert_eq!(failed.header("hearth-sandbox"), hung.header("hearth-sandbox"));
    assert_ne!(run(&server, "true", b"").expect(200).header("hearth-sandbox"), hung.header("hearth-sandbox"));
    let log = server.cli(&["logs", "probe"]).success();
    assert!(log.contains("stderr why") && log.contains("failed: the function did not answer"), "{log}");

    let mut late = server.script("GET", &[], "head -c 5000000 /dev/zero; exit 4");
    late.head().expect(200);
    assert!(
        std::iter::repeat_with(|| late.chunk())
            .find(|chunk| !chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty()))
            .unwrap()
            .is_err()
    );
}

#[test]
fn the_shell_starter_works_as_written_and_as_windows_saves_it() {
    let server = started();
    server.cli(&["new", "shell", "hello"]).success();
    let read = |name: &str| std::fs::read_to_string(server.root.path().join("hello").join(name)).unwrap();
    let saved = format!("\u{feff}{}", read("run.sh").replace('\n', "\r\n"));
    let copy = server.folder("hello", &[("run.sh", &saved), ("hearth.toml", &read("hearth.toml"))]);
    for folder in [server.root.path().join("hello"), copy] {
        server.deploy_folder(&folder).success();
        assert_eq!(
            server.cli(&["invoke", "hello", "/a", "-d", "abc"]).success(),
            "Hello from a shell! You sent POST /a, with 3 bytes.\n"
        );
    }
    let missing = server.folder("hello", &[("hearth.toml", "protocol = 'stdio'\ncommand = ['./absent']")]);
    server.deploy_folder(&missing).failure(1, "there is no such program");
}
