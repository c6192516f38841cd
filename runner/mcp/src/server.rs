//! Lists the tools that a key may use, and dispatches their calls.

use std::sync::LazyLock;

use reqwest::{Method, StatusCode};
use rmcp::handler::server::router::tool::ToolRouter;
use rmcp::handler::server::tool::ToolCallContext;
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};

use crate::api::Api;

const INSTRUCTIONS: &str = "Hearth runs Linux sandboxes and HTTP functions. Create a sandbox, and pass its id to the \
    other tools. It keeps its files, processes and variables until you delete it. Take a snapshot before a risky step, \
    so that you can roll back.";
/// The one tool that a key which is limited to some functions can use.
const TOOL_FOR_ANY_KEY: &str = "call_function";
const LIST_LIFETIME_MILLIS: u64 = 300_000;

static ROUTER: LazyLock<ToolRouter<Tools>> =
    LazyLock::new(|| Tools::sandbox_tools() + Tools::running_tools() + Tools::file_tools() + Tools::function_tools());

/// The tools, for one caller. Other modules add them.
pub struct Tools {
    pub api: Api,
}

impl Tools {
    /// Returns whether the API refuses the key, which is so for one that may only invoke functions.
    async fn has_limited_key(&self) -> bool {
        let Ok(request) = self.api.request(Method::GET, "/v1/address") else { return false };
        request.send().await.is_ok_and(|response| response.status() == StatusCode::UNAUTHORIZED)
    }
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("hearth", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let mut tools = ROUTER.list_all();
        if self.has_limited_key().await {
            tools.retain(|tool| tool.name == TOOL_FOR_ANY_KEY);
        }
        Ok(ListToolsResult::with_all_items(tools)
            .with_ttl_ms(LIST_LIFETIME_MILLIS)
            .with_cache_scope(CacheScope::Private))
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        ROUTER.get(name).cloned()
    }

    /// A cancelled call drops its request to the API, which kills the command or interrupts the code.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let cancellation = context.ct.clone();
        let call = ROUTER.call(ToolCallContext::new(self, request, context));
        let outcome = cancellation.run_until_cancelled(call).await;
        outcome.unwrap_or_else(|| Err(ErrorData::internal_error("the call was cancelled", None)))
    }
}
