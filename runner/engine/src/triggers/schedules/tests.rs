//! Tests schedules on a simulated clock, with a real database. `queue_due_ticks` keeps nothing in memory, so each call
//! also stands for a restart.

use hearth_db::testing::{deploy, function, on_both, prepare};
use hearth_db::{AttemptResult, InvocationKind, MessageKind, Outcome};

use super::*;

const BACKLOG_LIMIT: BacklogLimit = BacklogLimit { count: 9, bytes: 1 << 20 };
const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
/// In 2030, New York's clocks go forward at 07:00 UTC on 10 March, and back at 06:00 UTC on 3 November.
const BEFORE_CLOCKS_GO_FORWARD: &str = "2030-03-10T04:50";
const BEFORE_CLOCKS_GO_BACK: &str = "2030-11-03T03:50";

fn utc(date_and_time: &str) -> i64 {
    format!("{date_and_time}Z").parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

/// Returns a time of day on 1 January 2030.
fn at(time: &str) -> i64 {
    utc(&format!("2030-01-01T{time}"))
}

fn schedule(cron: &str, timezone: &str) -> Schedule {
    Schedule { cron: cron.into(), timezone: timezone.into(), path: "/".into() }
}

async fn check(db: &Db, version_number: i64, schedules: &[Schedule], now: i64) -> TickReport {
    queue_due_ticks(db, &function(), version_number, schedules, BACKLOG_LIMIT, now).await.unwrap()
}

async fn check_hourly(db: &Db, version_number: i64, time: &str) -> TickReport {
    check(db, version_number, &[schedule("0 * * * *", "UTC")], at(time)).await
}

/// Runs `test` on each database, after version 1 was deployed with an hourly schedule just after midnight.
async fn with_hourly_schedule(test: impl AsyncFn(&Db)) {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        assert_eq!(check_hourly(db, 1, "00:00:01").await.next_check_at, at("01:00"));
        test(db).await;
    })
    .await;
}

/// Ends each due invocation with `verdict`. Returns the hour and minute of each one's tick.
async fn end_due(db: &Db, now: i64, verdict: AttemptResult) -> Vec<String> {
    let mut queue = db.queue(&function(), || now).await.unwrap().unwrap();
    let mut ticks = Vec::new();
    for claim in queue.claim(InvocationKind::Pool, 9).await.unwrap() {
        let request = db.message(&claim.id, MessageKind::Request, 0).await.unwrap().unwrap();
        ticks.push(request.headers()["hearth-scheduled-at"].to_str().unwrap()[11..16].into());
        queue
            .record_outcomes(&[Outcome { claim, result: verdict, error: String::new(), response: None }])
            .await
            .unwrap();
    }
    queue.commit().await.unwrap();
    ticks
}

/// Lets each due invocation succeed. Returns their ticks, separated by spaces.
async fn run_due(db: &Db, time: &str) -> String {
    end_due(db, at(time), AttemptResult::Succeeded).await.join(" ")
}

#[tokio::test]
async fn a_tick_is_not_queued_early() {
    with_hourly_schedule(async |db| {
        check_hourly(db, 1, "00:59:59.999").await;
        assert_eq!(run_due(db, "01:00").await, "");
    })
    .await;
}

#[tokio::test]
async fn a_tick_that_two_hosts_see_is_queued_once() {
    with_hourly_schedule(async |db| {
        tokio::join!(check_hourly(db, 1, "01:00"), check_hourly(db, 1, "01:00"));
        assert_eq!(run_due(db, "01:00").await, "01:00");
    })
    .await;
}

#[tokio::test]
async fn a_host_that_has_not_seen_a_deploy_queues_nothing() {
    with_hourly_schedule(async |db| {
        deploy(db, 2).await;
        assert!(!check_hourly(db, 1, "02:00").await.has_ticked);
    })
    .await;
}

#[tokio::test]
async fn a_tick_is_not_repeated_after_a_deploy_or_when_the_clock_is_set_back() {
    with_hourly_schedule(async |db| {
        check_hourly(db, 1, "01:00").await;
        assert_eq!(run_due(db, "01:00").await, "01:00");

        deploy(db, 2).await;
        for time in ["01:00:01", "00:30", "01:00"] {
            assert_eq!(check_hourly(db, 2, time).await.next_check_at, at("02:00"));
        }
        assert_eq!(run_due(db, "01:30").await, "");
    })
    .await;
}

#[tokio::test]
async fn only_the_last_of_several_missed_ticks_runs() {
    with_hourly_schedule(async |db| {
        let report = check_hourly(db, 1, "05:20").await;
        assert!(report.notices[0].contains("missed its ticks from 2030-01-01T01:00:00Z"));
        assert_eq!(run_due(db, "05:20").await, "05:00");
    })
    .await;
}

#[tokio::test]
async fn ticks_are_skipped_until_the_previous_invocation_has_finished() {
    with_hourly_schedule(async |db| {
        check_hourly(db, 1, "01:00").await;
        assert_eq!(end_due(db, at("01:00"), AttemptResult::RetryAt(at("23:00"))).await, ["01:00"]);

        // The skipped tick makes the waiting retry due instead.
        let report = check_hourly(db, 1, "02:00").await;
        assert!(report.notices[0].contains("skips the tick of 2030-01-01T02:00:00Z"));
        assert_eq!(end_due(db, at("02:00"), AttemptResult::Failed).await, ["01:00"]);

        check_hourly(db, 1, "03:00").await;
        assert_eq!(run_due(db, "03:00").await, "03:00");
    })
    .await;
}

#[tokio::test]
async fn a_schedule_misses_no_ticks_while_it_is_not_deployed() {
    with_hourly_schedule(async |db| {
        check(db, 1, &[], at("00:30")).await;
        check_hourly(db, 1, "02:30").await;
        assert_eq!(run_due(db, "02:30").await, "");
    })
    .await;
}

/// Checks, for each `(cron, start, ticks)`, which ticks a New York schedule has in the four hours after `start`.
async fn assert_new_york_ticks(cases: &[(&str, &str, &str)]) {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        for (cron, start, expected) in cases {
            let schedules = [schedule(cron, "America/New_York")];
            let mut ticks = Vec::new();
            for now in (utc(start)..utc(start) + 4 * HOUR).step_by(10 * MINUTE as usize) {
                assert_eq!(check(db, 1, &schedules, now).await.notices, [""; 0]);
                ticks.extend(end_due(db, now, AttemptResult::Succeeded).await);
            }
            assert_eq!(ticks.join(" "), *expected, "{cron} from {start}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_fixed_time_ticks_once_on_a_day_when_the_clocks_change() {
    assert_new_york_ticks(&[
        ("30 2 * * *", BEFORE_CLOCKS_GO_FORWARD, "07:00"),
        ("30 1 * * *", BEFORE_CLOCKS_GO_BACK, "05:30"),
        ("30 0,1 * * *", BEFORE_CLOCKS_GO_BACK, "04:30 05:30"),
    ])
    .await;
}

#[tokio::test]
async fn an_interval_keeps_its_pace_when_the_clocks_go_forward() {
    assert_new_york_ticks(&[("30 * * * *", BEFORE_CLOCKS_GO_FORWARD, "05:30 06:30 07:30 08:30")]).await;
}

#[tokio::test]
async fn an_interval_keeps_its_pace_when_the_clocks_go_back() {
    assert_new_york_ticks(&[("30 * * * *", BEFORE_CLOCKS_GO_BACK, "04:30 05:30 06:30 07:30")]).await;
}
