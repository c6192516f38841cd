//! `/v1/nodes`.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{NodeRecord, Phase};
use hearth_engine::NodeSummary;
use hearth_engine::error::{Code, Result};
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::Serialize;

use super::operation::Operation;
use super::{List, Readiness, in_path, operator, whole_list};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /nodes", list, "Lists the hosts").gives::<List<Node>>(),
        Operation::new("GET /nodes/{id}", show, "A host, by its id or its name").gives::<Node>(),
        Operation::new("POST /nodes/{id}/drain", act, "Has it send its work elsewhere").gives::<Node>(),
        Operation::new("POST /nodes/{id}/undrain", act, "Has it take work again").gives::<Node>(),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Node {
    id: String,
    name: String,
    /// `starting`, `up`, `draining`, `drained`, `stopping`, `stopped` or `lost`.
    state: &'static str,
    is_drained: bool,
    address: Option<String>,
    version: String,
    runtime: Option<String>,
    sandboxes: i64,
    live_sandboxes: usize,
    memory: String,
    memory_used_bytes: u64,
    memory_limit_bytes: u64,
}

fn describe(NodeSummary { node, sandboxes }: &NodeSummary) -> Node {
    let state = match node.phase {
        Phase::Stopped => "stopped",
        _ if !node.is_alive() => "lost",
        Phase::Stopping => "stopping",
        _ if node.is_drained && *sandboxes > 0 => "draining",
        _ if node.is_drained => "drained",
        Phase::Starting => "starting",
        Phase::Up => "up",
    };
    let report = &node.report;
    let (used, live) = if node.is_alive() { (report.memory_used, report.live_sandboxes) } else { (0, 0) };
    Node {
        id: node.id.clone(),
        name: report.name.clone(),
        state,
        is_drained: node.is_drained,
        address: Some(report.address.clone()).filter(|address| !address.is_empty()),
        version: report.version.clone(),
        runtime: report.fingerprint.as_ref().map(|fingerprint| fingerprint.runtime.clone()),
        sandboxes: *sandboxes,
        live_sandboxes: live,
        memory: format!("{} of {}", format_size(used >> 20 << 20), format_size(report.memory_limit >> 20 << 20)),
        memory_used_bytes: used,
        memory_limit_bytes: report.memory_limit,
    }
}

/// By its id, or by its name, which means a running host if there is one.
fn find<'a>(nodes: &'a [NodeSummary], wanted: &str) -> Result<&'a NodeSummary> {
    let is_running = nodes.iter().any(|NodeSummary { node, .. }| node.is_alive() && node.report.name == wanted);
    let is_meant = |node: &NodeRecord| node.id == wanted || node.is_alive() == is_running && node.report.name == wanted;
    match nodes.iter().filter(|NodeSummary { node, .. }| is_meant(node)).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(Code::NotFound.because(format!("there is no host {wanted:?}; `hearth node list` shows them"))),
        _ => Err(Code::Conflict.because(format!("several hosts are named {wanted:?}; give the id"))),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    Ok(whole_list(operator(&readiness, &request).await?.nodes().await?.iter().map(describe)))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let nodes = operator(&readiness, &request).await?.nodes().await?;
    Ok(HttpResponse::Ok().json(describe(find(&nodes, in_path(&request, "id"))?)))
}

async fn act(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let engine = operator(&readiness, &request).await?;
    let nodes = engine.nodes().await?;
    let is_drained = request.match_pattern().is_some_and(|path| path.ends_with("/drain"));
    let NodeSummary { node, sandboxes } = find(&nodes, in_path(&request, "id"))?.clone();
    if is_drained && !nodes.iter().any(|NodeSummary { node: other, .. }| other.id != node.id && other.takes_work()) {
        return Err(Code::Conflict.because("no other host takes work; start or undrain one first"));
    }
    engine.set_drained(&node.id, is_drained).await?;
    Ok(HttpResponse::Ok().json(describe(&NodeSummary { node: NodeRecord { is_drained, ..node }, sandboxes })))
}
