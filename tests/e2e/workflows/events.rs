//! Subscriptions to an org's events. Each test has an org of its own, so that it gets only its own events.

use super::*;
use crate::kept::kill_now;
use crate::queue::answering;

fn subscribe(org: &Org, inbox: &str, flags: &[&str]) {
    org.cli(&[&["subscription", "set", "ops", &inbox_url(inbox)], flags].concat()).success();
}

/// Waits for `count` events, and returns them in the order in which they happened.
#[track_caller]
fn await_events(internet: &Internet, inbox: &str, count: usize) -> Vec<Value> {
    let mut events: Vec<_> = await_posts(internet, inbox, count).iter().map(Post::json).collect();
    events.sort_by_key(|event| event["timestamp"].to_string());
    events
}

#[test]
fn a_sandboxs_life_is_reported() {
    let (server, internet) = &*SERVER.get();
    let org = Org::create(server, "lives");
    subscribe(&org, "lives", &[]);

    let sandbox = org.create(json!({}));
    for action in ["pause", "resume", "suspend", "resume"] {
        org.act(&sandbox, action);
    }
    kill_now(server, &sandbox);
    await_events(internet, "lives", 3);
    org.delete(&sandbox);

    let events = await_events(internet, "lives", 4);
    let types: Vec<_> = events.iter().map(|event| &event["type"]).collect();
    assert_eq!(types, ["sandbox.suspended", "sandbox.woken", "sandbox.lost", "sandbox.deleted"]);
    assert!(events.iter().all(|event| event["data"]["sandbox"] == sandbox.0));
    assert!(events[2]["data"]["cause"].is_string());
}

#[test]
fn deploys_and_failures_are_reported_to_those_who_chose_them() {
    let (server, internet) = &*SERVER.get();
    let org = Org::create(server, "work");
    subscribe(&org, "work", &["--event", "function.deployed,invocation.failed"]);

    org.deploy("pool.warm = 0").success();
    org.delete(&org.create(json!({})));
    let id = org.enqueue("", &[("X-Script", &answering("400"))]);

    let events = await_events(internet, "work", 2);
    assert_eq!(events[0]["type"], "function.deployed");
    assert_eq!(events[0]["data"], json!({"function": "probe", "version": 1, "rollback": false}));
    assert_eq!(events[1]["type"], "invocation.failed");
    assert_eq!(events[1]["data"]["invocation"], id);
}

#[test]
fn an_event_that_has_failed_is_shown_and_can_be_sent_to_a_corrected_url() {
    let (server, internet) = &*SERVER.get();
    let org = Org::create(server, "typo");
    subscribe(&org, "wrong?404", &[]);
    org.delete(&org.create(json!({})));
    let show = || org.get("/v1/subscriptions/ops").json();
    assert_contains(eventually(show, |shown| shown["failed"] == 1)["error"].as_str().unwrap(), "404");

    subscribe(&org, "right", &[]);
    org.cli(&["subscription", "retry", "ops"]).success();

    assert!(is_signed_by(&await_posts(internet, "right", 1)[0], &org.cli(&["callback-secret"]).success()));
    eventually(show, |shown| shown["failed"] == 0 && shown["pending"] == 0);
}

#[test]
fn an_org_has_only_its_own_subscriptions() {
    let (server, _) = &*SERVER.get();
    let org = Org::create(server, "private");
    subscribe(&org, "private", &[]);

    server.cli(&["subscription", "rm", "ops"]).failure(1, "there is no subscription");
    assert_contains(&org.cli(&["subscription", "list"]).success(), "inbox/private");
    org.cli(&["subscription", "rm", "ops"]).success();
    assert_eq!(org.get("/v1/subscriptions").json()["items"], json!([]));
}

#[test]
fn a_subscriptions_secret_cannot_be_removed() {
    let (server, _) = &*SERVER.get();
    let org = Org::create(server, "signed");
    set_secret(&org, "events", SIGNING_SECRET);
    subscribe(&org, "signed", &["--secret", "events"]);
    org.cli(&["secret", "rm", "events"]).failure(1, "signs with this secret");
}

#[test]
fn a_forbidden_url_cannot_be_subscribed() {
    let (server, _) = &*SERVER.get();
    server.cli(&["subscription", "set", "banned", "https://banned.mock.test/"]).failure(1, "URL is refused");
}

#[test]
fn an_org_has_up_to_16_subscriptions() {
    let (server, _) = &*SERVER.get();
    let org = Org::create(server, "many");
    let set = |number| org.api(&format!("PUT /subscriptions/s{number}"), json!({"url": inbox_url("many")})).status;
    assert_eq!((0..16).map(set).max(), Some(200));
    assert_eq!([16, 0].map(set), [409, 200]);
}
