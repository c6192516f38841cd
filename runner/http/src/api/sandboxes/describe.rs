//! Describes a kept sandbox in the form that `/v1` returns.

use std::collections::BTreeMap;

use hearth_db::{RecordedState, Recovery, SandboxRecord};
use hearth_engine::Engine;
use hearth_gateway::{Credential, EgressLists};
use hearth_model::clock::rfc3339;
use hearth_model::config::{CopyOf, Durable, Timer};
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::snapshots::{self, SnapshotInfo};
use crate::api::templates::TemplateInUse;

/// A function's session, or a sandbox that was created through the API.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub struct SandboxInfo {
    id: String,
    state: RecordedState,
    /// Why the sandbox failed, if it did.
    failure: Option<String>,
    /// How the sandbox came back after it last died, if it ever has.
    last_recovery: Option<RecoveryInfo>,
    /// How the sandbox last started running. The values are those of the header `Hearth-Start`.
    start: String,
    runtime: String,
    /// The id of the host that owns the sandbox.
    node: String,
    function: Option<String>,
    /// The version of the function that the sandbox runs.
    version: Option<i64>,
    session: Option<String>,
    template: TemplateInUse,
    memory: String,
    cpus: f64,
    disk: String,
    pause_after: Timer,
    suspend_after: Timer,
    delete_after: Timer,
    checkpoint_every: Timer,
    durable: Durable,
    /// When the sandbox's timeout ends. Only sandboxes that were created through E2B's API have one.
    expires_at: Option<String>,
    labels: BTreeMap<String, String>,
    egress: EgressLists,
    credentials: Vec<Credential>,
    last_snapshot: Option<SnapshotInfo>,
    /// The id of the snapshot from before the session's last upgrade, to which it can be rolled back.
    before_upgrade: Option<String>,
    /// Where the sandbox came from, if it was forked or created from a snapshot.
    copy_of: Option<CopyOf>,
    created_at: String,
    /// When the sandbox was last used.
    active_at: String,
}

/// How a sandbox came back after it had died.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Recovery")]
struct RecoveryInfo {
    at: String,
    cause: String,
    /// What the sandbox went back to. The values are those of the header `Hearth-Recovered`.
    recovered: String,
    /// Whether the sandbox's memory was lost.
    restarted: bool,
}

fn describe_recovery(recovery: Recovery) -> RecoveryInfo {
    let Recovery { at, cause, went_back_to, restarted } = recovery;
    RecoveryInfo { at: rfc3339(at), cause, recovered: went_back_to, restarted }
}

pub fn describe(engine: &Engine, record: &SandboxRecord) -> SandboxInfo {
    let settings = &record.spec.settings;
    let (function, version) = record.spec.function.clone().unzip();
    SandboxInfo {
        id: record.id.clone(),
        state: record.state,
        failure: record.notices.failure.clone(),
        last_recovery: record.notices.last_recovery.clone().map(describe_recovery),
        start: record.start.clone(),
        runtime: engine.runtime_of(&record.owner),
        node: record.owner.clone(),
        function,
        version,
        session: record.session.clone(),
        template: TemplateInUse { name: settings.template.clone(), release: record.spec.release.clone() },
        memory: format_size(settings.limits.memory_bytes),
        cpus: settings.limits.cpus,
        disk: format_size(settings.limits.disk_bytes),
        pause_after: settings.timers.pause_after,
        suspend_after: settings.timers.suspend_after,
        delete_after: settings.timers.delete_after,
        checkpoint_every: settings.timers.checkpoint_every,
        durable: settings.durable,
        expires_at: settings.term.and_then(|term| term.ends_at).map(rfc3339),
        labels: settings.labels.clone(),
        egress: settings.rules.egress.clone(),
        credentials: settings.rules.credentials.clone(),
        last_snapshot: record.snapshot.as_ref().map(snapshots::describe),
        before_upgrade: record.before_upgrade.clone(),
        copy_of: settings.copy_of.clone(),
        created_at: rfc3339(record.created_at),
        active_at: rfc3339(record.active_at),
    }
}
