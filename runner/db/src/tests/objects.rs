//! The states of objects, and the packs that objects share.

use hearth_model::DEFAULT_ORG;

use crate::KeyRecord;
use crate::testing::*;

#[tokio::test]
async fn an_abandoned_object_cannot_be_published() {
    on_both(async |db, _| {
        prepare(db).await;
        let code = pending(db, "code").await;
        let base = pending(db, "base").await;
        db.abandon_object("base").await.unwrap();
        assert!(add_version(db, 1, &code, &base).await.is_err());
        assert_eq!(db.current_versions().await.unwrap(), []);

        // The failed transaction left `code` pending.
        db.abandon_own_pending_objects().await.unwrap();
        assert_eq!(dead_objects(db).await, ["base", "code"]);
    })
    .await;
}

#[tokio::test]
async fn a_published_object_cannot_be_abandoned() {
    with_function(async |db| {
        db.abandon_object("root").await.unwrap();
        db.abandon_own_pending_objects().await.unwrap();
        assert!(dead_objects(db).await.is_empty());
    })
    .await;
}

#[tokio::test]
async fn another_orgs_object_cannot_be_a_parent() {
    with_function(async |db| {
        db.add_key(&KeyRecord::new("other", ""), "digest", true).await.unwrap();
        assert_eq!(db.reserve_object("other", "theirs", &["base1"]).await.unwrap(), [None]);
    })
    .await;
}

#[tokio::test]
async fn a_dead_object_cannot_be_a_parent() {
    with_function(async |db| {
        db.remove_function(&function(), false).await.unwrap();
        assert_eq!(db.reserve_object(DEFAULT_ORG, "late", &["base1"]).await.unwrap(), [None]);
    })
    .await;
}

#[tokio::test]
async fn a_pending_object_keeps_its_parents_packs_after_the_parent_is_removed() {
    with_function(async |db| {
        assert_eq!(db.reserve_object(DEFAULT_ORG, "child", &["base1"]).await.unwrap(), [Some(vec![])]);
        db.remove_function(&function(), false).await.unwrap();
        for id in dead_objects(db).await {
            db.remove_object(&id).await.unwrap();
        }
        assert_eq!(db.dead_packs().await.unwrap(), ["code1/pack-0"]);

        db.remove_object("child").await.unwrap();
        assert_eq!(db.dead_packs().await.unwrap(), ["base1/pack-0", "code1/pack-0"]);
    })
    .await;
}
