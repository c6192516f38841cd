//! Serves the control plane's routes for a sandbox's metrics and its log.

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::error::{Code, Error};
use hearth_engine::telemetry::logs::{Entry, Position, Stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::precise_timestamp;
use super::error::Result;
use super::extract::OwnedSandbox;
use crate::api::input::query;

const MAX_ENTRIES: usize = 1000;
/// E2B's levels, from the lowest up.
const LEVELS: [&str; 4] = ["debug", "info", "warn", "error"];

/// Both times are in seconds since the Unix epoch.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MetricsQuery {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn metrics(OwnedSandbox { sandbox, .. }: OwnedSandbox, request: HttpRequest) -> Result<HttpResponse> {
    let MetricsQuery { start, end } = query(&request)?;
    let wanted_seconds = start.unwrap_or(0)..=end.unwrap_or(i64::MAX);
    let limits = sandbox.record().spec.settings.limits;
    let cores = limits.cpus.ceil();

    let mut described = Vec::new();
    for sample in sandbox.usage_samples().await {
        if wanted_seconds.contains(&(sample.at / 1000)) {
            described.push(json!({
                "timestamp": precise_timestamp(sample.at),
                "timestampUnix": sample.at / 1000,
                "cpuCount": cores as u64,
                "cpuUsedPct": 100.0 * sample.busy_cores / cores,
                "memUsed": sample.memory_bytes,
                "memTotal": limits.memory_bytes,
                "memCache": 0,
                "diskUsed": sample.disk_bytes,
                "diskTotal": limits.disk_bytes,
            }));
        }
    }
    Ok(HttpResponse::Ok().json(described))
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Direction {
    #[default]
    Forward,
    Backward,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LogQuery {
    /// The time to read from, in milliseconds since the Unix epoch.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    #[serde(default)]
    direction: Direction,
    /// The lowest level to return.
    level: Option<String>,
    #[serde(default)]
    search: String,
}

fn level_of(entry: &Entry) -> &'static str {
    if entry.stream == Stream::Stderr { "warn" } else { "info" }
}

pub async fn logs(OwnedSandbox { engine, sandbox, .. }: OwnedSandbox, request: HttpRequest) -> Result<HttpResponse> {
    let LogQuery { cursor, limit, direction, level, search } = query(&request)?;
    let Some(lowest) = LEVELS.iter().position(|known| *known == level.as_deref().unwrap_or("debug")) else {
        return Err(Code::Invalid.because(format!("`level` is one of {}", LEVELS.join(", "))).into());
    };
    let is_forward = direction == Direction::Forward;
    let id = sandbox.id.clone();
    let is_wanted = move |entry: &Entry| {
        let is_in_range = |cursor| {
            let at = entry.time.parse::<jiff::Timestamp>().unwrap_or_default().as_millisecond();
            if is_forward { at >= cursor } else { at <= cursor }
        };
        let has_level = LEVELS[lowest..].contains(&level_of(entry));
        entry.sandbox == id && has_level && entry.text.contains(&search) && cursor.is_none_or(is_in_range)
    };

    let org = sandbox.record().org;
    let limit = limit.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES);
    let position = if is_forward { Position::After(0) } else { Position::Newest };
    let page = engine.log_reader.read(&org, engine.sandboxes.log(&org), position, limit, is_wanted).await;
    let mut entries = page.map_err(Error::from)?.items;
    if !is_forward {
        entries.reverse();
    }

    let described = entries.iter().map(|entry| {
        let message = entry.text.trim_end_matches('\n');
        json!({"timestamp": entry.time, "level": level_of(entry), "message": message, "fields": {"stream": entry.stream}})
    });
    let described: Vec<Value> = described.collect();
    if request.path().starts_with("/v2/") {
        return Ok(HttpResponse::Ok().json(json!({"logs": described})));
    }
    let lines: Vec<Value> =
        described.iter().map(|entry| json!({"timestamp": entry["timestamp"], "line": entry["message"]})).collect();
    Ok(HttpResponse::Ok().json(json!({"logs": lines, "logEntries": described})))
}
