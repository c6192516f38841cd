//! Webhooks, signed by their senders' own libraries.

mod deliveries;
mod replies;
mod signatures;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use aws_lc_rs::hmac;
use hearth_harness::Shared;
use serde_json::json;

use crate::observability::await_log;
use crate::outside::set_secret;
use crate::queue::accepted;
use crate::*;

/// The schemes that the starter's `send.py` knows, and whose events get a 202. `replies.rs` tests the others.
const SCHEMES: [&str; 4] = ["github", "stripe", "slack", "standard"];
const OLD: &str = "whsec_b2xkIG9sZCBvbGQgb2xkIG9sZCBvbGQ=";
const NEW: &str = "whsec_bmV3IG5ldyBuZXcgbmV3IG5ldyBuZXcgMQ";
/// A secret that no server here knows.
const WRONG: &str = "whsec_d3Jvbmcgd3Jvbmcgd3Jvbmc=";

/// Returns the value of `X-Hub-Signature-256` for a body.
pub fn github_signature(secret: &str, body: &[u8]) -> String {
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body);
    format!("sha256={}", hex::encode(signature))
}

/// One delivery to a webhook of the probe.
#[derive(Clone)]
struct Event {
    scheme: &'static str,
    body: String,
    headers: BTreeMap<String, String>,
}

impl Event {
    fn new(scheme: &'static str, id: &str) -> Self {
        Self::with_fields(scheme, id, "")
    }

    /// Makes an event whose JSON also has `fields`, each followed by a comma. Any re-encoding would change its body.
    fn with_fields(scheme: &'static str, id: &str, fields: &str) -> Self {
        let body =
            format!("{{ \"id\" :\"{id}\",\r\n\t\"event_id\":  \"{id}\", {fields} \"text\": \"café \\u00e9\"}}\n");
        Self { scheme, body, headers: BTreeMap::from([("id".into(), id.into())]) }
    }

    fn signed(&self, secret: &str) -> Self {
        self.signed_earlier(0, &[secret])
    }

    /// Signs the event as of some seconds ago. A scheme that has room for one signature uses the first secret.
    fn signed_earlier(&self, age_seconds: i64, secrets: &[&str]) -> Self {
        let body = tempfile::NamedTempFile::new().unwrap();
        fs::write(&body, &self.body).unwrap();
        let mut sender = Command::new(format!("{}/bin/python", test_tools()));
        sender.args(["-c", include_str!("senders.py"), self.scheme, &self.headers["id"], &age_seconds.to_string()]);
        let headers = Output::of(sender.args(secrets).stdin(File::open(&body).unwrap())).success();

        let mut event = self.clone();
        event.headers.extend(serde_json::from_str::<BTreeMap<_, _>>(&headers).unwrap());
        event
    }

    fn with_header(&self, name: &str, value: &str) -> Self {
        let mut event = self.clone();
        event.headers.insert(name.into(), value.into());
        event
    }

    fn send(&self, server: &Server) -> Reply {
        self.send_to(server, self.scheme)
    }

    /// Sends the event to the webhook whose name begins `target`.
    fn send_to(&self, server: &Server, target: &str) -> Reply {
        let headers: Vec<_> = self.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        server.wire().exchange(&format!("POST /hooks/probe/{target}"), &headers, self.body.as_bytes())
    }
}

/// Returns the settings of a webhook that takes the secrets `new` and `old`, and delivers to `/in/SCHEME`.
fn webhook(scheme: &str, more_settings: &str) -> String {
    format!("[[webhook]]\nscheme = '{scheme}'\nsecret = ['new', 'old']\npath = '/in/{scheme}'\n{more_settings}\n")
}

#[test]
fn the_starter_comes_with_a_sender_of_test_events() {
    let server = started();
    set_secret(&server, "webhook-secret", OLD);
    server.cli(&["new", "webhook", "hook"]).success();
    // The starter has only GitHub's scheme, but its sender knows them all.
    let folder = server.root.path().join("hook");
    let mut settings = fs::read_to_string(folder.join("hearth.toml")).unwrap();
    for scheme in &SCHEMES[1..] {
        settings += &format!("[[webhook]]\nscheme = '{scheme}'\nsecret = 'webhook-secret'\npath = '/event'\n");
        settings += "session = '{/repository/id}-{/pull_request/number}'\n";
    }
    fs::write(folder.join("hearth.toml"), settings).unwrap();
    server.cli(&["deploy", "hook"]).success();

    let send = |scheme: &str, secret| {
        let url = format!("http://{}/hooks/hook/{scheme}", server.address);
        let mut sender = Command::new("python3");
        sender.arg(folder.join("send.py")).args([&url, "--scheme", scheme]);
        Output::of(sender.env("WEBHOOK_SECRET", secret).env("no_proxy", "127.0.0.1"))
    };
    send("github", WRONG).failure(1, "does not match");
    let [.., last_id] = SCHEMES.map(|scheme| send(scheme, OLD).success());
    assert_eq!(server.answer(last_id.trim())["story"], json!(["opened"; SCHEMES.len()].to_vec()));
}
