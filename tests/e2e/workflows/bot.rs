//! The starter of `hearth new bot`, against a mock of GitHub.

use std::fs;

use super::*;
use crate::outside::SECRET;
use crate::webhooks::github_signature;

const HOOK_SECRET: &str = "what GitHub signs with";

/// Sends the bot an event, and waits until the bot has handled it. Returns the event's session.
fn deliver(server: &Server, kind: &str, mut event: Value) -> Value {
    event["repository"] = json!({"id": 12});
    let body = event.to_string();
    let id = format!("{:x}", rand::random::<u64>());
    let signature = github_signature(HOOK_SECRET, body.as_bytes());
    let headers = [("X-GitHub-Event", kind), ("X-GitHub-Delivery", &id), ("X-Hub-Signature-256", &signature)];
    let invocation = accepted(server.wire().exchange("POST /hooks/bot", &headers, body.as_bytes()));
    server.await_invocation(&invocation, "succeeded")["session"].take()
}

fn pull_request(number: u32, state: &str) -> Value {
    json!({"number": number, "state": state, "comments_url": inbox_url(&format!("pull-{number}"))})
}

fn change(server: &Server, number: u32, action: &str, state: &str) -> Value {
    let event = json!({"action": action, "sender": {"login": "author"}, "pull_request": pull_request(number, state)});
    deliver(server, "pull_request", event)
}

fn comment(server: &Server, number: u32, text: &Value) -> Value {
    let mut issue = pull_request(number, "open");
    issue["pull_request"] = json!({});
    let event =
        json!({"action": "created", "sender": {"login": "reviewer"}, "issue": issue, "comment": {"body": text}});
    deliver(server, "issue_comment", event)
}

/// Runs all of the bot's alarms now, oldest first. Returns how many there were.
fn ring_alarms(server: &Server) -> usize {
    let alarms = server.get("/v1/invocations?function=bot&state=delayed").json()["items"].take();
    for alarm in alarms.as_array().unwrap().iter().rev() {
        server.cli(&["invocation", "retry", alarm["id"].as_str().unwrap()]).success();
        server.await_invocation(alarm["id"].as_str().unwrap(), "succeeded");
    }
    alarms.as_array().unwrap().len()
}

#[test]
fn the_bot_reminds_of_a_quiet_pull_request_once() {
    let (server, internet) = &*SERVER.get();
    set_secret(server, "github-hook", HOOK_SECRET);
    set_secret(server, "github-token", SECRET);
    server.cli(&["new", "bot", "bot"]).success();
    let path = server.root.path().join("bot/hearth.toml");
    let settings = fs::read_to_string(&path).unwrap();
    fs::write(&path, settings.replace("api.github.com", "receiver.mock.test").replace(r#""/repos""#, r#""/inbox""#))
        .unwrap();
    server.cli(&["deploy", "bot"]).success();

    assert_eq!(deliver(server, "ping", json!({})), Value::Null);
    assert_eq!(change(server, 7, "opened", "open"), "12-7");
    assert_eq!(comment(server, 7, &json!("Looks good")), "12-7");
    change(server, 8, "opened", "open");
    change(server, 8, "closed", "closed");
    server.cli(&["sandbox", "suspend", "bot/12-7"]).success();
    assert_eq!(ring_alarms(server), 3);

    assert!(internet["receiver"].inbox("pull-8").is_empty());
    let [reminder] = &internet["receiver"].inbox("pull-7")[..] else { panic!("there is not exactly one reminder") };
    assert_contains(&reminder.body, "since: issue_comment created by reviewer");
    assert_eq!(reminder.headers["authorization"], format!("Bearer {SECRET}"));

    // GitHub reports the bot's own comment too.
    comment(server, 7, &reminder.json()["body"]);
    assert_eq!(ring_alarms(server), 0);
}
