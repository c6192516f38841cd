//! A function's webhooks and schedules, and `[retry]`.

use std::time::Duration;

use hearth_templates::project::{ConfigError, Text};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::schedule::{Schedule, ScheduleTable};
use super::values::{Count, Span};
use super::webhook::{Webhook, WebhookTable};

const MAX_TABLES: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TriggerSettings {
    pub webhooks: Vec<Webhook>,
    pub schedules: Vec<Schedule>,
    pub retry: Retry,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retry {
    pub attempts: i64,
    pub backoff_millis: i64,
    pub max_backoff_millis: i64,
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 30, backoff_millis: 2000, max_backoff_millis: 3_600_000 }
    }
}

impl Retry {
    /// In milliseconds, after that many failures. `luck` is from 0 to 1, and takes off up to a quarter.
    pub fn wait(&self, failures: i64, asked: Option<Duration>, luck: f64) -> i64 {
        let doubled = self.backoff_millis.saturating_mul(1 << (failures - 1).clamp(0, 40)).min(self.max_backoff_millis);
        let asked = asked.map_or(0, |asked| asked.as_millis().min(self.max_backoff_millis as u128) as i64);
        asked.max((doubled as f64 * (1.0 - luck / 4.0)) as i64)
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [retry] table")]
pub(super) struct RetryTable {
    attempts: Option<Count<1, 10_000>>,
    backoff: Option<Span>,
    max_backoff: Option<Spanned<Span>>,
}

impl TriggerSettings {
    pub(super) fn settle(
        text: &Text,
        webhooks: &[Spanned<WebhookTable>],
        schedules: &[Spanned<ScheduleTable>],
        retry: &RetryTable,
    ) -> Result<Self, ConfigError> {
        let default = Retry::default();
        let millis = |span: Span| span.0.as_millis() as i64;
        text.check(&retry.max_backoff, |most| {
            retry
                .backoff
                .filter(|first| first.0 > most.0)
                .map(|_| "`max_backoff` is less than `backoff`; raise it".into())
        })?;
        let backoff_millis = retry.backoff.map_or(default.backoff_millis, millis);
        let most = retry.max_backoff.clone();
        let retry = Retry {
            attempts: retry.attempts.map_or(default.attempts, |count| count.0 as i64),
            backoff_millis,
            max_backoff_millis: most
                .map(Spanned::into_inner)
                .map_or(default.max_backoff_millis.max(backoff_millis), millis),
        };
        let same_name = "another webhook has this name; give each its own `name`";
        Ok(Self {
            webhooks: distinct(text, webhooks, WebhookTable::settle, |webhook| webhook.name.clone(), same_name)?,
            schedules: distinct(
                text,
                schedules,
                ScheduleTable::settle,
                Schedule::key,
                "this schedule is there twice; remove one",
            )?,
            retry,
        })
    }

    pub fn signing_secrets(&self) -> impl Iterator<Item = &String> {
        self.webhooks.iter().flat_map(|webhook| &webhook.secrets)
    }
}

fn distinct<Table, T>(
    text: &Text,
    tables: &[Spanned<Table>],
    settle: fn(&Table, &Text) -> Result<T, ConfigError>,
    key: fn(&T) -> String,
    clash: &str,
) -> Result<Vec<T>, ConfigError> {
    let mut all = Vec::new();
    for table in tables {
        let one = settle(table.get_ref(), text)?;
        if all.len() == MAX_TABLES {
            return Err(text.mistake(table.span().start, format!("a function has up to {MAX_TABLES} of these")));
        } else if all.iter().any(|other| key(other) == key(&one)) {
            return Err(text.mistake(table.span().start, clash));
        }
        all.push(one);
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_bound_and_heeds_retry_after() {
        let retry = Retry::default();
        assert_eq!(
            [1, 2, 11, 12, 10_000].map(|failures| retry.wait(failures, None, 0.0) / 1000),
            [2, 4, 2048, 3600, 3600]
        );
        assert_eq!(retry.wait(1, None, 1.0), 1500);
        let asking = |seconds| retry.wait(2, Some(Duration::from_secs(seconds)), 0.0) / 1000;
        assert_eq!([1, 9, u64::MAX].map(asking), [4, 9, 3600]);
    }
}
