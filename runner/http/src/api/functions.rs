//! `/v1/functions`.

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::Backlog;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::functions::{Deployed, Function};
use hearth_model::clock::now;
use hearth_model::config::{Schedule, Webhook, check_name};
use hearth_model::{DEFAULT_ORG, FunctionKey};
use hearth_pool::{PoolCounts, SnapshotPoint, format_size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::builds::{
    BuildQuery, narrated, receive, {self},
};
use super::operation::Operation;
use super::{List, MAX_JSON, NDJSON, Readiness, in_path, json_body, query, timestamp, whole_list};
use crate::RoutingConfig;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /functions", list, "Lists the functions").gives::<List<Shown>>(),
        Operation::new("GET /functions/{name}", show, "A function, with its pool and its backlog").gives::<Shown>(),
        Operation::new("PUT /functions/{name}", deploy, "Deploys a tar or tar.gz, and answers once it serves")
            .query::<BuildQuery>()
            .takes_bytes()
            .gives::<Shown>()
            .gives_bytes(NDJSON),
        Operation::new("DELETE /functions/{name}", remove, "Removes a function").query::<Removal>(),
        Operation::new("GET /functions/{name}/versions", versions, "Lists its versions, newest first")
            .gives::<List<Version>>(),
        Operation::new("POST /functions/{name}/rollback", rollback, "Serves an earlier version again")
            .takes::<Rollback>()
            .gives::<Shown>(),
    ]
}

