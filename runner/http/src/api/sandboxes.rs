//! `/v1/sandboxes`: their making, their lifecycle, and their forks.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::{Kind, SandboxRecord, State};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::{Change, Fork, NewSandbox, SandboxHandle};
use hearth_gateway::{Credential, EgressLists};
use hearth_model::config::values::{Count, Cpus, Env, Size};
use hearth_model::config::{ListsChange, RulesChange, TemplateRef, Timer, check_session_name};
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::functions::Based;
use super::operation::Operation;
use super::snapshots::Snapshot;
use super::{List, MAX_JSON, Readiness, admit, in_path, json_body, page, page_size, query, snapshots, timestamp};
use crate::{headers, relay};

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 1024;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /sandboxes", list, "Lists sessions and sandboxes")
            .query::<Filter>()
            .gives::<List<Sandbox>>(),
        Operation::new("POST /sandboxes", create, "Makes a sandbox").takes::<Settings>().creates::<Sandbox>(),
        Operation::new("GET /sandboxes/{id}", show, "A sandbox. It wakes nothing.").gives::<Sandbox>(),
        Operation::new("PATCH /sandboxes/{id}", amend, "Changes its timers, labels, egress or credentials")
            .takes::<Settings>()
            .gives::<Sandbox>(),
        Operation::new("DELETE /sandboxes/{id}", remove, "Deletes it"),
        Operation::new("POST /sandboxes/{id}/pause", act, "Freezes it in memory").gives::<Sandbox>(),
        Operation::new("POST /sandboxes/{id}/suspend", act, "Saves it to the store, and frees its memory")
            .gives::<Sandbox>(),
        Operation::new("POST /sandboxes/{id}/upgrade", act, "Moves a session to its function's current version")
            .gives::<Sandbox>(),
        Operation::new("POST /sandboxes/{id}/resume", resume, "Wakes it; with `disk`, afresh on its saved files")
            .takes::<Resumption>()
            .gives::<Sandbox>(),
        Operation::new("POST /sandboxes/{id}/fork", fork, "Makes copies of it")
            .takes::<Forking>()
            .creates::<List<Sandbox>>(),
        Operation::new("POST /sandboxes/{id}/snapshots", snapshot, "Takes a snapshot")
            .takes::<NewSnapshot>()
            .creates::<Snapshot>(),
    ]
}

pub async fn find<'a>(
    readiness: &'a Readiness,
    request: &HttpRequest,
) -> Result<(&'a Arc<Engine>, Arc<SandboxHandle>)> {
    let (engine, caller) = admit(readiness, request).await?;
    Ok((engine, relay::fenced(request, engine.sandboxes.get(&caller.org, in_path(request, "id")).await?)))
}

/// The first response after a recovery says so, whatever else it says.
pub fn with_news(kept: &SandboxHandle, outcome: Result<HttpResponse>) -> Result<HttpResponse> {
    let mut response = outcome.unwrap_or_else(|error| crate::problem::response(&error));
    headers::tell_recovery(kept, false, &mut response);
    Ok(response)
}

#[derive(Serialize, JsonSchema)]
struct Sandbox {
    id: String,
    state: State,
    /// Why it has failed.
    failure: Option<String>,
    /// How it last came to run, in the words of `Hearth-Start`.
    start: String,
    runtime: String,
    node: String,
    function: Option<String>,
    version: Option<i64>,
    session: Option<String>,
    template: Based,
    memory: String,
    cpus: f64,
    disk: String,
    pause_after: Timer,
    suspend_after: Timer,
    delete_after: Timer,
    checkpoint_every: Timer,
    expires_at: Option<String>,
    labels: BTreeMap<String, String>,
    egress: EgressLists,
    credentials: Vec<Credential>,
    last_snapshot: Option<Snapshot>,
    created_at: String,
    active_at: String,
}

fn describe(engine: &Engine, record: &SandboxRecord) -> Sandbox {
    let settings = &record.lineage.settings;
    let (function, version) = record.lineage.function.clone().unzip();
    Sandbox {
        id: record.id.clone(),
        state: record.state,
        failure: record.news.failure.clone(),
        start: record.start.clone(),
        runtime: engine.runtime_of(&record.owner),
        node: record.owner.clone(),
        function,
        version,
        session: record.session.clone(),
        template: Based { name: settings.template.clone(), release: record.lineage.release.clone() },
        memory: format_size(settings.limits.memory_bytes),
        cpus: settings.limits.cpus,
        disk: format_size(settings.limits.disk_bytes),
        pause_after: settings.timers.pause_after,
        suspend_after: settings.timers.suspend_after,
        delete_after: settings.timers.delete_after,
        checkpoint_every: settings.timers.checkpoint_every,
        expires_at: settings.term.and_then(|term| term.ends_at).map(timestamp),
        labels: settings.labels.clone(),
        egress: settings.rules.egress.clone(),
        credentials: settings.rules.credentials.clone(),
        last_snapshot: record.snapshot.as_ref().map(snapshots::describe),
        created_at: timestamp(record.created_at),
        active_at: timestamp(record.active_at),
    }
}

