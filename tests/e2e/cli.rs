//! The command line: `new`, `up`, `deploy`, `invoke`, `logs`, `function` and `doctor`.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use hearth_harness::{Shared, eventually};

use crate::*;

/// The user id and group id of `nobody`.
const NOBODY: u32 = 65534;

/// A server with the probe, deployed from a folder that has another name and an ignored file.
static SERVER: Shared<Server> = Shared::new(|| {
    let server = started();
    let files = [
        ("main.py", PROBE),
        (".gitignore", ".env\n"),
        (".env", "secret"),
        ("hearth.toml", "name = 'probe'\nisolation = 'request'"),
    ];
    server.deploy_folder(&server.folder("other-name", &files)).success();
    server
});

/// Runs `hearth` as on another machine, where it has only the server's URL and a key.
fn cli_by_url(server: &Server, key: &str, arguments: &[&str]) -> Output {
    let mut command = server.command(arguments);
    command.env("HEARTH_URL", format!("http://{}/", server.address)).env("HEARTH_API_KEY", key);
    Output::of(command.env("HEARTH_DATA_DIR", "/nonexistent"))
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

#[test]
fn new_never_overwrites_a_project() {
    let server = unstarted();
    server.cli(&["new", "python", "My App"]).success();
    server.cli(&["new", "python", "My App"]).failure(1, "exists, so nothing was written");
}

#[test]
fn up_prints_a_curl_line_that_works() {
    let mut server = unstarted();
    // The curl line names the data dir, so it must quote this.
    server.data.push("it's here");
    server.cli(&["new", "python", "My App"]).success();

    server.start_with(&["up", "My App"]);

    let find_curl_line = || server.log().lines().find(|line| line.starts_with("curl ")).map(String::from);
    let curl_line = eventually(find_curl_line, Option::is_some).unwrap();
    assert!(curl_line.ends_with("/fn/my-app/"), "{curl_line}");
    assert_contains(&server.log(), "answered 200 OK");
    let answer = Output::of(Command::new("sh").args(["-c", &curl_line]).env("no_proxy", "*")).success();
    assert_contains(&answer, "Hello, world!");
}

#[test]
fn up_with_a_broken_function_leaves_no_server_running() {
    let server = unstarted();
    server.installed();
    let folder = server.folder("broken", &[("main.py", "import absent")]);

    server.cli(&["up", folder.to_str().unwrap()]).failure(1, "No module named 'absent'");

    server.cli(&["function", "list"]).failure(1, "start one with `hearth serve`");
}

#[test]
fn up_names_a_folder_that_is_missing() {
    let server = unstarted();
    server.installed();
    server.cli(&["up", "nowhere"]).failure(1, "cannot open nowhere");
}

#[test]
fn deploy_leaves_out_ignored_files() {
    assert_eq!(SERVER.get().shell("ls -A"), ".gitignore\nhearth.toml\nmain.py\n");
}

#[test]
fn invoke_sends_the_request_that_its_flags_describe() {
    let server = SERVER.get();
    let arguments = ["invoke", "probe", "a?b=c", "-X", "put", "-H", "X-One: 1", "-d", "@functions/other-name/.env"];

    let received = parse(&cli_by_url(&server, &server.key, &arguments).success());

    assert_eq!(received["method"], "PUT");
    assert_eq!(received["target"], "/a?b=c");
    assert_eq!(received["headers"]["x-one"][0], "1");
    assert_eq!(received["body"], "secret");
}

#[test]
fn invoke_names_a_function_that_is_missing() {
    SERVER.get().cli(&["invoke", "absent"]).failure(1, "no function \"absent\"");
}

#[test]
fn invoke_fails_when_the_function_answers_with_an_error() {
    SERVER.get().cli(&["invoke", "probe", "-H", "X-Script: self.send_error(418)"]).failure(1, "answered 418");
}

#[test]
fn a_url_without_a_key_names_the_variable_to_set() {
    cli_by_url(&SERVER.get(), "", &["function", "list"]).failure(1, "HEARTH_API_KEY");
}

#[test]
fn logs_follows_a_sandbox_to_its_last_unfinished_line() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "talky", &format!("{UNUSED}pool.warm = 0"));
    let mut follower = server.command(&["logs", "talky", "-f", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut entries = BufReader::new(follower.stdout.take().unwrap()).lines().map(|line| parse(&line.unwrap()));
    assert_eq!(entries.next().unwrap()["text"], "the probe is up\n");

    // This sandbox is destroyed as soon as it has answered.
    let reply = function.try_eval("os.write(1, b'no line end')").expect(200);
    let entry = entries.next().unwrap();
    follower.kill().unwrap();
    follower.wait().unwrap();

    assert_eq!(entry["text"], "no line end");
    assert_eq!(entry["stream"], "stdout");
    assert_eq!(entry["sandbox"], reply.header("hearth-sandbox"));
}

#[test]
fn logs_can_show_one_sandbox_alone() {
    let server = SERVER.get();
    let reply = server.try_eval("print('mine', flush=True)").expect(200);

    let read_log = || server.cli(&["logs", "probe", "--sandbox", reply.header("hearth-sandbox")]).success();
    let log = eventually(read_log, |log| log.contains("mine"));

    // The sandbox that the base snapshot was taken from printed this.
    assert!(!log.contains("is up"), "{log}");
}

#[test]
fn logs_can_leave_out_older_lines() {
    assert_eq!(SERVER.get().cli(&["logs", "probe", "--since", "2999-01-01T00:00:00Z"]).success(), "");
}

#[test]
fn function_list_shows_each_functions_version() {
    let table = SERVER.get().cli(&["function", "list"]).success();
    assert!(table.lines().nth(1).unwrap().starts_with("probe  1"), "{table}");
}

#[test]
fn function_show_prints_the_whole_function_as_json() {
    let shown = parse(&SERVER.get().cli(&["function", "show", "probe", "--json"]).success());

    assert_eq!(shown["settings"]["memory"], "512MiB");
    assert_eq!(shown["versions"][0]["current"], true);
}

#[test]
fn the_control_socket_is_open_only_to_its_owner() {
    let server = SERVER.get();
    assert_eq!(fs::metadata(server.data.join("control.sock")).unwrap().permissions().mode() & 0o077, 0);
    server.cli(&["function", "list"]).success();
}

#[test]
fn the_control_socket_admits_no_other_account_whatever_its_mode() {
    // Only root can act as another account.
    skip_unless_root!();
    let server = started();
    for path in [&server.data, &server.data.join("control.sock")] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }

    let mut stranger = Command::new(server.readable_program());
    stranger.args(["function", "list", "--data-dir"]).arg(&server.data).env_clear().uid(NOBODY).gid(NOBODY);

    Output::of(&mut stranger).failure(1, "the control socket is for root and the server's own account");
}

#[test]
fn doctor_tries_a_sandbox() {
    let server = unstarted();
    server.installed();

    let report = parse(&server.cli(&["doctor", "--json"]).success());

    let items = report["items"].as_array().unwrap();
    assert!(items.iter().any(|item| item["check"] == "sandbox" && item["status"] == "ok"), "{report}");
}

#[test]
fn doctor_says_how_to_replace_an_old_runsc() {
    let server = unstarted();
    let bin = server.folder("bin", &[("runsc", "#!/bin/sh\necho runsc version 0.0~20221219.0\n")]);
    Output::of(Command::new("chmod").arg("+x").arg(bin.join("runsc"))).success();

    let mut doctor = server.command(&["doctor"]);
    let report =
        Output::of(doctor.env_remove("HEARTH_GVISOR__BINARY").env("HEARTH_CACHE_DIR", "empty").env("PATH", bin));

    assert_eq!(report.code, 1, "{report:?}");
    assert_contains(&report.stdout, "older than 2024-07; run `hearth setup`");
}
