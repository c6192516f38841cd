//! The order in which a session's invocations run.

use super::*;

#[tokio::test]
async fn different_sessions_run_at_the_same_time() {
    with_function(async |db| {
        let queued = admit_to_sessions(db, &["a", "b", "a"]).await;
        assert_eq!(ids(&claim(db, 1, Sessions).await), queued[..2]);
    })
    .await;
}

#[tokio::test]
async fn a_sessions_invocations_run_one_at_a_time_in_the_order_of_arrival() {
    with_function(async |db| {
        let queued = admit_to_sessions(db, &["a", "a"]).await;
        let later = [arrival(Trigger::Webhook, "later", "a")];
        admit(db, 1, &later).await;
        assert_run_in_order(db, &[&queued[0], &queued[1], &later[0].id]).await;
    })
    .await;
}

#[tokio::test]
async fn a_manual_retry_does_not_overtake_an_earlier_invocation() {
    with_function(async |db| {
        let queued = admit_to_sessions(db, &["a", "a"]).await;
        finish(db, 2, &claim(db, 1, Sessions).await[0], AttemptResult::RetryAt(5)).await;
        at(db, 3, async |queue| queue.retry(&queued[1]).await).await;
        assert!(claim(db, 4, Sessions).await.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_failed_delivery_that_is_sent_again_goes_to_the_back() {
    with_function(async |db| {
        let queued = admit_to_sessions(db, &["a", "a"]).await;
        finish(db, 2, &claim(db, 1, Sessions).await[0], AttemptResult::Failed).await;
        assert_eq!(admit(db, 6, &[arrival(Trigger::Webhook, "0", "a")]).await, [Admission::Queued(queued[0].clone())]);
        assert_run_in_order(db, &[&queued[1], &queued[0]]).await;
    })
    .await;
}

#[tokio::test]
async fn removing_the_first_invocation_lets_the_next_run() {
    with_function(async |db| {
        let queued = admit_to_sessions(db, &["a", "a"]).await;
        at(db, 2, async |queue| queue.remove(&queued[0]).await).await;
        assert_run_in_order(db, &[&queued[1]]).await;
    })
    .await;
}
