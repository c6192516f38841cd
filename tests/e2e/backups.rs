//! `hearth backup` and `hearth restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::outside::{SECRET, set_secret};
use crate::*;

/// A server that was backed up while it ran. It had a secret, the suspended session `saved` and the running session
/// `live`.
struct BackedUp {
    server: Server,
    /// The path of the backup.
    file: String,
    /// The `BIRTH` of the session `saved`.
    birth: Value,
}

static BACKED_UP: Shared<BackedUp> = Shared::new(|| {
    let server = started();
    set_secret(server.without_idle_saves(), "key", SECRET);
    server.deploy("pool.warm = 0\nsecret_env.TOKEN = 'key'").success();
    let birth = server.in_session("saved", "[next(counter), BIRTH]")[1].take();
    server.act(&server.session("saved"), "suspend");
    server.in_session("live", "sh('echo kept > notes')");

    let file = server.root.path().join("backup.tar").display().to_string();
    server.cli(&["backup", &file]).success();
    BackedUp { server, file, birth }
});

/// A server that was restored from that backup, after three bad files had been tried on the same data dir.
struct Restored {
    server: Server,
    from_another_file: Output,
    from_half_a_backup: Output,
    from_a_damaged_backup: Output,
    original: std::sync::Arc<BackedUp>,
}

static RESTORED: Shared<Restored> = Shared::new(|| {
    let original = BACKED_UP.get();
    let mut server = unstarted();
    let restore = |bytes: &[u8]| {
        fs::write(server.root.path().join("bad.tar"), bytes).unwrap();
        server.cli(&["restore", "bad.tar"])
    };
    let mut bytes = fs::read(&original.file).unwrap();
    let middle = bytes.len() / 2;

    let from_another_file = restore(b"hello");
    let from_half_a_backup = restore(&bytes[..middle]);
    for byte in &mut bytes[middle..][..64] {
        *byte = !*byte;
    }
    let from_a_damaged_backup = restore(&bytes);

    // A restore needs an empty data dir, so this also shows that the failed ones left nothing.
    server.cli(&["restore", &original.file]).success();
    server.allow_warnings(kept::RECOVERY_WARNINGS).start();
    Restored { server, from_another_file, from_half_a_backup, from_a_damaged_backup, original }
});

#[test]
fn only_its_owner_can_read_a_backup() {
    assert_eq!(fs::metadata(&BACKED_UP.get().file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_backup_never_overwrites_a_file() {
    let BackedUp { server, file, .. } = &*BACKED_UP.get();
    server.cli(&["backup", file]).failure(1, "exists");
}

#[test]
fn a_backup_refuses_another_master_key() {
    let server = &BACKED_UP.get().server;
    fs::write(server.root.path().join("other-key"), "77".repeat(32)).unwrap();

    let mut backup = server.command(&["backup", "other-key.tar"]);
    Output::of(backup.env("HEARTH_MASTER_KEY_FILE", "other-key")).failure(1, "not this server's");
}

#[test]
fn a_backup_cannot_be_made_through_a_url() {
    let server = &BACKED_UP.get().server;
    Output::of(server.command(&["backup", "remote.tar"]).env("HEARTH_URL", "http://a.test")).failure(1, "cannot use");
}

#[test]
fn a_backup_cannot_be_written_to_a_pipe() {
    BACKED_UP.get().server.cli(&["backup", "-"]).failure(2, "not a pipe");
}

#[test]
fn nothing_is_removed_from_the_store_while_a_backup_runs() {
    let server = with_probe("pool.warm = 0");
    server.in_session("saved", "1");
    server.act(&server.session("saved"), "suspend");

    // A backup holds this lock.
    let lock = fs::File::open(server.data.join("store")).unwrap();
    lock.lock().unwrap();
    server.cli(&["function", "rm", "probe", "--force"]).success();
    assert_eq!(server.stored("snap").len(), 1);

    // The next deletion also removes what had to wait.
    drop(lock);
    server.delete(&server.create(json!({})));
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn a_restore_needs_an_empty_data_dir() {
    let BackedUp { server, file, .. } = &*BACKED_UP.get();
    server.cli(&["restore", file]).failure(1, "is not empty");
}

#[test]
fn a_restore_refuses_a_file_that_is_no_backup() {
    RESTORED.get().from_another_file.failure(1, "not a file that `hearth backup` wrote");
}

#[test]
fn a_restore_refuses_a_backup_that_is_cut_short() {
    RESTORED.get().from_half_a_backup.failure(1, "cut short");
}

#[test]
fn a_restore_refuses_a_damaged_backup() {
    RESTORED.get().from_a_damaged_backup.failure(1, "damaged");
}

#[test]
fn a_restored_server_has_the_same_api_key() {
    let restored = RESTORED.get();
    assert_eq!(restored.server.key, restored.original.server.key);
}

#[test]
fn a_restored_server_has_the_secrets() {
    assert_eq!(RESTORED.get().server.eval("os.environ['TOKEN']"), SECRET);
}

#[test]
fn a_suspended_session_wakes_with_its_memory_after_a_restore() {
    let restored = RESTORED.get();
    assert_eq!(restored.server.in_session("saved", "[next(counter), BIRTH]"), json!([1, restored.original.birth]));
}

#[test]
fn a_running_session_comes_back_on_its_committed_files_after_a_restore() {
    let reply = RESTORED.get().server.try_in_session("live", "open('notes').read()").expect(200);
    assert_eq!(reply.json(), "kept\n");
    assert_eq!(reply.header("hearth-recovered"), "files");
}
