//! Enqueues each schedule's ticks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use hearth_db::{BacklogLimit, Db, Message, NEVER, NewInvocation, Tick, Trigger};
use hearth_model::config::Schedule;
use hearth_model::{FunctionKey, clock};
use hyper::HeaderMap;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue};

use super::Triggers;

/// The clock may be set meanwhile.
const MAX_SLEEP_MILLIS: i64 = 30_000;
const AFTER_FAILURE_MILLIS: i64 = 5_000;

#[derive(Debug, Default)]
struct Step {
    next_at: i64,
    has_ticked: bool,
    /// For the function's log.
    news: Vec<String>,
}

fn rfc3339(time: i64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(time.unsigned_abs())).to_string()
}

fn request(schedule: &Schedule, time: i64) -> Message {
    let mut headers = HeaderMap::from_iter([(HOST, HeaderValue::from_static("localhost")), (CONTENT_LENGTH, 0.into())]);
    HeaderValue::try_from(rfc3339(time)).into_iter().for_each(|time| drop(headers.insert("hearth-scheduled-at", time)));
    Message::request("POST", &schedule.path, &headers, Default::default())
}

/// Deals with all of a function's ticks until `now`. It is harmless at any time, and on any number of hosts.
async fn step(
    db: &Db,
    (function, version): (&FunctionKey, i64),
    schedules: &[Schedule],
    room: BacklogLimit,
    now: i64,
) -> hearth_db::Result<Step> {
    let mut step = Step { next_at: NEVER, ..Step::default() };
    let Some(mut queue) = db.queue(function, || now).await? else { return Ok(step) };
    // This host has yet to learn of a deploy.
    if queue.current_version != version {
        return Ok(Step { next_at: now + AFTER_FAILURE_MILLIS, ..step });
    }
    let keys: Vec<_> = schedules.iter().map(Schedule::key).collect();
    for ((schedule, key), done_until) in schedules.iter().zip(&keys).zip(queue.sync_schedules(&keys).await?) {
        let mut tell = |news: String| step.news.push(format!("the schedule \"{}\" {news}", schedule.cron));
        let Ok(timetable) = schedule.timetable().map_err(|cause| tell(format!("cannot run: {cause}"))) else {
            continue;
        };
        if let Some(first) = timetable.next_after(done_until).filter(|&first| first <= now) {
            let time = timetable.last_until(now).unwrap_or(first).max(first);
            let new = NewInvocation::new(Trigger::Schedule, &schedule.cron, request(schedule, time), room);
            let tick = queue.tick(key, new).await?;
            let at = rfc3339(time);
            match tick {
                Tick::Queued if time > first => {
                    tell(format!("has missed its ticks from {}; that of {at} runs", rfc3339(first)))
                }
                Tick::Queued => {}
                Tick::Merged => tell(format!("skips the tick of {at}, as its last invocation is unfinished")),
                Tick::Full => tell(format!("skips the tick of {at}, as the backlog is full")),
            }
            step.has_ticked = true;
        }
        step.next_at = step.next_at.min(timetable.next_after(now.max(done_until)).unwrap_or(NEVER));
    }
    queue.commit().await.map(|()| step)
}

impl Triggers {
    pub(super) async fn keep_ticking(self: &Arc<Self>) {
        // For each function, the version that was last seen, and its next tick.
        let mut seen: HashMap<FunctionKey, ((i64, i64), i64)> = HashMap::new();
        loop {
            let mut before = std::mem::take(&mut seen);
            for version in self.functions.all().iter().map(|function| function.current_version()) {
                let function = &version.record.function;
                let now = clock::now();
                let which = (version.record.number, version.record.created_at);
                let next_at = match before.remove(function) {
                    Some((known, next_at)) if known == which && next_at > now => next_at,
                    _ => match step(
                        &self.db,
                        (function, which.0),
                        &version.record.settings.triggers.schedules,
                        self.room,
                        now,
                    )
                    .await
                    {
                        Ok(Step { next_at, has_ticked, news }) => {
                            news.iter().for_each(|news| version.tell_owner("-", news));
                            if has_ticked {
                                self.look_at(function);
                                self.tell_others(function);
                            }
                            next_at
                        }
                        Err(error) => {
                            version.note("-", &format!("its schedules are held up, as the database failed: {error}"));
                            now + AFTER_FAILURE_MILLIS
                        }
                    },
                };
                seen.insert(function.clone(), (which, next_at));
            }
            let next_at = seen.values().map(|(_, next_at)| *next_at).min().unwrap_or(NEVER);
            let wait = Duration::from_millis((next_at - clock::now()).clamp(0, MAX_SLEEP_MILLIS) as u64);
            let _ = tokio::time::timeout(wait, self.functions.has_changed.notified()).await;
        }
    }
}

#[cfg(test)]
mod tests;
