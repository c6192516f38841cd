//! Queues an invocation for each tick of each function's cron schedules.
//!
//! The database holds the time up to which each schedule has been handled. That time moves in the same transaction that
//! queues a tick, so a tick is queued once, however many hosts see it and whenever they restart.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{BacklogLimit, Db, Message, NEVER, NewInvocation, Tick, Trigger};
use hearth_model::clock::rfc3339;
use hearth_model::config::Schedule;
use hearth_model::{FunctionKey, clock};
use hyper::HeaderMap;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue};

use super::Triggers;
use crate::functions::Version;
use crate::telemetry::logs::NO_SANDBOX;

/// Sleeps are kept short, because ticks follow the wall clock, which may be set during a sleep.
const MAX_SLEEP_MILLIS: i64 = 30_000;
const RETRY_DELAY_MILLIS: i64 = 5_000;

/// When a version's schedules next need attention.
struct NextCheck {
    /// The version's number and creation time. A function that is removed and deployed again may reuse a number.
    version: (i64, i64),
    at: i64,
}

impl Triggers {
    /// Queues the ticks of all functions as they come due. Never returns.
    pub(super) async fn run_schedules(self: &Arc<Self>) {
        let mut next_checks: HashMap<FunctionKey, NextCheck> = HashMap::new();
        let mut versions = self.functions.follow_versions();
        loop {
            // The map is built anew, which drops the functions that have been removed.
            let mut previous_checks = std::mem::take(&mut next_checks);
            for function in self.functions.all() {
                let version = function.current_version();
                let identity = (version.record.number, version.record.created_at);
                let now = clock::now();
                let at = match previous_checks.remove(&function.key) {
                    Some(check) if check.version == identity && check.at > now => check.at,
                    _ => self.check_schedules(&version, now).await,
                };
                next_checks.insert(function.key.clone(), NextCheck { version: identity, at });
            }

            let earliest = next_checks.values().map(|check| check.at).min().unwrap_or(NEVER);
            let sleep_for = Duration::from_millis((earliest - clock::now()).clamp(0, MAX_SLEEP_MILLIS) as u64);
            let _ = tokio::time::timeout(sleep_for, versions.changed()).await;
        }
    }

    /// Queues the version's due ticks, and logs what its owner should know. Returns when to check again.
    async fn check_schedules(self: &Arc<Self>, version: &Version, now: i64) -> i64 {
        let record = &version.record;
        let schedules = &record.settings.triggers.schedules;
        let report = match queue_due_ticks(
            &self.db,
            &record.function,
            record.number,
            schedules,
            self.backlog_limit,
            now,
        )
        .await
        {
            Ok(report) => report,
            Err(error) => {
                version.log_warning(NO_SANDBOX, &format!("its schedules are held up, as the database failed: {error}"));
                return now + RETRY_DELAY_MILLIS;
            }
        };

        for notice in &report.notices {
            version.log_for_owner(NO_SANDBOX, notice);
        }
        if report.has_ticked {
            self.wake_worker(&record.function);
            self.notify_other_hosts(&record.function);
        }
        report.next_check_at
    }
}

/// What [`queue_due_ticks`] did.
#[derive(Debug)]
struct TickReport {
    next_check_at: i64,
    /// Whether any tick was due, even if it was then skipped.
    has_ticked: bool,
    /// Lines for the function's log.
    notices: Vec<String>,
}

impl TickReport {
    fn add_notice(&mut self, schedule: &Schedule, what_happened: &str) {
        self.notices.push(format!("the schedule \"{}\" {what_happened}", schedule.cron));
    }
}

/// Handles all ticks of a version's schedules up to `now`. Any number of hosts may call this at any time.
async fn queue_due_ticks(
    db: &Db,
    function: &FunctionKey,
    version_number: i64,
    schedules: &[Schedule],
    backlog_limit: BacklogLimit,
    now: i64,
) -> hearth_db::Result<TickReport> {
    let mut report = TickReport { next_check_at: NEVER, has_ticked: false, notices: Vec::new() };
    let Some(mut queue) = db.queue(function, || now).await? else { return Ok(report) };
    if queue.current_version != version_number {
        // This host has yet to learn of a deploy, so its schedules may be out of date.
        report.next_check_at = now + RETRY_DELAY_MILLIS;
        return Ok(report);
    }

    let keys: Vec<_> = schedules.iter().map(Schedule::key).collect();
    let positions = queue.sync_schedules(&keys).await?;
    for ((schedule, key), handled_until) in schedules.iter().zip(&keys).zip(positions) {
        let timetable = match schedule.timetable() {
            Ok(timetable) => timetable,
            Err(cause) => {
                report.add_notice(schedule, &format!("cannot run: {cause}"));
                continue;
            }
        };

        if let Some(first_due) = timetable.next_after(handled_until)
            && first_due <= now
        {
            // If several ticks are due, only the last one runs.
            let last_due = timetable.last_until(now).unwrap_or(first_due).max(first_due);
            let request = tick_request(schedule, last_due);
            let invocation = NewInvocation::new(Trigger::Schedule, &schedule.cron, request, backlog_limit);
            let tick = queue.tick(key, invocation).await?;
            if let Some(notice) = describe_lost_ticks(tick, first_due, last_due) {
                report.add_notice(schedule, &notice);
            }
            report.has_ticked = true;
        }

        // `handled_until` is later than `now` if the clock has been set back.
        let next_tick = timetable.next_after(now.max(handled_until)).unwrap_or(NEVER);
        report.next_check_at = report.next_check_at.min(next_tick);
    }
    queue.commit().await?;
    Ok(report)
}

/// Says which of the ticks from `first_due` to `last_due` will not run. Returns `None` if none was lost.
fn describe_lost_ticks(tick: Tick, first_due: i64, last_due: i64) -> Option<String> {
    let last = rfc3339(last_due);
    match tick {
        Tick::Queued if last_due == first_due => None,
        Tick::Queued => Some(format!("has missed its ticks from {}; that of {last} runs", rfc3339(first_due))),
        Tick::Merged => Some(format!("skips the tick of {last}, as its last invocation is unfinished")),
        Tick::Full => Some(format!("skips the tick of {last}, as the backlog is full")),
    }
}

/// Returns the request that the function gets for a tick.
fn tick_request(schedule: &Schedule, tick_time: i64) -> Message {
    let mut headers = HeaderMap::new();
    headers.insert(HOST, HeaderValue::from_static("localhost"));
    headers.insert(CONTENT_LENGTH, 0.into());
    if let Ok(time) = HeaderValue::try_from(rfc3339(tick_time)) {
        headers.insert("hearth-scheduled-at", time);
    }
    Message::request("POST", &schedule.path, &headers, Default::default())
}

#[cfg(test)]
mod tests;
