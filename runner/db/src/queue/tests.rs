//! Every test runs on SQLite and on PostgreSQL, on a clock of its own.

use std::collections::HashSet;

use hearth_model::DEFAULT_ORG;
use hearth_model::clock::now;
use hyper::HeaderMap;

use super::*;
use crate::testing::{deploy, function, on_both, prepare};
use crate::{Backlog, Trigger};

const ROOM: Room = Room { count: 1000, bytes: 1 << 20 };
const ALL_BYTES: i32 = i32::MAX;

fn new(trigger: Trigger, key: &str, session: &str) -> NewInvocation {
    let headers = HeaderMap::from_iter([(hyper::header::COOKIE, b"it's \xff"[..].try_into().unwrap())]);
    let mut new = NewInvocation::new(trigger, "", Message::request("PUT", "/a", &headers, (0..=255).collect()), ROOM);
    new.session = session.into();
    if key.is_empty() { new } else { new.known_by(&function(), "", key.as_bytes()) }
}

async fn at<T>(db: &Db, time: i64, work: impl AsyncFnOnce(&mut Queue) -> Result<T>) -> T {
    let mut queue = db.queue(&function(), || time).await.unwrap().unwrap();
    let outcome = work(&mut queue).await.unwrap();
    queue.commit().await.unwrap();
    outcome
}

async fn admit(db: &Db, time: i64, arrivals: &[NewInvocation]) -> Vec<Admission> {
    at(db, time, async |queue| queue.admit(arrivals).await).await
}

async fn claim(db: &Db, time: i64, lane: Lane) -> Vec<Claim> {
    at(db, time, async |queue| queue.claim(lane, 9).await).await
}

async fn settle(db: &Db, time: i64, claim: &Claim, verdict: Verdict) {
    let outcome = Outcome { claim: claim.clone(), verdict, error: "a \0 b".into(), response: Some(Message::default()) };
    at(db, time, async |queue| queue.settle(&[outcome]).await).await;
}

fn ids(claims: &[Claim]) -> Vec<&str> {
    claims.iter().map(|claim| &*claim.id).collect()
}

async fn with_function(test: impl AsyncFn(&Db)) {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        test(db).await;
    })
    .await;
}

#[tokio::test]
async fn an_invocation_is_retried_kept_as_failed_revived_and_forgotten_only_once_it_has_succeeded() {
    with_function(async |db| {
        let arrivals = [new(Trigger::Async, "k", ""), new(Trigger::Async, "k", "")];
        let id = &arrivals[0].id;
        let far = now() + 1000;
        assert_eq!(admit(db, 10, &arrivals).await, [Admission::Queued(id.clone()), Admission::Known(id.clone())]);
        let stored = db.message(id, "request", ALL_BYTES).await.unwrap().unwrap();
        assert_eq!((&stored, stored.headers()["cookie"].as_bytes()), (&arrivals[0].request, &b"it's \xff"[..]));

        settle(db, 10, &claim(db, 10, Lane::Pool).await[0], Verdict::PutBackUntil(10)).await;
        settle(db, 10, &claim(db, 10, Lane::Pool).await[0], Verdict::RetryAt(50)).await;
        assert!(claim(db, 49, Lane::Pool).await.is_empty());
        let second = claim(db, 50, Lane::Pool).await.remove(0);
        assert_eq!((second.attempt, second.failures), (2, 1));
        assert_eq!(
            db.backlog(&function()).await.unwrap(),
            Backlog { queued: 0, running: 1, failed: 0, since: Some(10) }
        );
        settle(db, 60, &second, Verdict::Failed).await;
        assert_eq!(admit(db, 70, &arrivals[1..]).await, [Admission::Known(id.clone())]);
        assert!(!db.forget_successes(&function(), far).await.unwrap());
        assert_eq!(db.remove_function(&function(), false).await.unwrap(), Some((0, 1)));

        at(db, 80, async |queue| queue.retry(id).await).await;
        let third = claim(db, 80, Lane::Pool).await.remove(0);
        assert_eq!((third.attempt, third.failures), (3, 0));
        settle(db, far, &third, Verdict::Succeeded).await;
        assert_eq!(
            at(db, 90, async |queue| Ok(queue.tally)).await,
            Tally { arrivals: 2, unfinished: 0, failed: 0, bytes: 0 }
        );
        assert_eq!(db.message(id, "request", ALL_BYTES).await.unwrap(), None);
        assert!(!db.forget_successes(&function(), far).await.unwrap());
        assert_eq!(db.message(id, "response", ALL_BYTES).await.unwrap(), Some(Message::default()));
        assert!(db.forget_successes(&function(), far + 1).await.unwrap());
        assert!(db.invocation(DEFAULT_ORG, id).await.unwrap().is_none());
        assert_eq!(db.message(id, "response", ALL_BYTES).await.unwrap(), None);
    })
    .await;
}

