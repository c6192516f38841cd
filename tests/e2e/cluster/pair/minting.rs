//! Refresh tokens and the audit log, on two hosts.

use hearth_harness::{at_once, eventually};
use serde_json::json;

use super::{PAIR, Pair};
use crate::minting::{CLIENT_SECRET, with_grant_of};
use crate::outside::{curl, set_secret};

/// Has a sandbox on each host call the API at the same time, with the grant of a new user, until `is_done`. Returns how
/// each request to the provider has ended.
fn call_from_both_hosts(user: &str, client: &str, is_done: impl Fn(&Vec<String>) -> bool) -> Vec<String> {
    let Pair { cluster, providers, .. } = &*PAIR.get();
    let hosts = &cluster.hosts;
    set_secret(&hosts[0], "client", CLIENT_SECRET);
    providers.grant(&hosts[0], user, client);
    let mut settings = with_grant_of(user, client);
    settings["credentials"][0]["host"] = "drive.mock.test".into();
    let sandboxes = hosts.each_ref().map(|host| host.create_temporary(settings.clone()));

    let call_both = || {
        let answers = at_once(2, |index| curl(&hosts[index], &sandboxes[index], "https://drive.mock.test/api"));
        assert_eq!(answers, vec![json!({"subject": user}).to_string(); 2]);
        providers.requests(user)
    };
    eventually(call_both, is_done)
}

#[test]
fn hosts_share_one_access_token() {
    assert_eq!(call_from_both_hosts("ann", "app", |_| true), ["issued"]);
}

#[test]
fn hosts_never_use_a_refresh_token_twice() {
    let requests = call_from_both_hosts("bob", "brief", |requests| requests.len() >= 4);
    assert!(requests.iter().all(|outcome| outcome == "issued"), "{requests:?}");
}

#[test]
fn a_forwarded_change_is_in_the_audit_log_once() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let sandbox = far.create(json!({}));
    near.delete(&sandbox);
    let entries = near.get(&format!("/v1/audit?target={}", sandbox.0)).json()["items"].take();
    let actions: Vec<_> = entries.as_array().unwrap().iter().map(|entry| &entry["action"]).collect();
    assert_eq!(actions, ["sandbox.delete", "sandbox.create"]);
}
