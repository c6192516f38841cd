//! What happens to a delivery once it is accepted: its session, its order, and its repeats.

use hearth_harness::{Internet, at_once, eventually};

use super::*;
use crate::queue::answering;

/// A credential rule that lacks only its `secret`.
const CREDENTIAL: &str = "[[credential]]\nhost = 'api.mock.test'\nheader = 'Key'\n";

/// Starts a server with the secret `old`, and deploys the probe with these settings.
fn with_secret(settings: &str) -> Server {
    let mut server = started();
    set_secret(server.allow_warning("has failed for good"), "old", OLD);
    server.deploy(&format!("pool.warm = 0\n{settings}")).success();
    server
}

/// A function must never get hold of the secret that signs its webhooks.
mod signing_secrets {
    use super::*;

    /// A server whose probe's sessions each get the secret of their own name as a credential.
    static SERVER: Shared<(Server, Internet)> = Shared::new(|| {
        let mut server = unstarted();
        let internet = Internet::new(&server, &["api"]);
        set_secret(internet.connect(&mut server), "old", OLD);
        server
            .deploy(&format!("pool.warm = 0\n{CREDENTIAL}secret = '{{session}}'\n{}", webhook("slack", "")))
            .success();
        (server, internet)
    });

    #[test]
    fn a_deploy_that_would_expose_one_is_refused() {
        let (server, _) = &*SERVER.get();
        for exposure in ["secret_env.KEY = 'old'", &format!("{CREDENTIAL}secret = 'old'")] {
            let deployed = NamedProbe::new(server, "leaky").deploy(&format!("{exposure}\n{}", webhook("slack", "")));
            deployed.failure(1, "cannot also sign a webhook");
        }
    }

    #[test]
    fn a_session_that_is_named_after_one_does_not_get_it() {
        let (server, _) = &*SERVER.get();
        let answer = server.in_session("old", "sh('curl -s https://api.mock.test')");
        assert_contains(answer.as_str().unwrap(), "signs a webhook");
    }

    #[test]
    fn one_that_is_in_use_cannot_be_removed() {
        SERVER.get().0.cli(&["secret", "rm", "old"]).failure(1, "in a `[[webhook]]`");
    }
}

/// Starts a server on which Slack's events go to a session for each thread.
fn with_threads() -> Server {
    let slack = webhook("slack", "session = ['header:X-Thread', '/thread', '/ts']");
    with_secret(&format!("retry.backoff = '200ms'\n{slack}"))
}

/// Returns a signed event. The probe notes its number each time that it runs, and answers with `status`.
fn numbered_event(number: usize, fields: &str, status: &str) -> Event {
    let script = format!("calls[-1] = {number}; {}", answering(status));
    Event::with_fields("slack", &number.to_string(), fields).signed(OLD).with_header("X-Script", &script)
}

/// Returns the number of each event that a session has run, once all that are queued for it have.
fn events_run_by(server: &Server, session: &str) -> Value {
    let list = "[call for call in calls if isinstance(call, int)]";
    server.answer(&server.enqueue(list, &[("Hearth-Session", session)]))
}

#[test]
fn a_threads_deliveries_run_in_order_without_holding_up_other_threads() {
    let server = with_threads();
    // The first delivery waits at the probe's gate, and then needs a second attempt.
    let first = numbered_event(0, r#""ts": 17,"#, "200 if attempt > 1 else gate.acquire() and 503");
    let first_id = accepted(first.send(&server));
    assert_eq!(accepted(first.with_header("X-Slack-Retry-Num", "1").send(&server)), first_id);

    let second = accepted(numbered_event(1, r#""thread": "17", "ts": 18,"#, "200").send(&server));
    let elsewhere = accepted(numbered_event(2, r#""ts": 19,"#, "200").send(&server));
    accepted(numbered_event(3, r#""thread": 17,"#, "200").send(&server));
    accepted(numbered_event(4, "", "200").with_header("X-Thread", "17").send(&server));
    assert_eq!(server.await_invocation(&elsewhere, "succeeded")["session"], "19");
    assert_eq!(server.invocation(&second)["attempts"], 0);

    server.in_session("17", "gate.release()");
    assert_eq!(events_run_by(&server, "17"), json!([0, 0, 1, 3, 4]));
}

#[test]
fn a_redelivery_runs_only_after_a_failure() {
    let mut server = with_threads();
    let id = accepted(numbered_event(1, r#""ts": 17,"#, "400").send(&server));
    server.await_invocation(&id, "failed");

    let redelivery = numbered_event(1, r#""ts": 17,"#, "200");
    assert_eq!(at_once(10, |_| accepted(redelivery.send(&server))), [&*id; 10]);
    server.await_invocation(&id, "succeeded");
    server.stop().start();
    assert_eq!(at_once(10, |_| accepted(redelivery.send(&server))), [&*id; 10]);

    assert_eq!(events_run_by(&server, "17"), json!([1, 1]));
}

#[test]
fn a_session_outlasts_its_timers_while_an_invocation_is_unfinished() {
    // The first attempt takes longer than `timeout`, and the wait for the second is longer than `delete_after`.
    let server = with_secret("timeout = '1s'\nsession.delete_after = '1s'\nretry.backoff = '4s'");
    let script = format!("time.sleep(2 * (len(calls) < 2)); {}", answering("200 if attempt > 1 else 503"));
    let slow = server.enqueue("", &[("Hearth-Session", "a"), ("X-Script", &script)]);
    let next = server.enqueue("len(calls)", &[("Hearth-Session", "a")]);
    assert_eq!(server.invocation(&next)["waits_for"], slow);

    let has_ended_an_attempt = |shown: &Value| !shown["error"].is_null() || shown["attempts"] == 2;
    let after_first_attempt = eventually(|| server.invocation(&slow), has_ended_an_attempt);
    assert!(!after_first_attempt["error"].to_string().contains("did not answer"), "{after_first_attempt}");
    assert_eq!(server.answer(&next), 3, "the session should have seen both attempts");
}

#[test]
fn a_retried_delivery_goes_to_the_webhooks_current_path() {
    let slack = webhook("slack", "session = '/thread'");
    let server = with_secret(&slack);
    let script = answering("200 if self.path == '/corrected' else 404");
    let id = accepted(Event::new("slack", "1").signed(OLD).with_header("X-Script", &script).send(&server));
    server.await_invocation(&id, "failed");
    // The event names no thread, so it ran outside any session.
    await_log(&server, "probe", "has no name at /thread");

    server.deploy(&format!("pool.warm = 0\n{}", slack.replace("/in/slack", "/corrected"))).success();
    server.cli(&["invocation", "retry", &id]).success();
    server.await_invocation(&id, "succeeded");
}
