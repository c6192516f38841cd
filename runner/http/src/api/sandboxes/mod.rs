//! Serves `/v1/sandboxes`: creating and listing kept sandboxes, changing their state, and copying them.
//!
//! The routes that reach into a sandbox are in `commands`, `files` and `ports`.

mod describe;
mod filter;
mod settings;

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::SnapshotKind;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::{Change, Fork, SandboxHandle};
use hearth_model::config::check_session_name;
use hearth_model::config::values::Count;
use hearth_templates::builtin::Builtin;
use schemars::JsonSchema;
use serde::Deserialize;

use self::describe::{SandboxInfo, describe};
use self::filter::SandboxFilter;
use self::settings::Settings;
pub use self::settings::check_labels;
use super::extract::{Caller, ReadyEngine, SandboxInPath};
use super::input::JsonBody;
use super::operation::Operation;
use super::output::{no_content, with_recovery_header};
use super::paging::List;
use super::snapshots::{self, SnapshotInfo};
use crate::audit::Audit;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /sandboxes", list, "Lists sessions and sandboxes.")
            .query::<SandboxFilter>()
            .returns::<List<SandboxInfo>>(),
        Operation::new("POST /sandboxes", create, "Creates a sandbox.")
            .audited("sandbox.create")
            .takes::<Settings>()
            .creates::<SandboxInfo>(),
        Operation::new("GET /sandboxes/{id}", show, "Returns a sandbox, without waking it.").returns::<SandboxInfo>(),
        Operation::new("PATCH /sandboxes/{id}", update, "Changes a sandbox's timers, labels, rules or `durable`.")
            .audited("sandbox.update")
            .takes::<Settings>()
            .returns::<SandboxInfo>(),
        Operation::new("DELETE /sandboxes/{id}", remove, "Deletes a sandbox.").audited("sandbox.delete"),
        Operation::new("POST /sandboxes/{id}/pause", pause, "Freezes a sandbox in memory.")
            .audited("sandbox.pause")
            .returns::<SandboxInfo>(),
        Operation::new("POST /sandboxes/{id}/suspend", suspend, "Saves a sandbox to the store, and frees its memory.")
            .audited("sandbox.suspend")
            .returns::<SandboxInfo>(),
        Operation::new("POST /sandboxes/{id}/upgrade", upgrade, "Moves a session to its function's current version.")
            .audited("sandbox.upgrade")
            .returns::<SandboxInfo>(),
        Operation::new("POST /sandboxes/{id}/rollback", rollback, "Takes a sandbox back to one of its own snapshots.")
            .audited("sandbox.rollback")
            .takes::<RollbackOptions>()
            .returns::<SandboxInfo>(),
        Operation::new("POST /sandboxes/{id}/resume", resume, "Wakes a sandbox that is paused or suspended.")
            .audited("sandbox.resume")
            .takes::<ResumeOptions>()
            .returns::<SandboxInfo>(),
        Operation::new("POST /sandboxes/{id}/fork", fork, "Creates copies of a sandbox.")
            .audited("sandbox.fork")
            .takes::<ForkOptions>()
            .creates::<List<SandboxInfo>>(),
        Operation::new("POST /sandboxes/{id}/snapshots", take_snapshot, "Takes a snapshot of a sandbox.")
            .audited("sandbox.snapshot")
            .takes::<NewSnapshot>()
            .creates::<SnapshotInfo>(),
    ]
}

/// Responds with the sandbox as it is at this moment.
fn sandbox_response(engine: &Engine, sandbox: &SandboxHandle) -> HttpResponse {
    HttpResponse::Ok().json(describe(engine, &sandbox.record()))
}

async fn list(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let filter = SandboxFilter::of(&request)?;
    let records = engine.sandboxes.records(&caller.org).await?;
    let List { items, next } = filter.page(&records)?;
    let items = items.into_iter().map(|record| describe(&engine, record)).collect();
    Ok(HttpResponse::Ok().json(List { items, next }))
}

async fn create(engine: ReadyEngine, caller: Caller, audit: Audit, body: JsonBody<Settings>) -> Result<HttpResponse> {
    let new_sandbox = body.read().await?.into_new_sandbox()?;
    // The templates for agents are large, and their callers try again. For any other, a caller expects to wait.
    if let Some(template) = &new_sandbox.template
        && Builtin::named(&template.name).is_some_and(|builtin| builtin.is_for_agents)
    {
        engine.sandboxes.await_template(&caller.org, template).await?;
    }
    let sandboxes = engine.sandboxes.clone();
    let sandbox = audit.record_creation(async move { sandboxes.create(&caller.org, new_sandbox).await }).await?;
    Ok(HttpResponse::Created().json(describe(&engine, &sandbox.record())))
}

async fn show(engine: ReadyEngine, SandboxInPath(sandbox): SandboxInPath) -> Result<HttpResponse> {
    Ok(sandbox_response(&engine, &sandbox))
}

async fn update(
    engine: ReadyEngine,
    SandboxInPath(sandbox): SandboxInPath,
    body: JsonBody<Settings>,
) -> Result<HttpResponse> {
    let change = body.read().await?.into_change()?;
    sandbox.change(change).await?;
    Ok(sandbox_response(&engine, &sandbox))
}

async fn remove(SandboxInPath(sandbox): SandboxInPath) -> Result<HttpResponse> {
    sandbox.change(Change::Delete).await?;
    Ok(no_content())
}

