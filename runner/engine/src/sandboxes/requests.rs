//! What callers can ask for: a new sandbox, a change to one, or copies of one.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_db::{SnapshotKind, SnapshotRecord};
use hearth_model::clock;
use hearth_model::config::{Durable, RulesChange, SandboxSettings, TemplateRef, Term, Timer};

use crate::error::{Code, Result};

/// The settings of a sandbox to be made. Whatever is left out comes from the snapshot, or else from the defaults.
#[derive(Default)]
pub struct NewSandbox {
    pub template: Option<TemplateRef>,
    pub snapshot: Option<String>,
    pub env: BTreeMap<String, String>,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub disk: Option<u64>,
    /// The timers to override, in the order of the fields of `Timers`: pause, suspend, delete and checkpoint.
    pub timers: [Option<Timer>; 4],
    pub durable: Option<Durable>,
    /// Labels are never taken from the snapshot.
    pub labels: Option<BTreeMap<String, String>>,
    pub rules: RulesChange,
    /// A term is never taken from the snapshot.
    pub term: Option<Term>,
    /// Public ports are never taken from the snapshot.
    pub has_public_ports: bool,
    /// The user to run commands as, if the template names none.
    pub default_user: Option<&'static str>,
}

impl NewSandbox {
    /// Overwrites `settings` with those that were given, and begins the term. Variables are added to the existing ones.
    pub(super) fn apply(self, settings: &mut SandboxSettings) -> Result<()> {
        let limits = &mut settings.limits;
        limits.memory_bytes = self.memory.unwrap_or(limits.memory_bytes);
        limits.cpus = self.cpus.unwrap_or(limits.cpus);
        limits.disk_bytes = self.disk.unwrap_or(limits.disk_bytes);

        settings.env.extend(self.env);
        settings.timers = settings.timers.with(self.timers);
        settings.durable = self.durable.unwrap_or(settings.durable);
        settings.labels = self.labels.unwrap_or_default();
        settings.term = self.term.map(|term| term.begun(clock::now()));
        settings.has_public_ports = self.has_public_ports;
        self.rules.apply(settings).map_err(|cause| Code::Invalid.because(cause))
    }
}

/// A request for copies of a sandbox.
pub struct Fork {
    /// Whether the copies get the source's memory too, or only its files.
    pub kind: SnapshotKind,
    pub count: usize,
    /// The session name of the copy, if the source is a session and the copy should be one too.
    pub session: Option<String>,
    pub term: Option<Term>,
}

/// A change to one sandbox.
pub enum Change {
    Pause,
    Suspend,
    /// Boots a sandbox that is not live on its saved files, and gives up its saved memory.
    Salvage,
    /// Moves a session to its function's current version.
    Upgrade,
    /// Does the same, unless the session is in use or has declined that version. A session that is not live stays so,
    /// unless it `is_wanted_now`.
    UpgradeIfIdle {
        is_wanted_now: bool,
    },
    /// Takes the sandbox back to one of its own snapshots.
    Rollback(Box<SnapshotRecord>),
    /// Makes the term end `span` milliseconds from now. Without `may_shorten`, a later end stands, and a term that is
    /// over begins again. With it, a term that is over is an error.
    Renew {
        span: i64,
        may_shorten: bool,
    },
    /// Ends the term now, which suspends the sandbox until the term is renewed.
    EndTerm {
        keeps_memory: bool,
    },
    /// Changes the settings that are given. `timers` has the same order as [`NewSandbox::timers`].
    Settings {
        timers: [Option<Timer>; 4],
        durable: Option<Durable>,
        labels: Option<BTreeMap<String, String>>,
        rules: Box<RulesChange>,
    },
    /// Moves the sandbox to another host. With a timeout, it stays if its requests have not ended by then. Without one,
    /// they are cut off.
    Move(Option<Duration>),
    /// Brings the sandbox and its record into agreement, after the database was out of reach.
    CatchUp,
    Delete,
}
