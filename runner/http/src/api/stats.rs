//! `/v1/stats`: an org's share of the metrics, as JSON.

use std::collections::BTreeMap;

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::error::Result;
use hearth_engine::telemetry::metrics::{SECONDS, Tally};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::functions::Pool;
use super::operation::Operation;
use super::{Readiness, admit, query};

pub fn operations() -> Vec<Operation> {
    let summary = "Counters of each function on one host, since it started";
    vec![Operation::new("GET /stats", show, summary).query::<WhichHost>().gives::<Stats>()]
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct WhichHost {
    node: String,
}

#[derive(Serialize, JsonSchema)]
struct Stats {
    org: String,
    /// In a cluster: the hosts that are running.
    nodes: Vec<String>,
    /// The upper ends of the latencies' buckets, in seconds.
    buckets: Vec<f64>,
    functions: BTreeMap<String, FunctionStats>,
}

#[derive(Serialize, JsonSchema)]
struct FunctionStats {
    pool: Pool,
    #[serde(flatten)]
    tally: Tally,
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let nodes = engine.hosts_to_ask(query::<WhichHost>(&request)?.node)?;
    let functions = engine.functions.list(&caller.org).into_iter().map(|function| {
        let stats = FunctionStats { pool: Pool::of(&function), tally: function.telemetry.metrics.tally() };
        (function.key.name.clone(), stats)
    });
    Ok(HttpResponse::Ok().json(Stats {
        org: caller.org,
        nodes,
        buckets: SECONDS.into(),
        functions: functions.collect(),
    }))
}
