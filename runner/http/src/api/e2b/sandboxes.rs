//! The making of sandboxes, and their lifecycle. E2B's timeout is a term, and its pause a suspend that ends the term.

use std::collections::BTreeMap;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::Kind;
use hearth_engine::Engine;
use hearth_engine::error::Code;
use hearth_engine::sandboxes::{Change, Fork, NewSandbox};
use hearth_model::config::values::{Count, Cpus, Env};
use hearth_model::config::{AtEnd, TemplateRef, Term};
use serde::Deserialize;
use serde_json::{Value, json};

use super::super::sandboxes::{check_labels, check_snapshot_name};
use super::super::{MAX_JSON, Readiness, in_path, json_body};
use super::listing::{describe, describe_snapshot};
use super::network::Network;
use super::{Result, admit, find, refuse};
use crate::RoutingConfig;

const DEFAULT_SPAN_MILLIS: i64 = 300_000;
/// In E2B's templates. Its home is `/home/user`.
const USER: &str = "user";

/// Up to ten years.
type Seconds = Count<0, 315_360_000>;

fn millis(timeout: Option<Seconds>) -> i64 {
    timeout.map_or(DEFAULT_SPAN_MILLIS, |seconds| seconds.0 as i64 * 1000)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Switch {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct New {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<Seconds>,
    cpu_count: Option<Cpus>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<Count<64, { 1 << 20 }>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<Env>,
    secure: Option<bool>,
    paused_retention_seconds: Option<Value>,
    mcp: Option<Value>,
    iam: Option<Value>,
    volume_mounts: Option<Vec<Value>>,
}

/// To E2B, a snapshot is a template. A template of that name comes first.
async fn source(engine: &Engine, org: &str, name: &str) -> Result<(Option<TemplateRef>, Option<String>)> {
    let is_snapshot = !name.contains('\0') && engine.sandboxes.snapshot(org, name).await.is_ok();
    match name.parse::<TemplateRef>() {
        Ok(template) if !is_snapshot || engine.builds.find(org, &template, &Default::default()).await.is_ok() => {
            Ok((Some(template), None))
        }
        Err(cause) if !is_snapshot => Err(Code::Invalid.because(format!("`templateID`: {cause}")).into()),
        _ => Ok((None, Some(name.into()))),
    }
}

pub async fn create(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (engine, org) = admit(&readiness, &request).await?;
    let new: New = json_body(&request, payload, MAX_JSON).await?;
    refuse([
        ("secure: false", new.secure == Some(false)),
        ("pausedRetentionSeconds", new.paused_retention_seconds.is_some()),
        ("mcp", new.mcp.is_some()),
        ("iam", new.iam.is_some()),
        ("volumeMounts", new.volume_mounts.is_some_and(|mounts| !mounts.is_empty())),
    ])?;
    check_labels("metadata", new.metadata.as_ref())?;
    let at_end = match (new.auto_pause, new.auto_pause_memory) {
        (Some(true), Some(false)) => AtEnd::KeepFiles,
        (Some(true), _) => AtEnd::Suspend,
        _ => AtEnd::Delete,
    };
    let network = new.network.unwrap_or_default();
    let renews_on_use = new.auto_resume.is_some_and(|it| it.enabled);
    let name = new.template.unwrap_or("base".into());
    let (template, snapshot) = source(engine, &org, &name).await?;
    let new = NewSandbox {
        template,
        snapshot,
        env: new.env_vars.unwrap_or_default().0,
        memory: new.memory_mb.map(|count| (count.0 as u64) << 20),
        cpus: new.cpu_count.map(|cpus| cpus.0),
        labels: new.metadata,
        has_public_ports: network.allow_public_traffic.unwrap_or(true),
        rules: network.into_rules(new.allow_internet_access, engine, &org)?,
        term: Some(Term::new(millis(new.timeout), at_end, renews_on_use)),
        default_user: Some(USER),
        ..NewSandbox::default()
    };
    let kept = match request.headers().get("idempotency-key") {
        Some(key) => engine.sandboxes.create_once(&org, key.as_bytes(), new).await,
        None => engine.sandboxes.create(&org, new).await,
    };
    let advice = "`hearth template list` shows the templates, and `hearth template build` makes one";
    let kept = kept.map_err(|error| match error.code() {
        Code::NotFound if error.to_string().starts_with("there is no template") => {
            error.code().because(format!("there is no template or snapshot {name:?}; {advice}"))
        }
        _ => error,
    })?;
    Ok(HttpResponse::Created().json(describe(engine, &door, &request, &kept.record(), true)))
}

pub async fn connect(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        timeout: Option<Seconds>,
        memory: Option<bool>,
        #[serde(rename = "memoryMB")]
        memory_mb: Option<Value>,
        #[serde(rename = "cpuCount")]
        cpu_count: Option<Value>,
    }
    let (engine, kept, term) = find(&readiness, &request).await?;
    let Options { timeout, memory, memory_mb, cpu_count } = json_body(&request, payload, MAX_JSON).await?;
    refuse([("memoryMB", memory_mb.is_some()), ("cpuCount", cpu_count.is_some())])?;
    if memory == Some(false) && term.is_over() {
        kept.change(Change::Salvage).await?;
    }
    // In this order, one that cannot be woken stays paused, and so is not deleted.
    let _visit = kept.enter().await?;
    kept.change(Change::Renew { span: millis(timeout), may_shorten: false }).await?;
    let mut response = if term.is_over() { HttpResponse::Created() } else { HttpResponse::Ok() };
    Ok(response.json(describe(engine, &door, &request, &kept.record(), true)))
}

pub async fn set_timeout(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        timeout: Seconds,
    }
    let (_, kept, _) = find(&readiness, &request).await?;
    let Options { timeout } = json_body(&request, payload, MAX_JSON).await?;
    kept.change(Change::Renew { span: millis(Some(timeout)), may_shorten: true }).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn kill(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    find(&readiness, &request).await?.1.change(Change::Delete).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn pause(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        memory: Option<bool>,
        /// No suspend succeeds without the guest.
        #[serde(rename = "requireHealthyGuest")]
        _require_healthy_guest: Option<bool>,
    }
    let (_, kept, _) = find(&readiness, &request).await?;
    let options: Options = json_body(&request, payload, MAX_JSON).await?;
    kept.change(Change::EndTerm { keeps_memory: options.memory != Some(false) }).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn fork(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        count: Option<Count<1, 100>>,
        timeout: Option<Seconds>,
    }
    let (engine, kept, term) = find(&readiness, &request).await?;
    let Options { count, timeout } = json_body(&request, payload, MAX_JSON).await?;
    let count = count.map_or(1, |count| count.0);
    let term = Term::new(millis(timeout), term.at_end, term.renews_on_use);
    let children =
        engine.sandboxes.fork(kept, Fork { kind: Kind::Full, count, session: None, term: Some(term) }).await?;
    let results =
        children.iter().map(|child| json!({"sandbox": describe(engine, &door, &request, &child.record(), true)}));
    Ok(HttpResponse::Created().json(Value::from_iter(results)))
}

pub async fn set_network(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, kept, _) = find(&readiness, &request).await?;
    let network: Network = json_body(&request, payload, MAX_JSON).await?;
    refuse([("allowPublicTraffic", network.allow_public_traffic.is_some())])?;
    let rules = network.into_rules(None, engine, &kept.record().org)?.into();
    kept.change(Change::Settings { timers: [None; 4], labels: None, rules }).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn snapshot(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        name: Option<String>,
        memory: Option<bool>,
    }
    let (_, kept, _) = find(&readiness, &request).await?;
    let Options { name, memory } = json_body(&request, payload, MAX_JSON).await?;
    check_snapshot_name(name.as_deref())?;
    let snapshot = kept.snapshot(if memory == Some(false) { Kind::Disk } else { Kind::Full }, name).await?;
    Ok(HttpResponse::Created().json(describe_snapshot(&snapshot)))
}

pub async fn delete_snapshot(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, org) = admit(&readiness, &request).await?;
    engine.sandboxes.delete_snapshot(&org, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
