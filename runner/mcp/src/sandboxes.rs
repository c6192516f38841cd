//! The tools that create, copy, save and delete sandboxes.

use std::collections::BTreeMap;

use reqwest::Method;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{ToolResult, read_json, sandbox_path, send, text_result};
use crate::server::Tools;

const DEFAULT_TEMPLATE: &str = "code-interpreter-v1";
/// A model often forgets a sandbox. A suspended one takes no memory, and loses nothing.
const SUSPEND_AFTER: &str = "15m";
const MAX_LISTED: usize = 200;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSandbox {
    /// The template to start from. The default has Python with data libraries, Node.js, git, compilers and sudo.
    template: Option<String>,
    /// The id of a snapshot to start from, instead of a template.
    snapshot: Option<String>,
    /// Environment variables for all commands and code.
    #[serde(default)]
    env: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OneSandbox {
    /// The sandbox's id.
    sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    /// The sandbox's id.
    sandbox: String,
    /// The id that `snapshot_sandbox` has returned for this sandbox.
    snapshot: String,
}

#[tool_router(router = sandbox_tools, vis = "pub(crate)")]
impl Tools {
    /// Creates an isolated Linux sandbox, and returns its id. It keeps its files, processes and variables between calls,
    /// until it is deleted.
    #[tool(annotations(destructive_hint = false))]
    async fn create_sandbox(&self, Parameters(new): Parameters<NewSandbox>) -> ToolResult {
        let default_template = new.snapshot.is_none().then(|| DEFAULT_TEMPLATE.into());
        let body = json!({
            "template": new.template.or(default_template),
            "snapshot": new.snapshot,
            "env": new.env,
            "suspend_after": SUSPEND_AFTER,
            "labels": {"created_by": "mcp"},
        });
        let sandbox = self.api.post("/v1/sandboxes", &body).await?;
        Ok(text_result(json!({"sandbox": sandbox["id"]}).to_string()))
    }

    /// Lists the sandboxes that were created through these tools.
    #[tool(annotations(read_only_hint = true))]
    async fn list_sandboxes(&self) -> ToolResult {
        let query = format!("?label=created_by%3Dmcp&limit={MAX_LISTED}");
        let page: Value =
            read_json(send(self.api.request_beneath(Method::GET, "/v1/sandboxes", &query)?).await?).await?;
        let describe = |item: &Value| json!({"sandbox": item["id"], "template": item["template"]["name"], "last_used": item["active_at"]});
        let sandboxes: Vec<Value> = page["items"].as_array().into_iter().flatten().map(describe).collect();
        Ok(text_result(json!({"sandboxes": sandboxes, "has_more": !page["next"].is_null()}).to_string()))
    }

    /// Saves a sandbox's files, processes and variables, and returns the snapshot's id. The sandbox goes on running.
    #[tool(annotations(destructive_hint = false))]
    async fn snapshot_sandbox(&self, Parameters(OneSandbox { sandbox }): Parameters<OneSandbox>) -> ToolResult {
        let snapshot = self.api.post(&format!("{}/snapshots", sandbox_path(&sandbox)), &json!({})).await?;
        Ok(text_result(json!({"snapshot": snapshot["id"]}).to_string()))
    }

    /// Takes a sandbox back to one of its snapshots. All that it has done since is lost. Its id stays the same.
    #[tool(annotations(destructive_hint = true))]
    async fn rollback_sandbox(&self, Parameters(Rollback { sandbox, snapshot }): Parameters<Rollback>) -> ToolResult {
        self.api.post(&format!("{}/rollback", sandbox_path(&sandbox)), &json!({"snapshot": snapshot})).await?;
        Ok(text_result(format!("{sandbox} is back at {snapshot}")))
    }

    /// Copies a sandbox with its files, processes and variables, and returns the copy's id. The two are then independent,
    /// so you can try something different in each.
    #[tool(annotations(destructive_hint = false))]
    async fn fork_sandbox(&self, Parameters(OneSandbox { sandbox }): Parameters<OneSandbox>) -> ToolResult {
        let copies = self.api.post(&format!("{}/fork", sandbox_path(&sandbox)), &json!({})).await?;
        Ok(text_result(json!({"sandbox": copies["items"][0]["id"]}).to_string()))
    }

    /// Deletes a sandbox with all of its files. Its snapshots stay.
    #[tool(annotations(destructive_hint = true))]
    async fn delete_sandbox(&self, Parameters(OneSandbox { sandbox }): Parameters<OneSandbox>) -> ToolResult {
        send(self.api.request(Method::DELETE, &sandbox_path(&sandbox))?).await?;
        Ok(text_result(format!("{sandbox} is deleted")))
    }
}
