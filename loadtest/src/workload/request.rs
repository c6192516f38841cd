//! Makes one request of a run, and checks the answer. In a scenario, a "request" may be several calls, such as creating
//! a sandbox and running its first command.

use aws_lc_rs::hmac;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{Caller, Workload, nonce, string_of};
use crate::failure::{Failure, Outcome};
use crate::plan::{RequestSpec, Scenario, Target};
use crate::server::send;

const START_HEADER: &str = "hearth-start";

impl Workload {
    /// Makes one request. All of this counts towards its latency.
    pub async fn request(&self, caller: &mut Caller) -> Outcome {
        match &self.target {
            Target::Url { url, request } => {
                send_users_request(self.server.http.request(request.method.clone(), url.clone()), request).await
            }
            Target::Function { name, path, request } => {
                let builder = self.server.request(request.method.clone(), &format!("/fn/{name}{path}"));
                send_users_request(builder, request).await
            }
            Target::Scenario { scenario, .. } => match scenario {
                Scenario::Warm | Scenario::Burst | Scenario::Unused => self.call_stateless(*scenario).await,
                Scenario::Sessions => self.call_session(caller).await,
                Scenario::Create => self.create_and_exec(caller).await,
                Scenario::Forks => self.fork_and_exec(caller).await,
                Scenario::Webhooks => self.deliver_webhook().await,
            },
        }
    }

    /// Deletes the sandbox that a request has created, if any. This does not count towards the request's latency.
    pub async fn clean_up_request(&self, caller: &mut Caller) {
        if let Some(id) = caller.sandbox.take() {
            // If this fails, `clean_up` deletes the sandbox at the end of the run.
            let _ = self.delete(&format!("/sandboxes/{id}")).await;
        }
    }

    fn function_call(&self, body: &str) -> RequestBuilder {
        self.server.request(Method::POST, &format!("/fn/{}", self.run_id)).body(body.to_owned())
    }

    /// Calls the run's function and checks the echo. In the `unused` scenario, this must be the sandbox's first call.
    async fn call_stateless(&self, scenario: Scenario) -> Outcome {
        let sent = nonce();
        let answer = send(self.function_call(&sent)).await?;
        let count = check_echo(&answer.json(), &sent)?;
        if scenario == Scenario::Unused && count != 1 {
            return Err(Failure::wrong_answer(format!("an unused sandbox had had {count} calls")));
        }
        Ok(answer.header(START_HEADER))
    }

    /// Calls the caller's session, and checks that the session has kept its count of calls.
    async fn call_session(&self, caller: &mut Caller) -> Outcome {
        let sent = nonce();
        caller.unanswered_calls += 1;
        let answer =
            send(self.function_call(&sent).header("hearth-session", format!("user-{}", caller.number))).await?;
        let count = check_echo(&answer.json(), &sent)?;

        // The caller must take note of the count in any case. A recovery explains a wrong count, so it is reported
        // first.
        let count_check = caller.check_count(count);
        if let Some(snapshot) = answer.header("hearth-recovered") {
            return Err(Failure::new("recovered", format!("a session went back to {snapshot}")));
        }
        count_check?;
        Ok(answer.header(START_HEADER))
    }

    async fn create_and_exec(&self, caller: &mut Caller) -> Outcome {
        let sent = nonce();
        let sandbox = self.create_sandbox().await?;
        caller.sandbox = Some(sandbox.id.clone());
        self.exec(&sandbox.id, &format!("echo {sent}"), &sent).await?;
        Ok(Some(sandbox.start))
    }

    /// Forks the parent, and checks that the child has the file that the parent wrote.
    async fn fork_and_exec(&self, caller: &mut Caller) -> Outcome {
        let child = self.fork_sandbox().await?;
        caller.sandbox = Some(child.id.clone());
        self.exec(&child.id, "cat /tmp/mark", &self.run_id).await?;
        Ok(Some(child.start))
    }

    /// Delivers a webhook with GitHub's signature, and polls its invocation until that has ended.
    async fn deliver_webhook(&self) -> Outcome {
        let event = nonce();
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.webhook_secret.as_bytes());
        let signature = hex::encode(hmac::sign(&key, event.as_bytes()));
        let request = self
            .server
            .request(Method::POST, &format!("/hooks/{}", self.run_id))
            .header("x-github-delivery", &event)
            .header("x-hub-signature-256", format!("sha256={signature}"))
            .body(event.clone());

        let start = Instant::now();
        let id = string_of(&send(request).await?.json()["id"]);
        loop {
            // The pauses grow with the wait, so polling adds at most a fifth to the latency.
            sleep(start.elapsed() / 5).await;
            let invocation = self.server.get(&format!("/invocations/{id}")).await?;
            match invocation["state"].as_str() {
                Some("queued" | "running") => {}
                Some("succeeded") => {
                    let answer = serde_json::from_str(&string_of(&invocation["response"]["body"])).unwrap_or_default();
                    check_echo(&answer, &event)?;
                    return Ok(None);
                }
                _ => return Err(Failure::new("invocation_failed", string_of(&invocation["error"]))),
            }
        }
    }
}

/// Sends the request that the user has described, and checks the answer for `--expect`.
async fn send_users_request(builder: RequestBuilder, request: &RequestSpec) -> Outcome {
    let mut builder = builder.headers(request.headers.clone());
    if let Some(body) = &request.body {
        builder = builder.body(body.clone());
    }
    let answer = send(builder).await?;

    if let Some(expected) = &request.expect {
        let body = String::from_utf8_lossy(&answer.body);
        if !body.contains(expected) {
            return Err(Failure::wrong_answer(format!("it lacks {expected:?}: {body}")));
        }
    }
    Ok(answer.header(START_HEADER))
}

/// Checks that the scenarios' function has echoed what was sent. Returns how many calls its sandbox has had, or 0 if
/// the answer does not say.
fn check_echo(answer: &Value, sent: &str) -> Result<u64, Failure> {
    if answer["echo"] != sent {
        return Err(Failure::wrong_answer(format!("{sent} was sent, and the answer was {answer}")));
    }
    Ok(answer["count"].as_u64().unwrap_or(0))
}
