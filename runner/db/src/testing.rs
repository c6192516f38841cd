//! Fixtures for the tests of this crate and of the engine.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

use hearth_model::config::{Project, Settings};
use hearth_model::{DEFAULT_ORG, FunctionKey};
use hearth_store::{DataKey, ObjectRef, Written};
use tempfile::TempDir;

use crate::{Db, NewRelease, NewVersion, Result, WrappingKey, sqlite_url};

/// Returns the URL of a new PostgreSQL database, or `None` in the quick tier, which starts no server.
pub fn postgres_url() -> Option<String> {
    std::env::var_os("TEST_QUICK").is_none().then(hearth_harness::fresh_postgres_database)
}

/// Returns the wrapping key of a master key that has this number.
pub fn wrapping_key(number: u8) -> WrappingKey {
    WrappingKey { master_key_id: format!("key-{number}"), key: DataKey::new("", [number; 32]) }
}

/// Runs `test` on a new SQLite database, and then on a new PostgreSQL database.
pub async fn on_both(test: impl AsyncFn(&Db, &str)) {
    let folder = TempDir::with_prefix("odd name ?#%").unwrap();
    let mut urls = vec![sqlite_url(&folder.path().join("test.db"))];
    urls.extend(postgres_url());
    for url in urls {
        let db = Db::open(&url, "node-a").await.unwrap();
        db.unlock(wrapping_key(1));
        test(&db, &url).await;
        db.close().await;
    }
}

/// Reserves an object, and returns what the store would report after writing it.
pub async fn pending(db: &Db, id: &str) -> Written {
    db.reserve_object(DEFAULT_ORG, id, &[]).await.unwrap();
    Written {
        object: ObjectRef { id: id.into(), digest: format!("digest of {id}") },
        logical_bytes: 1 << 40,
        stored_bytes: 1,
        packs: vec![format!("{id}/pack-0")],
    }
}

/// Returns the ids of the dead objects, sorted.
pub async fn dead_objects(db: &Db) -> Vec<String> {
    db.dead_objects().await.unwrap().into_iter().map(|(id, _)| id).collect()
}

/// Returns the settings of a small project. They hold a quote and a letter outside ASCII, which must survive storing.
pub fn example_settings() -> Settings {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("main.py"), "").unwrap();
    std::fs::write(folder.path().join("hearth.toml"), "cpus = 0.5\nwarmup = ['/']\n[env]\nQUOTE = \"it's ü\"").unwrap();
    Project::read(folder.path(), "app".as_ref()).unwrap().settings(&Default::default()).unwrap()
}

/// Returns the example function. Its name would break SQL that did not bind its parameters.
pub fn function() -> FunctionKey {
    FunctionKey { org: DEFAULT_ORG.into(), name: "it's; --".into() }
}

/// Adds the release `r1` and the toolkit `kit1`, which the example function's versions use.
pub async fn prepare(db: &Db) {
    db.add_release(&release("r1", None), &pending(db, "root").await).await.unwrap();
    db.add_toolkit("kit1", &pending(db, "tools1").await).await.unwrap();
}

/// Adds a version of the example function with the given objects.
pub async fn add_version(db: &Db, number: i64, code: &Written, base: &Written) -> Result<()> {
    let function = &function();
    let settings = &example_settings();
    db.add_version(NewVersion {
        function,
        number,
        settings,
        release: "r1",
        dependencies: None,
        built: None,
        code,
        base,
        toolkit: "kit1",
    })
    .await
}

/// Adds a version of the example function, with the objects `code{number}` and `base{number}`.
pub async fn deploy(db: &Db, number: i64) {
    let code = pending(db, &format!("code{number}")).await;
    let base = pending(db, &format!("base{number}")).await;
    add_version(db, number, &code, &base).await.unwrap();
}

/// Runs `test` as [`on_both`] does, with version 1 of the example function deployed.
pub async fn with_function(test: impl AsyncFn(&Db)) {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        test(db).await;
    })
    .await;
}

pub fn release(id: &str, parent: Option<&str>) -> NewRelease {
    NewRelease {
        id: id.into(),
        org: DEFAULT_ORG.into(),
        parent: parent.map(Into::into),
        defaults: Default::default(),
        key: id.into(),
    }
}
