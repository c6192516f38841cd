//! The records of sandboxes and their snapshots, and how they are read from rows. The modules `sandboxes` and
//! `snapshots` hold the queries.

use hearth_model::FunctionKey;
use hearth_model::config::SandboxSettings;
use hearth_store::ObjectRef;
use serde::{Deserialize, Serialize};
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, Row};

use super::{Result, enum_column, json_column, to_json};

/// The cause of a failure that has no cause on record. A host that vanishes cannot record one.
pub const HOST_WAS_LOST: &str = "its host was lost";

pub(crate) type Statement<'a> = Query<'a, Any, AnyArguments>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "State")]
pub enum RecordedState {
    Running,
    Paused,
    Suspended,
    /// The sandbox died. Its next use takes it back to what was last saved.
    Failed,
}

impl RecordedState {
    /// Returns whether the sandbox has processes on its host.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

/// Which parts of its last snapshot a sandbox restores when it wakes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WakesFrom {
    Memory,
    Files,
    /// Only the files are restored. The memory may be damaged, so the next snapshot shares no page with this snapshot.
    Salvage,
}

/// What a sandbox is made of. A snapshot keeps a copy, for the sandboxes that are created from it.
#[derive(Debug, Clone, PartialEq)]
pub struct SandboxSpec {
    /// The name and the version of the function that the sandbox runs.
    pub function: Option<(String, i64)>,
    pub release: String,
    pub toolkit: String,
    pub settings: SandboxSettings,
}

impl SandboxSpec {
    /// Binds five parameters, for the columns `function_name, version, release_id, toolkit, settings`.
    pub(crate) fn bind<'a>(&'a self, statement: Statement<'a>) -> Result<Statement<'a>> {
        let (name, version) = self.function.clone().unzip();
        Ok(statement.bind(name).bind(version).bind(&self.release).bind(&self.toolkit).bind(to_json(&self.settings)?))
    }

    /// Reads a spec from columns whose names begin with `prefix`.
    pub(crate) fn read(row: &AnyRow, prefix: &str) -> Result<Self> {
        let prefixed = |column: &str| format!("{prefix}{column}");
        Ok(Self {
            function: row
                .try_get::<Option<String>, _>(&*prefixed("function_name"))?
                .zip(row.try_get(&*prefixed("version"))?),
            release: row.try_get(&*prefixed("release_id"))?,
            toolkit: row.try_get(&*prefixed("toolkit"))?,
            settings: json_column(row, &prefixed("settings"))?,
        })
    }
}

/// Losses of state that have not yet been reported to callers. They are stored as JSON in the column `news`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingNotices {
    /// Why the sandbox died. This is set for as long as its state is `Failed`.
    pub failure: Option<String>,
    /// What the sandbox went back to after it died. See [`Recovery::went_back_to`].
    pub recovered: Option<String>,
    /// The sandbox's last recovery, which stays here after callers have been told of it.
    pub last_recovery: Option<Recovery>,
    /// Whether a queued invocation's response has reported the loss. Nobody may ever read that response.
    pub is_told_to_queue: bool,
    /// Whether `recovered` has been reported through the API, but not yet to a caller of the sandbox's program.
    pub is_told_elsewhere: bool,
    /// Whether the program has exited, and so has lost what it had in memory.
    pub restarted: bool,
    /// Whether a move or a server's stop has interrupted the sandbox's work. Its next owner then wakes it at once.
    pub was_working: bool,
}

/// How a sandbox came back after it had died.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub at: i64,
    /// Why the sandbox had died.
    pub cause: String,
    /// The id of a snapshot, or `files` for the newest committed files, or `none` if nothing had been saved.
    pub went_back_to: String,
    /// Whether the sandbox's memory was lost.
    pub restarted: bool,
}

/// A kept sandbox, as the database records it.
#[derive(Debug, Clone, PartialEq)]
pub struct SandboxRecord {
    pub id: String,
    pub org: String,
    /// The id of the node that owns the sandbox.
    pub owner: String,
    /// A counter that fences off stale writers: an update with an earlier epoch is refused.
    pub epoch: i64,
    pub state: RecordedState,
    /// How the sandbox was last started, such as `warm`.
    pub start: String,
    pub session: Option<String>,
    /// The last snapshot, which the sandbox wakes from.
    pub snapshot: Option<SnapshotRecord>,
    pub wakes_from: WakesFrom,
    /// The number of the last delta that `snapshot` holds. Later deltas have rows of their own.
    pub saved_delta: i64,
    /// The id of the snapshot from before the session's last upgrade.
    pub before_upgrade: Option<String>,
    pub spec: SandboxSpec,
    pub notices: PendingNotices,
    pub active_at: i64,
    pub created_at: i64,
}

impl SandboxRecord {
    /// Returns the function and the version that the sandbox runs.
    pub fn function(&self) -> Option<(FunctionKey, i64)> {
        self.spec.function.clone().map(|(name, version)| (FunctionKey { org: self.org.clone(), name }, version))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Kind")]
pub enum SnapshotKind {
    /// Memory, running programs and files
    #[default]
    Full,
    /// Files only
    Disk,
}

/// How long a snapshot is kept. It is stored in the column `keeping`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    /// A user asked for the snapshot, so it is kept until it is deleted.
    Named,
    /// A fork or a rollback needs the snapshot until a sandbox's record refers to it.
    Held,
    /// The snapshot is kept while it is some sandbox's last snapshot, or the one from before its last upgrade.
    Automatic,
    /// The snapshot is hidden from users, and is kept only while it is some sandbox's last snapshot.
    Deleted,
}

/// A snapshot of a sandbox. Its id is the id of its object.
#[derive(Debug, Clone, PartialEq)]
pub struct SnapshotRecord {
    pub object: ObjectRef,
    pub org: String,
    /// The id of the sandbox that the snapshot was taken of.
    pub sandbox: String,
    pub kind: SnapshotKind,
    pub name: Option<String>,
    pub retention: Retention,
    pub parent: Option<String>,
    pub spec: SandboxSpec,
    pub logical_bytes: i64,
    pub stored_bytes: i64,
    pub created_at: i64,
}

impl SnapshotRecord {
    /// Reads a snapshot from columns whose names, except for `org`, begin with `prefix`.
    pub(crate) fn read(row: &AnyRow, prefix: &str) -> Result<SnapshotRecord> {
        let prefixed = |column: &str| format!("{prefix}{column}");
        Ok(SnapshotRecord {
            object: ObjectRef { id: row.try_get(&*prefixed("id"))?, digest: row.try_get(&*prefixed("digest"))? },
            org: row.try_get("org")?,
            sandbox: row.try_get(&*prefixed("sandbox"))?,
            kind: enum_column(row, &prefixed("kind"))?,
            name: row.try_get(&*prefixed("name"))?,
            retention: enum_column(row, &prefixed("keeping"))?,
            parent: row.try_get(&*prefixed("parent"))?,
            spec: SandboxSpec::read(row, prefix)?,
            logical_bytes: row.try_get(&*prefixed("logical_bytes"))?,
            stored_bytes: row.try_get(&*prefixed("stored_bytes"))?,
            created_at: row.try_get(&*prefixed("created_at"))?,
        })
    }
}
