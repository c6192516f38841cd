//! Opening a database, and the connections to it.

use futures_util::future::try_join_all;
use sqlx::query;

use crate::Db;
use crate::testing::on_both;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn postgres_only_a_connection_outlives_the_runtime_that_first_asked_for_it() {
    let db = Db::open(&hearth_harness::fresh_postgres_database(), "node-a").await.unwrap();
    let begin_on_other_runtime = move || {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(async { try_join_all((0..4).map(|_| db.begin())).await.unwrap() })
    };
    let thread = std::thread::spawn(begin_on_other_runtime);
    let transactions = tokio::task::spawn_blocking(move || thread.join().unwrap()).await.unwrap();

    for transaction in transactions {
        transaction.commit().await.unwrap();
    }
}

#[tokio::test]
async fn queries_fail_between_a_disconnect_and_a_reconnect() {
    on_both(async |db, _| {
        db.disconnect();
        assert!(db.orgs().await.is_err());
        db.reconnect();
        assert!(db.orgs().await.is_ok());
    })
    .await;
}

#[tokio::test]
async fn another_nodes_database_is_refused() {
    on_both(async |_, url| {
        let error = Db::open(url, "node-b").await.err().unwrap();
        assert!(error.to_string().contains("another data dir"));
    })
    .await;
}

#[tokio::test]
async fn a_newer_schema_is_refused() {
    on_both(async |db, url| {
        query("UPDATE _sqlx_migrations SET version = 999 WHERE version = 1").execute(&db.pool).await.unwrap();
        let error = Db::open(url, "node-a").await.err().unwrap();
        assert!(error.to_string().contains("schema 999"));
    })
    .await;
}
