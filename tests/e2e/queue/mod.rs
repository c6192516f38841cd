//! Asynchronous invocations and schedules, and the helpers with which other tests use the queue.

mod backlog;
mod calls;
mod failures;

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

/// The header that makes a call asynchronous.
pub const ASYNC: (&str, &str) = ("Prefer", "respond-async");

/// Queues calls to the probe, and follows them.
pub trait Queue {
    /// Queues a call in which the probe evaluates `expression`, and returns the invocation's id.
    fn enqueue(&self, expression: &str, headers: &[(&str, &str)]) -> String;

    /// Returns the API's description of an invocation.
    fn invocation(&self, id: &str) -> Value;

    /// Waits until an invocation is in `state`, and returns its description.
    #[track_caller]
    fn await_invocation(&self, id: &str, state: &str) -> Value {
        eventually(|| self.invocation(id), |shown| shown["state"] == state)
    }

    /// Waits until an invocation has succeeded, and returns the JSON that the function answered.
    #[track_caller]
    fn answer(&self, id: &str) -> Value {
        serde_json::from_str(self.await_invocation(id, "succeeded")["response"]["body"].as_str().unwrap()).unwrap()
    }
}

impl Queue for Server {
    fn enqueue(&self, expression: &str, headers: &[(&str, &str)]) -> String {
        accepted(self.send("POST /fn/probe/eval", &[headers, &[ASYNC]].concat(), expression.as_bytes()))
    }

    fn invocation(&self, id: &str) -> Value {
        self.get(&format!("/v1/invocations/{id}")).expect(200).json()
    }
}

/// Asserts that a reply acknowledges a queued call, and returns the invocation's id.
#[track_caller]
pub fn accepted(reply: Reply) -> String {
    let reply = reply.expect(202);
    let id = reply.header("hearth-invocation");
    assert_eq!(reply.json(), json!({"id": id}));
    assert_eq!(reply.all("location"), [format!("/v1/invocations/{id}")]);
    id.into()
}

/// Returns a script for `X-Script` that answers with `status`, which is Python and may use the number `attempt`.
/// The body is the byte 0xff and then the attempt's digit.
pub fn answering(status: &str) -> String {
    let response = r"b'HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: 2\r\n\r\n\xff%d'";
    format!("attempt = int(self.headers['Hearth-Attempt']); write({response} % ({status}, attempt))")
}

/// Waits until two more invocations have succeeded, and returns all that have, the newest first.
fn await_two_more_ticks(server: &Server) -> Vec<Value> {
    let succeeded = || server.get("/v1/invocations?state=succeeded").json()["items"].as_array().unwrap().clone();
    let before = succeeded().len();
    eventually(succeeded, |ticks| ticks.len() >= before + 2)
}

#[test]
fn a_schedule_ticks_once_for_each_time_despite_a_redeploy_or_a_crash() {
    let settings = "pool.warm = 0\n[[schedule]]\ncron = '* * * * * *'\ntimezone = 'Asia/Kathmandu'\npath = '/tick'";
    let mut server = with_probe(settings);
    await_two_more_ticks(&server);
    assert_contains(&server.deploy(settings).success(), r#"the schedule "* * * * * *" next ticks at 20"#);
    await_two_more_ticks(&server);
    let ticks = await_two_more_ticks(server.crash().start());

    let mut times = Vec::new();
    for tick in ticks {
        let seen = server.answer(tick["id"].as_str().unwrap());
        assert_eq!(seen["method"], "POST");
        assert_eq!(seen["target"], "/tick");
        assert_eq!(seen["headers"]["hearth-trigger"][0], "schedule");
        times.push(seen["headers"]["hearth-scheduled-at"][0].as_str().unwrap().to_owned());
    }
    assert!(times.is_sorted_by(|newer, older| newer > older), "{times:?}");
}
