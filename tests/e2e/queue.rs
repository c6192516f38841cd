//! Asynchronous invocations and schedules.

use hearth_harness::{at_once, eventually};
use serde_json::json;

use crate::*;

pub const ASYNC: (&str, &str) = ("Prefer", "respond-async");

pub trait Queue {
    /// The probe evaluates it. Returns the id.
    fn enqueue(&self, expression: &str, headers: &[(&str, &str)]) -> String;
    fn invocation(&self, id: &str) -> Value;

    #[track_caller]
    fn await_invocation(&self, id: &str, state: &str) -> Value {
        eventually(|| self.invocation(id), |shown| shown["state"] == state)
    }

    /// The JSON that it was answered with.
    #[track_caller]
    fn answer(&self, id: &str) -> Value {
        serde_json::from_str(self.await_invocation(id, "succeeded")["response"]["body"].as_str().unwrap()).unwrap()
    }
}

#[track_caller]
pub fn accepted(reply: Reply) -> String {
    let (reply, id) = (reply.clone().expect(202), reply.header("hearth-invocation").to_owned());
    assert_eq!((reply.json(), reply.all("location")), (json!({"id": id}), vec![&*format!("/v1/invocations/{id}")]));
    id
}

/// For `X-Script`. `status` is Python, in which `attempt` is known.
pub fn answering(status: &str) -> String {
    format!(
        r"attempt = int(self.headers['Hearth-Attempt']); write(b'HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: 2\r\n\r\n\xff%d' % ({status}, attempt))"
    )
}

impl Queue for Server {
    fn enqueue(&self, expression: &str, headers: &[(&str, &str)]) -> String {
        accepted(self.send("POST /fn/probe/eval", &[headers, &[ASYNC]].concat(), expression.as_bytes()))
    }

    fn invocation(&self, id: &str) -> Value {
        self.get(&format!("/v1/invocations/{id}")).expect(200).json()
    }
}

