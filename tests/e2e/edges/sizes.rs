//! The limits on bodies, on a sandbox's files and on a template's sources.

use hearth_harness::Shared;
use serde_json::json;

use crate::e2b::E2bSandbox;
use crate::queue::ASYNC;
use crate::*;

const MIB: usize = 1 << 20;
const GIB: u64 = 1 << 30;

static SERVER: Shared<Server> = Shared::new(|| {
    let server = started();
    // The server takes this for its free disk space. With less, the org's share of it would be the lower limit.
    std::fs::write(server.root.path().join("free-disk"), (1024 * GIB).to_string()).unwrap();
    server
});

#[test]
fn a_body_may_be_as_large_as_the_servers_setting_however_it_comes() {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__BODY", "1MiB").start().deploy("pool.warm = 0").success();
    let send_chunked = |size: usize| {
        let script = r"read(1 << 20); self.rfile.readline(); read(1); self.answer(1)";
        let mut wire = server.script("POST", &[("Transfer-Encoding", "chunked")], script);
        wire.write(format!("{size:x}\r\n").as_bytes()).write(&vec![0; size]).write(b"\r\n0\r\n\r\n").reply()
    };
    let send_with_length = |size: usize| server.send("POST /fn/probe/mirror", &[], &vec![0; size]);
    let enqueue = |size: usize| server.send("POST /fn/probe/mirror", &[ASYNC], &vec![0; size]);

    send_chunked(MIB).expect(200);
    send_with_length(MIB).expect(200);
    enqueue(MIB).expect(202);

    send_chunked(MIB + 1).expect_error(413, "too_large", "1MiB");
    send_with_length(MIB + 1).expect_error(413, "too_large", "1MiB");
    enqueue(MIB + 1).expect_error(413, "too_large", "1MiB");
}

#[track_caller]
fn assert_refused(reply: &Reply, words: &str) {
    assert!(reply.status >= 400 && reply.text().contains(words), "{reply:?}");
}

/// Starts watching a folder and all that is in it, through E2B's API.
fn watch(server: &Server, sandbox: &E2bSandbox, path: &str) -> Reply {
    let body = json!({"path": path, "recursive": true}).to_string();
    let line = "POST /filesystem.Filesystem/CreateWatcher";
    sandbox.send(server, line, &[("Content-Type", "application/json")], body.as_bytes())
}

#[test]
fn a_watcher_covers_up_to_8192_folders() {
    let server = SERVER.get();
    let sandbox = E2bSandbox::create(&server);
    server.run(&sandbox.id, "mkdir -p /tmp/top/in && cd /tmp/top/in && seq 8191 | xargs mkdir");

    watch(&server, &sandbox, "/tmp/top/in").expect(200);
    assert_refused(&watch(&server, &sandbox, "/tmp/top"), "more than 8192 folders");
    server.delete(&sandbox.id);
}

#[test]
fn a_sandbox_has_up_to_64_watchers() {
    let server = SERVER.get();
    let sandbox = E2bSandbox::create(&server);
    server.run(&sandbox.id, "mkdir /tmp/watched");
    for _ in 0..64 {
        watch(&server, &sandbox, "/tmp/watched").expect(200);
    }

    assert_refused(&watch(&server, &sandbox, "/tmp/watched"), "64 watchers");
    server.delete(&sandbox.id);
}

#[test]
fn a_form_uploads_up_to_10000_files() {
    let server = SERVER.get();
    let sandbox = E2bSandbox::create(&server);
    let part = |number| {
        format!("--b\r\nContent-Disposition: form-data; name=file; filename=\"/tmp/many/{number}\"\r\n\r\n\r\n")
    };
    let form = (0..10_001).map(part).collect::<String>() + "--b--\r\n";

    let headers = [("Content-Type", "multipart/form-data; boundary=b")];
    let reply = sandbox.send(&server, "POST /files", &headers, form.as_bytes());

    assert_refused(&reply, "up to 10000 files");
    assert_eq!(server.run(&sandbox.id, "ls -f /tmp/many | grep -c '[0-9]'"), "10000\n");
    server.delete(&sandbox.id);
}

#[test]
fn a_folder_is_listed_with_up_to_100000_entries() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let list = || server.get(&format!("/v1/sandboxes/{}/files/tmp/many", sandbox.0));
    // Hard links are much faster to make than files.
    let link = "import os; [os.link('0', str(number)) for number in range(1, 100_000)]";
    server.run(&sandbox, &format!("mkdir /tmp/many && cd /tmp/many && touch 0 && python3 -c \"{link}\""));

    assert_eq!(list().expect(200).json()["items"].as_array().unwrap().len(), 100_000);

    server.run(&sandbox, "touch /tmp/many/more");
    list().expect_error(400, "invalid", "more than 100000 entries");
}

#[test]
fn a_templates_source_is_refused_beyond_16_gib() {
    let server = SERVER.get();
    let length = (16 * GIB + 1).to_string();
    let mut wire = server.wire();

    wire.send_head(&format!("PUT /v1/sources/{:032}", 0), &[("X-API-Key", &server.key), ("Content-Length", &length)]);

    wire.reply().expect_error(413, "too_large", "16GiB");
}

#[test]
fn a_templates_source_unpacks_to_up_to_64_gib() {
    let server = SERVER.get();
    let upload_claiming = |size: u64| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_data(&mut header, "cut", &b""[..]).unwrap();
        server.send(&format!("PUT /v1/sources/{:032}", 1), &[], &archive.into_inner().unwrap())
    };

    // The first size is accepted, and the server then finds that the content is missing.
    upload_claiming(64 * GIB).expect_error(400, "invalid", "not a whole tar");
    upload_claiming(64 * GIB + 1).expect_error(413, "too_large", "64.0 GiB");
}

#[test]
fn an_image_has_up_to_256_layers() {
    let server = SERVER.get();
    let build_with = |layers: usize| {
        let manifest = json!([{"Config": "absent", "Layers": vec!["absent"; layers]}]).to_string();
        let image = server.folder("image", &[("manifest.json", &manifest)]);
        server.build("t", &format!("archive = '{}'", image.display()))
    };

    // The first number is accepted, and the build then finds that the image's files are missing.
    build_with(256).failure(1, "it lacks");
    build_with(257).failure(1, "up to 256 layers");
}
