//! `/v1/functions`.

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_pool::format_size;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds::{self, narrated, receive};
use super::{App, MAX_JSON, Readiness, in_path, json_body, query, resource, timestamp, whole_list};
use crate::config::{Schedule, Webhook, check_name};
use crate::db::{Backlog, DEFAULT_ORG, FunctionKey, now};
use crate::error::{Code, Result};
use crate::functions::{Deployed, Function};
use crate::http::Door;

pub fn routes(routes: &mut web::ServiceConfig) {
    routes
        .service(resource("/functions").get(list))
        .service(resource("/functions/{name}").get(show).put(deploy).delete(remove))
        .service(resource("/functions/{name}/versions").get(versions))
        .service(resource("/functions/{name}/rollback").post(rollback));
}

/// The server, and the caller's org with the name in the path.
pub async fn admit<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a App, FunctionKey)> {
    let (app, caller) = super::admit(readiness, request).await?;
    Ok((app, FunctionKey { org: caller.org, name: in_path(request, "name").into() }))
}

fn describe(function: &Arc<Function>) -> Value {
    let record = &function.pool.source().record;
    let (settings, triggers) = (&record.settings, &record.settings.triggers);
    let span = |millis: i64| humantime::format_duration(Duration::from_millis(millis.unsigned_abs())).to_string();
    let (retry, FunctionKey { org, name }) = (triggers.retry, &record.function);
    let webhook = |webhook: &Webhook| {
        let (mut described, org) =
            (json!(webhook), if org == DEFAULT_ORG { String::new() } else { format!("/o/{org}") });
        described["url"] = format!("{org}/hooks/{name}/{}", webhook.name).into();
        described
    };
    let schedule = |schedule: &Schedule| {
        let mut described = json!(schedule);
        described["next_at"] =
            schedule.timetable().ok().and_then(|times| times.next_after(now())).map(timestamp).into();
        described
    };
    json!({
        "name": record.function.name,
        "version": record.number,
        "deployed_at": timestamp(record.created_at),
        "template": {"name": settings.template, "release": record.release},
        "pool": function.pool.census(),
        "settings": {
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
        },
    })
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, key) = admit(&readiness, &request).await?;
    Ok(whole_list(app.functions.list(&key.org).iter().map(describe)))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, key) = admit(&readiness, &request).await?;
    let mut shown = describe(&app.functions.get(&key)?);
    let Backlog { queued, running, failed, .. } = app.functions.services.db.backlog(&key).await?;
    shown["invocations"] = json!({"queued": queued, "running": running, "failed": failed});
    Ok(HttpResponse::Ok().json(shown))
}

async fn deploy(
    readiness: Readiness,
    door: web::Data<Door>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (app, key) = admit(&readiness, &request).await?;
    check_name(&key.name).map_err(|cause| Code::Invalid.because(cause))?;
    let (options, upload) = (builds::options(&request)?, receive(app, &request, payload, door.max_body).await?);
    let (functions, triggers) = (app.functions.clone(), app.triggers.clone());
    narrated(app, &request, options, async move |options| {
        let Deployed { function, warnings } = functions.deploy(key, upload, options).await?;
        let (mut deployed, of_webhooks) = (describe(&function), triggers.warnings(&function.pool.source()).await);
        deployed["warnings"] = crate::server::unenforced(&functions.services.host)
            .into_iter()
            .chain(warnings)
            .chain(of_webhooks)
            .collect();
        Ok(deployed)
    })
    .await
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        force: bool,
    }
    let (app, key) = admit(&readiness, &request).await?;
    app.triggers.remove_function(key, query::<Options>(&request)?.force).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn versions(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, key) = admit(&readiness, &request).await?;
    let current = app.functions.get(&key)?.pool.source().record.number;
    let versions = app.functions.services.db.versions(&key).await?.into_iter();
    let item = |number, created_at| json!({"version": number, "deployed_at": timestamp(created_at), "current": number == current});
    Ok(whole_list(versions.map(|version| item(version.number, version.created_at))))
}

async fn rollback(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        version: Option<i64>,
    }
    let (app, key) = admit(&readiness, &request).await?;
    let options: Options = json_body(&request, payload, MAX_JSON).await?;
    let function = app.functions.rollback(key, options.version).await?;
    let mut described = describe(&function);
    described["warnings"] = app.triggers.warnings(&function.pool.source()).await.into();
    Ok(HttpResponse::Ok().json(described))
}
