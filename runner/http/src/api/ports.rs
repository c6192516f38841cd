//! Serves `/v1/sandboxes/{id}/ports/{port}/...`, which proxies HTTP and WebSockets to a server inside a sandbox.

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::SandboxHandle;
use hearth_model::config::RoutingConfig;
use hearth_pool::Lease;
use tracing::Span;

use super::extract::{ReadyEngine, SandboxInPath};
use super::input::path_param;
use super::operation::Operation;
use super::output::with_recovery_header;
use crate::headers;
use crate::proxy::ProxyRequest;

/// A request to a port is proxied like a call to a function that has this `timeout`.
const TIMEOUT: Duration = Duration::from_secs(300);
/// How many segments `/v1/sandboxes/{id}/ports/{port}` has.
const PREFIX_SEGMENTS: usize = 5;

pub fn operations() -> Vec<Operation> {
    let summary = "Forwards an HTTP request or a WebSocket to a server inside a sandbox.";
    vec![Operation::new("ANY /sandboxes/{id}/ports/{port}{path:(/.*)?}", handle, summary).returns_bytes("*/*")]
}

async fn handle(
    engine: ReadyEngine,
    SandboxInPath(sandbox): SandboxInPath,
    routing: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let port = match path_param(&request, "port").parse() {
        Ok(port) if port > 0 => port,
        _ => return Err(Code::Invalid.because("a port is a number from 1 to 65535")),
    };
    let (prefix, target) = split_target(&request);
    let port_request = PortRequest { request: &request, payload, port, prefix, target: &target };
    let outcome = proxy_to_port(&engine, &routing, &sandbox, port_request).await;
    with_recovery_header(&sandbox, outcome)
}

/// Splits the raw target into this route's prefix, and the path and query that the server inside is to see.
fn split_target(request: &HttpRequest) -> (&str, String) {
    let path = request.uri().path();
    let prefix_length = match path.match_indices('/').nth(PREFIX_SEGMENTS) {
        Some((position, _)) => position,
        None => path.len(),
    };
    let path_and_query = request.uri().path_and_query().map_or("", |target| target.as_str());
    let (prefix, rest) = path_and_query.split_at(prefix_length);
    let target = if rest.starts_with('/') { rest.into() } else { format!("/{rest}") };
    (prefix, target)
}

/// A caller's request to a server inside a sandbox.
pub struct PortRequest<'a> {
    pub request: &'a HttpRequest,
    pub payload: web::Payload,
    pub port: u16,
    /// The part that was taken off the front of the request's path, or empty if the server inside sees the whole path.
    pub prefix: &'a str,
    /// The path and query that the server inside sees.
    pub target: &'a str,
}

/// Wakes the sandbox if need be, proxies the request to it, and returns the response of the server inside.
pub async fn proxy_to_port(
    engine: &Engine,
    routing: &RoutingConfig,
    sandbox: &Arc<SandboxHandle>,
    port_request: PortRequest<'_>,
) -> Result<HttpResponse> {
    let PortRequest { request, payload, port, prefix, target } = port_request;
    let invocation_id = hearth_db::invocation_id();
    let proxy = ProxyRequest {
        request,
        routing,
        engine,
        prefix,
        target,
        invocation: &invocation_id,
        session: None,
        webhook: None,
        span: &Span::none(),
    };
    let (body, caller_socket) = proxy.take_body(payload, TIMEOUT, None).await?;

    let guard = sandbox.enter().await?;
    let start = guard.start;
    let gate = guard.gate();
    let lease = Lease::of_kept(guard.sandbox.clone(), start, Some(port), guard);
    let sandbox_response = match proxy.exchange(lease, gate, body, TIMEOUT).await {
        Ok(response) => response,
        Err(failure) => return Err(failure.error.code().because(format!("port {port}: {}", failure.error))),
    };

    let mut response = proxy.respond(sandbox_response, caller_socket, TIMEOUT, |_| {})?;
    headers::append(response.headers_mut(), "hearth-invocation", &invocation_id);
    headers::append(response.headers_mut(), "hearth-sandbox", &sandbox.id);
    headers::append(response.headers_mut(), "hearth-start", start.as_str());
    Ok(response)
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    #[test]
    fn the_server_inside_sees_what_follows_the_port() {
        for (rest, expected) in [("", "/"), ("?a=/b", "/?a=/b"), ("/x//y%2F?z", "/x//y%2F?z")] {
            let request = TestRequest::with_uri(&format!("/v1/sandboxes/sb/ports/80{rest}")).to_http_request();
            assert_eq!(split_target(&request), ("/v1/sandboxes/sb/ports/80", expected.into()));
        }
    }
}
