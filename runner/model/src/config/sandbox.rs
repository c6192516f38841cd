//! The settings of a kept sandbox: a function's session, or a sandbox that was made through the API.
//!
//! All of these types are stored as JSON, so a new field needs `serde(default)`.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_gateway::Rules;
use hearth_runtime::Limits;
use serde::{Deserialize, Serialize};

const MIN_TIMER: Duration = Duration::from_millis(100);
const MAX_TIMER: Duration = Duration::from_secs(3650 * 86_400);
/// The milliseconds in each unit that a timer is written in, from the largest unit to the smallest.
const TIMER_UNITS: [(i64, &str); 5] = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];

/// The settings of one kept sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SandboxSettings {
    pub template: String,
    /// The user that commands run as, and that owns new files.
    pub user: String,
    /// The variables of commands. A function's own variables come from its version.
    pub env: BTreeMap<String, String>,
    /// The folder that commands run in. An empty string means the user's home.
    #[serde(default)]
    pub dir: String,
    pub limits: Limits,
    pub timers: Timers,
    #[serde(default)]
    pub durable: Durable,
    /// The longest that its own work keeps the sandbox awake after its last use.
    #[serde(default = "default_background_millis")]
    pub background_millis: u64,
    /// A version that the session is not moved to automatically, because that failed or was rolled back.
    #[serde(default)]
    pub declined_version: Option<i64>,
    pub labels: BTreeMap<String, String>,
    /// The rules for outgoing traffic. A session's rules can only narrow those of its function.
    #[serde(default)]
    pub rules: Rules,
    /// The name of the session that this sandbox is, or was forked from. In the name of a credential's secret,
    /// `{session}` stands for this.
    #[serde(default)]
    pub first_session: Option<String>,
    /// The repository on GitHub whose verified delivery made the session. It never changes, and forks inherit it.
    #[serde(default)]
    pub repository: Option<Repository>,
    #[serde(default)]
    pub term: Option<Term>,
    /// Whether the sandbox's ports take requests with no token. Only a sandbox with a term has such ports.
    #[serde(default)]
    pub has_public_ports: bool,
    /// Encrypted secrets, by name, that only this sandbox's credentials can use.
    #[serde(default)]
    pub own_secrets: BTreeMap<String, String>,
    #[serde(default)]
    pub copy_of: Option<CopyOf>,
}

/// Where a sandbox came from that was forked, or created from a snapshot. Either may have been deleted since.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct CopyOf {
    pub sandbox: String,
    pub snapshot: String,
}

/// A repository on GitHub, as a delivery names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Repository {
    pub id: u64,
    /// The installation of the GitHub App that sent the delivery. A repository's own webhook names none.
    pub installation: Option<u64>,
}

pub const fn default_background_millis() -> u64 {
    15 * 60_000
}

/// What is saved of a kept sandbox before a caller gets its answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Durable {
    /// Its files, apart from those in /tmp
    #[default]
    Files,
    /// Its memory and its files
    Memory,
    /// Nothing
    None,
}

/// When a session moves to its function's current version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Upgrade {
    /// Only when it is told to.
    #[default]
    Manual,
    /// Before a request that finds it not in use.
    Idle,
}

/// A fixed lifetime for a sandbox. Unlike an idle timer, a term can end while the sandbox is in use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    /// The term's length, in milliseconds.
    pub span: i64,
    /// When the term ends, in milliseconds since the Unix epoch. This is `None` before the term begins, and while the
    /// sandbox is suspended until the term is renewed.
    pub ends_at: Option<i64>,
    pub at_end: AtEnd,
    /// Whether using the sandbox after the term has ended begins a new term.
    pub renews_on_use: bool,
}

/// What happens to a sandbox when its term ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AtEnd {
    #[default]
    Delete,
    Suspend,
    /// The sandbox is suspended without its memory, and later boots afresh with its files.
    KeepFiles,
}

impl Term {
    /// Returns a term of `span` milliseconds that has not begun.
    pub fn new(span: i64, at_end: AtEnd, renews_on_use: bool) -> Self {
        Self { span, ends_at: None, at_end, renews_on_use }
    }