#[tokio::test]
async fn a_sessions_invocations_run_one_at_a_time_in_the_order_of_arrival() {
    with_function(async |db| {
        let arrivals = [("1", "a"), ("2", "b"), ("3", "a"), ("4", "a"), ("5", "a")];
        let arrivals = arrivals.map(|(key, session)| new(Trigger::Webhook, key, session));
        let id = |index: usize| &*arrivals[index].id;
        admit(db, 1, &arrivals[..3]).await;
        admit(db, 1, &arrivals[3..]).await;
        let first = claim(db, 1, Lane::Sessions).await;
        assert_eq!(ids(&first), [id(0), id(1)]);
        settle(db, 2, &first[0], Verdict::RetryAt(5)).await;
        at(db, 3, async |queue| queue.retry(id(2)).await).await;
        assert!(claim(db, 4, Lane::Sessions).await.is_empty());
        settle(db, 5, &claim(db, 5, Lane::Sessions).await[0], Verdict::Failed).await;

        // Sent again, the failed one goes to the back.
        assert_eq!(admit(db, 6, &[new(Trigger::Webhook, "1", "a")]).await, [Admission::Queued(id(0).into())]);
        at(db, 6, async |queue| queue.remove(id(2)).await).await;
        for next in [3, 4, 0] {
            let claims = claim(db, 7, Lane::Sessions).await;
            assert_eq!(ids(&claims), [id(next)]);
            settle(db, 7, &claims[0], Verdict::Succeeded).await;
        }
    })
    .await;
}

#[tokio::test]
async fn hosts_share_the_queue_and_take_over_only_once_a_lease_has_ended() {
    with_function(async |db| {
        let other = &Db { node: "node-b".into(), ..db.clone() };
        let same = || Vec::from_iter((0..100).map(|key| new(Trigger::Webhook, &key.to_string(), "")));
        let ours = same();
        let theirs = same();
        let (one, two) = tokio::join!(admit(db, 0, &ours), admit(other, 0, &theirs));
        assert_eq!(one.iter().chain(&two).filter(|it| matches!(it, Admission::Queued(_))).count(), 100);
        let claims =
            futures_util::future::join_all((0..12).map(|turn| claim([db, other][turn % 2], 0, Lane::Pool))).await;
        let all = claims.concat();
        assert_eq!((all.len(), HashSet::<_>::from_iter(ids(&all)).len()), (100, 100));
        assert_eq!(db.remove_function(&function(), true).await.unwrap(), None);
        deploy(db, 2).await;

        admit(db, 0, &ours[..1]).await;
        let first = claim(db, 0, Lane::Pool).await.remove(0);
        at(other, 0, async |queue| queue.release_own().await).await;
        at(db, 20_000, async |queue| queue.renew(&first).await).await;
        assert!(claim(other, 49_999, Lane::Pool).await.is_empty());
        assert_eq!(claim(other, 50_000, Lane::Pool).await[0].attempt, 2);
        settle(db, 50_001, &first, Verdict::Failed).await;
        assert_eq!(db.backlog(&function()).await.unwrap().running, 1);
        at(other, 50_002, async |queue| queue.release_own().await).await;
        assert_eq!(claim(db, 50_002, Lane::Pool).await[0].failures, 0);
    })
    .await;
}

#[tokio::test]
async fn a_full_backlog_still_recognises_what_it_has_and_is_listed_in_pages() {
    with_function(async |db| {
        let within = |key, count, bytes| {
            let mut new = new(Trigger::Async, key, "");
            new.room = Room { count, bytes };
            new
        };
        let arrivals =
            [within("a", 1, 999), within("b", 1, 999), within("a", 1, 999), within("c", 9, 500), within("d", 9, 999)];
        let [first, last] = [0, 4].map(|index| arrivals[index].id.clone());
        let queued = Admission::Queued;
        let known = Admission::Known(first.clone());
        assert_eq!(
            admit(db, 1, &arrivals).await,
            [queued(first.clone()), Admission::Full, known, Admission::Full, queued(last.clone())]
        );

        at(db, 1, async |queue| queue.claim(Lane::Pool, 1).await).await;
        let page = async |before| db.invocation_ids(&[function()], &InvocationState::ALL, before, 1).await.unwrap();
        let older = (&first).min(&last);
        let newer = (&first).max(&last);
        assert_eq!(
            [page("").await, page(newer).await, page(older).await],
            [vec![newer.clone()], vec![older.clone()], vec![]]
        );
    })
    .await;
}
