//! The settings for a function's queued invocations: its webhooks, its schedules, and its `[retry]` table.

use std::time::Duration;

use hearth_templates::project::{ConfigError, Text};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::schedule::{Schedule, ScheduleTable};
use super::values::{Count, DurationSetting};
use super::webhook::{Webhook, WebhookTable};

/// The most webhooks, and also the most schedules, that a function may have.
const MAX_TABLES: usize = 32;
/// Every backoff has reached its maximum by this many doublings. The limit keeps the shift from overflowing.
const MAX_DOUBLINGS: i64 = 40;

/// What queues invocations of a function, and how they are retried. This is stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TriggerSettings {
    pub webhooks: Vec<Webhook>,
    pub schedules: Vec<Schedule>,
    pub retry: Retry,
}

impl TriggerSettings {
    pub(super) fn resolve(
        text: &Text,
        webhooks: &[Spanned<WebhookTable>],
        schedules: &[Spanned<ScheduleTable>],
        retry: &RetryTable,
    ) -> Result<Self, ConfigError> {
        let mut settings = Self { retry: retry.resolve(text)?, ..Self::default() };

        for table in webhooks {
            let webhook = table.get_ref().resolve(text)?;
            check_room_for(text, table, settings.webhooks.len())?;
            if settings.webhooks.iter().any(|earlier| earlier.name == webhook.name) {
                return Err(text.error_in(table, "another webhook has this name; give each its own `name`"));
            }
            settings.webhooks.push(webhook);
        }

        for table in schedules {
            let schedule = table.get_ref().resolve(text)?;
            check_room_for(text, table, settings.schedules.len())?;
            if settings.schedules.contains(&schedule) {
                return Err(text.error_in(table, "this schedule is there twice; remove one"));
            }
            settings.schedules.push(schedule);
        }
        Ok(settings)
    }

    /// Returns the names of the secrets that verify webhooks.
    pub fn signing_secrets(&self) -> impl Iterator<Item = &String> {
        self.webhooks.iter().flat_map(|webhook| &webhook.secrets)
    }
}

/// Fails at `table` if `earlier_count` tables of its kind already fill the limit.
fn check_room_for<T>(text: &Text, table: &Spanned<T>, earlier_count: usize) -> Result<(), ConfigError> {
    if earlier_count == MAX_TABLES {
        return Err(text.error_in(table, format!("a function has up to {MAX_TABLES} of these")));
    }
    Ok(())
}

/// How often, and how soon, a failed invocation is tried again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retry {
    /// The most attempts, including the first.
    pub attempts: i64,
    /// The wait after the first failure. It doubles with each further failure.
    pub backoff_millis: i64,
    pub max_backoff_millis: i64,
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 30, backoff_millis: 2000, max_backoff_millis: 3_600_000 }
    }
}

impl Retry {
    /// Returns the milliseconds to wait after `failures` failed attempts.
    ///
    /// `retry_after` is the wait that the function asked for. It can lengthen the wait, up to the maximum. `jitter` is
    /// a random number from 0 to 1, which takes up to a quarter off the backoff.
    pub fn wait(&self, failures: i64, retry_after: Option<Duration>, jitter: f64) -> i64 {
        let doublings = (failures - 1).clamp(0, MAX_DOUBLINGS);
        let backoff = self.backoff_millis.saturating_mul(1 << doublings).min(self.max_backoff_millis);
        let jittered = (backoff as f64 * (1.0 - jitter / 4.0)) as i64;

        let requested = retry_after.unwrap_or_default().as_millis().min(self.max_backoff_millis as u128);
        jittered.max(requested as i64)
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [retry] table")]
pub(super) struct RetryTable {
    attempts: Option<Count<1, 10_000>>,
    backoff: Option<DurationSetting>,
    max_backoff: Option<Spanned<DurationSetting>>,
}

impl RetryTable {
    fn resolve(&self, text: &Text) -> Result<Retry, ConfigError> {
        if let Some(backoff) = self.backoff
            && let Some(max_backoff) = &self.max_backoff
            && backoff.0 > max_backoff.get_ref().0
        {
            return Err(text.error_in(max_backoff, "`max_backoff` is less than `backoff`; raise it"));
        }

        let default = Retry::default();
        let attempts = self.attempts.map_or(default.attempts, |count| count.0 as i64);
        let backoff_millis = self.backoff.map_or(default.backoff_millis, |backoff| backoff.0.as_millis() as i64);
        let max_backoff_millis = match &self.max_backoff {
            Some(max_backoff) => max_backoff.get_ref().0.as_millis() as i64,
            None => default.max_backoff_millis.max(backoff_millis),
        };
        Ok(Retry { attempts, backoff_millis, max_backoff_millis })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_maximum() {
        let seconds_after = |failures| Retry::default().wait(failures, None, 0.0) / 1000;
        assert_eq!([1, 2, 11, 12, 10_000].map(seconds_after), [2, 4, 2048, 3600, 3600]);
    }

    #[test]
    fn jitter_takes_off_up_to_a_quarter() {
        assert_eq!(Retry::default().wait(1, None, 1.0), 1500);
    }

    #[test]
    fn retry_after_lengthens_the_wait_up_to_its_maximum() {
        let seconds_if_asked = |seconds| Retry::default().wait(2, Some(Duration::from_secs(seconds)), 0.0) / 1000;
        assert_eq!([1, 9, u64::MAX].map(seconds_if_asked), [4, 9, 3600]);
    }
}
