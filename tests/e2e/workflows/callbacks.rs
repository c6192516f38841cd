//! The POST that reports the outcome of a queued call.

use super::*;
use crate::queue::answering;

/// Queues a call whose callback goes to one of the receiver's inboxes, and returns its id.
fn with_callback(server: &Server, inbox: &str, more_headers: &[(&str, &str)]) -> String {
    server.enqueue("6 * 7", &[&[("Hearth-Callback", &*inbox_url(inbox))], more_headers].concat())
}

/// Waits until an invocation's callback is in `state`, and returns its description.
#[track_caller]
fn await_callback(server: &Server, id: &str, state: &str) -> Value {
    eventually(|| server.invocation(id)["callback"].take(), |callback| callback["state"] == state)
}

fn try_callback(server: &Server, headers: &[(&str, &str)]) -> Reply {
    server.send("POST /fn/probe", &[headers, &[ASYNC]].concat(), b"")
}

#[test]
fn the_outcome_is_signed_with_the_named_secret() {
    let (server, internet) = &*SERVER.get();
    let url = inbox_url("named");
    let id = server.cli(&[
        "invoke",
        "probe",
        "/eval",
        "-d",
        "6 * 7",
        "--async",
        "--callback",
        &url,
        "--callback-secret",
        "signing",
    ]);

    let post = await_posts(internet, "named", 1).remove(0);

    assert_eq!(post.json()["id"], id.success().trim());
    assert_eq!(post.json()["response"]["body"], "42");
    assert!(is_signed_by(&post, SIGNING_SECRET));
}

#[test]
fn by_default_the_outcome_is_signed_with_the_orgs_own_secret() {
    let (server, internet) = &*SERVER.get();
    with_callback(server, "default", &[]);
    let post = await_posts(internet, "default", 1).remove(0);
    assert!(is_signed_by(&post, &server.cli(&["callback-secret"]).success()));
    assert!(!is_signed_by(&post, &Org::create(server, "stranger").cli(&["callback-secret"]).success()));
}

#[test]
fn a_failure_is_reported_too_and_so_is_the_success_of_its_retry() {
    let (server, internet) = &*SERVER.get();
    let id = with_callback(server, "twice", &[("X-Script", &answering("400 if attempt == 1 else 200"))]);
    await_posts(internet, "twice", 1);

    server.cli(&["invocation", "retry", &id]).success();

    let posts = await_posts(internet, "twice", 2);
    assert_eq!([0, 1].map(|number| posts[number].json()["state"].take()), ["failed", "succeeded"]);
    assert_ne!(posts[0].headers["webhook-id"], posts[1].headers["webhook-id"]);
}

#[test]
fn a_callback_is_retried_under_one_id_without_running_the_call_again() {
    let (server, internet) = &*SERVER.get();
    let id = with_callback(server, "flaky?503", &[]);

    assert_eq!(await_callback(server, &id, "succeeded")["attempts"], 2);

    let posts = internet["receiver"].inbox("flaky");
    assert_eq!(posts[0].headers["webhook-id"], posts[1].headers["webhook-id"]);
    assert_eq!(posts[0].body, posts[1].body);
    assert_eq!(server.invocation(&id)["attempts"], 1);
}

#[test]
fn a_refused_callback_can_be_sent_again_by_hand() {
    let (server, _) = &*SERVER.get();
    let id = with_callback(server, "refusing?404", &[]);
    assert_contains(await_callback(server, &id, "failed")["error"].as_str().unwrap(), "the receiver answered 404");
    crate::observability::await_log(server, "probe", &format!("the callback of {id} has failed"));
    assert_contains(&server.cli(&["invocation", "list", "probe"]).success(), "its callback: the receiver answered 404");

    server.cli(&["invocation", "retry", &id]).success();

    await_callback(server, &id, "succeeded");
}

#[test]
fn a_redirect_is_not_followed() {
    let (server, internet) = &*SERVER.get();
    let url = format!("https://receiver.mock.test/redirect?{}", inbox_url("redirected"));
    let id = server.enqueue("1", &[("Hearth-Callback", &url)]);
    assert_contains(await_callback(server, &id, "failed")["error"].as_str().unwrap(), "302");
    assert!(internet["receiver"].inbox("redirected").is_empty());
}

#[test]
fn a_url_that_no_sandbox_may_reach_is_refused_at_once() {
    let (server, internet) = &*SERVER.get();
    let on_loopback = format!("http://127.0.0.1:{}/", internet["banned"].port);
    for url in ["https://banned.mock.test/", &on_loopback, &format!("http://{}/", server.address)] {
        try_callback(server, &[("Hearth-Callback", url)]).expect_error(
            403,
            "forbidden",
            "the callback's URL is refused",
        );
    }
    assert_eq!(internet["banned"].connections(), 0);
}

#[test]
fn the_orgs_policy_at_the_time_of_sending_counts() {
    let (server, internet) = &*SERVER.get();
    let org = Org::create(server, "closing");
    org.deploy("pool.warm = 0").success();
    let id = with_callback(&org, "closed", &[("Hearth-Delay", "1h")]);
    assert_eq!(org.invocation(&id)["callback"]["state"], "waiting");

    org.set("--deny receiver.mock.test");
    org.cli(&["invocation", "retry", &id]).success();

    assert_contains(await_callback(&org, &id, "failed")["error"].as_str().unwrap(), "denied");
    assert!(internet["receiver"].inbox("closed").is_empty());
}

#[test]
fn a_secret_that_cannot_sign_is_refused_at_once() {
    let (server, _) = &*SERVER.get();
    set_secret(server, "token", "dG9rZW4gdG9rZW4gdG9rZW4=");
    server.api("PUT /secrets/elsewhere", json!({"value": SIGNING_SECRET, "hosts": ["other.mock.test"]})).expect(200);
    for (name, words) in [("absent", "there is no secret"), ("token", "is not `whsec_`"), ("elsewhere", "`hosts`")] {
        let headers = [("Hearth-Callback", &*inbox_url("unsigned")), ("Hearth-Callback-Secret", name)];
        try_callback(server, &headers).expect_error(400, "invalid", words);
    }
}

#[test]
fn a_limited_key_may_name_only_a_secret_for_the_callbacks_host() {
    let (server, _) = &*SERVER.get();
    server.api("PUT /secrets/shared", json!({"value": SIGNING_SECRET, "hosts": ["receiver.mock.test"]})).expect(200);
    let key = server.cli(&["key", "create", "--function", "probe"]).success();
    let status_with = |name| {
        let url = inbox_url("limited");
        let headers = [ASYNC, ("X-API-Key", key.trim()), ("Hearth-Callback", &url), ("Hearth-Callback-Secret", name)];
        server.wire().exchange("POST /fn/probe", &headers, b"").status
    };
    assert_eq!(["signing", "shared"].map(status_with), [403, 202]);
}

#[test]
fn a_callback_that_has_not_arrived_survives_a_crash() {
    let mut server = unstarted();
    let internet = Internet::new(&server, &["receiver"]);
    internet.connect(&mut server).deploy("pool.warm = 0").success();
    let id = with_callback(&server, "crashed?503,503", &[]);
    await_posts(&internet, "crashed", 1);
    server.cli(&["function", "rm", "probe"]).failure(1, "1 unfinished");

    server.crash().start();

    await_callback(&server, &id, "succeeded");
}
