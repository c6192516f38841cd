//! A sandbox's files and ports, and who may reach them.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

#[test]
fn files_keep_any_bytes_and_a_failed_write_changes_nothing() {
    let mut server = unstarted();
    let sandbox = server.set_variable("HEARTH_LIMITS__BODY", "1MiB").start().create(json!({"disk": "16MiB"}));
    let at = |path: &str| format!("/v1/sandboxes/{}/files/{path}", sandbox.0);
    let file = at("new/a%20%25%3F%C3%BC/data");
    let content = (0..=255).cycle().take(10 << 20).collect::<Vec<u8>>();
    server.send(&format!("PUT {file}?mode=750"), &[], &content).expect(200);
    assert_eq!(
        server.run(&sandbox, "cd /new; stat -c '%n %U %a' * */data"),
        "a %?ü sandbox 755\na %?ü/data sandbox 750\n"
    );
    server.send(&format!("PUT {file}"), &[], &vec![1; 10 << 20]).expect_error(
        413,
        "too_large",
        "`disk` of 16MiB is full",
    );
    server
        .wire()
        .send_head(&format!("PUT {file}"), &[("X-API-Key", &server.key), ("Content-Length", "9")])
        .write(b"half");
    eventually(|| server.run(&sandbox, "ls -A /new/*"), |names| names == "data\n");
    assert!(server.get(&file).expect(200).body == content);

    server.run(&sandbox, "mkfifo /new/pipe; ln -s /new /tmp/link");
    server.send(&format!("DELETE {}", at("tmp/link/")), &[], b"").expect(204);
    let listed = server.get(&at("new")).expect(200).json();
    assert_eq!(
        [&listed["items"][0]["name"], &listed["items"][0]["kind"], &listed["items"][1]["kind"]],
        ["a %?ü", "folder", "other"]
    );
    server.get(&at("new/pipe")).expect_error(400, "invalid", "not a file or a folder");
    server.send(&format!("PUT {}", at("new")), &[], b"x").expect_error(400, "invalid", "it is a folder");
    server.send(&format!("DELETE {}", at("")), &[], b"").expect_error(400, "invalid", "give the name");
    server.send(&format!("DELETE {}", at("new")), &[], b"").expect(204);
    server.get(&file).expect_error(404, "not_found", "No such file");
}

