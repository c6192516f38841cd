//! The limits on bodies, on a sandbox's files and on a template's sources.

use serde_json::json;

use crate::queue::ASYNC;
use crate::*;

#[test]
fn a_body_may_be_as_large_as_the_servers_setting_however_it_comes() {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__BODY", "1MiB").start().deploy("pool.warm = 0").success();
    let send = |size: usize| {
        let body = vec![0; size];
        let script = r"read(1 << 20); self.rfile.readline(); read(1); self.answer(1)";
        let mut chunked = server.script("POST", &[("Transfer-Encoding", "chunked")], script);
        chunked.write(format!("{size:x}\r\n").as_bytes()).write(&body).write(b"\r\n0\r\n\r\n");
        let [sized, queued] = [&[][..], &[ASYNC]].map(|headers| server.send("POST /fn/probe/mirror", headers, &body));
        [chunked.reply(), sized, queued]
    };
    assert_eq!(send(1 << 20).map(|reply| reply.status), [200, 200, 202]);
    send((1 << 20) + 1).iter().for_each(|reply| reply.expect_error(413, "too_large", "1MiB"));
}

#[test]
fn lists_watchers_and_forms_reach_their_limits_and_no_further() {
    let server = started();
    let key = server.key.replace("hth_", "e2b_");
    let made = server.wire().exchange("POST /sandboxes", &[("X-API-Key", &key)], br#"{"templateID": "base"}"#).json();
    let id = made["sandboxID"].as_str().unwrap();
    let token = made["envdAccessToken"].as_str().unwrap();
    let sandbox = Sandbox::of(&server.get("/v1/sandboxes").json()["items"][0]);
    let post = |target: &str, kind: &str, body: String| {
        let headers = [("E2b-Sandbox-Id", id), ("X-Access-Token", token), ("Content-Type", kind)];
        server.wire().exchange(&format!("POST {target}"), &headers, body.as_bytes())
    };
    let is_refused =
        |reply: Reply, words: &str| assert!(reply.status >= 400 && reply.text().contains(words), "{reply:?}");

    let watch = |path: &str| {
        let asked = json!({"path": path, "recursive": true}).to_string();
        post("/filesystem.Filesystem/CreateWatcher", "application/json", asked)
    };
    server.run(&sandbox, "mkdir -p /tmp/top/in && cd /tmp/top/in && seq 8191 | xargs mkdir");
    watch("/tmp/top/in").expect(200);
    is_refused(watch("/tmp/top"), "more than 8192 folders");
    (1..64).for_each(|_| _ = watch("/tmp/top/in/1").expect(200));
    is_refused(watch("/tmp/top/in/1"), "64 watchers");

    let part =
        |at| format!("--b\r\nContent-Disposition: form-data; name=file; filename=\"/tmp/many/{at}\"\r\n\r\n\r\n");
    let form = (0..10_001).map(part).collect::<String>() + "--b--\r\n";
    is_refused(post("/files", "multipart/form-data; boundary=b", form), "up to 10000 files");
    assert_eq!(server.run(&sandbox, "ls -f /tmp/many | grep -c '[0-9]'"), "10000\n");

    let list = || server.get(&format!("/v1/sandboxes/{}/files/tmp/many", sandbox.0));
    server.run(
        &sandbox,
        "cd /tmp/many && python3 -c 'import os; [os.link(\"0\", str(at)) for at in range(10_000, 100_000)]'",
    );
    assert_eq!(list().expect(200).json()["items"].as_array().unwrap().len(), 100_000);
    server.run(&sandbox, "touch /tmp/many/more");
    list().expect_error(400, "invalid", "more than 100000 entries");
    server.delete(&sandbox);
}

#[test]
fn a_templates_source_is_refused_just_past_its_limits() {
    let server = started();
    // On a smaller disk, the org's share of it would be the lower limit.
    std::fs::write(server.root.path().join("free-disk"), (1u64 << 40).to_string()).unwrap();
    let line = format!("PUT /v1/sources/{:032}", 0);
    let mut wire = server.wire();
    wire.send_head(&line, &[("X-API-Key", &server.key), ("Content-Length", &((16u64 << 30) + 1).to_string())]);
    wire.reply().expect_error(413, "too_large", "16GiB");
    drop(wire);
    let claiming = |bytes: u64| {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes);
        archive.append_data(&mut header, "cut", &b""[..]).unwrap();
        server.send(&line, &[], &archive.into_inner().unwrap())
    };
    claiming(64 << 30).expect_error(400, "invalid", "not a whole tar");
    claiming((64 << 30) + 1).expect_error(413, "too_large", "64.0 GiB");

    for (layers, cause) in [(256, "it lacks"), (257, "up to 256 layers")] {
        let manifest = json!([{"Config": "absent", "Layers": vec!["absent"; layers]}]).to_string();
        let image = server.folder("image", &[("manifest.json", &manifest)]);
        server.build("t", &format!("archive = '{}'", image.display())).failure(1, cause);
    }
}
