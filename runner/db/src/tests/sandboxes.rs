//! Sandboxes and their snapshots.

use hearth_model::DEFAULT_ORG;
use hearth_model::config::{DEFAULT_LIMITS, SandboxSettings, Timers};

use crate::testing::*;
use crate::*;

/// Records a running session of version 1 of the example function.
pub(super) async fn add_session(db: &Db) -> SandboxRecord {
    let settings = SandboxSettings {
        durable: Default::default(),
        background_millis: 0,
        declined_version: None,
        term: None,
        has_public_ports: false,
        own_secrets: Default::default(),
        copy_of: None,
        rules: Default::default(),
        first_session: None,
        repository: None,
        dir: String::new(),
        template: "base".into(),
        user: "root".into(),
        env: [].into(),
        limits: DEFAULT_LIMITS,
        timers: Timers::SESSION,
        labels: [].into(),
    };
    let session = SandboxRecord {
        saved_delta: 0,
        before_upgrade: None,
        id: "sb-1".into(),
        org: DEFAULT_ORG.into(),
        owner: "node-a".into(),
        epoch: 2,
        state: RecordedState::Running,
        start: "warm".into(),
        session: Some("'".into()),
        snapshot: None,
        wakes_from: WakesFrom::Memory,
        spec: SandboxSpec {
            function: Some((function().name, 1)),
            release: "r1".into(),
            toolkit: "kit1".into(),
            settings,
        },
        notices: PendingNotices { recovered: Some("none".into()), ..PendingNotices::default() },
        active_at: 1 << 40,
        created_at: 1,
    };
    db.add_sandboxes(std::slice::from_ref(&session)).await.unwrap();
    session
}

/// Records an automatic snapshot of a sandbox, and returns the sandbox's new record.
async fn add_snapshot(db: &Db, id: &str, sandbox: &SandboxRecord) -> Result<SandboxRecord> {
    let written = pending(db, id).await;
    let snapshot = SnapshotRecord {
        object: written.object.clone(),
        org: sandbox.org.clone(),
        sandbox: sandbox.id.clone(),
        kind: SnapshotKind::Full,
        name: None,
        retention: Retention::Automatic,
        parent: None,
        spec: sandbox.spec.clone(),
        logical_bytes: 1 << 40,
        stored_bytes: 1,
        created_at: 2,
    };
    let saved = SandboxRecord { snapshot: Some(snapshot.clone()), ..sandbox.clone() };
    db.add_snapshot(&snapshot, &written, &saved).await?;
    Ok(saved)
}

#[tokio::test]
async fn sandboxes_read_back_as_they_were_written() {
    with_function(async |db| {
        let session = add_session(db).await;
        let spec = SandboxSpec { function: None, ..session.spec.clone() };
        let plain = SandboxRecord { id: "sb-2".into(), session: None, spec, ..session.clone() };
        db.add_sandboxes(std::slice::from_ref(&plain)).await.unwrap();
        let saved_session = add_snapshot(db, "first", &session).await.unwrap();

        let mut found = db.own_sandboxes().await.unwrap();
        found.sort_by_key(|record| record.id.clone());
        assert_eq!(found, [saved_session, plain]);
    })
    .await;
}

#[tokio::test]
async fn a_session_cannot_have_a_second_sandbox() {
    with_function(async |db| {
        let session = add_session(db).await;
        assert!(db.add_sandboxes(&[SandboxRecord { id: "sb-2".into(), ..session }]).await.is_err());
    })
    .await;
}

#[tokio::test]
async fn a_write_with_an_old_epoch_changes_nothing() {
    with_function(async |db| {
        let session = add_session(db).await;
        assert!(add_snapshot(db, "stale", &SandboxRecord { epoch: 1, ..session.clone() }).await.is_err());
        assert_eq!(db.snapshot(DEFAULT_ORG, "stale").await.unwrap(), None);
        assert_eq!(db.own_sandboxes().await.unwrap(), [session]);
    })
    .await;
}

