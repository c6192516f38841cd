//! The command line.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use hearth_harness::eventually;
use serde_json::Value;

use crate::*;

#[test]
fn new_then_up_prints_a_curl_line_that_works() {
    let mut server = unstarted();
    server.data.push("it's here");
    server.cli(&["new", "python", "My App"]).success();
    server.cli(&["new", "python", "My App"]).failure(1, "exists, so nothing was written");
    server.start_with(&["up", "My App"]);
    let line =
        eventually(|| server.log().lines().find(|line| line.starts_with("curl ")).map(String::from), Option::is_some)
            .unwrap();
    assert!(line.ends_with("/fn/my-app/") && server.log().contains("answered 200 OK"), "{line}");
    assert!(
        Output::of(Command::new("sh").args(["-c", &line]).env("no_proxy", "*")).success().contains("Hello, world!")
    );
}

#[test]
fn up_with_a_broken_function_fails_and_leaves_nothing() {
    let server = unstarted();
    server.installed();
    let folder = server.folder("broken", &[("main.py", "import absent")]);
    server.cli(&["up", folder.to_str().unwrap()]).failure(1, "No module named 'absent'");
    server.cli(&["up", "nowhere"]).failure(1, "cannot open nowhere");
    server.cli(&["function", "list"]).failure(1, "start one with `hearth serve`");
}

#[test]
fn invoke_logs_and_function_work_by_socket_and_by_url() {
    let server = started();
    let files = [
        ("main.py", PROBE),
        (".gitignore", ".env\n"),
        (".env", "secret"),
        ("hearth.toml", "name = 'probe'\nisolation = 'request'"),
    ];
    server.deploy_folder(&server.folder("other-name", &files)).success();
    assert_eq!(server.shell("ls -A"), ".gitignore\nhearth.toml\nmain.py\n");

    let by_url = |key: &str, arguments: &[&str]| {
        let url = format!("http://{}/", server.address);
        Output::of(
            server
                .command(arguments)
                .env("HEARTH_URL", url)
                .env("HEARTH_API_KEY", key)
                .env("HEARTH_DATA_DIR", "/nonexistent"),
        )
    };
    let seen = by_url(
        &server.key,
        &["invoke", "probe", "a?b=c", "-X", "put", "-H", "X-One: 1", "-d", "@functions/other-name/.env"],
    )
    .success();
    let seen: Value = serde_json::from_str(&seen).unwrap();
    assert_eq!(
        [&seen["method"], &seen["target"], &seen["body"], &seen["headers"]["x-one"][0]],
        ["PUT", "/a?b=c", "secret", "1"]
    );
    by_url("", &["function", "list"]).failure(1, "HEARTH_API_KEY");
    server.cli(&["invoke", "absent"]).failure(1, "no function \"absent\"");
    server.cli(&["invoke", "probe", "-H", "X-Script: self.send_error(418)"]).failure(1, "answered 418");

    let mut follower = server.command(&["logs", "probe", "-f", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap())
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(lines.next().unwrap()["text"], "the probe is up\n");
    // This sandbox is destroyed as soon as it has answered.
    let sandbox = server.try_eval("os.write(1, b'no line end')").expect(200).header("hearth-sandbox").to_owned();
    let entry = lines.next().unwrap();
    assert_eq!([&entry["text"], &entry["stream"], &entry["sandbox"]], ["no line end", "stdout", &sandbox]);
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert!(!server.cli(&["logs", "probe", "--sandbox", &sandbox]).success().contains("is up"));
    assert_eq!(server.cli(&["logs", "probe", "--since", "2999-01-01T00:00:00Z"]).success(), "");

    assert!(server.cli(&["function", "list"]).success().lines().nth(1).unwrap().starts_with("probe  1"));
    let shown: Value = serde_json::from_str(&server.cli(&["function", "show", "probe", "--json"]).success()).unwrap();
    assert_eq!((&shown["settings"]["memory"], &shown["versions"][0]["current"]), (&"512MiB".into(), &true.into()));
}

#[test]
fn the_control_socket_admits_no_other_account_whatever_its_mode() {
    let server = started();
    let socket = server.data.join("control.sock");
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o077, 0);
    server.cli(&["function", "list"]).success();
    // Only root can act as another account.
    if rustix::process::geteuid().is_root() {
        [&server.data, &socket]
            .iter()
            .for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap());
        let mut stranger = Command::new(server.readable_program());
        stranger.args(["function", "list", "--data-dir"]).arg(&server.data).env_clear().uid(65534).gid(65534);
        Output::of(&mut stranger).failure(1, "the control socket is for root and the server's own account");
    }
}

#[test]
fn doctor_tries_a_sandbox_and_says_what_is_missing() {
    let server = unstarted();
    server.installed();
    let report: Value = serde_json::from_str(&server.cli(&["doctor", "--json"]).success()).unwrap();
    assert!(
        report["items"].as_array().unwrap().iter().any(|item| item["check"] == "sandbox" && item["status"] == "ok"),
        "{report}"
    );

    let old = server.folder("bin", &[("runsc", "#!/bin/sh\necho runsc version 0.0~20221219.0\n")]);
    Output::of(Command::new("chmod").arg("+x").arg(old.join("runsc"))).success();
    let mut doctor = server.command(&["doctor"]);
    let lacking =
        Output::of(doctor.env_remove("HEARTH_GVISOR__BINARY").env("HEARTH_CACHE_DIR", "empty").env("PATH", old));
    assert!(lacking.code == 1 && lacking.stdout.contains("older than 2024-07; run `hearth setup`"), "{lacking:?}");
}
