//! The settings of a session or an API-made sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_gateway::Rules;
use hearth_runtime::Limits;
use serde::{Deserialize, Serialize};

const MAX_TIMER: Duration = Duration::from_secs(3650 * 86_400);

/// Stored as JSON, so a new field needs `serde(default)`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SandboxSettings {
    pub template: String,
    /// For commands, and the owner of new files.
    pub user: String,
    /// For commands. A function's own variables come from its version.
    pub env: BTreeMap<String, String>,
    /// For commands. Empty for the user's home.
    #[serde(default)]
    pub dir: String,
    pub limits: Limits,
    pub timers: Timers,
    pub labels: BTreeMap<String, String>,
    /// A session's narrow its function's.
    #[serde(default)]
    pub rules: Rules,
    /// What `{session}` stands for: the name of the session that it is, or that it descends from.
    #[serde(default)]
    pub first_session: Option<String>,
    #[serde(default)]
    pub term: Option<Term>,
    /// Whether its ports take requests with no token. Only a sandbox with a term has such ports.
    #[serde(default)]
    pub has_public_ports: bool,
    /// For its credentials alone, by name, and sealed.
    #[serde(default)]
    pub own_secrets: BTreeMap<String, String>,
}

/// The time that a sandbox is given, whether or not it is in use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    /// Milliseconds.
    pub span: i64,
    /// `None` while it is suspended until the term is renewed.
    pub ends_at: Option<i64>,
    pub at_end: AtEnd,
    pub renews_on_use: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AtEnd {
    #[default]
    Delete,
    Suspend,
    /// It is suspended, and starts afresh on its files.
    KeepFiles,
}

impl Term {
    pub fn new(span: i64, at_end: AtEnd, renews_on_use: bool) -> Self {
        Self { span, ends_at: None, at_end, renews_on_use }
    }

    pub fn begun(self, now: i64) -> Self {
        Self { ends_at: Some(now + self.span), ..self }
    }

    pub fn is_over(&self) -> bool {
        self.ends_at.is_none()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timers {
    pub pause_after: Timer,
    pub suspend_after: Timer,
    pub delete_after: Timer,
    pub checkpoint_every: Timer,
}

impl Timers {
    pub const SESSION: Self =
        Self { pause_after: Timer::seconds(30), suspend_after: Timer::seconds(600), ..Self::SANDBOX };
    pub const SANDBOX: Self = Self {
        pause_after: Timer(None),
        suspend_after: Timer::seconds(6 * 3600),
        delete_after: Timer(None),
        checkpoint_every: Timer::seconds(300),
    };

    /// In the order of the fields.
    pub fn with(self, [pause, suspend, delete, checkpoint]: [Option<Timer>; 4]) -> Self {
        Self {
            pause_after: pause.unwrap_or(self.pause_after),
            suspend_after: suspend.unwrap_or(self.suspend_after),
            delete_after: delete.unwrap_or(self.delete_after),
            checkpoint_every: checkpoint.unwrap_or(self.checkpoint_every),
        }
    }
}

/// Milliseconds, or never.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct Timer(pub Option<i64>);

impl Timer {
    const fn seconds(count: i64) -> Self {
        Self(Some(count * 1000))
    }
}

impl TryFrom<toml::Value> for Timer {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value.as_str().map(str::trim).map(|text| (text, humantime::parse_duration(text))) {
            Some(("never", _)) => Ok(Self(None)),
            Some((_, Ok(span))) if span.as_millis() >= 100 && span <= MAX_TIMER => {
                Ok(Self(Some(span.as_millis() as i64)))
            }
            Some((_, Ok(_))) => Err(format!("{value} is out of range; it must be from 100ms to 3650d, or \"never\"")),
            _ => Err(format!(
                "{value} is not a duration; write it with its unit, such as \"30s\" or \"7d\", or \"never\""
            )),
        }
    }
}

impl From<Timer> for String {
    fn from(timer: Timer) -> Self {
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];
        let spelt = |millis: i64| {
            units.iter().find(|(unit, _)| millis % unit == 0).map(|(unit, name)| format!("{}{name}", millis / unit))
        };
        timer.0.and_then(spelt).unwrap_or("never".into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionSettings {
    pub concurrency: usize,
    #[serde(flatten)]
    pub timers: Timers,
}

impl Default for SessionSettings {
    fn default() -> Self {
        Self { concurrency: 16, timers: Timers::SESSION }
    }
}