/// The server, and the caller's org with the name in the path.
pub async fn admit<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a Arc<Engine>, FunctionKey)> {
    let (engine, caller) = super::admit(readiness, request).await?;
    Ok((engine, FunctionKey { org: caller.org, name: in_path(request, "name").into() }))
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Function")]
struct Shown {
    name: String,
    version: i64,
    deployed_at: String,
    template: Based,
    pool: Pool,
    /// As `hearth.toml` has them, with the defaults filled in.
    #[schemars(with = "serde_json::Map<String, Value>")]
    settings: Value,
    /// When its base snapshot was taken. Only where one function is shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<SnapshotSchema>")]
    snapshot: Option<SnapshotPoint>,
    /// Only where one function is shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    invocations: Option<Unsettled>,
    /// Only after a deploy or a rollback.
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<Vec<String>>,
}

#[derive(JsonSchema)]
#[schemars(rename = "BaseSnapshot")]
#[expect(dead_code, reason = "it only describes `SnapshotPoint`")]
struct SnapshotSchema {
    #[schemars(extend("enum" = ["after_start", "before_start"]))]
    taken: String,
    reason: String,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TemplateInUse")]
pub struct Based {
    pub name: String,
    pub release: String,
}

/// On the host that answers.
#[derive(Serialize, JsonSchema)]
pub struct Pool {
    warm: usize,
    busy: usize,
    live: usize,
    queued: usize,
}

impl Pool {
    pub fn of(function: &Function) -> Self {
        let PoolCounts { warm, busy, live, queued } = function.pool.counts();
        Self { warm, busy, live, queued }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Backlog")]
struct Unsettled {
    queued: i64,
    running: i64,
    failed: i64,
}

#[derive(Serialize, JsonSchema)]
struct Version {
    version: i64,
    deployed_at: String,
    current: bool,
}

fn describe(function: &Arc<Function>) -> Shown {
    let record = &function.current_version().record;
    let settings = &record.settings;
    let triggers = &record.settings.triggers;
    let span = |millis: i64| humantime::format_duration(Duration::from_millis(millis.unsigned_abs())).to_string();
    let retry = triggers.retry;
    let FunctionKey { org, name } = &record.function;
    let webhook = |webhook: &Webhook| {
        let mut described = json!(webhook);
        let org = if org == DEFAULT_ORG { String::new() } else { format!("/o/{org}") };
        described["url"] = format!("{org}/hooks/{name}/{}", webhook.name).into();
        described
    };
    let schedule = |schedule: &Schedule| {
        let mut described = json!(schedule);
        described["next_at"] =
            schedule.timetable().ok().and_then(|times| times.next_after(now())).map(timestamp).into();
        described
    };
    Shown {
        name: name.clone(),
        version: record.number,
        deployed_at: timestamp(record.created_at),
        template: Based { name: settings.template.clone(), release: record.release.clone() },
        pool: Pool::of(function),
        snapshot: None,
        invocations: None,
        warnings: None,
        settings: json!({
            "command": settings.command,
            "protocol": settings.protocol,
            "user": settings.user,
            "public": settings.public,
            "isolation": settings.isolation,
            "concurrency": settings.concurrency,
            "timeout": humantime::format_duration(settings.timeout()).to_string(),
            "memory": format_size(settings.limits.memory_bytes),
            "cpus": settings.limits.cpus,
            "disk": format_size(settings.limits.disk_bytes),
            "warmup": settings.warmup,
            "after_restore": settings.after_restore,
            "snapshot": settings.snapshot,
            "env": settings.env,
            "port": settings.port,
            "pool": {"warm": settings.warm, "max": settings.max, "queue": settings.queue},
            "session": settings.session,
            "secret_env": settings.secret_env,
            "egress": settings.rules.egress,
            "credentials": settings.rules.credentials,
            "retry": {"attempts": retry.attempts, "backoff": span(retry.backoff_millis), "max_backoff": span(retry.max_backoff_millis)},
            "webhooks": Value::from_iter(triggers.webhooks.iter().map(webhook)),
            "schedules": Value::from_iter(triggers.schedules.iter().map(schedule)),
        }),
    }
}

async fn describe_with_snapshot(function: &Arc<Function>) -> Shown {
    Shown { snapshot: function.current_version().snapshot_point().await, ..describe(function) }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, key) = admit(&readiness, &request).await?;
    Ok(whole_list(engine.functions.list(&key.org).iter().map(describe)))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, key) = admit(&readiness, &request).await?;
    let mut shown = describe_with_snapshot(&engine.functions.get(&key)?).await;
    let Backlog { queued, running, failed, .. } = engine.triggers.backlog(&key).await?;
    shown.invocations = Some(Unsettled { queued, running, failed });
    Ok(HttpResponse::Ok().json(shown))
}

async fn deploy(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (engine, key) = admit(&readiness, &request).await?;
    check_name(&key.name).map_err(|cause| Code::Invalid.because(cause))?;
    engine.check_storage(&key.org).await?;
    let options = builds::options(&request)?;
    let upload = receive(engine, &key.org, &request, payload, door.max_body).await?;
    let deployer = engine.clone();
    narrated(engine, &request, options, async move |options| {
        let Deployed { function, warnings } = deployer.deploy(key, upload, options).await?;
        Ok(json!(Shown { warnings: Some(warnings), ..describe_with_snapshot(&function).await }))
    })
    .await
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Removal {
    force: bool,
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, key) = admit(&readiness, &request).await?;
    engine.remove_function(key, query::<Removal>(&request)?.force).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn versions(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, key) = admit(&readiness, &request).await?;
    let current = engine.functions.get(&key)?.current_version().record.number;
    let versions = engine.functions.versions(&key).await?.into_iter();
    let item = |number, created_at| Version {
        version: number,
        deployed_at: timestamp(created_at),
        current: number == current,
    };
    Ok(whole_list(versions.map(|version| item(version.number, version.created_at))))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    version: Option<i64>,
}

async fn rollback(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, key) = admit(&readiness, &request).await?;
    let options: Rollback = json_body(&request, payload, MAX_JSON).await?;
    let Deployed { function, warnings } = engine.rollback(key, options.version).await?;
    let warnings = Some(warnings);
    Ok(HttpResponse::Ok().json(Shown { warnings, ..describe_with_snapshot(&function).await }))
}