/// The body of a route that has no options. It is still read, so that an option is refused instead of being ignored.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoOptions {}

async fn pause(engine: ReadyEngine, sandbox: SandboxInPath, body: JsonBody<NoOptions>) -> Result<HttpResponse> {
    change_state(&engine, sandbox, body, Change::Pause).await
}

async fn suspend(engine: ReadyEngine, sandbox: SandboxInPath, body: JsonBody<NoOptions>) -> Result<HttpResponse> {
    change_state(&engine, sandbox, body, Change::Suspend).await
}

async fn upgrade(engine: ReadyEngine, sandbox: SandboxInPath, body: JsonBody<NoOptions>) -> Result<HttpResponse> {
    change_state(&engine, sandbox, body, Change::Upgrade).await
}

/// Applies `change`, and responds with the sandbox once the change is complete.
async fn change_state(
    engine: &Engine,
    SandboxInPath(sandbox): SandboxInPath,
    body: JsonBody<NoOptions>,
    change: Change,
) -> Result<HttpResponse> {
    body.read().await?;
    let changed = sandbox.change(change).await;
    with_recovery_header(&sandbox, changed.map(|()| sandbox_response(engine, &sandbox)))
}

/// Where to take a sandbox back to.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "SandboxRollback")]
#[serde(deny_unknown_fields)]
struct RollbackOptions {
    /// The id or name of a snapshot of this sandbox. Everything that the sandbox has done since is lost.
    snapshot: String,
}

async fn rollback(
    engine: ReadyEngine,
    SandboxInPath(sandbox): SandboxInPath,
    body: JsonBody<RollbackOptions>,
) -> Result<HttpResponse> {
    let RollbackOptions { snapshot } = body.read().await?;
    if snapshot.contains('\0') {
        return Err(Code::Invalid.because("no `snapshot` has a NUL in its name"));
    }
    let snapshot = engine.sandboxes.snapshot(&sandbox.record().org, &snapshot).await?;
    sandbox.change(Change::Rollback(snapshot.into())).await?;
    Ok(sandbox_response(&engine, &sandbox))
}

/// How to wake a sandbox.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Resumption")]
#[serde(deny_unknown_fields)]
struct ResumeOptions {
    /// With `disk`, a suspended sandbox boots on its saved files, and its saved memory is discarded.
    kind: Option<SnapshotKind>,
}

async fn resume(
    engine: ReadyEngine,
    SandboxInPath(sandbox): SandboxInPath,
    body: JsonBody<ResumeOptions>,
) -> Result<HttpResponse> {
    let options = body.read().await?;
    if options.kind == Some(SnapshotKind::Disk) {
        sandbox.change(Change::Salvage).await?;
    }
    // Entering a sandbox wakes it, and the guard keeps it running until it has been described.
    let entered = sandbox.enter().await;
    with_recovery_header(&sandbox, entered.map(|_guard| sandbox_response(&engine, &sandbox)))
}

/// How to copy a sandbox.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Forking")]
#[serde(deny_unknown_fields)]
struct ForkOptions {
    /// With `full`, which is the default, the copies get the sandbox's memory. With `disk`, they get only its files.
    kind: Option<SnapshotKind>,
    /// How many copies to create. The default is 1.
    count: Option<Count<1, 100>>,
    /// The name of the copy, when a session is forked into a single new session.
    session: Option<String>,
}

impl ForkOptions {
    fn into_fork(self) -> Result<Fork> {
        let count = self.count.map_or(1, |count| count.0);
        if let Some(name) = &self.session {
            check_session_name(name).map_err(|cause| Code::Invalid.because(cause))?;
            if count > 1 {
                return Err(Code::Invalid.because("`session` names a single child; leave `count` out"));
            }
        }
        Ok(Fork { kind: self.kind.unwrap_or_default(), count, session: self.session, term: None })
    }
}

async fn fork(
    engine: ReadyEngine,
    SandboxInPath(sandbox): SandboxInPath,
    audit: Audit,
    body: JsonBody<ForkOptions>,
) -> Result<HttpResponse> {
    let fork = body.read().await?.into_fork()?;
    let forked = engine.sandboxes.fork(sandbox.clone(), fork).await;
    let outcome = forked.map(|children| {
        children.iter().for_each(|child| audit.add_created(&child.id));
        let described = children.iter().map(|child| describe(&engine, &child.record()));
        HttpResponse::Created().json(List::whole(described))
    });
    with_recovery_header(&sandbox, outcome)
}

/// The snapshot to take.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    /// With `full`, which is the default, the snapshot holds the memory and the files. With `disk`, it holds the files.
    kind: Option<SnapshotKind>,
    /// A name to use in place of the snapshot's id. It has up to 128 letters, digits and `-_.:@`.
    name: Option<String>,
}

async fn take_snapshot(
    SandboxInPath(sandbox): SandboxInPath,
    audit: Audit,
    body: JsonBody<NewSnapshot>,
) -> Result<HttpResponse> {
    let NewSnapshot { kind, name } = body.read().await?;
    snapshots::check_name(name.as_deref())?;
    let taken = sandbox
        .snapshot(kind.unwrap_or_default(), name)
        .await
        .inspect(|snapshot| audit.add_created(&snapshot.object.id));
    let outcome = taken.map(|snapshot| HttpResponse::Created().json(snapshots::describe(&snapshot)));
    with_recovery_header(&sandbox, outcome)
}
