//! Tests of the queue. Each runs on SQLite and on PostgreSQL, and passes in the time instead of reading a clock.

mod admission;
mod attempts;
mod callbacks;
mod delays;
mod hosts;
mod sessions;

use hearth_model::DEFAULT_ORG;
use hearth_model::clock::now;
use hyper::HeaderMap;

use super::InvocationKind::{Pool, Sessions};
use super::*;
use crate::testing::{function, with_function};
use crate::{Backlog, Trigger};

const LIMIT: BacklogLimit = BacklogLimit { count: 1000, bytes: 1 << 20 };
const ALL_BYTES: i32 = i32::MAX;

/// Returns an invocation whose request holds every byte value. An empty `key` or `session` means none.
fn arrival(trigger: Trigger, key: &str, session: &str) -> NewInvocation {
    let headers = HeaderMap::from_iter([(hyper::header::COOKIE, b"it's \xff"[..].try_into().unwrap())]);
    let mut new = NewInvocation::new(trigger, "", Message::request("PUT", "/a", &headers, (0..=255).collect()), LIMIT);
    new.session = session.into();
    if key.is_empty() { new } else { new.with_dedupe_key(&function(), "", key.as_bytes()) }
}

/// Runs `work` in a transaction on the example function's queue, at the given time.
async fn at<T>(db: &Db, time: i64, work: impl AsyncFnOnce(&mut Queue) -> Result<T>) -> T {
    let mut queue = db.queue(&function(), || time).await.unwrap().unwrap();
    let outcome = work(&mut queue).await.unwrap();
    queue.commit().await.unwrap();
    outcome
}

async fn admit(db: &Db, time: i64, arrivals: &[NewInvocation]) -> Vec<Admission> {
    at(db, time, async |queue| queue.admit(arrivals).await).await
}

async fn claim(db: &Db, time: i64, kind: InvocationKind) -> Vec<Claim> {
    at(db, time, async |queue| queue.claim(kind, 9).await).await
}

/// Records an attempt's result, with an error text that holds a NUL.
async fn finish(db: &Db, time: i64, claim: &Claim, result: AttemptResult) {
    let outcome = Outcome { claim: claim.clone(), result, error: "a \0 b".into(), response: Some(Message::default()) };
    at(db, time, async |queue| queue.record_outcomes(&[outcome]).await).await;
}

fn ids(claims: &[Claim]) -> Vec<&str> {
    claims.iter().map(|claim| &*claim.id).collect()
}

/// Queues one invocation with the key `k` at time 0, and begins its first attempt.
async fn start_one(db: &Db) -> Claim {
    admit(db, 0, &[arrival(Trigger::Async, "k", "")]).await;
    claim(db, 0, Pool).await.remove(0)
}

/// Queues a webhook delivery for each session name, with its index as its key. Returns the ids.
async fn admit_to_sessions(db: &Db, sessions: &[&str]) -> Vec<String> {
    let mut arrivals = Vec::new();
    for (index, session) in sessions.iter().enumerate() {
        arrivals.push(arrival(Trigger::Webhook, &index.to_string(), session));
    }
    admit(db, 1, &arrivals).await;
    arrivals.into_iter().map(|arrival| arrival.id).collect()
}

/// Checks that these invocations, and only one at a time, become due as each succeeds.
async fn assert_run_in_order(db: &Db, expected: &[&str]) {
    for id in expected {
        let claims = claim(db, 7, Sessions).await;
        assert_eq!(ids(&claims), [*id]);
        finish(db, 7, &claims[0], AttemptResult::Succeeded).await;
    }
}

fn other_host(db: &Db) -> Db {
    Db { node: "node-b".into(), ..db.clone() }
}

fn hundred_deliveries() -> Vec<NewInvocation> {
    (0..100).map(|key| arrival(Trigger::Webhook, &key.to_string(), "")).collect()
}

fn with_limit(key: &str, count: i64, bytes: i64) -> NewInvocation {
    let mut new = arrival(Trigger::Async, key, "");
    new.limit = BacklogLimit { count, bytes };
    new
}