#[tokio::test]
async fn only_a_sandboxs_last_automatic_snapshot_is_kept() {
    with_function(async |db| {
        let session = add_session(db).await;
        add_snapshot(db, "first", &session).await.unwrap();
        add_snapshot(db, "second", &session).await.unwrap();
        assert_eq!(db.collect_unused_snapshots().await.unwrap(), ["first"]);
        assert_eq!(dead_objects(db).await, ["first"]);
    })
    .await;
}

#[tokio::test]
async fn a_session_keeps_its_old_version() {
    with_function(async |db| {
        add_session(db).await;
        for number in 2..=KEPT_VERSIONS + 2 {
            deploy(db, number).await;
        }
        assert_eq!(dead_objects(db).await, ["base2", "code2"]);
    })
    .await;
}

#[tokio::test]
async fn a_function_with_a_session_is_not_removed_without_force() {
    with_function(async |db| {
        add_session(db).await;
        assert!(db.remove_function(&function(), false).await.is_err());
    })
    .await;
}

#[tokio::test]
async fn a_running_session_uses_its_code_and_its_toolkit() {
    with_function(async |db| {
        add_session(db).await;
        let mut layers = db.layers_in_use().await.unwrap();
        layers.sort();
        assert_eq!(layers, ["code1", "toolkit-kit1"]);
    })
    .await;
}

#[tokio::test]
async fn a_delta_of_an_old_epoch_is_refused() {
    with_function(async |db| {
        let session = add_session(db).await;
        assert!(db.add_delta(&session.org, &session.id, session.epoch - 1, 1, b"late").await.is_err());
        assert_eq!(db.last_delta(&session.id).await.unwrap(), 0);
    })
    .await;
}

#[tokio::test]
async fn a_delta_can_be_committed_again() {
    with_function(async |db| {
        let session = add_session(db).await;
        for content in [b"first", b"again"] {
            db.add_delta(&session.org, &session.id, session.epoch, 1, content).await.unwrap();
        }
        assert_eq!(db.deltas(&session.id, 1..=9).await.unwrap(), [b"again"]);
    })
    .await;
}

#[tokio::test]
async fn a_snapshot_removes_only_the_deltas_that_it_holds() {
    with_function(async |db| {
        let session = add_session(db).await;
        for number in 1..=3 {
            db.add_delta(&session.org, &session.id, session.epoch, number, &[number as u8]).await.unwrap();
        }
        add_snapshot(db, "first", &SandboxRecord { saved_delta: 2, ..session.clone() }).await.unwrap();
        assert_eq!(db.deltas(&session.id, 1..=9).await.unwrap(), [[3]]);
    })
    .await;
}

#[tokio::test]
async fn a_stale_record_does_not_undo_a_snapshot_that_has_replaced_deltas() {
    with_function(async |db| {
        let stale = add_session(db).await;
        let saved = add_snapshot(db, "first", &SandboxRecord { saved_delta: 2, ..stale.clone() }).await.unwrap();
        db.update_sandbox(&stale).await.unwrap();
        assert_eq!(db.own_sandboxes().await.unwrap(), [saved]);
    })
    .await;
}

#[tokio::test]
async fn the_snapshot_from_before_an_upgrade_is_kept_until_it_is_deleted() {
    with_function(async |db| {
        let session = add_session(db).await;
        add_snapshot(db, "first", &session).await.unwrap();
        add_snapshot(db, "second", &SandboxRecord { before_upgrade: Some("first".into()), ..session }).await.unwrap();
        assert_eq!(db.collect_unused_snapshots().await.unwrap(), [""; 0]);
        db.delete_snapshot("first").await.unwrap();
        assert_eq!(db.collect_unused_snapshots().await.unwrap(), ["first"]);
    })
    .await;
}

#[test]
fn retentions_are_stored_under_the_words_that_queries_use() {
    let all = [Retention::Named, Retention::Held, Retention::Automatic, Retention::Deleted];
    assert_eq!(all.map(enum_name), ["named", "held", "automatic", "deleted"]);
}