#[test]
fn cp_takes_a_folder_there_and_back() {
    let server = started();
    let sandbox = server.create(json!({}));
    let folder = server.folder("tree", &[("a b/run", "one"), (".hidden", "")]);
    fs::set_permissions(folder.join("a b/run"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(folder.join("empty")).unwrap();
    let inside = format!("{}:/tmp/tree", sandbox.0);
    server.cli(&["sandbox", "cp", "functions/tree", &inside]).success();
    server.run(&sandbox, "ln -s /etc/passwd /tmp/tree/link");
    assert!(server.cli(&["sandbox", "cp", &inside, "back"]).stderr.contains("not copied, as it is a link"));
    let back = server.root.path().join("back");
    Output::of(std::process::Command::new("diff").arg("-r").arg(&folder).arg(&back)).success();
    assert_ne!(fs::metadata(back.join("a b/run")).unwrap().permissions().mode() & 0o100, 0);
    assert_eq!(server.cli(&["sandbox", "cp", &format!("{inside}/a b/run"), "-"]).success(), "one");
}

#[test]
fn a_port_is_forwarded_and_wakes_the_sandbox_and_the_pool_serves_the_next() {
    let server = started();
    let sandbox = server.create(json!({}));
    let at = |rest: &str| format!("/v1/sandboxes/{}/ports/8123{rest}", sandbox.0);
    server.get(&at("")).expect_error(502, "function_failed", "nothing accepts connections");
    server.exec(&sandbox, json!({"command": ["python3", "-c", PROBE], "env": {"PORT": 8123}, "background": true}));
    eventually(|| server.get(&at("?a")), |reply| reply.status == 200 && reply.json()["target"] == "/?a");
    server.act(&sandbox, "suspend");
    let reply = server.send(&format!("PUT {}", at("/a%2Fb//c?d")), &[], b"body").expect(200);
    assert_eq!(
        (reply.header("hearth-start"), json!([reply.json()["target"], reply.json()["body"]])),
        ("wake", json!(["/a%2Fb//c?d", "body"]))
    );
    assert!(!reply.text().contains(&server.key));

    let mut wire = server.wire();
    let mut echo = [0; 2];
    let script = r"write(b'HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'); write(read(2))";
    wire.send_head(
        &format!("GET {}", at("/")),
        &[("X-API-Key", &server.key), ("Connection", "Upgrade"), ("Upgrade", "websocket"), ("X-Script", script)],
    );
    wire.head().expect(101);
    wire.write(b"hi").0.read_exact(&mut echo).unwrap();
    assert_eq!(&echo, b"hi");
    eventually(|| server.show(&server.create(json!({})))["start"].take(), |start| start == "warm");
}

#[test]
fn another_org_finds_nothing_and_a_revoked_key_stops_at_once() {
    let server = with_probe("");
    let sandbox = server.create(json!({}));
    let snapshot = server.try_act(&sandbox, "snapshots", json!({"name": "mine"})).expect(201).json()["id"].take();
    let key = server.cli(&["org", "create", "other"]).success().trim().to_owned();
    server.cli(&["org", "create", "other"]).failure(1, "that name is taken");
    let call =
        |line: &str, body: Value| server.wire().exchange(line, &[("X-API-Key", &key)], body.to_string().as_bytes());
    let routes = "GET , PATCH , DELETE , POST /pause, POST /resume, POST /suspend, POST /upgrade, POST /fork, POST /snapshots, POST /exec, \
        GET /processes, GET /processes/2, DELETE /processes/2, POST /processes/2/stdin, POST /processes/2/signal, POST /processes/2/resize, \
        GET /files/etc, PUT /files/a, DELETE /files/etc, GET /ports/80/";
    for route in routes.split(", ") {
        call(&route.replacen(' ', &format!(" /v1/sandboxes/{}", sandbox.0), 1), json!({})).expect_error(
            404,
            "not_found",
            "no sandbox",
        );
    }
    for name in ["mine", snapshot.as_str().unwrap()] {
        ["GET", "DELETE"].iter().for_each(|method| {
            call(&format!("{method} /v1/snapshots/{name}"), json!({})).expect_error(404, "not_found", "no snapshot")
        });
        call("POST /v1/sandboxes", json!({"snapshot": name})).expect_error(404, "not_found", "no snapshot");
    }
    for target in ["/fn/probe", "/v1/functions/probe/logs", "/v1/keys?org=default"] {
        call(&format!("GET {target}"), json!({})).expect_error(404, "not_found", "there is no");
    }
    for list in ["sandboxes", "snapshots", "functions"] {
        assert_eq!(call(&format!("GET /v1/{list}"), json!({})).expect(200).json()["items"], json!([]));
    }
    call("POST /v1/orgs", json!({"name": "third"})).expect_error(401, "unauthorized", "operator");

    let as_other = |arguments: &[&str]| Output::of(server.command(arguments).env("HEARTH_API_KEY", &key));
    as_other(&["deploy", "functions/probe"]).success();
    assert_eq!(as_other(&["invoke", "probe", "/eval", "-d", "6 * 7", "--session", "a"]).success(), "42");
    let [own, operators] = [call("GET /v1/keys", json!({})), server.get("/v1/keys")]
        .map(|list| list.json()["items"][0]["id"].as_str().unwrap().to_owned());
    as_other(&["key", "revoke", &operators]).failure(1, "there is no key");
    server.cli(&["key", "revoke", &operators]).failure(1, "delete `api-key`");
    server.cli(&["key", "revoke", &own, "--org", "other"]).success();
    call("GET /v1/keys", json!({})).expect_error(401, "unauthorized", "not valid");
}
