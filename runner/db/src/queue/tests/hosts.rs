//! Two hosts that share one queue.

use std::collections::HashSet;

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn a_delivery_that_reaches_two_hosts_is_queued_once() {
    with_function(async |db| {
        let other = other_host(db);
        let ours = hundred_deliveries();
        let theirs = hundred_deliveries();
        let (first, second) = tokio::join!(admit(db, 0, &ours), admit(&other, 0, &theirs));
        let queued = first.iter().chain(&second).filter(|admission| matches!(admission, Admission::Queued(_)));
        assert_eq!(queued.count(), 100);
    })
    .await;
}

#[tokio::test]
async fn each_invocation_is_claimed_by_exactly_one_host() {
    with_function(async |db| {
        admit(db, 0, &hundred_deliveries()).await;
        let hosts = [db, &other_host(db)];
        let claims = join_all((0..12).map(|turn| claim(hosts[turn % 2], 0, Pool))).await.concat();
        assert_eq!(claims.len(), 100);
        assert_eq!(HashSet::<_>::from_iter(ids(&claims)).len(), 100);
    })
    .await;
}

#[tokio::test]
async fn another_host_takes_over_only_after_the_renewed_lease_has_ended() {
    with_function(async |db| {
        let other = &other_host(db);
        let first = start_one(db).await;
        at(db, 20_000, async |queue| queue.renew(&first).await).await;
        assert!(claim(other, 49_999, Pool).await.is_empty());
        assert_eq!(claim(other, 50_000, Pool).await[0].attempt, 2);
    })
    .await;
}

#[tokio::test]
async fn the_outcome_of_an_attempt_that_was_taken_over_is_ignored() {
    with_function(async |db| {
        let first = start_one(db).await;
        claim(&other_host(db), 50_000, Pool).await;
        finish(db, 50_001, &first, AttemptResult::Failed).await;
        assert_eq!(db.backlog(&function()).await.unwrap().running, 1);
    })
    .await;
}

#[tokio::test]
async fn a_host_that_starts_leaves_other_hosts_attempts_alone() {
    with_function(async |db| {
        start_one(db).await;
        at(&other_host(db), 1, async |queue| queue.release_own().await).await;
        assert!(claim(db, 1, Pool).await.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_host_that_starts_queues_its_own_attempts_again_without_a_failure() {
    with_function(async |db| {
        start_one(db).await;
        at(db, 1, async |queue| queue.release_own().await).await;
        assert_eq!(claim(&other_host(db), 1, Pool).await[0].failures, 0);
    })
    .await;
}
