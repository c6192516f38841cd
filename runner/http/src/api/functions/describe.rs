//! Describes a function in the form that `/v1` returns.

use std::time::Duration;

use hearth_db::VersionRecord;
use hearth_engine::Engine;
use hearth_engine::error::Result;
use hearth_engine::functions::{Deployed, Function};
use hearth_model::clock::rfc3339;
use hearth_model::config::{Schedule, Webhook};
use hearth_model::{DEFAULT_ORG, FunctionKey, clock};
use hearth_pool::{SnapshotPoint, format_size};
use humantime::format_duration;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::templates::TemplateInUse;

/// A function, as its current version defines it.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Function")]
pub struct FunctionInfo {
    name: String,
    version: i64,
    deployed_at: String,
    template: TemplateInUse,
    pool: PoolStatus,
    /// The settings of `hearth.toml`, with the defaults filled in.
    #[schemars(with = "serde_json::Map<String, Value>")]
    settings: Value,
    /// At which point the function's base snapshot was taken. The list of functions leaves this out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<SnapshotPointSchema>")]
    snapshot: Option<SnapshotPoint>,
    /// The function's backlog. Only the route that returns a single function includes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    invocations: Option<BacklogCounts>,
    /// The warnings of a deploy or a rollback. Other routes leave this out.
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<Vec<String>>,
    /// How many sessions run another version than this one. Only a deploy or a rollback reports this.
    #[serde(skip_serializing_if = "Option::is_none")]
    outdated_sessions: Option<i64>,
}

/// Whether a function's base snapshot was taken before or after its program started, and why.
#[derive(JsonSchema)]
#[schemars(rename = "BaseSnapshot")]
#[expect(dead_code, reason = "this type only gives `SnapshotPoint` a schema")]
struct SnapshotPointSchema {
    #[schemars(extend("enum" = ["after_start", "before_start"]))]
    taken: String,
    reason: String,
}

/// The state of a function's pool on the host that answers.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Pool")]
pub struct PoolStatus {
    /// The sandboxes that are ready for a request.
    warm: usize,
    /// The sandboxes that are serving a request.
    busy: usize,
    /// All of the pool's sandboxes.
    live: usize,
    /// The requests that are waiting for a sandbox.
    queued: usize,
}

impl PoolStatus {
    pub fn of(function: &Function) -> Self {
        let counts = function.pool.counts();
        Self { warm: counts.warm, busy: counts.busy, live: counts.live, queued: counts.queued }
    }
}

/// How many of a function's queued invocations have not succeeded yet.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Backlog")]
struct BacklogCounts {
    delayed: i64,
    queued: i64,
    running: i64,
    failed: i64,
}

/// Describes a function for a list, without the parts that take time to find out.
pub fn describe(function: &Function) -> FunctionInfo {
    let record = &function.current_version().record;
    FunctionInfo {
        name: record.function.name.clone(),
        version: record.number,
        deployed_at: rfc3339(record.created_at),
        template: TemplateInUse { name: record.settings.template.clone(), release: record.release.clone() },
        pool: PoolStatus::of(function),
        settings: describe_settings(record),
        snapshot: None,
        invocations: None,
        warnings: None,
        outdated_sessions: None,
    }
}

async fn describe_with_snapshot(function: &Function) -> FunctionInfo {
    let snapshot = function.current_version().snapshot_point().await;
    FunctionInfo { snapshot, ..describe(function) }
}

/// Describes a function that a caller asked for by name.
pub async fn describe_with_backlog(engine: &Engine, function: &Function) -> Result<FunctionInfo> {
    let described = describe_with_snapshot(function).await;
    let backlog = engine.triggers.backlog(&function.key).await?;
    let counts = BacklogCounts {
        delayed: backlog.delayed,
        queued: backlog.queued,
        running: backlog.running,
        failed: backlog.failed,
    };
    Ok(FunctionInfo { invocations: Some(counts), ..described })
}

/// Describes a function that has just been deployed or rolled back.
pub async fn describe_deployed(engine: &Engine, deployed: Deployed) -> FunctionInfo {
    let described = describe_with_snapshot(&deployed.function).await;
    // The deploy has succeeded, whether or not the sessions can be counted.
    let outdated_sessions = engine.count_outdated_sessions(&deployed.function).await.ok();
    FunctionInfo { warnings: Some(deployed.warnings), outdated_sessions, ..described }
}

/// Returns a version's settings under the names and in the units of `hearth.toml`.
fn describe_settings(record: &VersionRecord) -> Value {
    let settings = &record.settings;
    let retry = settings.triggers.retry;
    let webhooks = settings.triggers.webhooks.iter().map(|webhook| describe_webhook(&record.function, webhook));
    let schedules = settings.triggers.schedules.iter().map(describe_schedule);
    json!({
        "command": settings.command,
        "protocol": settings.protocol,
        "user": settings.user,
        "public": settings.public,
        "isolation": settings.isolation,
        "concurrency": settings.concurrency,
        "timeout": format_duration(settings.timeout()).to_string(),
        "memory": format_size(settings.limits.memory_bytes),
        "cpus": settings.limits.cpus,
        "disk": format_size(settings.limits.disk_bytes),
        "warmup": settings.warmup,
        "after_restore": settings.after_restore,
        "snapshot": settings.snapshot,
        "connection": settings.connection,
        "background": format_duration(settings.background()).to_string(),
        "env": settings.env,
        "port": settings.port,
        "pool": {"warm": settings.warm, "max": settings.max, "queue": settings.queue,
            "linger": format_duration(settings.linger()).to_string()},
        "session": settings.session,
        "secret_env": settings.secret_env,
        "egress": settings.rules.egress,
        "credentials": settings.rules.credentials,
        "permissions": settings.permissions,
        "retry": {
            "attempts": retry.attempts,
            "backoff": format_millis(retry.backoff_millis),
            "max_backoff": format_millis(retry.max_backoff_millis),
        },
        "webhooks": Value::from_iter(webhooks),
        "schedules": Value::from_iter(schedules),
    })
}

fn format_millis(millis: i64) -> String {
    format_duration(Duration::from_millis(millis.unsigned_abs())).to_string()
}

/// Returns a webhook's settings, with the path to which its sender has to deliver.
fn describe_webhook(function: &FunctionKey, webhook: &Webhook) -> Value {
    let org_prefix = if function.org == DEFAULT_ORG { String::new() } else { format!("/o/{}", function.org) };
    let mut described = json!(webhook);
    described["url"] = format!("{org_prefix}/hooks/{}/{}", function.name, webhook.name).into();
    described
}

/// Returns a schedule's settings, with the time of its next run.
fn describe_schedule(schedule: &Schedule) -> Value {
    let next_at = schedule.timetable().ok().and_then(|timetable| timetable.next_after(clock::now()));
    let mut described = json!(schedule);
    described["next_at"] = next_at.map(rfc3339).into();
    described
}