fn shown(engine: &Engine, kept: &SandboxHandle) -> HttpResponse {
    HttpResponse::Ok().json(describe(engine, &kept.record()))
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "SandboxSettings")]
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
    let (engine, caller) = admit(&readiness, &request).await?;
    let new = json_body::<Settings>(&request, payload, MAX_JSON).await?.check()?;
    Ok(HttpResponse::Created().json(describe(engine, &engine.sandboxes.create(&caller.org, new).await?.record())))
}

async fn amend(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, kept) = find(&readiness, &request).await?;
    match json_body::<Settings>(&request, payload, MAX_JSON).await?.check()? {
        NewSandbox { template: None, snapshot: None, memory: None, cpus: None, disk: None, env, timers, labels, rules, .. }
            if env.is_empty() =>
        {
            kept.change(Change::Settings { timers, labels, rules: rules.into() }).await.map(|()| shown(engine, &kept))
        }
        _ => Err(Code::Invalid
            .because("only the timers, `labels`, `egress` and `credentials` can be changed; for the rest, start a sandbox from a snapshot")),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Filter {
    function: Option<String>,
    session: Option<String>,
    state: Option<State>,
    /// `NAME` or `NAME=VALUE`.
    #[serde(default)]
    label: Vec<String>,
    after: Option<String>,
    limit: Option<usize>,
}

impl Filter {
    /// Only `label` may be repeated.
    fn of(request: &HttpRequest) -> Result<Self> {
        let (labels, rest): (Vec<_>, Vec<_>) =
            query::<Vec<(String, String)>>(request)?.into_iter().partition(|(name, _)| name == "label");
        let rest = form_urlencoded::Serializer::new(String::new()).extend_pairs(rest).finish();
        let filter = web::Query::<Self>::from_query(&rest).map_err(|error| Code::Invalid.because(error))?;
        Ok(Self { label: labels.into_iter().map(|(_, label)| label).collect(), ..filter.0 })
    }

    fn admits(&self, record: &SandboxRecord) -> bool {
        let function = record.lineage.function.as_ref().map(|(name, _)| name);
        let labels = &record.lineage.settings.labels;
        let has = |wanted: &String| match wanted.split_once('=') {
            Some((name, value)) => labels.get(name).is_some_and(|found| found == value),
            None => labels.contains_key(wanted),
        };
        self.function.as_ref().is_none_or(|wanted| function == Some(wanted))
            && (self.session.is_none() || self.session == record.session)
            && self.state.is_none_or(|wanted| wanted == record.state)
            && self.after.as_ref().is_none_or(|last| record.id > *last)
            && self.label.iter().all(has)
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let filter = Filter::of(&request)?;
    let size = page_size(filter.limit)?;
    let records = engine.sandboxes.records(&caller.org).await?;
    let found = records.iter().filter(|record| filter.admits(record)).take(size + 1);
    Ok(page(found.map(|record| describe(engine, record)).collect(), size, |sandbox| &sandbox.id))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    find(&readiness, &request).await.map(|(engine, kept)| shown(engine, &kept))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    find(&readiness, &request).await?.1.change(Change::Delete).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn act(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {}
    let (engine, kept) = find(&readiness, &request).await?;
    let Options {} = json_body(&request, payload, MAX_JSON).await?;
    let change = match request.match_pattern().unwrap_or_default().rsplit('/').next().unwrap_or_default() {
        "pause" => Change::Pause,
        "suspend" => Change::Suspend,
        _ => Change::Upgrade,
    };
    with_news(&kept, kept.change(change).await.map(|()| shown(engine, &kept)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Resumption {
    kind: Option<Kind>,
}

async fn resume(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, kept) = find(&readiness, &request).await?;
    if json_body::<Resumption>(&request, payload, MAX_JSON).await?.kind == Some(Kind::Disk) {
        kept.change(Change::Salvage).await?;
    }
    with_news(&kept, kept.enter().await.map(|_visit| shown(engine, &kept)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Forking {
    kind: Option<Kind>,
    count: Option<Count<1, 100>>,
    session: Option<String>,
}

async fn fork(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, kept) = find(&readiness, &request).await?;
    let Forking { kind, count, session } = json_body(&request, payload, MAX_JSON).await?;
    let fork = Fork { kind: kind.unwrap_or_default(), count: count.map_or(1, |count| count.0), session, term: None };
    if let Some(name) = &fork.session {
        check_session_name(name).map_err(|cause| Code::Invalid.because(cause))?;
        if fork.count > 1 {
            return Err(Code::Invalid.because("`session` names a single child; leave `count` out"));
        }
    }
    let created = |children: Vec<Arc<SandboxHandle>>| {
        let items = children.iter().map(|child| describe(engine, &child.record())).collect();
        HttpResponse::Created().json(List { items, next: None })
    };
    with_news(&kept, engine.sandboxes.fork(kept.clone(), fork).await.map(created))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    kind: Option<Kind>,
    name: Option<String>,
}

async fn snapshot(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let NewSnapshot { kind, name } = json_body(&request, payload, MAX_JSON).await?;
    check_snapshot_name(name.as_deref())?;
    let outcome = kept.snapshot(kind.unwrap_or_default(), name).await;
    with_news(&kept, outcome.map(|snapshot| HttpResponse::Created().json(snapshots::describe(&snapshot))))
}
