//! What earlier builds have stored.

use std::fs;
use std::path::Path;
use std::process::Command;

use hearth_link::handshake::GUEST_VERSION;
use serde_json::json;

use crate::*;

const THIS_GUEST: &[u8] = hearth_engine::setup::GUEST;

fn open_fixture(fixture: &Path) {
    let mut server = unstarted();
    fs::create_dir(&server.data).unwrap();
    Output::of(Command::new("tar").arg("-xf").arg(fixture).current_dir(&server.data)).success();
    // It lacks its Debian root, so today's stands in for that.
    server.allow_warning("missing from the store").start().stop();
    let base = "SELECT object FROM releases r JOIN template_tags t ON t.release_id = r.id WHERE template = 'base'";
    server.sql(&format!("UPDATE releases SET object = ({base}) WHERE parent IS NULL"));
    let doctor = server.cli(&["doctor"]).success();
    assert!(doctor.contains("0 of 1 can be woken") && doctor.contains("cannot be woken here"), "{doctor}");

    let key = |name: &str| fs::read_to_string(server.data.join(name)).unwrap().trim().to_owned();
    let acme = key("acme-key");
    let limited = key("limited-key");
    let answer = server.start().wire().exchange("POST /fn/app/a", &[("X-API-Key", &limited)], b"today").expect(200);
    assert_eq!(answer.text(), "from the template, the-secret, today\n");
    let org = server.wire().exchange("GET /v1/orgs/acme", &[("X-API-Key", &acme)], b"").expect(200).json();
    assert_eq!(json!([org["egress"]["deny"], org["quotas"]["sandboxes"]]), json!([["example.com"], 3]));
    let function = server.get("/v1/functions/app").json();
    assert_eq!(
        [&function["settings"]["webhooks"][0]["scheme"], &function["settings"]["schedules"][0]["cron"]],
        ["github", "0 0 29 2 *"]
    );

    let [succeeded, failed] = ["succeeded", "failed"]
        .map(|state| server.get(&format!("/v1/invocations?state={state}")).json()["items"][0].take());
    assert_eq!(succeeded["response"]["body"], "from the template, the-secret, done\n");
    assert_eq!(server.invocation(failed["id"].as_str().unwrap())["request"]["body"], "fail");
    assert_eq!(server.get("/v1/sandboxes?function=app&session=ann").json()["items"][0]["state"], "suspended");
    assert_eq!(server.run(&server.create(json!({"snapshot": "notes"})), "cat ~/notes"), "her notes\n");
    server.cli(&["function", "rollback", "app"]).success();
    assert_eq!(server.get("/fn/app").text(), "first\n");
}

#[test]
fn every_fixture_opens_whole() {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures")).unwrap();
    let fixtures = folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("gz".as_ref()));
    assert!(fixtures.map(|fixture| open_fixture(&fixture)).count() > 0);
}

#[test]
fn a_session_suspended_under_any_earlier_guest_wakes_with_its_memory() {
    let folder = std::env::var("TEST_OLDER_GUESTS").expect("run it through tests/run");
    for version in 1..GUEST_VERSION {
        match fs::read(format!("{folder}/{version}")) {
            Ok(program) => wake_a_session_of(&program, version),
            // A clone without its history has no older version, and another build of this one has to do.
            Err(_) => wake_a_session_of(&[THIS_GUEST, b"\0"].concat(), GUEST_VERSION),
        }
    }
}

/// `None` for a snapshot that is gone, though others still use its packs.
fn guest_version_in(snapshot: &Path) -> Option<Value> {
    let manifest = zstd::decode_all(&fs::read(snapshot.join("manifest")).ok()?[..]).unwrap();
    Some(serde_json::from_slice::<Value>(&manifest).unwrap()["about"]["guest_version"].take())
}

fn wake_a_session_of(program: &[u8], version: u16) {
    let mut server = with_probe("pool.warm = 0");
    server.in_session("first", "1");
    let guest = server.root.path().join("guest");
    fs::write(&guest, program).unwrap();
    // An old guest came with an old runsc.
    let runsc = server.installed()[0].clone();
    let old_runsc = server.default_runsc();
    server.allow_warning("another build of gvisor or of the guest").allow_warning("could not be rebuilt");
    server.stop().set_variable("HEARTH_GVISOR__BINARY", old_runsc).start();
    // A boot on saved files is the one way of starting a session that asks nothing new of the guest.
    server.fork(&server.session("first"), json!({"kind": "disk", "session": "a"}));
    server.delete(&server.session("first"));
    let birth = server.in_session("a", "[next(counter), sh('echo kept > ~/notes'), BIRTH]")[2].take();
    let session = server.session("a");
    let versions =
        Vec::from_iter(server.stop().stored("snap").iter().filter_map(|snapshot| guest_version_in(snapshot)));
    assert!(versions.contains(&version.into()), "{versions:?}");

    fs::remove_file(guest).unwrap();
    server.set_variable("HEARTH_GVISOR__BINARY", runsc);
    assert!(server.cli(&["doctor"]).success().contains("this build can wake all 1"));
    server.start();
    for count in [1, 2] {
        assert_eq!(server.in_session("a", "[next(counter), BIRTH]"), json!([count, birth]));
        assert_eq!(server.run(&session, "cat ~/notes"), "kept\n");
        server.act(&session, "suspend");
    }
    assert_eq!(server.eval("1"), 1);

    // An upgrade boots it under today's guest, though its function has no new version. Another changes nothing.
    for count in [0, 1] {
        server.act(&session, "upgrade");
        assert_eq!(server.in_session("a", "[next(counter), sh('cat ~/notes')]"), json!([count, "kept\n"]));
    }
}
