//! `/v1/sandboxes`: their making, their lifecycle, and their forks.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use hearth_gateway::Credential;
use hearth_pool::format_size;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    App, MAX_JSON, Readiness, admit, in_path, json_body, page, page_size, query, resource, snapshots, timestamp,
};
use crate::config::values::{Count, Cpus, Env, Size};
use crate::config::{ListsChange, RulesChange, TemplateRef, Timer, check_session_name};
use crate::db::{Kind, SandboxRecord, State};
use crate::error::{Code, Result};
use crate::http::{headers, relay};
use crate::sandboxes::{Change, Fork, Kept, NewSandbox};

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 1024;

pub fn routes(routes: &mut web::ServiceConfig) {
    routes
        .service(resource("/sandboxes").get(list).post(create))
        .service(resource("/sandboxes/{id}").get(show).patch(amend).delete(remove))
        .service(resource("/sandboxes/{id}/{action:pause|suspend|upgrade}").post(act))
        .service(resource("/sandboxes/{id}/resume").post(resume))
        .service(resource("/sandboxes/{id}/fork").post(fork))
        .service(resource("/sandboxes/{id}/snapshots").post(snapshot));
}

pub async fn find<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a App, Arc<Kept>)> {
    let (app, caller) = admit(readiness, request).await?;
    Ok((app, relay::fenced(request, app.sandboxes.get(&caller.org, in_path(request, "id")).await?)))
}

/// The first response after a recovery says so, whatever else it says.
pub fn with_news(kept: &Kept, outcome: Result<HttpResponse>) -> Result<HttpResponse> {
    let mut response = outcome.unwrap_or_else(|error| error.error_response());
    headers::tell_recovery(kept, false, &mut response);
    Ok(response)
}

fn runtime_of(app: &App, node: &str) -> String {
    let services = &app.functions.services;
    let reported = services
        .cluster
        .as_ref()
        .and_then(|cluster| Some(cluster.view.borrow().nodes.get(node)?.report.fingerprint.as_ref()?.runtime.clone()));
    reported.unwrap_or_else(|| services.host.runtime().fingerprint().runtime.clone())
}

fn describe(app: &App, record: &SandboxRecord) -> Value {
    let (settings, (function, version)) = (&record.lineage.settings, record.lineage.function.clone().unzip());
    json!({
        "id": record.id,
        "state": record.state,
        "failure": record.news.failure,
        "start": record.start,
        "runtime": runtime_of(app, &record.owner),
        "node": record.owner,
        "function": function,
        "version": version,
        "session": record.session,
        "template": {"name": settings.template, "release": record.lineage.release},
        "memory": format_size(settings.limits.memory_bytes),
        "cpus": settings.limits.cpus,
        "disk": format_size(settings.limits.disk_bytes),
        "pause_after": settings.timers.pause_after,
        "suspend_after": settings.timers.suspend_after,
        "delete_after": settings.timers.delete_after,
        "checkpoint_every": settings.timers.checkpoint_every,
        "expires_at": settings.term.and_then(|term| term.ends_at).map(timestamp),
        "labels": settings.labels,
        "egress": settings.rules.egress,
        "credentials": settings.rules.credentials,
        "last_snapshot": record.snapshot.as_ref().map(snapshots::describe),
        "created_at": timestamp(record.created_at),
        "active_at": timestamp(record.active_at),
    })
}

