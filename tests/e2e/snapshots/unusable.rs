//! Snapshots whose memory cannot be restored.

use std::path::Path;

use hearth_harness::Shared;

use super::*;

/// Starts a server whose session `a` has written `~/notes` and is suspended. Returns the server and the snapshot's id.
fn with_suspended_session() -> (Server, String) {
    let mut server = with_probe("pool.warm = 0");
    server.allow_warning("cannot be restored here");
    server.in_session("a", "sh('echo kept > ~/notes') or next(counter)");
    let snapshot = server.act(&server.session("a"), "suspend")["last_snapshot"]["id"].as_str().unwrap().to_owned();
    (server, snapshot)
}

/// Flips the last bytes of a snapshot's last pack, which hold only pages of its memory.
fn damage_memory(snapshot: &Path) {
    let files = fs::read_dir(snapshot).unwrap().map(|entry| entry.unwrap().path());
    let last_pack = files.filter(|file| !file.ends_with("manifest")).max().unwrap();
    let mut bytes = fs::read(&last_pack).unwrap();
    for byte in bytes.iter_mut().rev().take(8) {
        *byte = !*byte;
    }
    fs::write(last_pack, bytes).unwrap();
}

/// What was seen, in this order, of a session whose snapshot has damaged memory.
struct Damage {
    snapshot: String,
    call: Reply,
    full_fork: Reply,
    snapshot_afterwards: Value,
    /// The notes and the next count of the session and of its fork, after each was booted from the files alone.
    states_from_disk: [Value; 2],
}

static DAMAGE: Shared<Damage> = Shared::new(|| {
    let (mut server, snapshot) = with_suspended_session();
    let session = server.session("a");
    damage_memory(&server.stop().data.join("store").join(&snapshot));
    server.start();

    let call = server.try_in_session("a", "1");
    let full_fork = server.try_act(&session, "fork", json!({}));
    let snapshot_afterwards = server.get("/v1/sandboxes").json()["items"][0]["last_snapshot"]["id"].take();

    server.fork(&session, json!({"kind": "disk", "session": "b"}));
    server.cli(&["sandbox", "resume", "probe/a", "--kind", "disk"]).success();
    server.stop().start();
    let states_from_disk = ["a", "b"].map(|name| server.in_session(name, "[sh('cat ~/notes'), next(counter)]"));
    Damage { snapshot, call, full_fork, snapshot_afterwards, states_from_disk }
});

#[test]
fn a_damaged_snapshot_is_refused() {
    let damage = DAMAGE.get();
    damage.call.expect_error(503, "snapshot_unusable", "is damaged");
    damage.full_fork.expect_error(503, "snapshot_unusable", "of the kind `disk`");
}

#[test]
fn a_damaged_snapshot_is_kept() {
    let damage = DAMAGE.get();
    assert_eq!(damage.snapshot_afterwards, damage.snapshot);
}

#[test]
fn a_damaged_snapshots_files_can_be_had() {
    for state in &DAMAGE.get().states_from_disk {
        assert_eq!(*state, json!(["kept\n", 0]));
    }
}

#[test]
fn a_snapshot_of_another_cpu_or_guest_gives_only_its_files() {
    let (mut server, snapshot) = with_suspended_session();
    let path = server.data.join("store").join(&snapshot).join("manifest");
    let original: Value = encryption::manifests(&server).remove(&snapshot).unwrap();

    for (field, value, cause) in [
        ("cpu_features", json!(["abacus"]), "needs the CPU feature abacus"),
        ("architecture", json!("vax"), "on vax"),
        ("guest_version", json!(999), "the guest is version 999"),
    ] {
        // The manifest and its digest become what another host would have written.
        let mut manifest = original.clone();
        manifest["about"][field] = value;
        let bytes = zstd::encode_all(manifest.to_string().as_bytes(), 1).unwrap();
        server.stop().sql(&format!("UPDATE objects SET digest = '{}' WHERE id = '{snapshot}'", blake3::hash(&bytes)));
        fs::write(&path, bytes).unwrap();

        server.start().try_in_session("a", "1").expect_error(503, "snapshot_unusable", cause);
    }

    server.try_act(&server.session("a"), "resume", json!({"kind": "disk"})).expect(200);
    assert_eq!(server.in_session("a", "sh('cat ~/notes')"), "kept\n");
}
