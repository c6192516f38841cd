//! Serves `/v1/nodes`, where the operator lists and drains the hosts. The API calls a host a node.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::Phase;
use hearth_engine::error::{Code, Result};
use hearth_engine::{Engine, NodeSummary};
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::Serialize;

use super::extract::{Operator, ReadyEngine};
use super::input::path_param;
use super::operation::Operation;
use super::paging::{List, whole_list};

const MIB: u64 = 1 << 20;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /nodes", list, "Lists the hosts.").returns::<List<Node>>(),
        Operation::new("GET /nodes/{id}", show, "Returns a host, by its id or its name.").returns::<Node>(),
        Operation::new("POST /nodes/{id}/drain", drain, "Makes a host send its work to other hosts.")
            .audited("node.drain")
            .returns::<Node>(),
        Operation::new("POST /nodes/{id}/undrain", undrain, "Makes a drained host take work again.")
            .audited("node.undrain")
            .returns::<Node>(),
    ]
}

/// A host that runs Hearth.
#[derive(Serialize, JsonSchema)]
struct Node {
    id: String,
    name: String,
    /// One of `starting`, `up`, `draining`, `drained`, `stopping`, `stopped` and `lost`.
    state: &'static str,
    /// Whether the operator has told the host to take no work.
    is_drained: bool,
    /// The address at which the other hosts reach this host.
    address: Option<String>,
    /// The version of Hearth that the host runs.
    version: String,
    runtime: Option<String>,
    /// How many kept sandboxes the host owns.
    sandboxes: i64,
    /// How many of the host's kept sandboxes are in memory.
    live_sandboxes: usize,
    /// The memory in use and its limit, as text for people to read.
    memory: String,
    memory_used_bytes: u64,
    memory_limit_bytes: u64,
}

fn state_of(summary: &NodeSummary) -> &'static str {
    let node = &summary.node;
    match node.phase {
        Phase::Stopped => "stopped",
        _ if !node.is_alive() => "lost",
        Phase::Stopping => "stopping",
        _ if node.is_drained && summary.sandboxes > 0 => "draining",
        _ if node.is_drained => "drained",
        Phase::Starting => "starting",
        Phase::Up => "up",
    }
}

fn describe(summary: &NodeSummary) -> Node {
    let node = &summary.node;
    let report = &node.report;
    // The last report of a host that has gone says nothing about what the host uses.
    let memory_used = if node.is_alive() { report.memory_used } else { 0 };
    let live_sandboxes = if node.is_alive() { report.live_sandboxes } else { 0 };
    Node {
        id: node.id.clone(),
        name: report.name.clone(),
        state: state_of(summary),
        is_drained: node.is_drained,
        address: if report.address.is_empty() { None } else { Some(report.address.clone()) },
        version: report.version.clone(),
        runtime: report.fingerprint.as_ref().map(|fingerprint| fingerprint.runtime.clone()),
        sandboxes: summary.sandboxes,
        live_sandboxes,
        memory: format!("{} of {}", format_whole_mib(memory_used), format_whole_mib(report.memory_limit)),
        memory_used_bytes: memory_used,
        memory_limit_bytes: report.memory_limit,
    }
}

fn format_whole_mib(bytes: u64) -> String {
    format_size(bytes / MIB * MIB)
}

/// Returns the host whose id or name is `wanted`. A name means a host that has gone only if no running host has it.
fn find<'a>(hosts: &'a [NodeSummary], wanted: &str) -> Result<&'a NodeSummary> {
    let running_host_has_name = hosts.iter().any(|host| host.node.is_alive() && host.node.report.name == wanted);
    let is_match = |host: &&NodeSummary| {
        let counts_by_name = host.node.is_alive() || !running_host_has_name;
        host.node.id == wanted || (counts_by_name && host.node.report.name == wanted)
    };
    let matches: Vec<_> = hosts.iter().filter(is_match).collect();
    match matches[..] {
        [only] => Ok(only),
        [] => Err(Code::NotFound.because(format!("there is no host {wanted:?}; `hearth node list` shows them"))),
        _ => Err(Code::Conflict.because(format!("several hosts are named {wanted:?}; give the id"))),
    }
}

async fn list(engine: ReadyEngine, _: Operator) -> Result<HttpResponse> {
    Ok(whole_list(engine.nodes().await?.iter().map(describe)))
}

async fn show(engine: ReadyEngine, _: Operator, request: HttpRequest) -> Result<HttpResponse> {
    let hosts = engine.nodes().await?;
    let host = find(&hosts, path_param(&request, "id"))?;
    Ok(HttpResponse::Ok().json(describe(host)))
}

async fn drain(engine: ReadyEngine, _: Operator, request: HttpRequest) -> Result<HttpResponse> {
    let hosts = engine.nodes().await?;
    let host = find(&hosts, path_param(&request, "id"))?;
    if !hosts.iter().any(|other| other.node.id != host.node.id && other.node.takes_work()) {
        return Err(Code::Conflict.because("no other host takes work; start or undrain one first"));
    }
    let is_drained = true;
    set_drained(&engine, host.clone(), is_drained).await
}

async fn undrain(engine: ReadyEngine, _: Operator, request: HttpRequest) -> Result<HttpResponse> {
    let hosts = engine.nodes().await?;
    let host = find(&hosts, path_param(&request, "id"))?;
    let is_drained = false;
    set_drained(&engine, host.clone(), is_drained).await
}

/// Stores whether the host is drained, and responds with the host as it then is.
async fn set_drained(engine: &Engine, mut host: NodeSummary, is_drained: bool) -> Result<HttpResponse> {
    engine.set_drained(&host.node.id, is_drained).await?;
    host.node.is_drained = is_drained;
    Ok(HttpResponse::Ok().json(describe(&host)))
}
