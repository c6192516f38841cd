//! The client through which tools call Hearth.

use std::error::Error;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, Response, Url};
use rmcp::ErrorData;
use rmcp::handler::server::tool::IntoCallToolResult;
use rmcp::model::{CallToolResponse, CallToolResult, ContentBlock};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::events::Events;

/// Says whether a call may hold this many bytes of a sandbox's output.
pub type MemoryBudget = Arc<dyn Fn(usize) -> bool + Send + Sync>;

/// Why a tool has failed. The model gets this text as the tool's result, so that it can act on it.
pub struct ToolError(pub String);

pub type ToolResult<T = CallToolResult> = Result<T, ToolError>;

impl<E: Error + 'static> From<E> for ToolError {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        Self(format!("the request to Hearth failed: {}", causes.last().unwrap_or(&error)))
    }
}

impl IntoCallToolResult for ToolError {
    fn into_call_tool_result(self) -> Result<CallToolResponse, ErrorData> {
        Ok(CallToolResult::error(vec![ContentBlock::text(self.0)]).into())
    }
}

pub fn text_result(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

/// Percent-encodes one segment of a path.
pub fn encoded(text: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, ESCAPED).to_string()
}

pub fn sandbox_path(id: &str) -> String {
    format!("/v1/sandboxes/{}", encoded(id))
}

/// A Hearth server, as one caller reaches it.
#[derive(Clone)]
pub struct Api {
    http: reqwest::Client,
    base: String,
    key: Option<String>,
    budget: MemoryBudget,
}

impl Api {
    /// `base` is the server's URL, with no final slash. Give no `key` if `http` adds one itself.
    pub fn new(http: reqwest::Client, base: &str, key: Option<String>) -> Self {
        Self { http, base: base.into(), key, budget: Arc::new(|_| true) }
    }

    pub fn with_budget(self, budget: MemoryBudget) -> Self {
        Self { budget, ..self }
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> ToolResult<RequestBuilder> {
        self.request_beneath(method, path, "")
    }

    /// Returns a request for `rest` beneath `path`. It fails if a `..` would lead to any other route.
    pub(crate) fn request_beneath(&self, method: Method, path: &str, rest: &str) -> ToolResult<RequestBuilder> {
        let url = Url::parse(&format!("{}{path}{rest}", self.base))?;
        let own_prefix = format!("{}{path}", Url::parse(&self.base)?.path().trim_end_matches('/'));
        if !url.path().starts_with(&own_prefix) {
            return Err(ToolError("a name or a path cannot have `.` or `..` as a part".into()));
        }
        let request = self.http.request(method, url);
        Ok(match &self.key {
            Some(key) => request.header("x-api-key", key),
            None => request,
        })
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> ToolResult<T> {
        read_json(send(self.request(Method::GET, path)?).await?).await
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> ToolResult<Value> {
        read_json(send(self.request(Method::POST, path)?.body(body.to_string())).await?).await
    }

    pub(crate) async fn post_for_events(&self, path: &str, body: &Value) -> ToolResult<Events> {
        let request = self.request(Method::POST, path)?.header("accept", "application/x-ndjson");
        Ok(Events::new(send(request.body(body.to_string())).await?, self.budget.clone()))
    }
}

/// Sends a request. An error of Hearth's own becomes an `Err`, but a function's response is returned whatever its status.
pub async fn send(request: RequestBuilder) -> ToolResult<Response> {
    let response = request.send().await?;
    if !response.headers().contains_key("hearth-error") {
        return Ok(response);
    }
    let problem: Value = read_json(response).await?;
    Err(ToolError(problem["detail"].as_str().unwrap_or("Hearth has refused the request").into()))
}

pub async fn read_json<T: DeserializeOwned>(response: Response) -> ToolResult<T> {
    Ok(serde_json::from_slice(&response.bytes().await?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(path: &str, rest: &str) -> bool {
        let http = reqwest::Client::builder().tls_certs_only([]).build().unwrap();
        Api::new(http, "http://hearth.test/base", None).request_beneath(Method::GET, path, rest).is_ok()
    }

    #[test]
    fn a_path_cannot_climb_to_another_route() {
        assert!(is_allowed("/fn/app/", "a/../b?c=/../.."));
        for rest in ["../../v1/keys", "%2e%2E/other", "..\\other"] {
            assert!(!is_allowed("/fn/app/", rest), "{rest}");
        }
        assert!(!is_allowed(&format!("{}/exec", sandbox_path("..")), ""));
    }
}
