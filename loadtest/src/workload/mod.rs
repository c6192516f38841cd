//! What a run does on the server. `setup` creates what the run needs and removes it afterwards, and `request` makes
//! one request and checks its answer. This module holds their shared state and API calls.

mod caller;
mod request;
mod setup;

use std::sync::OnceLock;

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::TaskTracker;

pub use self::caller::Caller;
use crate::failure::Failure;
use crate::plan::{Plan, Target};
use crate::report::PoolDepth;
use crate::server::Server;

/// The server deletes the harness's sandboxes after this long, in case the harness is killed.
const SANDBOX_LIFETIME: &str = "1h";

/// One run's target, and what the run has created on the server.
pub struct Workload {
    target: Target,
    server: Server,
    /// The name of the run's function and of its secret, and the label of its sandboxes.
    pub run_id: String,
    webhook_secret: String,
    /// The id of the sandbox that the `forks` scenario forks.
    fork_parent: OnceLock<String>,
    /// The calls in flight that create sandboxes.
    creations: TaskTracker,
}

/// A sandbox that the run has just created or forked.
struct NewSandbox {
    id: String,
    /// How the sandbox was started, in the words of `Hearth-Start`.
    start: String,
}

impl NewSandbox {
    fn from_json(sandbox: &Value) -> Self {
        Self { id: string_of(&sandbox["id"]), start: string_of(&sandbox["start"]) }
    }
}

impl Workload {
    pub fn new(plan: &Plan, server: Server) -> Self {
        Self {
            target: plan.target.clone(),
            server,
            run_id: format!("loadtest-{}", &nonce()[..8]),
            webhook_secret: nonce() + &nonce(),
            fork_parent: OnceLock::new(),
            creations: TaskTracker::new(),
        }
    }

    /// Samples the pool of the run's function. Returns `None` if the run has no function, or the call fails.
    pub async fn pool_depth(&self) -> Option<PoolDepth> {
        let name = match &self.target {
            Target::Function { name, .. } => name,
            Target::Scenario { scenario, .. } if scenario.deploys_function() => &self.run_id,
            Target::Scenario { .. } | Target::Url { .. } => return None,
        };
        let function = self.server.get(&format!("/functions/{name}")).await.ok()?;
        PoolDepth::deserialize(&function["pool"]).ok()
    }

    async fn create_sandbox(&self) -> Result<NewSandbox, Failure> {
        let settings = json!({"labels": {self.run_id.as_str(): "1"}, "delete_after": SANDBOX_LIFETIME});
        let created = self.post_detached("/sandboxes".into(), settings).await?;
        Ok(NewSandbox::from_json(&created))
    }

    async fn fork_sandbox(&self) -> Result<NewSandbox, Failure> {
        // `prepare` has set the parent before any request is made.
        let parent = self.fork_parent.get().map_or("", String::as_str);
        let forks = self.post_detached(format!("/sandboxes/{parent}/fork"), json!({})).await?;
        Ok(NewSandbox::from_json(&forks["items"][0]))
    }

    /// Makes a call that creates a sandbox, in a task that outlives a timeout. The server creates the sandbox even if
    /// its caller gives up, so `clean_up` must be able to wait for the call before it looks for leftovers.
    async fn post_detached(&self, path: String, body: Value) -> Result<Value, Failure> {
        let server = self.server.clone();
        let call = self.creations.spawn(async move { server.api(Method::POST, &path, body).await });
        call.await.unwrap_or_else(|error| Err(Failure::new("broken", error)))
    }

    /// Runs a command in a sandbox, and checks what it prints.
    async fn exec(&self, sandbox: &str, command: &str, expected_output: &str) -> Result<(), Failure> {
        let path = format!("/sandboxes/{sandbox}/exec");
        let result = self.server.api(Method::POST, &path, json!({"command": command})).await?;
        if string_of(&result["stdout"]).trim() != expected_output {
            return Err(Failure::wrong_answer(format!("`{command}` gave {result}")));
        }
        Ok(())
    }

    /// Deletes a resource beneath `/v1`. It is no failure if the resource does not exist.
    async fn delete(&self, path: &str) -> Result<(), Failure> {
        match self.server.api(Method::DELETE, path, Value::Null).await {
            Err(failure) if failure.code != "not_found" => Err(failure),
            _ => Ok(()),
        }
    }
}

/// Returns 16 random hexadecimal digits.
fn nonce() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// Returns a JSON string's text, or "" for any other value.
fn string_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
