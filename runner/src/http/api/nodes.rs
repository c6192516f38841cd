//! `/v1/nodes`.

use actix_web::{HttpRequest, HttpResponse};
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::Serialize;

use super::operation::Operation;
use super::{App, List, Readiness, in_path, operator, whole_list};
use crate::cluster::own_report;
use crate::db::{NodeRecord, Phase};
use crate::error::{Code, Result};

/// For a host that is gone, and owns nothing.
const LISTED_FOR_MILLIS: i64 = 3_600_000;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /nodes", list, "Lists the hosts").gives::<List<Node>>(),
        Operation::new("GET /nodes/{id}", show, "A host, by its id or its name").gives::<Node>(),
        Operation::new("POST /nodes/{id}/drain", act, "Has it send its work elsewhere").gives::<Node>(),
        Operation::new("POST /nodes/{id}/undrain", act, "Has it take work again").gives::<Node>(),
    ]
}

/// Each with the number of sandboxes that it owns.
async fn all(app: &App) -> Result<Vec<(NodeRecord, i64)>> {
    let services = &app.functions.services;
    let nodes = match services.cluster {
        Some(_) => services.db.nodes().await?,
        None => {
            let id = services.db.node.clone();
            let mut report = own_report(None, String::new());
            app.report(&mut report);
            vec![NodeRecord { id, phase: Phase::Up, is_drained: false, lease_left: 0, arrivals: 0, report }]
        }
    };
    let counts = services.db.count_sandboxes().await?;
    let count = |node: &NodeRecord| counts.iter().find(|(owner, _)| *owner == node.id).map_or(0, |(_, count)| *count);
    let counted = nodes.into_iter().map(|node| (count(&node), node));
    Ok(counted
        .filter(|(count, node)| *count > 0 || -node.lease_left < LISTED_FOR_MILLIS)
        .map(|(a, b)| (b, a))
        .collect())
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

fn describe((node, sandboxes): &(NodeRecord, i64)) -> Node {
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
fn find<'a>(nodes: &'a [(NodeRecord, i64)], wanted: &str) -> Result<&'a (NodeRecord, i64)> {
    let is_running = nodes.iter().any(|(node, _)| node.is_alive() && node.report.name == wanted);
    let is_meant = |node: &NodeRecord| node.id == wanted || node.is_alive() == is_running && node.report.name == wanted;
    match nodes.iter().filter(|(node, _)| is_meant(node)).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(Code::NotFound.because(format!("there is no host {wanted:?}; `hearth node list` shows them"))),
        _ => Err(Code::Conflict.because(format!("several hosts are named {wanted:?}; give the id"))),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    Ok(whole_list(all(operator(&readiness, &request).await?).await?.iter().map(describe)))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let nodes = all(operator(&readiness, &request).await?).await?;
    Ok(HttpResponse::Ok().json(describe(find(&nodes, in_path(&request, "id"))?)))
}

async fn act(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let app = operator(&readiness, &request).await?;
    let nodes = all(app).await?;
    let is_drained = request.match_pattern().is_some_and(|path| path.ends_with("/drain"));
    let (node, sandboxes) = find(&nodes, in_path(&request, "id"))?.clone();
    if is_drained && !nodes.iter().any(|(other, _)| other.id != node.id && other.takes_work()) {
        return Err(Code::Conflict.because("no other host takes work; start or undrain one first"));
    }
    app.functions.services.db.set_drained(&node.id, is_drained).await?;
    Ok(HttpResponse::Ok().json(describe(&(NodeRecord { is_drained, ..node }, sandboxes))))
}
