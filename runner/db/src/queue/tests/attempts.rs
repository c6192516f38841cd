//! What becomes of an invocation after each kind of result.

use super::*;

#[tokio::test]
async fn an_invocation_that_is_put_back_loses_no_attempt() {
    with_function(async |db| {
        finish(db, 1, &start_one(db).await, AttemptResult::PutBackUntil(10)).await;
        let again = claim(db, 10, Pool).await.remove(0);
        assert_eq!((again.attempt, again.failures), (1, 0));
    })
    .await;
}

#[tokio::test]
async fn a_retry_waits_until_it_is_due_and_counts_the_failure() {
    with_function(async |db| {
        finish(db, 1, &start_one(db).await, AttemptResult::RetryAt(50)).await;
        assert!(claim(db, 49, Pool).await.is_empty());
        let second = claim(db, 50, Pool).await.remove(0);
        assert_eq!((second.attempt, second.failures), (2, 1));
    })
    .await;
}

#[tokio::test]
async fn the_backlog_counts_a_running_invocation_from_its_arrival() {
    with_function(async |db| {
        admit(db, 10, &[arrival(Trigger::Async, "", "")]).await;
        claim(db, 50, Pool).await;
        assert_eq!(
            db.backlog(&function()).await.unwrap(),
            Backlog { queued: 0, running: 1, since: Some(10), ..Backlog::default() }
        );
    })
    .await;
}

#[tokio::test]
async fn a_failed_invocation_is_not_deleted_with_old_successes() {
    with_function(async |db| {
        finish(db, 1, &start_one(db).await, AttemptResult::Failed).await;
        assert!(!db.delete_old_successes(&function(), now() + 1000).await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn a_function_with_a_failed_invocation_is_removed_only_by_force() {
    with_function(async |db| {
        finish(db, 1, &start_one(db).await, AttemptResult::Failed).await;
        assert_eq!(db.remove_function(&function(), false).await.unwrap(), Some((0, 1)));
        assert_eq!(db.remove_function(&function(), true).await.unwrap(), None);
    })
    .await;
}

#[tokio::test]
async fn a_failed_invocation_that_is_retried_starts_with_no_failures() {
    with_function(async |db| {
        let first = start_one(db).await;
        finish(db, 1, &first, AttemptResult::Failed).await;
        at(db, 2, async |queue| queue.retry(&first.id).await).await;
        let second = claim(db, 2, Pool).await.remove(0);
        assert_eq!((second.attempt, second.failures), (2, 0));

        finish(db, 3, &second, AttemptResult::Succeeded).await;
        let counters = at(db, 4, async |queue| Ok(queue.counters)).await;
        assert_eq!(
            counters,
            QueueCounters { arrivals: 2, unfinished: 0, failed: 0, bytes: 0, delayed: 0, delayed_bytes: 0 }
        );
    })
    .await;
}

#[tokio::test]
async fn a_success_deletes_the_request_and_keeps_the_response() {
    with_function(async |db| {
        let first = start_one(db).await;
        finish(db, 1, &first, AttemptResult::Succeeded).await;
        assert_eq!(db.message(&first.id, MessageKind::Request, ALL_BYTES).await.unwrap(), None);
        assert_eq!(db.message(&first.id, MessageKind::Response, ALL_BYTES).await.unwrap(), Some(Message::default()));
    })
    .await;
}

#[tokio::test]
async fn a_success_is_deleted_with_its_response_once_it_is_old() {
    with_function(async |db| {
        let first = start_one(db).await;
        let ended_at = now() + 1000;
        finish(db, ended_at, &first, AttemptResult::Succeeded).await;
        assert!(!db.delete_old_successes(&function(), ended_at).await.unwrap());

        assert!(db.delete_old_successes(&function(), ended_at + 1).await.unwrap());
        assert!(db.invocation(DEFAULT_ORG, &first.id).await.unwrap().is_none());
        assert_eq!(db.message(&first.id, MessageKind::Response, ALL_BYTES).await.unwrap(), None);
    })
    .await;
}
