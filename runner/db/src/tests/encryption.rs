//! Data keys, and the schema that introduces them.

use hearth_model::DEFAULT_ORG;
use sqlx::query;

use crate::Db;
use crate::testing::{on_both, wrapping_key};

async fn reopen(url: &str, master_key: u8) -> Db {
    let db = Db::open(url, "node-a").await.unwrap();
    db.unlock(wrapping_key(master_key));
    db
}

/// Returns a value that differs from key to key.
async fn fingerprint(db: &Db, owner: &str) -> sqlx::Result<blake3::Hash> {
    Ok(db.data_key(owner).await?.digest(""))
}

async fn rotate(db: &Db) -> anyhow::Result<()> {
    db.rotate_master_key(&wrapping_key(2), &|sealed, _| Ok(sealed.into())).await
}

#[tokio::test]
async fn each_org_has_a_key_of_its_own() {
    on_both(async |db, _| assert_ne!(fingerprint(db, "a").await.unwrap(), fingerprint(db, "b").await.unwrap())).await;
}

#[tokio::test]
async fn a_rotation_moves_a_data_key_to_the_new_master_key() {
    on_both(async |db, url| {
        let before = fingerprint(db, DEFAULT_ORG).await.unwrap();
        rotate(db).await.unwrap();
        assert_eq!(fingerprint(&reopen(url, 2).await, DEFAULT_ORG).await.unwrap(), before);
        assert!(fingerprint(&reopen(url, 1).await, DEFAULT_ORG).await.is_err());
    })
    .await;
}

#[tokio::test]
async fn a_host_that_has_missed_a_rotation_adds_no_key() {
    on_both(async |db, url| {
        db.data_key(DEFAULT_ORG).await.unwrap();
        rotate(db).await.unwrap();
        assert!(db.data_key("new").await.is_err());
        assert!(reopen(url, 2).await.data_key("new").await.is_ok());
    })
    .await;
}

/// Returns a new PostgreSQL database in which `node-a` holds a lease, and its URL.
async fn with_running_host() -> (Db, String) {
    let url = hearth_harness::fresh_postgres_database();
    let db = reopen(&url, 1).await;
    query("UPDATE nodes SET lease_until = clock_millis() + 3600000").execute(&db.writer).await.unwrap();
    (db, url)
}

#[tokio::test]
async fn postgres_only_a_rotation_is_refused_while_a_host_runs() {
    let (db, _) = with_running_host().await;
    assert!(rotate(&db).await.unwrap_err().to_string().contains("node-a is running"));
}

#[tokio::test]
async fn postgres_only_encryption_does_not_begin_beside_a_host_that_could_not_read_it() {
    let (db, url) = with_running_host().await;
    query("DELETE FROM _sqlx_migrations WHERE version > 8").execute(&db.writer).await.unwrap();
    let error = Db::connect(&url, "node-b").await.err().unwrap();
    assert!(error.to_string().contains("node-a runs an earlier release"), "{error}");
}
