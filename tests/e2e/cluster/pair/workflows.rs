//! Calls from inside a sandbox, alarms and `reply = "function"`, where the session is on another host.

use serde_json::json;

use super::PAIR;
use crate::cluster::deploy_everywhere;
use crate::outside::SECRET;
use crate::queue::ASYNC;
use crate::webhooks::github_signature;
use crate::workflows::inside;
use crate::*;

const SETTINGS: &str = "pool.warm = 0\npermissions = { invoke = ['self'], sessions = true }
    webhook = [{ scheme = 'github', secret = 'hook', path = '/event', reply = 'function', session = '/to' }]";

/// Deploys the function `name`, and returns it as each host serves it. Each host has a session of its own name.
fn with_sessions<'a>(hosts: &'a [Server; 2], name: &'a str) -> [NamedProbe<'a>; 2] {
    deploy_everywhere(hosts, name, SETTINGS);
    let probes = hosts.each_ref().map(|host| NamedProbe::new(host, name));
    probes[0].in_session("near", "1");
    probes[1].in_session("far", "1");
    probes
}

#[test]
fn a_call_from_inside_keeps_its_identity_and_its_chain_on_another_host() {
    let hosts = &PAIR.get().cluster.hosts;
    let [near, _] = with_sessions(hosts, "crossing");
    let to_session =
        |name, path, body: &str| inside(&format!("POST /fn/crossing{path}"), &[("Hearth-Session", name)], body);

    let response = near.in_session("near", &to_session("far", "/", ""));
    assert_eq!(response["headers"]["hearth-node"], hosts[1].node());
    assert_eq!(response["body"]["headers"]["hearth-caller-session"], json!(["near"]));

    let there_and_back = near.in_session("near", &to_session("far", "/eval", &to_session("near", "/", "")));
    assert_eq!(there_and_back["body"]["status"], 409);
}

#[test]
fn a_delayed_call_runs_on_the_host_that_has_its_session() {
    let hosts = &PAIR.get().cluster.hosts;
    let [near, far] = with_sessions(hosts, "ringing");
    assert_eq!(far.in_session("far", "next(counter)"), 0);

    let headers = [ASYNC, ("Hearth-Delay", "1s"), ("Hearth-Session", "far")];
    let queued = near.in_session("near", &inside("POST /fn/ringing/eval", &headers, "next(counter)"));

    assert_eq!(hosts[0].answer(queued["body"]["id"].as_str().unwrap()), 1);
}

#[test]
fn a_session_on_another_host_can_answer_a_webhook() {
    let hosts = &PAIR.get().cluster.hosts;
    with_sessions(hosts, "answering");
    let body = br#"{"to": "far"}"#;
    let headers = [("X-Hub-Signature-256", &*github_signature(SECRET, body))];

    let reply = hosts[0].wire().exchange("POST /hooks/answering", &headers, body).expect(200);

    assert_eq!(reply.header("hearth-node"), hosts[1].node());
    assert_eq!(reply.json()["headers"]["hearth-trigger"], json!(["webhook"]));
}