fn metrics(server: &Server) -> String {
    Wire::connect(&server.admin_address)
        .exchange("GET /metrics", &[], b"")
        .text()
        .replace(r#"function="probe",org="default""#, "")
}

#[test]
fn a_call_is_tried_as_retry_says_and_then_kept_to_be_inspected_retried_or_removed() {
    let mut server = with_probe("timeout = '3s'\n[retry]\nattempts = 3\nbackoff = '10ms'");
    server.allow_warning("has failed for good").allow_warning("exited with code 7");
    let id = server.cli(&["invoke", "probe", "/a%2Fb?c", "--async", "-d", "grüß", "-H", "Hearth-Attempt: 9"]).success();
    let (id, seen) = (id.trim(), server.answer(id.trim()));
    assert_eq!([&seen["method"], &seen["target"], &seen["body"]], ["POST", "/a%2Fb?c", "grÃ¼Ã\u{9f}"]);
    let own = ["hearth-invocation", "hearth-trigger", "hearth-attempt", "x-api-key"].map(|name| &seen["headers"][name]);
    assert_eq!(json!(own), json!([[id], ["async"], ["1"], null]));
    server.cli(&["invocation", "retry", id]).failure(1, "has succeeded");

    let once = at_once(5, |_| server.enqueue("'x' * (1 << 20)", &[("Idempotency-Key", "k")]));
    assert_eq!(once, [&once[0]; 5].map(String::from));
    let large = server.await_invocation(&once[0], "succeeded")["response"].take();
    assert_eq!(
        json!([large["truncated"], large["bytes"], large["body"].as_str().unwrap().len()]),
        json!([true, (1 << 20) + 2, 1 << 20])
    );

    let scripted = |status| server.enqueue("", &[("X-Script", &answering(status))]);
    let [flaky, refused] = ["[0, 503, 429, 500, 500, 200][attempt]", "422"].map(scripted);
    let mortal = scripted("[lambda: 500, lambda: os._exit(7), lambda: time.sleep(60)][attempt - 1]()");
    let end = |id| {
        let shown = server.await_invocation(id, "failed");
        json!([
            shown["attempts"],
            shown["response"]["status"],
            shown["response"]["body"],
            shown["response"]["encoding"]
        ])
    };
    assert_eq!([end(&flaky), end(&refused)], [json!([3, 500, "/zM=", "base64"]), json!([1, 422, "/zE=", "base64"])]);
    assert_eq!(end(&mortal), json!([3, 500, "/zE=", "base64"]));
    let shown = server.cli(&["invocation", "show", "--wait", &mortal]);
    shown.failure(1, "did not answer within 3s");
    assert!(shown.stdout.contains("request: POST /eval") && shown.stdout.contains("response: 500"), "{shown:?}");
    let listed = server.cli(&["invocation", "list", "probe", "--state", "failed"]).success();
    assert!(listed.lines().count() == 4 && listed.lines().nth(1).unwrap().starts_with(&mortal), "{listed}");
    assert!(metrics(&server).contains(r#"hearth_backlog_invocations{,state="failed"} 3"#), "{}", metrics(&server));

    let key = server.cli(&["org", "create", "acme"]).success();
    for line in [
        format!("GET /v1/invocations/{flaky}"),
        format!("POST /v1/invocations/{flaky}/retry"),
        format!("DELETE /v1/invocations/{flaky}"),
    ] {
        server.wire().exchange(&line, &[("X-API-Key", key.trim())], b"").expect_error(
            404,
            "not_found",
            "no invocation",
        );
    }
    server.cli(&["invocation", "rm", &mortal]).success();
    server.cli(&["invocation", "retry", "--failed", "probe"]).success();
    assert_eq!(server.await_invocation(&flaky, "succeeded")["attempts"], 5);
    assert_eq!(end(&refused)[0], 2);
    server.cli(&["function", "rm", "probe"]).failure(1, "0 unfinished and 1 failed invocations");
    server.cli(&["function", "rm", "probe", "--force"]).success();
    assert_eq!(server.get("/v1/invocations").json()["items"], json!([]));
}

#[test]
fn a_backlog_leaves_room_for_callers_and_other_functions_has_a_bound_and_outlasts_the_server() {
    let mut server = unstarted();
    server
        .set_variable("HEARTH_LIMITS__BACKLOG", "6")
        .allow_warning("the queue stands still")
        .allow_warning("could not be stored")
        .start();
    let settings = "public = true\ntimeout = '10m'\npool = { max = 2, warm = 0, queue = 0 }\nretry.attempts = 1\n";
    server.deploy(&format!("{settings}env.WAIT = 600")).success();
    server.deploy_folder(&server.folder("other", &[("main.py", PROBE), ("hearth.toml", "pool.warm = 0")])).success();
    let wait = "time.sleep(int(os.environ['WAIT']))";
    let post = "POST /fn/probe/eval";

    // No 202 comes before the commit.
    server.arm("queue-written", "fail");
    server.send(post, &[ASYNC], b"1").expect_error(503, "unavailable", "send it again");
    let keyless = || server.wire().exchange(post, &[ASYNC, ("Idempotency-Key", "k")], wait.as_bytes());
    let mut ids =
        vec![accepted(keyless()), server.enqueue(wait, &[("Idempotency-Key", "k")]), server.enqueue(wait, &[])];
    server.wire().exchange(post, &[ASYNC], b"1").expect_error(429, "overloaded", "full, at 3 invocations");
    ids.extend([(); 3].map(|()| server.enqueue(wait, &[])));
    server.send(post, &[ASYNC], b"1").expect_error(429, "overloaded", "full, at 6 invocations");
    assert_eq!(accepted(keyless()), ids[0]);
    let mut large = server.wire();
    large.send_head(post, &[ASYNC, ("Content-Length", "26214401")]).reply().expect_error(413, "too_large", "25MiB");
    drop(large);

    eventually(|| server.pool("probe"), |pool| pool["busy"] == 1);
    assert_eq!(server.eval("6 * 7"), 42);
    assert_eq!(server.answer(&accepted(server.send("POST /fn/other/eval", &[ASYNC], b"7"))), 7);
    assert_eq!(
        server.get("/v1/functions/probe").json()["invocations"],
        json!({"queued": 5, "running": 1, "failed": 0})
    );
    eventually(|| metrics(&server), |text| !text.contains("hearth_backlog_age_seconds{} 0"));
    server.cli(&["invocation", "rm", &ids[0]]).failure(1, "is running");

    // An attempt that the server's end cuts off is not one of `attempts`, and the next runs the current version.
    server.deploy(&format!("{settings}env.WAIT = 0")).success();
    server.crash().start();
    assert_eq!(
        Vec::from_iter(ids.iter().map(|id| server.await_invocation(id, "succeeded")["attempts"].take())),
        [2, 1, 1, 1, 1, 1]
    );
    let finishing = server.enqueue("time.sleep(2)", &[]);
    eventually(|| server.invocation(&finishing), |shown| shown["attempts"] == 1);
    assert_eq!(server.stop().start().await_invocation(&finishing, "succeeded")["attempts"], 1);
}

#[test]
fn a_schedule_ticks_once_for_each_time_across_a_redeploy_and_a_crash() {
    let settings = "pool.warm = 0\n[[schedule]]\ncron = '* * * * * *'\ntimezone = 'Asia/Kathmandu'\npath = '/tick'";
    let mut server = with_probe(settings);
    let all =
        |server: &Server| server.get("/v1/invocations?state=succeeded").json()["items"].as_array().unwrap().clone();
    let await_more = |server: &Server| {
        let before = all(server).len();
        eventually(|| all(server), |all| all.len() >= before + 2)
    };
    await_more(&server);
    assert!(server.deploy(settings).success().contains(r#"the schedule "* * * * * *" next ticks at 20"#));
    await_more(&server);
    let ticks = await_more(server.crash().start());
    let ticks = ticks.iter().map(|tick| server.answer(tick["id"].as_str().unwrap())).map(|seen| {
        assert_eq!(
            [&seen["method"], &seen["target"], &seen["headers"]["hearth-trigger"][0]],
            ["POST", "/tick", "schedule"]
        );
        seen["headers"]["hearth-scheduled-at"][0].as_str().unwrap().to_owned()
    });
    let ticks: Vec<_> = ticks.collect();
    assert!(ticks.is_sorted_by(|newer, older| newer > older), "{ticks:?}");
}
