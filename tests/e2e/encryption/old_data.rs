//! What the first release has stored in the clear. `upgrades.rs` checks that all of it can be read afterwards.

use hearth_harness::eventually;

use super::*;
use crate::upgrades::unstarted_on;

/// A part of a response in the fixture's database.
const RESPONSE: &[u8] = b"the-secret, done";

fn on_first_release() -> Server {
    let mut server = unstarted_on(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/data-dir-1.tar.gz").as_ref());
    // The fixture leaves out its largest objects.
    server.allow_warning("missing from the store");
    server
}

fn await_encryption(server: &Server) {
    eventually(|| server.log(), |log| log.contains("has stored is encrypted"));
}

/// Returns the saved files of the fixture's named snapshot.
fn saved_files(server: &Server) -> Vec<u8> {
    let data = DataDir(server.data.clone());
    let folder = tempfile::TempDir::new().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let db = Db::peek(&sqlite_url(&data.database())).await.unwrap();
        KeyFile::of(&data, None).unlock_for_reading(&db).await.unwrap();
        let store = Store::new(Folder::new(data.store()), db.clone());
        let mut objects = db.live_objects().await.unwrap();
        objects.retain(|object| object.id.starts_with("snap-") && data.store().join(&object.id).exists());
        store.read(&store.manifest(&objects[0]).await.unwrap(), folder.path(), |_| true).await.unwrap();
        db.close().await;
    });
    fs::read(folder.path().join("files")).unwrap()
}

#[test]
fn old_blobs_are_encrypted_in_the_background_through_a_crash() {
    let mut server = on_first_release();
    let files = saved_files(&server);
    let point = server.arm("blob-encrypted", "wait");
    server.start();
    await_arrival(&point);
    server.crash();
    fs::remove_file(point).unwrap();
    assert!(blobs(&server).iter().any(|blob| owner_of(blob).is_none()));

    await_encryption(server.start());

    assert!(blobs(server.stop()).iter().all(|blob| owner_of(blob).is_some()));
    assert!(saved_files(&server) == files);
}

#[test]
fn old_messages_leave_no_trace_in_the_database() {
    let mut server = on_first_release();
    assert!(database_contains(&server, RESPONSE));
    await_encryption(server.start());
    assert!(!database_contains(server.stop(), RESPONSE));
}

#[test]
fn a_wrong_key_is_refused_before_it_could_wrap_the_first_data_keys() {
    let mut server = on_first_release();
    fs::write(server.root.path().join("other-key"), "ab".repeat(32)).unwrap();
    Output::of(server.command(&["serve"]).env("HEARTH_MASTER_KEY_FILE", "other-key")).failure(1, "not the master key");
    await_encryption(server.start());
}

#[test]
fn a_missing_or_wrong_key_is_refused_even_if_there_are_no_secrets() {
    let mut server = on_first_release();
    server.sql("DELETE FROM secrets");
    let key_file = server.data.join("master-key");
    let right_key = fs::read(&key_file).unwrap();

    fs::write(&key_file, "ab".repeat(32)).unwrap();
    server.cli(&["serve"]).failure(1, "not the master key");
    fs::remove_file(&key_file).unwrap();
    server.cli(&["serve"]).failure(1, "restore the file");

    fs::write(&key_file, right_key).unwrap();
    await_encryption(server.start());
}

#[test]
fn a_backup_in_the_clear_is_restored_and_then_encrypted() {
    let mut server = on_first_release();
    let files = saved_files(&server);
    let present: Vec<_> =
        fs::read_dir(server.data.join("store")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    let present = json!(present.iter().map(|name| name.to_str().unwrap()).collect::<Vec<_>>());
    server.sql(&format!(
        "UPDATE objects SET state = 'absent' WHERE id NOT IN (SELECT value FROM json_each('{present}'))"
    ));
    server.cli(&["backup", "old.tar"]).success();
    fs::remove_dir_all(&server.data).unwrap();

    server.cli(&["restore", "old.tar"]).success();

    await_encryption(server.start());
    assert!(saved_files(server.stop()) == files);
}
