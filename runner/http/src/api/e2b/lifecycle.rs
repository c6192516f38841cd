//! Serves the control plane's routes for one existing sandbox, and for its snapshots.

use actix_web::HttpResponse;
use hearth_db::SnapshotKind;
use hearth_engine::sandboxes::Change;
use hearth_model::config::values::Count;
use serde::Deserialize;
use serde_json::Value;

use super::describe::{SandboxDomain, describe_snapshot, describe_with_tokens};
use super::error::{Result, refuse_option};
use super::extract::OwnedSandbox;
use super::network::Network;
use crate::api::input::JsonBody;
use crate::api::output::no_content;
use crate::api::snapshots;
use crate::audit::Audit;

/// The length of a term for which the caller gave no timeout.
const DEFAULT_TERM_MILLIS: i64 = 300_000;
const TEN_YEARS_IN_SECONDS: usize = 315_360_000;

/// A sandbox's timeout, as the SDKs send it.
pub type TimeoutSeconds = Count<0, TEN_YEARS_IN_SECONDS>;

/// Returns the length of the term that a timeout asks for.
pub fn term_millis(timeout: Option<TimeoutSeconds>) -> i64 {
    match timeout {
        Some(seconds) => seconds.0 as i64 * 1000,
        None => DEFAULT_TERM_MILLIS,
    }
}

pub async fn show(OwnedSandbox { engine, sandbox, .. }: OwnedSandbox, domain: SandboxDomain) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(describe_with_tokens(&engine, &sandbox.record(), &domain)))
}

pub async fn kill(OwnedSandbox { sandbox, .. }: OwnedSandbox) -> Result<HttpResponse> {
    sandbox.change(Change::Delete).await?;
    Ok(no_content())
}

/// The body of a request that connects to a sandbox.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConnectOptions {
    timeout: Option<TimeoutSeconds>,
    /// With `false`, a paused sandbox boots on its saved files, and its saved memory is discarded.
    memory: Option<bool>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<Value>,
    #[serde(rename = "cpuCount")]
    cpu_count: Option<Value>,
}

/// Resumes a sandbox if it is paused, and extends its term. The status is 201 if the sandbox was paused.
pub async fn connect(
    OwnedSandbox { engine, sandbox, term }: OwnedSandbox,
    domain: SandboxDomain,
    body: JsonBody<ConnectOptions>,
) -> Result<HttpResponse> {
    let options = body.read().await?;
    refuse_option("memoryMB", options.memory_mb.is_some())?;
    refuse_option("cpuCount", options.cpu_count.is_some())?;

    if options.memory == Some(false) && term.is_over() {
        sandbox.change(Change::Salvage).await?;
    }
    // The sandbox is woken before its term is renewed. If it cannot be woken, it therefore stays paused, and no new
    // term can end by deleting it.
    let _guard = sandbox.enter().await?;
    sandbox.change(Change::Renew { span: term_millis(options.timeout), may_shorten: false }).await?;

    let mut response = if term.is_over() { HttpResponse::Created() } else { HttpResponse::Ok() };
    Ok(response.json(describe_with_tokens(&engine, &sandbox.record(), &domain)))
}

/// The body of a request that sets a sandbox's timeout, which counts from the time of the request.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewTimeout {
    timeout: TimeoutSeconds,
}

pub async fn set_timeout(
    OwnedSandbox { sandbox, .. }: OwnedSandbox,
    body: JsonBody<NewTimeout>,
) -> Result<HttpResponse> {
    let NewTimeout { timeout } = body.read().await?;
    sandbox.change(Change::Renew { span: term_millis(Some(timeout)), may_shorten: true }).await?;
    Ok(no_content())
}

/// The body of a request that pauses a sandbox.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PauseOptions {
    /// With `false`, only the sandbox's files are saved.
    memory: Option<bool>,
    /// This option is accepted and changes nothing, because a suspend always needs a working guest.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
}

pub async fn pause(OwnedSandbox { sandbox, .. }: OwnedSandbox, body: JsonBody<PauseOptions>) -> Result<HttpResponse> {
    let options = body.read().await?;
    sandbox.change(Change::EndTerm { keeps_memory: options.memory.unwrap_or(true) }).await?;
    Ok(no_content())
}

/// Replaces all of a sandbox's egress rules and credentials.
pub async fn set_network(
    OwnedSandbox { engine, sandbox, .. }: OwnedSandbox,
    body: JsonBody<Network>,
) -> Result<HttpResponse> {
    let network = body.read().await?;
    refuse_option("allowPublicTraffic", network.allow_public_traffic.is_some())?;
    let rules = network.into_rules(&engine, &sandbox.record().org)?;
    let change = Change::Settings { timers: Default::default(), durable: None, labels: None, rules: rules.into() };
    sandbox.change(change).await?;
    Ok(no_content())
}

/// The body of a request that takes a snapshot.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotOptions {
    name: Option<String>,
    /// With `false`, the snapshot holds only the sandbox's files.
    memory: Option<bool>,
}

pub async fn take_snapshot(
    OwnedSandbox { sandbox, .. }: OwnedSandbox,
    audit: Audit,
    body: JsonBody<SnapshotOptions>,
) -> Result<HttpResponse> {
    let SnapshotOptions { name, memory } = body.read().await?;
    snapshots::check_name(name.as_deref())?;
    let kind = if memory == Some(false) { SnapshotKind::Disk } else { SnapshotKind::Full };
    let snapshot = sandbox.snapshot(kind, name).await?;
    audit.add_created(&snapshot.object.id);
    Ok(HttpResponse::Created().json(describe_snapshot(&snapshot)))
}
