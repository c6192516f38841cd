//! Releases, tags and the build cache.

use hearth_model::DEFAULT_ORG;

use crate::Db;
use crate::testing::*;

const SEVEN_DAYS_MILLIS: i64 = 7 * 86_400_000;

async fn cache_step(db: &Db, key: &str) {
    db.add_step(DEFAULT_ORG, key, &pending(db, key).await).await.unwrap();
}

/// Moves the last use of a cache entry into the past.
async fn make_older(db: &Db, key: &str, millis: i64) {
    let update = sqlx::query("UPDATE build_cache SET used_at = used_at - $1 WHERE key = $2");
    update.bind(millis).bind(key).execute(&db.writer).await.unwrap();
}

#[tokio::test]
async fn the_build_cache_keeps_its_newest_200_entries() {
    on_both(async |db, _| {
        for number in 0..=200 {
            assert!(dead_objects(db).await.is_empty());
            cache_step(db, &number.to_string()).await;
            make_older(db, "0", 1).await;
        }
        assert_eq!(dead_objects(db).await, ["0"]);
    })
    .await;
}

#[tokio::test]
async fn the_build_cache_keeps_an_unused_entry_for_seven_days() {
    on_both(async |db, _| {
        cache_step(db, "old").await;
        cache_step(db, "recent").await;
        make_older(db, "old", SEVEN_DAYS_MILLIS + 1).await;
        make_older(db, "recent", SEVEN_DAYS_MILLIS - 600_000).await;
        db.collect_unused_releases().await.unwrap();
        assert_eq!(dead_objects(db).await, ["old"]);
    })
    .await;
}

/// Gives `acme` the only tag of the release `r1`, as is the case after a built-in template has been rebuilt.
async fn tag_shared_release_as_acme(db: &Db) {
    prepare(db).await;
    sqlx::query("INSERT INTO orgs (name) VALUES ('acme')").execute(&db.writer).await.unwrap();
    db.tag("acme", "mine", "latest", "r1").await.unwrap();
}

#[tokio::test]
async fn another_orgs_function_does_not_keep_a_tag_from_being_removed() {
    on_both(async |db, _| {
        tag_shared_release_as_acme(db).await;
        deploy(db, 1).await;
        assert_eq!(db.untag("acme", "mine", "").await.unwrap(), Vec::<String>::new());
        assert_eq!(db.collect_unused_releases().await.unwrap(), Vec::<String>::new());
    })
    .await;
}

#[tokio::test]
async fn removing_a_tag_leaves_another_orgs_cache_of_builds() {
    on_both(async |db, _| {
        tag_shared_release_as_acme(db).await;
        db.add_release(&release("child", Some("r1")), &pending(db, "layer").await).await.unwrap();
        db.untag("acme", "mine", "").await.unwrap();
        assert!(db.cached_release(DEFAULT_ORG, "child").await.unwrap().is_some());
    })
    .await;
}

#[tokio::test]
async fn a_release_outlives_its_replacement_in_the_cache() {
    on_both(async |db, _| {
        for id in ["first", "second"] {
            let new = crate::NewRelease { key: "same build".into(), ..release(id, None) };
            db.add_release(&new, &pending(db, id).await).await.unwrap();
        }
        assert_eq!(db.collect_unused_releases().await.unwrap(), Vec::<String>::new());
        assert_eq!(db.cached_release(DEFAULT_ORG, "same build").await.unwrap().unwrap().id, "second");
    })
    .await;
}
