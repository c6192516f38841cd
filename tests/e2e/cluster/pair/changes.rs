//! A change that is made on one host reaches the others.

use hearth_harness::eventually;
use serde_json::json;

use super::{PAIR, Pair};
use crate::cluster::{deploy_everywhere, status_with_key};
use crate::outside::{SECRET, bearer, curl, set_secret};
use crate::*;

#[test]
fn all_hosts_have_the_same_operator_key() {
    let [near, far] = &PAIR.get().cluster.hosts;
    assert_eq!(near.key, far.key);
}

#[test]
fn a_rotated_secret_reaches_another_hosts_gateway() {
    let Pair { cluster, internet, .. } = &*PAIR.get();
    let [near, far] = &cluster.hosts;
    set_secret(near, "key", SECRET);
    let sandbox = far.create_temporary(json!({"credentials": [bearer("api")]}));
    let injected = || {
        curl(far, &sandbox, "https://api.mock.test");
        internet["api"].last().headers["authorization"].clone()
    };
    assert_eq!(injected(), format!("Bearer {SECRET}"));

    set_secret(near, "key", "rotated-value");

    eventually(injected, |header| header == "Bearer rotated-value");
}

#[test]
fn a_rotated_secret_reaches_a_functions_environment_on_another_host() {
    let hosts @ [near, far] = &PAIR.get().cluster.hosts;
    set_secret(near, "env", SECRET);
    deploy_everywhere(hosts, "with-token", "pool.warm = 0\nsecret_env.TOKEN = 'env'");
    let token = || NamedProbe::new(far, "with-token").eval("os.environ['TOKEN']");
    assert_eq!(token(), SECRET);

    set_secret(near, "env", "new-value");

    eventually(token, |token| token == "new-value");
}

#[test]
fn an_orgs_new_deny_reaches_another_hosts_gateway() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let sandbox = far.create_temporary(json!({}));
    let call = || curl(far, &sandbox, "https://banned.mock.test");
    assert_eq!(call(), "from upstream");

    near.cli(&["org", "set", "default", "--deny", "banned.mock.test"]).success();

    eventually(call, |answer| answer.contains("403"));
}

#[test]
fn a_new_key_works_on_another_host_at_once() {
    let [near, far] = &PAIR.get().cluster.hosts;

    let key = near.api("POST /keys", json!({})).expect(201).json();

    assert_eq!(status_with_key(far, key["api_key"].as_str().unwrap()), 200);
}

#[test]
fn polling_finds_a_change_whose_notice_was_never_sent() {
    let cluster = &PAIR.get().cluster;
    let [near, far] = &cluster.hosts;
    let key = near.api("POST /keys", json!({})).expect(201).json();
    let status = || status_with_key(far, key["api_key"].as_str().unwrap());
    assert_eq!(status(), 200);

    // The role `replica` turns off the triggers that send notices.
    cluster.sql(&format!(
        "SET session_replication_role = replica; DELETE FROM api_keys WHERE id = '{}';
         UPDATE revisions SET revision = revision + 1 WHERE topic = 'keys'",
        key["id"].as_str().unwrap()
    ));

    eventually(status, |&status| status == 401);
}

#[test]
fn a_rollback_reaches_another_host() {
    let hosts @ [near, far] = &PAIR.get().cluster.hosts;
    deploy_everywhere(hosts, "rolled-back", "pool.warm = 0");
    deploy_everywhere(hosts, "rolled-back", "pool.warm = 0");

    far.cli(&["function", "rollback", "rolled-back"]).success();

    eventually(|| near.get("/v1/functions/rolled-back").json(), |shown| shown["version"] == 1);
}
