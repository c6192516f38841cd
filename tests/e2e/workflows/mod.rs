//! Calls that run later, calls from inside a sandbox, callbacks, events, and the bot that uses them together.

mod bot;
mod callbacks;
mod chains;
mod delays;
mod events;
mod inside;

use hearth_harness::{Internet, Post, Shared, eventually};
use serde_json::json;

use crate::outside::set_secret;
use crate::queue::{ASYNC, accepted};
use crate::quotas::Org;
use crate::*;

/// A secret in the form of Standard Webhooks. The shared server has it as `signing`.
const SIGNING_SECRET: &str = "whsec_Y2FsbGJhY2sgY2FsbGJhY2sgY2FsbGJhY2s=";

/// The probe may call itself and `tool`, and nothing outside Hearth. `tool` may call the probe, and name any session.
static SERVER: Shared<(Server, Internet)> = Shared::new(|| {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["receiver", "banned"]);
    internet.settings = "deny = ['banned.mock.test']".into();
    internet.connect(server.allow_warnings(&["has failed for good", "goes back to what was last saved"]));
    set_secret(&server, "signing", SIGNING_SECRET);

    let tool = "pool.warm = 0\nconcurrency = 4\npermissions = { invoke = ['probe'], sessions = true }";
    NamedProbe::deployed(&server, "tool", tool);
    let probe = "pool.warm = 0\nconcurrency = 4\npermissions.invoke = ['self', 'tool']\negress.allow = []\n\
                 webhook = [{ scheme = 'github', secret = 'signing', path = '/events' }]";
    server.deploy(probe).success();
    (server, internet)
});

/// Returns an expression with which the probe sends a request to `hearth.internal`. Its value describes the response.
pub fn inside(line: &str, headers: &[(&str, &str)], body: &str) -> String {
    let headers = Value::from_iter(headers.iter().copied());
    format!("inside({}, {headers}, {})", json!(line), json!(body))
}

/// Asserts that a response which [`inside`] has described is an error with this status and these words.
#[track_caller]
fn assert_refused(response: &Value, status: u16, words: &str) {
    assert_eq!(response["status"], status, "{response}");
    assert_contains(response["body"]["detail"].as_str().unwrap(), words);
}

/// Returns the URL of one of the receiver's inboxes. A query lists the statuses that it first answers with.
fn inbox_url(name_and_query: &str) -> String {
    format!("https://receiver.mock.test/inbox/{name_and_query}")
}

/// Waits until one of the receiver's inboxes has `count` requests, and returns them.
#[track_caller]
fn await_posts(internet: &Internet, inbox: &str, count: usize) -> Vec<Post> {
    eventually(|| internet["receiver"].inbox(inbox), |posts| posts.len() >= count)
}

/// Returns whether the library of Standard Webhooks finds that `secret` has signed a POST.
fn is_signed_by(post: &Post, secret: &str) -> bool {
    let script =
        "import json, sys, standardwebhooks as s; s.Webhook(sys.argv[1]).verify(sys.argv[2], json.loads(sys.argv[3]))";
    let headers = Value::from_iter(post.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())));
    let mut python = std::process::Command::new(format!("{}/bin/python", test_tools()));
    let output = Output::of(python.args(["-c", script, secret.trim(), &post.body, &headers.to_string()]));
    assert!(output.code == 0 || output.stderr.contains("No matching signature"), "{output:?}");
    output.code == 0
}
