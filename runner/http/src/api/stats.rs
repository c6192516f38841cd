//! Serves `/v1/stats`, which returns the metrics of one org's functions as JSON.

use std::collections::BTreeMap;

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::error::Result;
use hearth_engine::telemetry::metrics::{SECONDS, Tally};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Caller, ReadyEngine};
use super::functions::PoolStatus;
use super::input::query;
use super::operation::Operation;

pub fn operations() -> Vec<Operation> {
    let summary = "Returns each function's counters on one host, counted since that host started.";
    vec![Operation::new("GET /stats", show, summary).query::<StatsQuery>().returns::<Stats>()]
}

/// The query of a request for the counters.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct StatsQuery {
    /// The id of the host to ask. The default is the host that takes the request.
    node: String,
}

/// The counters of an org's functions on one host.
#[derive(Serialize, JsonSchema)]
struct Stats {
    org: String,
    /// The ids of the cluster's running hosts. The list is empty on a host that runs alone.
    nodes: Vec<String>,
    /// The upper bounds of the latency buckets, in seconds.
    buckets: Vec<f64>,
    functions: BTreeMap<String, FunctionStats>,
}

/// The counters of one function.
#[derive(Serialize, JsonSchema)]
struct FunctionStats {
    pool: PoolStatus,
    #[serde(flatten)]
    tally: Tally,
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let StatsQuery { node } = query(&request)?;
    let nodes = engine.hosts_to_ask(node)?;

    let mut functions = BTreeMap::new();
    for function in engine.functions.list(&caller.org) {
        let stats = FunctionStats { pool: PoolStatus::of(&function), tally: function.telemetry.metrics.tally() };
        functions.insert(function.key.name.clone(), stats);
    }
    Ok(HttpResponse::Ok().json(Stats { org: caller.org, nodes, buckets: SECONDS.into(), functions }))
}
