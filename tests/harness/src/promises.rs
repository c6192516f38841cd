//! Checks that every acknowledged alarm runs, and that every acknowledged callback arrives, whatever fails meanwhile.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::{Server, Upstream, eventually};

/// The URL at which the upstream `receiver` takes the callbacks.
const CALLBACK_URL: &str = "http://receiver.mock.test/inbox/promises";

/// The ids of the alarms and of the calls with a callback that a server has acknowledged.
#[derive(Default)]
pub struct Promises {
    pub alarms: Vec<String>,
    pub callbacks: Vec<String>,
}

impl Promises {
    /// Returns an expression with which a session of the probe sets an alarm. Its value is the alarm's id. The alarm
    /// answers with the time at which it runs.
    pub fn set_alarm(session: &str, delay_seconds: u64) -> String {
        let headers = json!({
            "Prefer": "respond-async",
            "Hearth-Delay": format!("{delay_seconds}s"),
            "Hearth-Session": session,
            "X-Script": "self.answer(time.time())",
        });
        format!("inside('GET /fn/' + os.environ['HEARTH_FUNCTION'] + '/alarm', {headers})['body']['id']")
    }

    /// Returns the headers of a delayed call that has a callback.
    pub fn callback_headers() -> [(&'static str, &'static str); 3] {
        [("Prefer", "respond-async"), ("Hearth-Delay", "2s"), ("Hearth-Callback", CALLBACK_URL)]
    }

    /// Waits until nothing is pending, and describes each promise that was not kept.
    pub fn broken(&self, server: &Server, receiver: &Upstream) -> Vec<String> {
        let mut broken = Vec::new();
        for id in &self.alarms {
            let alarm = await_end(server, id, "/ended_at");
            let ran_at = alarm["response"]["body"].as_str().and_then(|body| body.parse::<f64>().ok());
            let due_at = alarm["due_at"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
            let due_at = due_at.map(|time| time.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs_f64());
            if alarm["state"] != "succeeded" || due_at.is_none() || ran_at < due_at {
                broken.push(format!("the alarm {id} did not run, or ran before its second: {alarm}"));
            }
        }

        for id in &self.callbacks {
            await_end(server, id, "/callback/ended_at");
        }
        let outcomes: Vec<_> = receiver.inbox("promises").iter().map(|post| post.json()).collect();
        let succeeded = outcomes.iter().filter(|outcome| outcome["state"] == "succeeded");
        let reported: HashSet<_> = succeeded.filter_map(|outcome| outcome["id"].as_str()).collect();
        let unreported = self.callbacks.iter().filter(|id| !reported.contains(id.as_str()));
        broken.extend(unreported.map(|id| format!("the callback of {id} did not arrive")));
        broken
    }
}

/// Waits until an invocation has a time at `pointer`, or is gone. Returns what the API then says.
fn await_end(server: &Server, id: &str, pointer: &str) -> Value {
    let show = || server.get(&format!("/v1/invocations/{id}")).json();
    eventually(show, |shown| shown["status"] == 404 || shown.pointer(pointer).is_some_and(Value::is_string))
}
