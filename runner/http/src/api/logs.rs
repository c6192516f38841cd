//! Serves the logs: what functions have printed, and what the gateway decided about their outgoing connections.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::telemetry::logs::{Entry, Log, Page, Position};
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::{Caller, FunctionInPath, ReadyEngine, SandboxInPath};
use super::input::query;
use super::operation::Operation;

const DEFAULT_ENTRIES: usize = 1000;
const MAX_ENTRIES: usize = 10_000;

pub fn operations() -> Vec<Operation> {
    let operations = [
        Operation::new("GET /functions/{name}/logs", function_output, "Returns what a function has printed."),
        Operation::new(
            "GET /functions/{name}/egress",
            function_egress,
            "Returns the gateway's decisions on a function's outgoing connections.",
        ),
        Operation::new(
            "GET /sandboxes/{id}/logs",
            sandbox_output,
            "Returns what the start command of a sandbox's template has printed, and what Hearth says about the sandbox.",
        ),
        Operation::new(
            "GET /egress",
            sandbox_egress,
            "Returns the gateway's decisions for the sandboxes that have no function, or for any one sandbox.",
        ),
    ];
    operations.into_iter().map(|operation| operation.query::<LogQuery>().returns::<Page>()).collect()
}

/// The query of every route for logs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct LogQuery {
    /// A page's `next`, to get the entries that follow it. Without a cursor, the newest entries are returned.
    after: Option<u64>,
    /// A page's `previous`, to get the entries that precede it.
    before: Option<u64>,
    /// Text that an entry must contain, in any case.
    #[serde(default)]
    search: String,
    /// The most entries to return, up to 10000. The default is 1000.
    limit: Option<usize>,
    /// The id of the sandbox whose entries to return.
    sandbox: Option<String>,
    /// The earliest time to return: a duration before now, such as `10m`, or a date or time in UTC.
    since: Option<String>,
    /// The id of the host to ask. Each host has logs of its own, and the default is the host that takes the request.
    #[serde(default)]
    node: String,
}

async fn function_output(
    engine: ReadyEngine,
    FunctionInPath(key): FunctionInPath,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let log = engine.functions.get(&key)?.telemetry.log.clone();
    read_page(&engine, &key.org, log, query(&request)?).await
}

async fn function_egress(
    engine: ReadyEngine,
    FunctionInPath(key): FunctionInPath,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let log = engine.functions.get(&key)?.telemetry.egress_log.clone();
    read_page(&engine, &key.org, log, query(&request)?).await
}

async fn sandbox_output(
    engine: ReadyEngine,
    SandboxInPath(sandbox): SandboxInPath,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let org = sandbox.record().org;
    let log = match sandbox.record().function() {
        Some((function, _version)) => engine.functions.get(&function)?.telemetry.log.clone(),
        None => engine.sandboxes.log(&org),
    };
    read_page(&engine, &org, log, LogQuery { sandbox: Some(sandbox.id.clone()), ..query(&request)? }).await
}

async fn sandbox_egress(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let options: LogQuery = query(&request)?;
    let log = engine.egress_log(&caller.org, options.sandbox.as_deref()).await?;
    read_page(&engine, &caller.org, log, options).await
}

/// Responds with the entries of `log` that the query asks for. If the query names another host, the request goes there.
async fn read_page(engine: &Engine, org: &str, log: Arc<Log>, options: LogQuery) -> Result<HttpResponse> {
    let LogQuery { after, before, search, limit, sandbox, since, node } = options;
    let nodes = engine.hosts_to_ask(node)?;
    let position = match (after, before) {
        (None, None) => Position::Newest,
        (Some(cursor), None) => Position::After(cursor),
        (None, Some(cursor)) => Position::Before(cursor),
        (Some(_), Some(_)) => return Err(Code::Invalid.because("give `after` or `before`, and not both")),
    };
    let limit = limit.unwrap_or(DEFAULT_ENTRIES);
    if limit > MAX_ENTRIES {
        return Err(Code::Invalid.because(format!("`limit` is at most {MAX_ENTRIES}; page on with `after`")));
    }
    let since = match since {
        Some(text) => parse_since(&text, SystemTime::now())?,
        // The times are compared as text, and every time sorts after the empty string.
        None => String::new(),
    };

    let search = search.to_lowercase();
    let is_wanted = move |entry: &Entry| {
        entry.time >= since
            && sandbox.as_ref().is_none_or(|id| *id == entry.sandbox)
            && (search.is_empty() || entry.text.to_lowercase().contains(&search))
    };
    let page = engine.log_reader.read(org, log, position, limit, is_wanted).await?;
    Ok(HttpResponse::Ok().json(Page { nodes, ..page }))
}

/// Parses a time, a date, or a duration before `now`. Returns it in the format of the entries' times, which sort as
/// text.
fn parse_since(text: &str, now: SystemTime) -> Result<String> {
    let time = if let Ok(ago) = humantime::parse_duration(text) {
        now.checked_sub(ago).unwrap_or(UNIX_EPOCH)
    } else if let Ok(time) = humantime::parse_rfc3339_weak(text) {
        time
    } else if let Ok(midnight) = humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")) {
        midnight
    } else {
        return Err(Code::Invalid
            .because("`since` is a duration, such as 10m, or a UTC date or time, such as 2030-01-31T12:00:00Z"));
    };
    // humantime cannot format a time before the epoch.
    Ok(humantime::format_rfc3339_millis(time.max(UNIX_EPOCH)).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_means_its_midnight() {
        assert_eq!(parse_since("2030-01-31", UNIX_EPOCH).unwrap(), "2030-01-31T00:00:00.000Z");
    }

    #[test]
    fn a_duration_reaches_back_no_further_than_the_epoch() {
        assert_eq!(parse_since("10m", UNIX_EPOCH).unwrap(), "1970-01-01T00:00:00.000Z");
    }
}
