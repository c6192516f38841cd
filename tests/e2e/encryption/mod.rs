//! Everything in the store, and every request and saved change in the database, is encrypted.

mod master_key;
mod old_data;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use hearth_db::{Db, sqlite_url};
use hearth_engine::data_dir::DataDir;
use hearth_engine::secrets::KeyFile;
use hearth_harness::Shared;
use hearth_store::{Encrypted, Folder, Store};
use serde_json::json;

use crate::*;

/// Returns the decrypted manifest of each object in a server's store, by the object's id.
pub fn manifests(server: &Server) -> BTreeMap<String, Value> {
    let data = DataDir(server.data.clone());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let db = Db::peek(&sqlite_url(&data.database())).await.unwrap();
        KeyFile::of(&data, None).unlock_for_reading(&db).await.unwrap();
        let store = Store::new(Folder::new(data.store()), db.clone());
        let mut manifests = BTreeMap::new();
        for object in db.live_objects().await.unwrap() {
            manifests.insert(object.id.clone(), json!(store.manifest(&object).await.unwrap()));
        }
        db.close().await;
        manifests
    })
}

/// Returns the path of every blob in a server's store, sorted.
fn blobs(server: &Server) -> Vec<PathBuf> {
    let paths_in = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut blobs: Vec<_> = paths_in(server.data.join("store")).flat_map(paths_in).collect();
    blobs.sort();
    blobs
}

/// Returns the org whose key encrypts a blob, or `None` if the blob is in the clear.
fn owner_of(blob: &Path) -> Option<String> {
    Encrypted::parse(fs::read(blob).ok()?).ok().map(|encrypted| encrypted.owner)
}

/// Returns whether the database's files hold these bytes anywhere, even in a free page.
fn database_contains(server: &Server, bytes: &[u8]) -> bool {
    let contents = ["hearth.db", "hearth.db-wal"].map(|name| fs::read(server.data.join(name)).unwrap_or_default());
    contents.iter().any(|content| content.windows(bytes.len()).any(|window| window == bytes))
}

static SERVER: Shared<Server> = Shared::new(|| with_probe("pool.warm = 0"));

#[test]
fn a_queued_request_and_its_response_are_not_in_the_clear() {
    let server = SERVER.get();
    let headers = [queue::ASYNC, ("X-Note", "private-header")];
    let id = queue::accepted(server.send("POST /fn/probe/private-path", &headers, b"private-body"));

    assert_eq!(server.answer(&id)["body"], "private-body");
    assert!(!database_contains(&server, b"private-"));
}

#[test]
fn a_saved_change_is_not_in_the_clear() {
    let server = SERVER.get();
    let sandbox = server.without_idle_saves().create_temporary(json!({}));
    // No compressor changes these bytes.
    let noise: Vec<u8> = (0..16 << 10).map(|_| rand::random()).collect();
    server.send(&format!("PUT /v1/sandboxes/{}/files/home/user/noise", sandbox.0), &[], &noise);

    assert!(database_contains(&server, b"HRTHENC1"));
    assert!(!database_contains(&server, &noise[5000..5032]));
}

#[test]
fn every_blob_is_encrypted_under_the_key_of_its_own_org() {
    let server = SERVER.get();
    let org = quotas::Org::create(&server, "acme");
    let sandbox = org.create(json!({}));
    let snapshot = org.act(&sandbox, "suspend")["last_snapshot"]["id"].take();

    let manifest = server.data.join("store").join(snapshot.as_str().unwrap()).join("manifest");
    assert_eq!(owner_of(&manifest).unwrap(), "acme");
    assert!(blobs(&server).iter().all(|blob| owner_of(blob).is_some() || !blob.exists()));
    org.delete(&sandbox);
}
