//! Webhooks, signed by their senders' own libraries.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use hearth_harness::{Internet, at_once};
use serde_json::json;

use crate::outside::set_secret;
use crate::queue::{accepted, answering};
use crate::*;

const OLD: &str = "whsec_b2xkIG9sZCBvbGQgb2xkIG9sZCBvbGQ=";
const NEW: &str = "whsec_bmV3IG5ldyBuZXcgbmV3IG5ldyBuZXcgMQ";
const WRONG: &str = "whsec_d3Jvbmcgd3Jvbmcgd3Jvbmc=";

#[derive(Clone)]
struct Event {
    scheme: &'static str,
    body: String,
    headers: BTreeMap<String, String>,
}

impl Event {
    /// Any re-encoding would change its body.
    fn new(scheme: &'static str, id: &str, more: &str) -> Self {
        let body = format!("{{ \"id\" :\"{id}\",\r\n\t\"event_id\":  \"{id}\", {more} \"text\": \"café \\u00e9\"}}\n");
        Self { scheme, body, headers: BTreeMap::from([("id".into(), id.into())]) }
    }

    fn signed(mut self, age: i64, secrets: &[&str]) -> Self {
        let tools = test_tools();
        let body = tempfile::NamedTempFile::new().unwrap();
        fs::write(&body, &self.body).unwrap();
        let mut sender = Command::new(format!("{tools}/bin/python"));
        sender
            .args(["-c", include_str!("senders.py"), self.scheme, &self.headers["id"], &age.to_string()])
            .args(secrets);
        let signed = Output::of(sender.stdin(File::open(&body).unwrap())).success();
        self.headers.extend(serde_json::from_str::<BTreeMap<_, _>>(&signed).unwrap());
        self
    }

    fn with(&self, name: &str, value: &str) -> Self {
        let mut event = self.clone();
        event.headers.insert(name.into(), value.into());
        event
    }

    fn send(&self, server: &Server) -> Reply {
        let headers: Vec<_> = self.headers.iter().map(|(name, value)| (&**name, &**value)).collect();
        server.wire().exchange(&format!("POST /hooks/probe/{}", self.scheme), &headers, self.body.as_bytes())
    }
}

fn webhook(scheme: &str, more: &str) -> String {
    format!("[[webhook]]\nscheme = '{scheme}'\nsecret = ['new', 'old']\npath = '/in/{scheme}'\n{more}\n")
}

