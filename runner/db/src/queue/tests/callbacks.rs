//! Callbacks are added with the outcomes that they report, and are claimed as invocations are.

use super::*;
use crate::{CallbackClaim, CallbackLane, CallbackOutcome, CallbackSubject, CallbackTarget, EventType, Subscription};

fn target() -> CallbackTarget {
    CallbackTarget { url: "https://example.com/".into(), secret: None }
}

/// Runs an invocation that has a callback to its end at time 1, and returns its id.
async fn end_with_callback(db: &Db, result: AttemptResult) -> String {
    let mut new = arrival(Trigger::Async, "", "");
    new.callback = Some(target());
    admit(db, 0, &[new]).await;
    let claim = claim(db, 0, Pool).await.remove(0);
    finish(db, 1, &claim, result).await;
    claim.id
}

async fn claim_callbacks(db: &Db, time: i64) -> Vec<CallbackClaim> {
    db.exchange_callbacks(&[], &[(CallbackLane::of_function(&function()), 9)], time).await.unwrap()
}

async fn record(db: &Db, claim: &CallbackClaim, result: AttemptResult) {
    let outcome = CallbackOutcome { claim: claim.clone(), result, error: String::new() };
    db.exchange_callbacks(&[outcome], &[], 2).await.unwrap();
}

#[tokio::test]
async fn only_an_invocation_that_has_ended_gets_its_callback() {
    with_function(async |db| {
        end_with_callback(db, AttemptResult::RetryAt(99)).await;
        let ended = end_with_callback(db, AttemptResult::Failed).await;
        let subjects: Vec<_> = claim_callbacks(db, 1).await.into_iter().map(|claim| claim.subject).collect();
        assert_eq!(subjects, [CallbackSubject::Invocation(ended)]);
    })
    .await;
}

#[tokio::test]
async fn another_host_takes_a_callback_over_when_its_lease_ends() {
    with_function(async |db| {
        let id = end_with_callback(db, AttemptResult::Succeeded).await;
        let first = claim_callbacks(db, 1).await.remove(0);
        assert!(claim_callbacks(&other_host(db), LEASE_MILLIS).await.is_empty());
        assert_eq!(claim_callbacks(&other_host(db), LEASE_MILLIS + 1).await[0].attempt, 2);

        record(db, &first, AttemptResult::Failed).await;
        assert_eq!(db.callback_progress(&id).await.unwrap().unwrap().state, InvocationState::Running);
    })
    .await;
}

#[tokio::test]
async fn a_restart_frees_the_hosts_own_callbacks() {
    with_function(async |db| {
        end_with_callback(db, AttemptResult::Succeeded).await;
        claim_callbacks(db, 1).await;
        other_host(db).release_own_callbacks(2).await.unwrap();
        assert!(claim_callbacks(db, 2).await.is_empty());
        db.release_own_callbacks(2).await.unwrap();
        assert_eq!(claim_callbacks(db, 2).await.len(), 1);
    })
    .await;
}

#[tokio::test]
async fn an_old_success_is_kept_until_its_callback_has_been_sent() {
    with_function(async |db| {
        end_with_callback(db, AttemptResult::Succeeded).await;
        let delete_all = async || db.delete_old_successes(&function(), now() + 1000).await.unwrap();
        assert!(!delete_all().await);
        record(db, &claim_callbacks(db, 1).await[0], AttemptResult::Succeeded).await;
        assert!(delete_all().await);
    })
    .await;
}

async fn subscribe(db: &Db) {
    let subscription = Subscription { name: "ops".into(), target: target(), events: EventType::ALL.into() };
    db.set_subscription(DEFAULT_ORG, &subscription).await.unwrap();
}

#[tokio::test]
async fn each_lane_is_listed_once_with_its_earliest_time() {
    with_function(async |db| {
        assert_eq!(db.next_callbacks().await.unwrap(), []);
        subscribe(db).await;
        end_with_callback(db, AttemptResult::Failed).await;
        end_with_callback(db, AttemptResult::Failed).await;

        let next = db.next_callbacks().await.unwrap();

        assert_eq!(next.len(), 2);
        assert_eq!(next[0], (CallbackLane::of_function(&function()), 1));
        assert_eq!(next[1].0, CallbackLane::of_subscription(DEFAULT_ORG, "ops"));
    })
    .await;
}

#[tokio::test]
async fn a_subscription_keeps_only_its_newest_undelivered_events() {
    with_function(async |db| {
        subscribe(db).await;
        for _ in 0..3 {
            db.set_current_version(&function(), 1).await.unwrap();
        }
        assert!(db.trim_events(3).await.unwrap().is_empty());
        assert_eq!(db.trim_events(2).await.unwrap(), [(DEFAULT_ORG.into(), "ops".into())]);
        assert_eq!(db.undelivered_events(DEFAULT_ORG, "ops").await.unwrap().pending, 2);
    })
    .await;
}
