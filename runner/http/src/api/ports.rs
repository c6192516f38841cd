//! `ANY /v1/sandboxes/{id}/ports/{port}/...`: HTTP and WebSockets to a server inside.

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::SandboxHandle;
use hearth_pool::Lease;
use tracing::Span;

use super::operation::Operation;
use super::sandboxes::{find, with_news};
use super::{Readiness, in_path};
use crate::forward::Forward;
use crate::{RoutingConfig, headers};

/// Stands for a function's `timeout`.
const TIMEOUT: Duration = Duration::from_secs(300);

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new(
            "ANY /sandboxes/{id}/ports/{port}{path:(/.*)?}",
            forward,
            "HTTP or a WebSocket to a server inside",
        )
        .gives_bytes("*/*"),
    ]
}

async fn forward(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (engine, kept) = find(&readiness, &request).await?;
    let port = in_path(&request, "port")
        .parse()
        .ok()
        .filter(|&port| port > 0)
        .ok_or_else(|| Code::Invalid.because("a port is a number from 1 to 65535"))?;
    let whole = request.uri().path_and_query().map_or("", |target| target.as_str());
    let path = request.uri().path();
    let (prefix, rest) = whole.split_at(path.match_indices('/').nth(5).map_or(path.len(), |(at, _)| at));
    let target = if rest.starts_with('/') { rest.into() } else { format!("/{rest}") };
    with_news(&kept, reach(engine, &door, (&request, payload), &kept, port, (prefix, &target)).await)
}

/// `prefix` is what was taken off the front of the target.
pub async fn reach(
    engine: &Engine,
    door: &RoutingConfig,
    (request, payload): (&HttpRequest, web::Payload),
    kept: &Arc<SandboxHandle>,
    port: u16,
    (prefix, target): (&str, &str),
) -> Result<HttpResponse> {
    let id = hearth_db::invocation_id();
    let forward = Forward {
        request,
        door,
        engine,
        prefix,
        target,
        invocation: &id,
        session: None,
        webhook: None,
        span: &Span::none(),
    };
    let (body, tunnel) = forward.take_body(payload, TIMEOUT, None).await?;
    let visit = kept.enter().await?;
    let sandbox = visit.sandbox.clone();
    let start = visit.start;
    let answer = forward
        .exchange(Lease::of_kept(sandbox, start, Some(port), visit), body, TIMEOUT)
        .await
        .map_err(|failure| failure.error.code().because(format!("port {port}: {}", failure.error)))?;
    let mut response = forward.respond(answer, tunnel, TIMEOUT, |_| {})?;
    for (name, value) in [("hearth-invocation", &*id), ("hearth-sandbox", &kept.id), ("hearth-start", start.as_str())] {
        headers::append(response.headers_mut(), name, value);
    }
    Ok(response)
}