#[test]
fn each_senders_signature_is_checked_over_the_raw_bytes_before_any_sandbox_starts() {
    const SCHEMES: [&str; 4] = ["github", "stripe", "slack", "standard"];
    let hmac = webhook(
        "hmac",
        "header = 'X-Sig'\nalgorithm = 'sha512'\nencoding = 'base64'\nprefix = 'sig '\nid_header = 'id'",
    );
    let mut server = started();
    server.allow_warning("no usable secret");
    let deployed = server
        .deploy(&format!("public = true\npool.warm = 0\n{hmac}{}", SCHEMES.map(|scheme| webhook(scheme, "")).concat()));
    assert!(
        deployed.stderr.contains("the webhook slack: there is no secret \"old\"")
            && deployed.stdout.contains("/hooks/probe/stripe")
    );
    let good = SCHEMES.map(|scheme| Event::new(scheme, "1", "").signed(0, &[OLD]));
    good[0].send(&server).expect_error(503, "unavailable", "no usable secret");
    set_secret(&server, "old", OLD);

    for (good, scheme) in good.iter().zip(SCHEMES) {
        let (unsigned, refused) = (Event::new(scheme, "1", ""), |event: Event, words| {
            event.send(&server).expect_error(401, "unauthorized", words)
        });
        refused(unsigned.clone(), "is missing");
        refused(unsigned.clone().signed(0, &[WRONG]), "does not match");
        refused(Event { body: good.body.replace('\t', " "), ..good.clone() }, "does not match");
        for age in [400, -400].into_iter().filter(|_| scheme != "github") {
            refused(unsigned.clone().signed(age, &[OLD]), "300 s are allowed");
        }
    }
    good[3].with("webhook-id", "2").send(&server).expect_error(401, "unauthorized", "does not match");
    let challenge = Event::new("slack", "", r#""type": "url_verification", "challenge": "<b>\"","#).signed(0, &[OLD]);
    assert_eq!(challenge.send(&server).expect(200).json(), json!({"challenge": "<b>\""}));
    let expected = Event { body: "abc".into(), ..Event::new("challenge", "", "") }.signed(0, &[OLD]).headers;
    let verified = Event::new("standard", "", "").with("webhook-challenge", "abc").send(&server).expect(204);
    assert_eq!(verified.header("webhook-challenge-response"), expected["webhook-challenge-response"]);
    for target in ["/fn/probe/in/github", "/fn/probe/x/../IN//%73lack/"] {
        server.wire().exchange(&format!("POST {target}"), &[], b"").expect_error(
            401,
            "unauthorized",
            "a webhook has this path",
        );
    }
    server.wire().exchange("POST /hooks/probe", &[], b"").expect_error(404, "not_found", "name one of its webhooks");
    assert_eq!((server.sandboxes(), server.get("/v1/invocations").json()["items"].take()), (vec![], json!([])));
    assert!(server.cli(&["logs", "probe"]).success().contains("the webhook stripe refused a delivery: the timestamp"));

    // In a rotation, the sender may have either secret, or sign with one that is not known here as well.
    set_secret(&server, "new", NEW);
    let plain = Event::new("hmac", "1", "");
    let openssl = format!("printf %s \"$0\" | openssl dgst -sha512 -hmac {NEW} -binary | base64 -w0");
    let signature = Output::of(Command::new("sh").args(["-c", &openssl, &plain.body])).success();
    let again = [[NEW, WRONG], [WRONG, NEW], [NEW, WRONG], [WRONG, NEW]];
    let again = SCHEMES.into_iter().zip(again).map(|(scheme, secrets)| Event::new(scheme, "1", "").signed(9, &secrets));
    let plain = plain.with("X-Sig", &format!("sig AAAA, sig {signature}"));
    for (first, again) in good.into_iter().zip(again).chain([(plain.clone(), plain)]) {
        let id = accepted(first.with("Hearth-Session", "forged").send(&server));
        let seen = server.answer(&id);
        let body: Vec<u8> = seen["body"].as_str().unwrap().chars().map(|byte| byte as u8).collect();
        assert_eq!((body, &seen["target"]), (first.body.into(), &json!(format!("/in/{}", first.scheme))));
        first.headers.iter().for_each(|(name, value)| assert_eq!(seen["headers"][name.to_lowercase()], json!([value])));
        let own = ["hearth-trigger", "hearth-webhook", "hearth-session"].map(|name| &seen["headers"][name]);
        assert_eq!(json!(own), json!([["webhook"], [first.scheme], null]));
        assert_eq!(accepted(again.send(&server)), id);
    }
}

#[test]
fn a_redelivery_runs_only_after_a_failure_and_a_thread_has_one_session_in_order() {
    let mut server = unstarted();
    Internet::new(&server, &["api"]).connect(server.allow_warning("has failed for good"));
    set_secret(&server, "old", OLD);
    let slack = webhook("slack", "session = ['header:X-Thread', '/thread', '/ts']");
    let credential = "[[credential]]\nhost = 'api.mock.test'\nheader = 'Key'\nsecret";
    for leak in ["secret_env.KEY = 'old'".into(), format!("{credential} = 'old'")] {
        server.deploy(&format!("{leak}\n{slack}")).failure(1, "cannot also sign a webhook");
    }
    server.deploy(&format!("pool.warm = 0\nretry.backoff = '200ms'\n{credential} = '{{session}}'\n{slack}")).success();
    let leak = server.in_session("old", "sh('curl -s https://api.mock.test')");
    assert!(leak.as_str().unwrap().contains("signs a webhook"), "{leak}");
    server.cli(&["secret", "rm", "old"]).failure(1, "in a `[[webhook]]`");

    // The first is acknowledged while it cannot end, and its second attempt still comes before the rest.
    let event = |number: usize, more| Event::new("slack", &number.to_string(), more).signed(0, &[OLD]);
    let note = |number: usize, status| format!("calls[-1] = {number}; {}", answering(status));
    let held = event(0, r#""ts": 17,"#).with("X-Script", &note(0, "200 if attempt > 1 else gate.acquire() and 503"));
    let first = accepted(held.send(&server));
    assert_eq!(accepted(held.with("X-Slack-Retry-Num", "1").send(&server)), first);
    let others = [r#""thread": "17", "ts": 18,"#, r#""ts": 19,"#, r#""thread": 17,"#].into_iter().zip(1..);
    let others: Vec<_> =
        others.map(|(more, number)| event(number, more).with("X-Script", &note(number, "200"))).collect();
    let ids: Vec<_> = others.iter().map(|event| accepted(event.send(&server))).collect();
    assert_eq!(server.await_invocation(&ids[1], "succeeded")["session"], "19");
    assert_eq!(server.invocation(&ids[0])["attempts"], 0);
    server.in_session("17", "gate.release()");
    server.await_invocation(&ids[2], "succeeded");

    let failing = event(4, "").with("X-Thread", "17");
    let id = accepted(failing.with("X-Script", &note(4, "400")).send(&server));
    server.await_invocation(&id, "failed");
    let failing = failing.with("X-Script", &note(4, "200"));
    assert_eq!(at_once(10, |_| accepted(failing.send(&server))), [&*id; 10]);
    server.await_invocation(&id, "succeeded");
    server.stop().start();
    assert_eq!(at_once(10, |_| accepted(failing.send(&server))), [&*id; 10]);
    let ran = server.enqueue("[call for call in calls if isinstance(call, int)]", &[("Hearth-Session", "17")]);
    assert_eq!(server.answer(&ran), json!([0, 0, 1, 3, 4, 4]));
}

#[test]
fn the_starter_comes_with_a_sender_of_test_events() {
    let server = started();
    set_secret(&server, "webhook-secret", OLD);
    server.cli(&["new", "webhook", "hook"]).success();
    let settings = server.root.path().join("hook/hearth.toml");
    let schemes = ["github", "stripe", "slack", "standard"];
    let more = schemes[1..].iter().map(|scheme| {
        format!("[[webhook]]\nscheme = '{scheme}'\nsecret = 'webhook-secret'\npath = '/event'\nsession = '/pull_request/id'\n")
    });
    fs::write(&settings, fs::read_to_string(&settings).unwrap() + &more.collect::<String>()).unwrap();
    server.cli(&["deploy", "hook"]).success();
    let send = |scheme: &str, secret| {
        let mut sender = Command::new("python3");
        let url = format!("http://{}/hooks/hook/{scheme}", server.address);
        sender.arg(settings.with_file_name("send.py")).args([&url, "--scheme", scheme]);
        Output::of(sender.env("WEBHOOK_SECRET", secret).env("no_proxy", "127.0.0.1"))
    };
    send("github", WRONG).failure(1, "does not match");
    let ids = schemes.map(|scheme| send(scheme, OLD).success());
    assert_eq!(server.answer(ids[3].trim())["story"], json!(["opened"; 4].to_vec()));
}

#[test]
fn a_session_outwaits_a_slow_attempt_and_a_retry_and_a_failed_delivery_follows_a_mended_path() {
    let mut server = started();
    set_secret(server.allow_warning("has failed for good"), "old", OLD);
    let settings = "pool.warm = 0\ntimeout = '1s'\nsession.delete_after = '1s'\nretry.backoff = '4s'\n";
    let webhook = webhook("slack", "session = '/thread'");
    server.deploy(&format!("{settings}{webhook}")).success();
    let slow = format!("time.sleep(2 * (len(calls) < 2)); {}", answering("200 if attempt > 1 else 503"));
    let ids = [(slow.as_str(), ""), ("", "len(calls)")]
        .map(|(script, expression)| server.enqueue(expression, &[("Hearth-Session", "a"), ("X-Script", script)]));
    assert_eq!(server.invocation(&ids[1])["waits_for"], ids[0]);
    let after_first =
        hearth_harness::eventually(|| server.invocation(&ids[0]), |it| !it["error"].is_null() || it["attempts"] == 2);
    assert!(!after_first["error"].to_string().contains("did not answer"), "{after_first}");
    assert_eq!(server.answer(&ids[1]), 3);

    let event = Event::new("slack", "1", "")
        .signed(0, &[OLD])
        .with("X-Script", &answering("200 if self.path == '/mended' else 404"));
    let id = accepted(event.send(&server));
    server.await_invocation(&id, "failed");
    assert!(server.cli(&["logs", "probe"]).success().contains("has no name at /thread"));
    server.deploy(&format!("{settings}{}", webhook.replace("/in/slack", "/mended"))).success();
    server.cli(&["invocation", "retry", &id]).success();
    server.await_invocation(&id, "succeeded");
}
