//! The tools that list and call the org's functions.

use reqwest::Method;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::api::{ToolError, ToolResult, encoded, send, text_result};
use crate::excerpt::{Excerpt, read_content};
use crate::server::Tools;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Call {
    /// The function's name.
    function: String,
    /// The path and query, such as /search?q=cats. The default is /.
    path: Option<String>,
    /// The HTTP method. The default is GET, or POST if there is a body.
    method: Option<String>,
    body: Option<String>,
    /// The body's media type. The default is application/json.
    content_type: Option<String>,
    /// A name under which the function keeps its state between calls.
    session: Option<String>,
}

#[tool_router(router = function_tools, vis = "pub(crate)")]
impl Tools {
    /// Lists the names of the HTTP functions that are deployed.
    #[tool(annotations(read_only_hint = true))]
    async fn list_functions(&self) -> ToolResult {
        let list: Value = self.api.get("/v1/functions").await?;
        let mut names = Excerpt::default();
        names.push("functions:\n");
        for function in list["items"].as_array().into_iter().flatten() {
            names.push(&format!("{}\n", function["name"].as_str().unwrap_or_default()));
        }
        Ok(text_result(names.into_text()))
    }

    /// Sends an HTTP request to a deployed function, and returns the response's status and the first 32 KiB of its body.
    /// A picture is returned as an image.
    #[tool]
    async fn call_function(&self, Parameters(call): Parameters<Call>) -> ToolResult {
        let method = call.method.unwrap_or(if call.body.is_some() { "POST" } else { "GET" }.into()).to_uppercase();
        let method: Method = method.parse().map_err(|_| ToolError(format!("{method:?} is not an HTTP method")))?;
        let prefix = format!("/fn/{}/", encoded(&call.function));
        let mut request =
            self.api.request_beneath(method, &prefix, call.path.unwrap_or_default().trim_start_matches('/'))?;
        if let Some(body) = call.body {
            request = request.header("content-type", call.content_type.unwrap_or("application/json".into())).body(body);
        }
        if let Some(session) = call.session {
            request = request.header("hearth-session", session);
        }

        let response = send(request).await?;
        let status = response.status();
        let (body, next_offset) = read_content(response, 0).await?;
        let note = if next_offset.is_some() { ", with a body of which this is only the start" } else { "" };
        let content = vec![ContentBlock::text(format!("HTTP {status}{note}")), body];
        let has_failed = status.is_client_error() || status.is_server_error();
        Ok(if has_failed { CallToolResult::error(content) } else { CallToolResult::success(content) })
    }
}
