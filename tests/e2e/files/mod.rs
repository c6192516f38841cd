//! A sandbox's files and ports, and who may reach them.

mod access;
mod ports;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::forwarding::all_bytes;
use crate::*;

/// A server whose limit on bodies is below the size of the files here, because that limit must not apply to files.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__BODY", "1MiB").start();
    server
});

fn file_url(sandbox: &Sandbox, path: &str) -> String {
    format!("/v1/sandboxes/{}/files/{path}", sandbox.0)
}

fn put(server: &Server, sandbox: &Sandbox, path: &str, content: &[u8]) -> Reply {
    server.send(&format!("PUT {}", file_url(sandbox, path)), &[], content)
}

fn delete(server: &Server, sandbox: &Sandbox, path: &str) -> Reply {
    server.send(&format!("DELETE {}", file_url(sandbox, path)), &[], b"")
}

#[test]
fn a_file_is_stored_exactly_as_it_was_put() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let path = "new/a%20%25%3F%C3%BC/data";
    let content = all_bytes(10 << 20);

    put(&server, &sandbox, &format!("{path}?mode=750"), &content).expect(200);

    let owners_and_modes = server.run(&sandbox, "cd /new; stat -c '%n %U %a' * */data");
    assert_eq!(owners_and_modes, "a %?ü sandbox 755\na %?ü/data sandbox 750\n");
    assert!(server.get(&file_url(&sandbox, path)).expect(200).body == content);
}

#[test]
fn a_failed_write_changes_nothing() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"disk": "16MiB"}));
    let url = file_url(&sandbox, "new/data");
    let content = all_bytes(10 << 20);
    put(&server, &sandbox, "new/data", &content).expect(200);

    put(&server, &sandbox, "new/data", &vec![1; 10 << 20]).expect_error(413, "too_large", "`disk` of 16MiB is full");
    let mut cut_short = server.wire();
    cut_short.send_head(&format!("PUT {url}"), &[("X-API-Key", &server.key), ("Content-Length", "9")]).write(b"half");
    drop(cut_short);

    eventually(|| server.run(&sandbox, "ls -A /new"), |names| names == "data\n");
    assert!(server.get(&url).expect(200).body == content);
}

#[test]
fn a_folder_lists_its_entries_with_their_kinds() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.run(&sandbox, "mkdir -p '/tmp/new/a %?ü'; mkfifo /tmp/new/pipe");

    let entries = server.get(&file_url(&sandbox, "tmp/new")).expect(200).json()["items"].take();
    assert_eq!(entries[0]["name"], "a %?ü");
    assert_eq!(entries[0]["kind"], "folder");
    assert_eq!(entries[1]["kind"], "other");
}

#[test]
fn a_path_of_the_wrong_kind_is_refused() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.run(&sandbox, "mkdir /tmp/folder; mkfifo /tmp/pipe");

    server.get(&file_url(&sandbox, "tmp/pipe")).expect_error(400, "invalid", "not a file or a folder");
    put(&server, &sandbox, "tmp/folder", b"x").expect_error(400, "invalid", "it is a folder");
    delete(&server, &sandbox, "").expect_error(400, "invalid", "give the name");
}

#[test]
fn a_delete_removes_a_whole_folder_but_follows_no_link() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let url = file_url(&sandbox, "new/inner/data");
    put(&server, &sandbox, "new/inner/data", b"x").expect(200);
    server.run(&sandbox, "mkfifo /new/pipe; ln -s /new /tmp/link");

    delete(&server, &sandbox, "tmp/link/").expect(204);
    server.get(&url).expect(200);
    delete(&server, &sandbox, "new").expect(204);
    server.get(&url).expect_error(404, "not_found", "No such file");
}

#[test]
fn a_folder_survives_a_round_trip_through_cp() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let folder = server.folder("tree", &[("a b/run", "one"), (".hidden", "")]);
    fs::set_permissions(folder.join("a b/run"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(folder.join("empty")).unwrap();
    let inside = format!("{}:/tmp/tree", sandbox.0);

    server.cli(&["sandbox", "cp", "functions/tree", &inside]).success();
    server.run(&sandbox, "ln -s /etc/passwd /tmp/tree/link");
    let copied_back = server.cli(&["sandbox", "cp", &inside, "back"]);

    assert_contains(&copied_back.stderr, "not copied, as it is a link");
    let back = server.root.path().join("back");
    Output::of(Command::new("diff").arg("-r").arg(&folder).arg(&back)).success();
    let mode = fs::metadata(back.join("a b/run")).unwrap().permissions().mode();
    assert_ne!(mode & 0o100, 0, "the file is no longer executable");
}

#[test]
fn cp_to_a_dash_prints_the_file() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    put(&server, &sandbox, "tmp/a%20b/run", b"one").expect(200);
    assert_eq!(server.cli(&["sandbox", "cp", &format!("{}:/tmp/a b/run", sandbox.0), "-"]).success(), "one");
}

#[test]
fn a_new_sandbox_comes_from_a_warm_pool() {
    let server = SERVER.get();
    let start_of_a_new_sandbox = || server.show(&server.create_temporary(json!({})))["start"].take();
    eventually(start_of_a_new_sandbox, |start| start == "warm");
}

#[test]
fn cp_reports_an_empty_folder_that_it_cannot_create() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    fs::create_dir(server.root.path().join("nothing")).unwrap();
    let beneath_a_file = format!("{}:/etc/passwd/nothing", sandbox.0);
    server.cli(&["sandbox", "cp", "nothing", &beneath_a_file]).failure(1, "cannot create the folder");
}
