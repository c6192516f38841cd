//! Makes the database records of new kept sandboxes, and reads what follows from a record.

use std::collections::BTreeMap;

use hearth_db::{RecordedState, SandboxRecord, SandboxSpec, SnapshotKind, SnapshotRecord, WakesFrom};
use hearth_model::config::{CopyOf, SandboxSettings};
use hearth_model::{FunctionKey, clock};
use hearth_pool::{Origin, QuotaCharge, SandboxName, StartKind};

use crate::functions::Version;

/// A function, and the name of one of its sessions.
pub(super) type SessionKey = (FunctionKey, String);

/// Returns the record of a sandbox that has just started on the host `owner`.
pub(super) fn new_record(owner: &str, id: String, org: &str, spec: SandboxSpec, start: StartKind) -> SandboxRecord {
    let now = clock::now();
    SandboxRecord {
        id,
        org: org.into(),
        owner: owner.into(),
        epoch: 1,
        state: RecordedState::Running,
        start: start.as_str().into(),
        session: None,
        snapshot: None,
        wakes_from: WakesFrom::Memory,
        saved_delta: 0,
        before_upgrade: None,
        spec,
        notices: Default::default(),
        active_at: now,
        created_at: now,
    }
}

/// Returns the record of a new sandbox that is suspended on `snapshot`. It gets the snapshot's memory only if `kind`
/// asks for that and the snapshot has it.
pub(super) fn record_from_snapshot(owner: &str, snapshot: &SnapshotRecord, kind: SnapshotKind) -> SandboxRecord {
    let keeps_memory = kind == SnapshotKind::Full && snapshot.kind == SnapshotKind::Full;
    let start = if keeps_memory { StartKind::Restore } else { StartKind::Boot };
    let mut spec = snapshot.spec.clone();
    spec.settings.copy_of = Some(CopyOf { sandbox: snapshot.sandbox.clone(), snapshot: snapshot.object.id.clone() });
    SandboxRecord {
        state: RecordedState::Suspended,
        snapshot: Some(snapshot.clone()),
        wakes_from: if keeps_memory { WakesFrom::Memory } else { WakesFrom::Files },
        ..new_record(owner, SandboxName::fresh().id, &snapshot.org, spec, start)
    }
}

/// Returns the spec of a session that runs `version`. `first_session` is the name that the session was made under.
pub(super) fn session_spec(version: &Version, toolkit: &str, first_session: Option<&str>) -> SandboxSpec {
    let record = &version.record;
    let settings = &record.settings;
    let program = settings.program(&record.function.name);
    SandboxSpec {
        function: Some((record.function.name.clone(), record.number)),
        release: record.release.clone(),
        toolkit: toolkit.into(),
        settings: SandboxSettings {
            template: settings.template.clone(),
            user: program.user,
            env: program.env,
            dir: program.dir,
            limits: settings.limits,
            timers: settings.session.timers,
            durable: settings.session.durable,
            background_millis: settings.background_millis,
            declined_version: None,
            labels: BTreeMap::new(),
            rules: Default::default(),
            first_session: first_session.map(Into::into),
            repository: None,
            term: None,
            has_public_ports: false,
            own_secrets: BTreeMap::new(),
            copy_of: None,
        },
    }
}

/// Returns what a live sandbox with these settings counts against its org's quota.
pub(super) fn quota_charge(org: &str, settings: &SandboxSettings) -> QuotaCharge {
    QuotaCharge { org: org.into(), memory: settings.limits.memory_bytes }
}

/// Returns `None` for a sandbox that is not a session.
pub(super) fn session_key(record: &SandboxRecord) -> Option<SessionKey> {
    let (function, _version) = record.function()?;
    Some((function, record.session.clone()?))
}

/// Returns what `Hearth-Start` says of a sandbox that was started for the request.
pub(super) fn start_kind(origin: Origin) -> StartKind {
    match origin {
        Origin::Boot => StartKind::Boot,
        Origin::Restore => StartKind::Restore,
    }
}
