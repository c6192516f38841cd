//! Functions, their versions, and the toolkits that versions use.

use hearth_model::FunctionKey;

use crate::testing::*;
use crate::{Db, KEPT_VERSIONS};

#[tokio::test]
async fn a_deploy_removes_all_but_the_newest_versions() {
    with_function(async |db| {
        for number in 2..=KEPT_VERSIONS + 1 {
            deploy(db, number).await;
        }
        assert_eq!(dead_objects(db).await, ["base1", "code1"]);
        let numbers: Vec<_> = db.versions(&function()).await.unwrap().iter().map(|version| version.number).collect();
        assert_eq!(numbers, (2..=KEPT_VERSIONS + 1).rev().collect::<Vec<_>>());
    })
    .await;
}

#[tokio::test]
async fn a_version_that_was_rolled_back_to_is_current_after_reopening() {
    on_both(async |db, url| {
        prepare(db).await;
        for number in 1..=3 {
            deploy(db, number).await;
        }
        db.set_current_version(&function(), 2).await.unwrap();

        let reopened = Db::open(url, "node-a").await.unwrap();
        let [current] = &reopened.current_versions().await.unwrap()[..] else { panic!("not one function") };
        assert_eq!(current.number, 2);
        assert_eq!(current.settings, example_settings());
        assert_eq!(current.function, function());
        assert_eq!(current.code.id, "code2");
        assert_eq!(current.base.digest, "digest of base2");
        assert_eq!(db.release(&current.release).await.unwrap().unwrap().object.id, "root");
    })
    .await;
}

#[tokio::test]
async fn another_org_does_not_see_a_functions_versions() {
    with_function(async |db| {
        assert_eq!(db.versions(&FunctionKey { org: "other".into(), ..function() }).await.unwrap(), []);
    })
    .await;
}

#[tokio::test]
async fn removing_a_function_frees_the_objects_of_all_its_versions() {
    with_function(async |db| {
        deploy(db, 2).await;
        db.remove_function(&function(), false).await.unwrap();
        assert_eq!(db.current_versions().await.unwrap(), []);

        let dead = dead_objects(db).await;
        assert_eq!(dead, ["base1", "base2", "code1", "code2"]);
        for id in dead {
            db.remove_object(&id).await.unwrap();
        }
        assert!(dead_objects(db).await.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_toolkit_stays_for_as_long_as_a_base_snapshot_needs_it() {
    with_function(async |db| {
        db.add_toolkit("kit2", &pending(db, "tools2").await).await.unwrap();
        assert_eq!(db.toolkit(Some("kit1")).await.unwrap().unwrap().id, "tools1");

        db.replace_base("base1", &pending(db, "rebuilt").await, "kit2").await.unwrap();
        db.add_toolkit("kit3", &pending(db, "tools3").await).await.unwrap();
        assert_eq!(dead_objects(db).await, ["base1", "tools1"]);
    })
    .await;
}

#[tokio::test]
async fn a_base_snapshot_cannot_be_replaced_twice() {
    with_function(async |db| {
        db.replace_base("base1", &pending(db, "rebuilt").await, "kit1").await.unwrap();
        assert!(db.replace_base("base1", &pending(db, "late").await, "kit1").await.is_err());
    })
    .await;
}
