//! Hearth's MCP server, which gives a model tools for sandboxes and functions.
//!
//! Each tool is a client of Hearth's own [`Api`], with its caller's key. So that key decides what a tool may do, and the
//! same code serves HTTP inside the server and stdio on a user's machine.

mod api;
mod events;
mod excerpt;
mod files;
mod functions;
mod running;
mod sandboxes;
mod server;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use http_body_util::combinators::BoxBody;
use hyper::{Request, Response};
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

pub use self::api::Api;
use self::server::Tools;

/// The bound on one message over HTTP.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;

/// Answers one message. No state is kept between messages, so any host of a cluster can take the next one.
pub async fn answer_over_http(api: Api, request: Request<Full<Bytes>>) -> Response<BoxBody<Bytes, Infallible>> {
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_max_request_body_bytes(MAX_MESSAGE_BYTES);
    let tools = move || Ok(Tools { api: api.clone() });
    StreamableHttpService::new(tools, Arc::new(NeverSessionManager::default()), config).handle(request).await
}

/// Answers the messages on stdin until it ends.
pub async fn serve_stdio(api: Api) -> anyhow::Result<()> {
    Tools { api }.serve(rmcp::transport::stdio()).await?.waiting().await?;
    Ok(())
}
