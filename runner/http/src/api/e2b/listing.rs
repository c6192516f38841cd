//! Sandboxes and snapshots, as E2B shows them.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::{Keeping, SandboxRecord, SnapshotRecord};
use hearth_engine::Engine;
use hearth_engine::error::Code;
use hearth_model::config::AtEnd;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::super::{Readiness, page_size, query};
use super::{ENVD_VERSION, Result, admit, data_plane, find, timestamp};
use crate::{RoutingConfig, route};

const DEFAULT_PAGE: usize = 100;

fn state(record: &SandboxRecord) -> &'static str {
    if record.lineage.settings.term.is_some_and(|term| term.is_over()) { "paused" } else { "running" }
}

pub fn describe(
    engine: &Engine,
    door: &RoutingConfig,
    request: &HttpRequest,
    record: &SandboxRecord,
    with_tokens: bool,
) -> Value {
    let settings = &record.lineage.settings;
    let lists = &record.lineage.settings.rules.egress;
    let term = settings.term.unwrap_or_default();
    let authority = route::authority(request.head()).unwrap_or_default();
    let port = authority.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    let mut described = json!({
        "sandboxID": record.id,
        "templateID": settings.template,
        "alias": settings.template,
        "clientID": record.owner,
        "envdVersion": ENVD_VERSION,
        "domain": port.map_or(door.domain.clone(), |port| format!("{}:{port}", door.domain)),
        "state": state(record),
        "startedAt": timestamp(record.created_at),
        "endAt": timestamp(term.ends_at.unwrap_or(record.active_at)),
        "expiresAt": null,
        "pausedRetentionSeconds": null,
        "cpuCount": settings.limits.cpus.ceil() as u64,
        "memoryMB": settings.limits.memory_bytes >> 20,
        "diskSizeMB": settings.limits.disk_bytes >> 20,
        "metadata": settings.labels,
        "volumeMounts": [],
        "allowInternetAccess": !lists.allow.0.is_empty(),
        "network": {"allowOut": lists.allow, "denyOut": lists.deny, "allowPublicTraffic": settings.has_public_ports},
        "lifecycle": {"onTimeout": if term.at_end == AtEnd::Delete { "kill" } else { "pause" }, "autoResume": term.renews_on_use},
    });
    if with_tokens {
        described["envdAccessToken"] = data_plane::access_token(engine, &record.id).into();
        described["trafficAccessToken"] =
            json!((!settings.has_public_ports).then(|| data_plane::traffic_token(engine, &record.id)));
    }
    described
}

pub fn describe_snapshot(snapshot: &SnapshotRecord) -> Value {
    json!({"snapshotID": snapshot.object.id, "names": snapshot.name.as_slice()})
}

pub async fn show(readiness: Readiness, door: web::Data<RoutingConfig>, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, kept, _) = find(&readiness, &request).await?;
    Ok(HttpResponse::Ok().json(describe(engine, &door, &request, &kept.record(), true)))
}

/// Each item comes with its cursor.
fn page(items: impl Iterator<Item = (String, Value)>, size: usize) -> HttpResponse {
    let ((cursors, mut items), mut response): ((Vec<_>, Vec<_>), _) =
        (items.take(size + 1).unzip(), HttpResponse::Ok());
    if items.len() > size {
        items.pop();
        response.insert_header(("x-next-token", &*cursors[size - 1]));
    }
    response.json(items)
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    metadata: String,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub async fn sandboxes(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let (engine, org) = admit(&readiness, &request).await?;
    let (filter, is_first_version): (Filter, _) = (query(&request)?, request.path() == "/sandboxes");
    let states = filter.state.as_deref().unwrap_or(if is_first_version { "running" } else { "running,paused" });
    if !states.split(',').all(|state| ["running", "paused"].contains(&state)) {
        return Err(Code::Invalid.because("`state` is `running`, `paused`, or both with a comma").into());
    }
    let since = filter.started_after.map(|time| time.parse::<jiff::Timestamp>()).transpose();
    let since = since.map_err(|error| Code::Invalid.because(format!("`startedAfter`: {error}")))?;
    // Each name and value has been encoded once more.
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let labels: Vec<_> = form_urlencoded::parse(filter.metadata.as_bytes())
        .map(|(name, value)| (decoded(&name), decoded(&value)))
        .collect();

    let cursor = |record: &SandboxRecord| format!("{:016}-{}", record.created_at, record.id);
    let is_descending = filter.order == Order::Desc;
    let mut records = engine.sandboxes.records(&org).await?;
    records.retain(|record| {
        let settings = &record.lineage.settings;
        settings.term.is_some()
            && states.contains(state(record))
            && labels.iter().all(|(name, value)| settings.labels.get(name) == Some(value))
            && filter.template.as_ref().is_none_or(|template| *template == settings.template)
            && since.is_none_or(|since| record.created_at >= since.as_millisecond())
            && filter
                .next_token
                .as_ref()
                .is_none_or(|last| if is_descending { cursor(record) < *last } else { cursor(record) > *last })
    });
    records.sort_by_cached_key(cursor);
    if is_descending {
        records.reverse();
    }
    let size = if is_first_version { records.len() } else { page_size(filter.limit.or(Some(DEFAULT_PAGE)))? };
    Ok(page(records.iter().map(|record| (cursor(record), describe(engine, &door, &request, record, false))), size))
}

pub async fn snapshots(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields, rename_all = "camelCase")]
    struct Options {
        #[serde(rename = "sandboxID")]
        sandbox: String,
        name: Option<String>,
        limit: Option<usize>,
        next_token: String,
    }
    let (engine, org) = admit(&readiness, &request).await?;
    let Options { sandbox, name, limit, next_token: mut after } = query(&request)?;
    let size = page_size(limit.or(Some(DEFAULT_PAGE)))?;
    let mut found = Vec::new();
    let is_wanted = |snapshot: &SnapshotRecord| {
        snapshot.keeping == Keeping::Named
            && snapshot.lineage.settings.term.is_some()
            && (name.is_none() || name == snapshot.name || name.as_ref() == Some(&snapshot.object.id))
    };
    while found.len() <= size {
        let some = engine.sandboxes.snapshots(&org, &sandbox, &after, 1000).await?;
        let Some(last) = some.last() else { break };
        after = last.object.id.clone();
        found.extend(some.into_iter().filter(is_wanted));
    }
    Ok(page(found.iter().map(|snapshot| (snapshot.object.id.clone(), describe_snapshot(snapshot))), size))
}
