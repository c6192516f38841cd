//! Every test runs on SQLite and on PostgreSQL.

use hearth_model::config::{DEFAULT_LIMITS, SandboxSettings, Timers};
use hearth_model::{DEFAULT_ORG, FunctionKey};

use super::testing::*;
use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_connection_outlasts_the_runtime_that_first_asked_for_it() {
    let db = Db::open(&hearth_harness::fresh_postgres_database(), "node-a").await.unwrap();
    let on_worker = move || {
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(async { futures_util::future::try_join_all((0..4).map(|_| db.begin())).await.unwrap() })
    };
    for transaction in tokio::task::spawn_blocking(move || std::thread::spawn(on_worker).join().unwrap()).await.unwrap()
    {
        transaction.commit().await.unwrap();
    }
}

#[tokio::test]
async fn versions_are_kept_rolled_back_pruned_and_removed() {
    on_both(async |db, url| {
        prepare(db).await;
        for number in 1..=KEPT_VERSIONS + 1 {
            deploy(db, number).await;
        }
        assert_eq!(dead_objects(db).await, ["base1", "code1"]);
        db.set_current_version(&function(), 4).await.unwrap();

        let reopened = Db::open(url, "node-a").await.unwrap();
        let [current] = &reopened.current_versions().await.unwrap()[..] else { panic!("not one function") };
        assert_eq!((current.number, &current.settings, &current.function), (4, &example_settings(), &function()));
        assert_eq!(
            (
                &*current.code.id,
                &*current.base.digest,
                &*db.release(&current.release).await.unwrap().unwrap().object.id
            ),
            ("code4", "digest of base4", "root")
        );
        let numbers: Vec<_> = db.versions(&function()).await.unwrap().iter().map(|version| version.number).collect();
        assert_eq!(numbers, (2..=KEPT_VERSIONS + 1).rev().collect::<Vec<_>>());
        assert_eq!(db.versions(&FunctionKey { org: "other".into(), ..function() }).await.unwrap(), []);

        db.remove_function(&function(), false).await.unwrap();
        assert_eq!(db.current_versions().await.unwrap(), []);
        let dead = dead_objects(db).await;
        assert_eq!(dead.len() as i64, 2 * (KEPT_VERSIONS + 1));
        for id in dead {
            db.forget_object(&id).await.unwrap();
        }
        assert!(dead_objects(db).await.is_empty());
    })
    .await;
}

#[tokio::test]
async fn an_abandoned_object_cannot_be_published_and_a_published_one_cannot_be_abandoned() {
    on_both(async |db, _| {
        prepare(db).await;
        let code = pending(db, "code").await;
        let base = pending(db, "base").await;
        db.abandon_object("base").await.unwrap();
        assert!(add(db, 1, &code, &base).await.is_err());
        assert_eq!(db.current_versions().await.unwrap(), []);
        db.abandon_object("root").await.unwrap();
        db.abandon_own_pending_objects().await.unwrap();
        assert_eq!(dead_objects(db).await, ["base", "code"]);
    })
    .await;
}

#[tokio::test]
async fn a_toolkit_stays_for_as_long_as_a_snapshot_needs_it() {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        db.add_toolkit("kit2", &pending(db, "tools2").await).await.unwrap();
        assert_eq!(db.toolkit(Some("kit1")).await.unwrap().unwrap().id, "tools1");
        db.replace_base("base1", &pending(db, "rebuilt").await, "kit2").await.unwrap();
        assert!(db.replace_base("base1", &pending(db, "late").await, "kit2").await.is_err());
        db.add_toolkit("kit3", &pending(db, "tools3").await).await.unwrap();
        assert_eq!(dead_objects(db).await, ["base1", "tools1"]);
    })
    .await;
}

#[tokio::test]
async fn a_new_operator_key_replaces_the_old() {
    on_both(async |db, _| {
        for digest in ["old", "new", "new"] {
            db.set_operator_key(digest).await.unwrap();
        }
        assert_eq!(db.key("old").await.unwrap(), None);
        assert_eq!(db.keys(DEFAULT_ORG).await.unwrap(), [db.key("new").await.unwrap().unwrap()]);
    })
    .await;
}

#[tokio::test]
async fn another_nodes_database_and_a_newer_schema_are_refused() {
    on_both(async |db, url| {
        let refusal = async |node| Db::open(url, node).await.err().unwrap().to_string();
        assert!(refusal("node-b").await.contains("another data dir"));
        query("UPDATE _sqlx_migrations SET version = 999 WHERE version = 1").execute(&db.pool).await.unwrap();
        assert!(refusal("node-a").await.contains("schema 999"));
    })
    .await;
}

