//! Functions' output, and the gateway's decisions.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::telemetry::logs::{Entry, Log, Page};
use schemars::JsonSchema;
use serde::Deserialize;

use super::operation::Operation;
use super::{Readiness, admit, functions, query};

const MAX_LOG_PAGE: usize = 10_000;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /functions/{name}/logs", output, "What a function has printed")
            .query::<Options>()
            .gives::<Page>(),
        Operation::new("GET /functions/{name}/egress", functions_egress, "The gateway's decisions for a function")
            .query::<Options>()
            .gives::<Page>(),
        Operation::new(
            "GET /egress",
            sandboxes_egress,
            "Those for sandboxes that have no function, or for one sandbox",
        )
        .query::<Options>()
        .gives::<Page>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    after: Option<u64>,
    limit: Option<usize>,
    sandbox: Option<String>,
    since: Option<String>,
    #[serde(default)]
    node: String,
}

async fn output(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, key) = functions::admit(&readiness, &request).await?;
    read(engine, &key.org, engine.functions.get(&key)?.telemetry.log.clone(), query(&request)?).await
}

async fn functions_egress(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, key) = functions::admit(&readiness, &request).await?;
    read(engine, &key.org, engine.functions.get(&key)?.telemetry.egress_log.clone(), query(&request)?).await
}

/// Of the sandboxes that have no function, or of the one that is named, whatever it is.
async fn sandboxes_egress(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let options = query::<Options>(&request)?;
    let log = engine.egress_log(&caller.org, options.sandbox.as_deref()).await?;
    read(engine, &caller.org, log, options).await
}

async fn read(
    engine: &Engine,
    org: &str,
    log: Arc<Log>,
    Options { after, limit, sandbox, since, node }: Options,
) -> Result<HttpResponse> {
    let nodes = engine.hosts_to_ask(node)?;
    let limit = limit.unwrap_or(1000);
    if limit > MAX_LOG_PAGE {
        return Err(Code::Invalid.because(format!("`limit` is at most {MAX_LOG_PAGE}; page on with `after`")));
    }
    let since = since.as_deref().map(moment).transpose()?.unwrap_or_default();
    let wanted = move |entry: &Entry| entry.time >= since && sandbox.as_ref().is_none_or(|id| *id == entry.sandbox);
    Ok(HttpResponse::Ok().json(Page { nodes, ..engine.log_reader.read(org, log, after, limit, wanted).await? }))
}

/// A time, or a duration before now, in the form that log entries sort by.
fn moment(text: &str) -> Result<String> {
    let ago = humantime::parse_duration(text)
        .ok()
        .map(|span| std::time::SystemTime::now().checked_sub(span).unwrap_or(UNIX_EPOCH));
    let time = ago.or_else(|| {
        [text, &format!("{text} 00:00:00")].into_iter().find_map(|text| humantime::parse_rfc3339_weak(text).ok())
    });
    let time = time.ok_or_else(|| {
        Code::Invalid.because("`since` is a duration, such as 10m, or a UTC date or time, such as 2030-01-31T12:00:00Z")
    })?;
    Ok(humantime::format_rfc3339_millis(time.max(UNIX_EPOCH)).to_string())
}