    /// Returns this term, starting at `now`.
    pub fn begun(self, now: i64) -> Self {
        Self { ends_at: Some(now + self.span), ..self }
    }

    /// Returns whether the term has been marked as ended, or has not begun. This does not read the clock.
    pub fn is_over(&self) -> bool {
        self.ends_at.is_none()
    }
}

/// How long a sandbox may be idle before it is paused, suspended or deleted, and how often its state is saved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timers {
    pub pause_after: Timer,
    pub suspend_after: Timer,
    pub delete_after: Timer,
    pub checkpoint_every: Timer,
}

impl Timers {
    /// The defaults for a function's session.
    pub const SESSION: Self =
        Self { pause_after: Timer::seconds(30), suspend_after: Timer::seconds(600), ..Self::SANDBOX };

    /// The defaults for a sandbox that is made through the API.
    pub const SANDBOX: Self = Self {
        pause_after: Timer(None),
        suspend_after: Timer::seconds(6 * 3600),
        delete_after: Timer(None),
        checkpoint_every: Timer::seconds(300),
    };

    /// Returns these timers, with each one that is given replaced. The array is in the order of the fields.
    pub fn with(self, [pause, suspend, delete, checkpoint]: [Option<Timer>; 4]) -> Self {
        Self {
            pause_after: pause.unwrap_or(self.pause_after),
            suspend_after: suspend.unwrap_or(self.suspend_after),
            delete_after: delete.unwrap_or(self.delete_after),
            checkpoint_every: checkpoint.unwrap_or(self.checkpoint_every),
        }
    }
}

/// A duration in milliseconds, or `None` for a timer that never fires. It is written as `"30s"` or `"never"`.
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
        let text = value.as_str().unwrap_or_default().trim();
        if text == "never" {
            return Ok(Self(None));
        }
        match humantime::parse_duration(text) {
            Ok(duration) if (MIN_TIMER..=MAX_TIMER).contains(&duration) => Ok(Self(Some(duration.as_millis() as i64))),
            Ok(_) => Err(format!("{value} is out of range; it must be from 100ms to 3650d, or \"never\"")),
            Err(_) => Err(format!(
                "{value} is not a duration; write it with its unit, such as \"30s\" or \"7d\", or \"never\""
            )),
        }
    }
}

impl From<Timer> for String {
    /// Writes the timer in the largest unit that gives a whole number.
    fn from(timer: Timer) -> Self {
        let Some(millis) = timer.0 else { return "never".into() };
        let (unit, name) = TIMER_UNITS.into_iter().find(|(unit, _)| millis % unit == 0).unwrap_or((1, "ms"));
        format!("{}{name}", millis / unit)
    }
}

/// The settings that all sessions of a function share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionSettings {
    /// How many requests one session serves at a time.
    pub concurrency: usize,
    #[serde(flatten)]
    pub timers: Timers,
    #[serde(default)]
    pub durable: Durable,
    #[serde(default)]
    pub upgrade: Upgrade,
    /// Whether the version's deploy asked for all sessions to be moved to it, without waiting for their next requests.
    #[serde(default)]
    pub upgrades_all: bool,
}

impl Default for SessionSettings {
    fn default() -> Self {
        Self {
            concurrency: 16,
            timers: Timers::SESSION,
            durable: Durable::Files,
            upgrade: Upgrade::Manual,
            upgrades_all: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_is_stored_in_its_largest_whole_unit() {
        for (written, stored) in [("120s", "2m"), ("90s", "90s"), ("1.5s", "1500ms"), (" never ", "never")] {
            assert_eq!(String::from(Timer::try_from(toml::Value::from(written)).unwrap()), stored);
        }
    }

    #[test]
    fn a_timer_outside_its_range_is_refused() {
        for written in ["99ms", "3651d"] {
            assert!(Timer::try_from(toml::Value::from(written)).unwrap_err().contains("out of range"));
        }
    }
}