fn shown(app: &App, kept: &Kept) -> HttpResponse {
    HttpResponse::Ok().json(describe(app, &kept.record()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    template: Option<TemplateRef>,
    snapshot: Option<String>,
    env: Option<Env>,
    memory: Option<Size<{ 64 << 20 }>>,
    cpus: Option<Cpus>,
    disk: Option<Size<{ 1 << 20 }>>,
    pause_after: Option<Timer>,
    suspend_after: Option<Timer>,
    delete_after: Option<Timer>,
    checkpoint_every: Option<Timer>,
    labels: Option<BTreeMap<String, String>>,
    egress: Option<ListsChange>,
    credentials: Option<Vec<Credential>>,
}

/// `key` is what the caller calls them.
pub fn check_labels(key: &str, labels: Option<&BTreeMap<String, String>>) -> Result<()> {
    let is_fit = |(name, value): (&String, &String)| {
        !name.is_empty() && !name.contains('=') && name.len() + value.len() <= MAX_LABEL_BYTES
    };
    if labels.is_some_and(|labels| labels.len() > MAX_LABELS || !labels.iter().all(is_fit)) {
        return Err(Code::Invalid.because(format!(
            "`{key}` has up to {MAX_LABELS} entries of up to {MAX_LABEL_BYTES} bytes, and no name is empty or holds `=`"
        )));
    }
    Ok(())
}

pub fn check_snapshot_name(name: Option<&str>) -> Result<()> {
    let is_fit = |name: &str| {
        (1..=128).contains(&name.len())
            && !name.starts_with('.')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:@".contains(&byte))
    };
    let looks_like_an_id =
        |name: &str| name.strip_prefix("snap-").is_some_and(|rest| rest.len() == 16 && hex::decode(rest).is_ok());
    if name.is_some_and(|name| !is_fit(name) || looks_like_an_id(name)) {
        return Err(Code::Invalid.because("a snapshot's `name` is up to 128 letters, digits and `-_.:@`, with no dot first, and not in the form of an id"));
    }
    Ok(())
}

impl Settings {
    fn check(self) -> Result<NewSandbox> {
        check_labels("labels", self.labels.as_ref())?;
        if self.snapshot.iter().any(|name| name.contains('\0')) {
            return Err(Code::Invalid.because("no `snapshot` has a NUL in its name"));
        }
        Ok(NewSandbox {
            template: self.template,
            snapshot: self.snapshot,
            env: self.env.unwrap_or_default().0,
            memory: self.memory.map(|size| size.0),
            cpus: self.cpus.map(|cpus| cpus.0),
            disk: self.disk.map(|size| size.0),
            timers: [self.pause_after, self.suspend_after, self.delete_after, self.checkpoint_every],
            labels: self.labels,
            rules: RulesChange {
                lists: self.egress.unwrap_or_default(),
                credentials: self.credentials,
                own_secrets: None,
            },
            ..NewSandbox::default()
        })
    }
}

async fn create(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    let new = json_body::<Settings>(&request, payload, MAX_JSON).await?.check()?;
    Ok(HttpResponse::Created().json(describe(app, &app.sandboxes.create(&caller.org, new).await?.record())))
}

async fn amend(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (app, kept) = find(&readiness, &request).await?;
    match json_body::<Settings>(&request, payload, MAX_JSON).await?.check()? {
        NewSandbox { template: None, snapshot: None, memory: None, cpus: None, disk: None, env, timers, labels, rules, .. }
            if env.is_empty() =>
        {
            kept.change(Change::Settings { timers, labels, rules: rules.into() }).await.map(|()| shown(app, &kept))
        }
        _ => Err(Code::Invalid
            .because("only the timers, `labels`, `egress` and `credentials` can be changed; for the rest, start a sandbox from a snapshot")),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    let (mut records, mut size): (Vec<_>, _) = (app.sandboxes.records(&caller.org).await?, page_size(None)?);
    for (filter, wanted) in query::<Vec<(String, String)>>(&request)? {
        match &*filter {
            "function" => {
                records.retain(|record| record.lineage.function.as_ref().is_some_and(|(name, _)| *name == wanted))
            }
            "session" => records.retain(|record| record.session.as_ref() == Some(&wanted)),
            "state" => {
                let state = State::deserialize(Value::from(wanted))
                    .map_err(|error| Code::Invalid.because(format!("`state`: {error}")))?;
                records.retain(|record| record.state == state);
            }
            "label" => {
                let (name, value) =
                    wanted.split_once('=').map_or((&*wanted, None), |(name, value)| (name, Some(value)));
                records.retain(|record| {
                    record
                        .lineage
                        .settings
                        .labels
                        .get(name)
                        .is_some_and(|found| value.is_none_or(|value| value == found))
                });
            }
            "after" => records.retain(|record| record.id > wanted),
            "limit" => size = page_size(Some(wanted.parse().unwrap_or(0)))?,
            _ => {
                return Err(Code::Invalid.because(format!(
                    "{filter:?} is not a filter; use function, session, state, label, after or limit"
                )));
            }
        }
    }
    Ok(page(records.iter().take(size + 1).map(|record| describe(app, record)).collect(), size))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    find(&readiness, &request).await.map(|(app, kept)| shown(app, &kept))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    find(&readiness, &request).await?.1.change(Change::Delete).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn act(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {}
    let (app, kept) = find(&readiness, &request).await?;
    let Options {} = json_body(&request, payload, MAX_JSON).await?;
    let change = match in_path(&request, "action") {
        "pause" => Change::Pause,
        "suspend" => Change::Suspend,
        _ => Change::Upgrade,
    };
    with_news(&kept, kept.change(change).await.map(|()| shown(app, &kept)))
}

async fn resume(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        kind: Option<Kind>,
    }
    let (app, kept) = find(&readiness, &request).await?;
    if json_body::<Options>(&request, payload, MAX_JSON).await?.kind == Some(Kind::Disk) {
        kept.change(Change::Salvage).await?;
    }
    with_news(&kept, kept.enter().await.map(|_visit| shown(app, &kept)))
}

async fn fork(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        kind: Option<Kind>,
        count: Option<Count<1, 100>>,
        session: Option<String>,
    }
    let (app, kept) = find(&readiness, &request).await?;
    let Options { kind, count, session } = json_body(&request, payload, MAX_JSON).await?;
    let fork = Fork { kind: kind.unwrap_or_default(), count: count.map_or(1, |count| count.0), session, term: None };
    if let Some(name) = &fork.session {
        check_session_name(name).map_err(|cause| Code::Invalid.because(cause))?;
        if fork.count > 1 {
            return Err(Code::Invalid.because("`session` names a single child; leave `count` out"));
        }
    }
    let created = |children: Vec<Arc<Kept>>| {
        HttpResponse::Created().json(
            json!({"items": children.iter().map(|child| describe(app, &child.record())).collect::<Vec<_>>(), "next": null}),
        )
    };
    with_news(&kept, app.sandboxes.fork(kept.clone(), fork).await.map(created))
}

async fn snapshot(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        kind: Option<Kind>,
        name: Option<String>,
    }
    let (_, kept) = find(&readiness, &request).await?;
    let Options { kind, name } = json_body(&request, payload, MAX_JSON).await?;
    check_snapshot_name(name.as_deref())?;
    let outcome = kept.snapshot(kind.unwrap_or_default(), name).await;
    with_news(&kept, outcome.map(|snapshot| HttpResponse::Created().json(snapshots::describe(&snapshot))))
}
