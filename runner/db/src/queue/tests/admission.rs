//! Which arrivals are queued, and how they read back.

use super::*;

#[tokio::test]
async fn a_second_arrival_with_the_same_key_is_a_duplicate() {
    with_function(async |db| {
        let arrivals = [arrival(Trigger::Async, "k", ""), arrival(Trigger::Async, "k", "")];
        let id = &arrivals[0].id;
        assert_eq!(admit(db, 0, &arrivals).await, [Admission::Queued(id.clone()), Admission::Known(id.clone())]);
    })
    .await;
}

#[tokio::test]
async fn a_failed_async_invocation_still_has_its_key() {
    with_function(async |db| {
        let first = start_one(db).await;
        finish(db, 1, &first, AttemptResult::Failed).await;
        assert_eq!(admit(db, 2, &[arrival(Trigger::Async, "k", "")]).await, [Admission::Known(first.id)]);
    })
    .await;
}

#[tokio::test]
async fn a_request_reads_back_byte_for_byte() {
    with_function(async |db| {
        let arrivals = [arrival(Trigger::Async, "", "")];
        admit(db, 0, &arrivals).await;
        let stored = db.message(&arrivals[0].id, MessageKind::Request, ALL_BYTES).await.unwrap().unwrap();
        assert_eq!(stored, arrivals[0].request);
        assert_eq!(stored.headers()["cookie"].as_bytes(), b"it's \xff");
    })
    .await;
}

#[tokio::test]
async fn the_backlog_is_limited_by_count_and_by_bytes() {
    with_function(async |db| {
        let arrivals =
            [with_limit("a", 1, 999), with_limit("b", 1, 999), with_limit("c", 9, 500), with_limit("d", 9, 999)];
        let queued = |index: usize| Admission::Queued(arrivals[index].id.clone());
        assert_eq!(admit(db, 1, &arrivals).await, [queued(0), Admission::Full, Admission::Full, queued(3)]);
    })
    .await;
}

#[tokio::test]
async fn a_full_backlog_still_recognises_a_duplicate() {
    with_function(async |db| {
        let arrivals = [with_limit("a", 1, 999), with_limit("a", 1, 999)];
        assert_eq!(admit(db, 1, &arrivals).await[1], Admission::Known(arrivals[0].id.clone()));
    })
    .await;
}

#[tokio::test]
async fn invocations_of_different_states_are_listed_in_pages_newest_first() {
    with_function(async |db| {
        let arrivals = [arrival(Trigger::Async, "", ""), arrival(Trigger::Async, "", "")];
        admit(db, 1, &arrivals).await;
        at(db, 1, async |queue| queue.claim(Pool, 1).await).await;

        let page = async |before| db.invocation_ids(&[function()], &InvocationState::ALL, before, 1).await.unwrap();
        let older = arrivals[0].id.as_str().min(&arrivals[1].id);
        let newer = arrivals[0].id.as_str().max(&arrivals[1].id);
        assert_eq!(page("").await, [newer]);
        assert_eq!(page(newer).await, [older]);
        assert!(page(older).await.is_empty());
    })
    .await;
}
