//! Serves the history of functions' traffic, which the dashboard plots.

use std::collections::BTreeMap;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::error::Result;
use hearth_engine::telemetry::sample::{PoolSize, Sample};
use hearth_model::clock::rfc3339;
use hearth_model::config::values::DurationSetting;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Caller, FunctionInPath, ReadyEngine};
use super::input::query;
use super::operation::Operation;

const DEFAULT_RANGE: Duration = Duration::from_mins(10);

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /history", totals, "Returns each function's traffic in the last 10 minutes, on all hosts.")
            .returns::<Totals>(),
        Operation::new(
            "GET /functions/{name}/history",
            series,
            "Returns a function's traffic over time, on all hosts.",
        )
        .query::<HistoryQuery>()
        .returns::<History>(),
    ]
}

/// What happened to a function during some time.
#[derive(Serialize, JsonSchema)]
struct Traffic {
    /// The function's responses.
    responses: u64,
    /// How many of those had a 5xx status.
    server_errors: u64,
    /// The calls that Hearth answered with an error of its own.
    errors: u64,
    /// The function's responses, by their `Hearth-Start`.
    starts: BTreeMap<String, u64>,
    /// The median time to a response's head, to two significant digits. It is null without responses.
    p50_ms: Option<f64>,
    /// The 99th percentile of that time.
    p99_ms: Option<f64>,
    pool: PoolSize,
}

fn describe(sample: Sample) -> Traffic {
    let millis = |percent| sample.percentile(percent).map(|latency| latency.as_micros() as f64 / 1000.0);
    Traffic {
        responses: sample.starts.values().sum(),
        server_errors: sample.server_errors,
        errors: sample.errors,
        p50_ms: millis(50),
        p99_ms: millis(99),
        pool: sample.pool,
        starts: sample.starts,
    }
}

/// The recent traffic of an org's functions.
#[derive(Serialize, JsonSchema)]
struct Totals {
    functions: BTreeMap<String, Traffic>,
}

async fn totals(engine: ReadyEngine, caller: Caller) -> Result<HttpResponse> {
    let mut totals = engine.history.totals(&caller.org, DEFAULT_RANGE).await?;
    let mut functions = BTreeMap::new();
    for function in engine.functions.list(&caller.org) {
        let name = function.key.name.clone();
        let total = totals.remove(&name).unwrap_or_default();
        functions.insert(name, describe(total));
    }
    Ok(HttpResponse::Ok().json(Totals { functions }))
}

/// The query of a request for a function's history.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HistoryQuery {
    /// How far to go back, from `10s` to `24h`. The default is `10m`.
    range: Option<DurationSetting>,
}

/// A function's traffic over time.
#[derive(Serialize, JsonSchema)]
struct History {
    step_seconds: u64,
    /// The steps, oldest first.
    steps: Vec<Step>,
    /// The sum of all steps, with the pool as it last was.
    total: Traffic,
}

/// One step of a function's history.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "HistoryStep")]
struct Step {
    ends_at: String,
    /// This is null if no host has recorded the step.
    traffic: Option<Traffic>,
}

async fn series(
    engine: ReadyEngine,
    FunctionInPath(key): FunctionInPath,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let function = engine.functions.get(&key)?;
    let HistoryQuery { range } = query(&request)?;
    let series = engine.history.series(&function.key, range.map_or(DEFAULT_RANGE, |range| range.0)).await?;

    let total = describe(series.total());
    let to_step = |(end, sample): (i64, Option<Sample>)| Step { ends_at: rfc3339(end), traffic: sample.map(describe) };
    let steps = series.samples.into_iter().map(to_step).collect();
    Ok(HttpResponse::Ok().json(History { step_seconds: series.step.as_secs(), steps, total }))
}
