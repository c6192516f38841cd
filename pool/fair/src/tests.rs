//! Tests the shares and the order of grants. Futures are polled by hand, so no test depends on timing.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::*;

/// Takes permits until the org would have to wait.
fn take_all(semaphore: &FairSemaphore, org: &str) -> Vec<Permit> {
    std::iter::from_fn(|| semaphore.try_acquire(org)).collect()
}

/// Asks for a permit, asserts that the request has to wait, and returns the request.
#[track_caller]
fn wait<'a>(semaphore: &'a FairSemaphore, org: &'a str) -> BoxFuture<'a, Permit> {
    let mut request = semaphore.acquire(org).boxed();
    assert!((&mut request).now_or_never().is_none());
    request
}

#[test]
fn each_org_gets_half_of_what_the_others_have_left() {
    let semaphore = FairSemaphore::new(8, Share::Half);
    let held = ["a", "b", "c", "d", "e"].map(|org| take_all(&semaphore, org));
    assert_eq!(held.each_ref().map(Vec::len), [4, 2, 1, 1, 0]);
}

#[test]
fn only_a_request_that_has_not_been_granted_counts_as_a_waiter() {
    let semaphore = FairSemaphore::new(1, Share::All);
    let held = take_all(&semaphore, "a");
    let _request = wait(&semaphore, "b");
    assert!(semaphore.has_waiters());
    assert_eq!(["a", "b"].map(|org| semaphore.has_waiters_of(org)), [false, true]);
    drop(held);
    assert!(!semaphore.has_waiters());
}

#[test]
fn a_share_of_one_gives_each_org_one_permit() {
    let semaphore = FairSemaphore::new(2, Share::One);
    let held = ["a", "b", "c"].map(|org| take_all(&semaphore, org));
    assert_eq!(held.each_ref().map(Vec::len), [1, 1, 0]);
}

#[test]
fn a_free_permit_goes_to_the_org_that_holds_the_fewest() {
    let semaphore = FairSemaphore::new(3, Share::All);
    let mut held = take_all(&semaphore, "busy");
    let _earlier = wait(&semaphore, "busy");
    let later = wait(&semaphore, "quiet");
    held.pop();
    assert!(later.now_or_never().is_some());
}

#[test]
fn orgs_that_hold_equally_many_take_turns() {
    let semaphore = FairSemaphore::new(1, Share::All);
    let mut permit = semaphore.try_acquire("first");
    let mut waiting = Vec::from(["a", "a", "a", "b", "b"].map(|org| (org, wait(&semaphore, org))));
    let mut order = Vec::new();
    while !waiting.is_empty() {
        drop(permit.take());
        let mut granted_at = None;
        for (position, (_, request)) in waiting.iter_mut().enumerate() {
            permit = request.now_or_never();
            if permit.is_some() {
                granted_at = Some(position);
                break;
            }
        }
        let (org, _) = waiting.remove(granted_at.unwrap());
        order.push(org);
    }
    assert_eq!(order, ["a", "b", "a", "b", "a"]);
}

#[test]
fn a_request_that_is_cancelled_while_it_waits_takes_nothing() {
    let semaphore = FairSemaphore::new(1, Share::All);
    let held = semaphore.try_acquire("a");
    drop(wait(&semaphore, "b"));
    drop(held);
    assert_eq!(take_all(&semaphore, "c").len(), 1);
}

#[test]
fn a_request_that_is_cancelled_after_its_grant_gives_the_permit_back() {
    let semaphore = FairSemaphore::new(1, Share::All);
    let held = semaphore.try_acquire("a");
    let request = wait(&semaphore, "b");
    drop(held);
    drop(request);
    assert_eq!(take_all(&semaphore, "c").len(), 1);
}

#[test]
fn a_request_for_many_permits_waits_until_all_of_them_fit_the_share() {
    let semaphore = FairSemaphore::new(100, Share::Half);
    let first = semaphore.acquire_many("a", 40).now_or_never().unwrap();
    let mut second = semaphore.acquire_many("a", 30).boxed();
    assert!((&mut second).now_or_never().is_none());
    drop(first);
    assert!(second.now_or_never().is_some());
}

#[test]
fn an_org_that_holds_nothing_is_forgotten() {
    let semaphore = FairSemaphore::new(4, Share::Half);
    drop(take_all(&semaphore, "a"));
    assert!(semaphore.0.lock().accounts.is_empty());
}