#[tokio::test]
async fn a_writers_pins_outlast_its_parent_and_only_within_one_org() {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        db.add_key(&KeyRecord::new("other", ""), "digest", true).await.unwrap();
        assert_eq!(db.reserve_object("other", "theirs", Some("base1")).await.unwrap(), None);
        assert_eq!(db.reserve_object(DEFAULT_ORG, "child", Some("base1")).await.unwrap(), Some(vec![]));
        db.remove_function(&function(), false).await.unwrap();
        assert_eq!(db.reserve_object(DEFAULT_ORG, "late", Some("base1")).await.unwrap(), None);
        for id in dead_objects(db).await {
            db.forget_object(&id).await.unwrap();
        }
        assert_eq!(db.dead_packs().await.unwrap(), ["code1/pack-0"]);
        db.forget_object("child").await.unwrap();
        assert_eq!(db.dead_packs().await.unwrap(), ["base1/pack-0", "code1/pack-0"]);
    })
    .await;
}

#[tokio::test]
async fn a_session_keeps_its_version_and_its_last_snapshot_and_an_old_epoch_changes_nothing() {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        let settings = SandboxSettings {
            term: None,
            has_public_ports: false,
            own_secrets: Default::default(),
            rules: Default::default(),
            first_session: None,
            dir: String::new(),
            template: "base".into(),
            user: "root".into(),
            env: [].into(),
            limits: DEFAULT_LIMITS,
            timers: Timers::SESSION,
            labels: [].into(),
        };
        let lineage = SandboxSpec {
            function: Some((function().name, 1)),
            release: "r1".into(),
            toolkit: "kit1".into(),
            settings,
        };
        let id = "sb-1".into();
        let org = DEFAULT_ORG.into();
        let owner = "node-a".into();
        let start = "warm".into();
        let mut session = SandboxRecord {
            news: PendingNotices { recovered: Some("none".into()), ..PendingNotices::default() },
            id,
            org,
            owner,
            epoch: 2,
            state: State::Running,
            start,
            session: Some("'".into()),
            snapshot: None,
            wakes_from: WakesFrom::Memory,
            lineage,
            active_at: 1 << 40,
            created_at: 1,
        };
        let plain = SandboxRecord {
            id: "sb-2".into(),
            session: None,
            lineage: SandboxSpec { function: None, ..session.lineage.clone() },
            ..session.clone()
        };
        db.add_sandboxes(&[plain.clone(), session.clone()]).await.unwrap();
        assert!(db.add_sandboxes(&[SandboxRecord { id: "sb-3".into(), ..session.clone() }]).await.is_err());
        let save = async |id: &str, session: &SandboxRecord| {
            let written = pending(db, id).await;
            let snapshot = SnapshotRecord {
                object: written.object.clone(),
                org: session.org.clone(),
                sandbox: session.id.clone(),
                kind: Kind::Full,
                name: None,
                keeping: Keeping::Automatic,
                parent: None,
                lineage: session.lineage.clone(),
                logical_bytes: 1 << 40,
                stored_bytes: 1,
                created_at: 2,
            };
            let saved = SandboxRecord { snapshot: Some(snapshot.clone()), ..session.clone() };
            db.add_snapshot(&snapshot, &written, &saved).await.map(|()| saved)
        };
        for id in ["first", "second"] {
            session = save(id, &session).await.unwrap();
        }
        assert!(save("stale", &SandboxRecord { epoch: 1, ..session.clone() }).await.is_err());
        for number in 2..=KEPT_VERSIONS + 2 {
            deploy(db, number).await;
        }
        assert_eq!(db.condemn_unused_snapshots().await.unwrap(), ["first"]);
        assert_eq!(dead_objects(db).await, ["base2", "code2", "first"]);
        assert!(db.remove_function(&function(), false).await.is_err());
        let mut found = db.own_sandboxes().await.unwrap();
        found.sort_by_key(|record| record.id.clone());
        assert_eq!(found, [session, plain]);
        assert_eq!(db.layers_in_use().await.unwrap().len(), 2);
    })
    .await;
}

#[tokio::test]
async fn the_cache_of_builds_keeps_its_newest_200_for_seven_days() {
    on_both(async |db, _| {
        let age = async |key: &str, millis: i64| {
            let update = sqlx::query("UPDATE build_cache SET used_at = used_at - $1 WHERE key = $2");
            update.bind(millis).bind(key).execute(&db.writer).await.unwrap();
        };
        for key in (0..=200).map(|number| number.to_string()) {
            assert!(dead_objects(db).await.is_empty());
            db.add_step(DEFAULT_ORG, &key, &pending(db, &key).await).await.unwrap();
            age("0", 1).await;
        }
        assert_eq!(dead_objects(db).await, ["0"]);
        age("1", 7 * 86_400_000 + 1).await;
        age("2", 7 * 86_400_000 - 600_000).await;
        db.condemn_unused_releases().await.unwrap();
        assert_eq!(dead_objects(db).await, ["0", "1"]);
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
        assert_eq!(db.condemn_unused_releases().await.unwrap(), Vec::<String>::new());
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
