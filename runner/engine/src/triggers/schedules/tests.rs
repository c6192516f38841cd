//! Schedules on a simulated clock, with the real database. `step` keeps nothing, so each call is also a restart.

use hearth_db::testing::{deploy, function, on_both, prepare};
use hearth_db::{AttemptResult, InvocationKind, MessageKind, Outcome};

use super::*;

const ROOM: BacklogLimit = BacklogLimit { count: 9, bytes: 1 << 20 };
const HOUR: i64 = 3_600_000;

fn time(text: &str) -> i64 {
    format!("{text}Z").parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

fn schedule(cron: &str, timezone: &str) -> [Schedule; 1] {
    [Schedule { cron: cron.into(), timezone: timezone.into(), path: "/".into() }]
}

/// Ends each invocation that is due, and gives the hour and minute of its tick.
async fn run(db: &Db, now: i64, verdict: AttemptResult) -> Vec<String> {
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
    queue.commit().await.map(|()| ticks).unwrap()
}

#[tokio::test]
async fn a_tick_is_enqueued_once_and_missed_or_overlapping_ones_are_merged() {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        let hourly = schedule("0 * * * *", "UTC");
        let at = |clock: &str| time(&format!("2030-01-01T{clock}"));
        let version = std::cell::Cell::new(1);
        let advance = async |schedules: &[Schedule], clock| {
            step(db, (&function(), version.get()), schedules, ROOM, at(clock)).await.unwrap()
        };
        let ticks = async |clock| run(db, at(clock), AttemptResult::Succeeded).await.join(" ");
        assert_eq!(advance(&hourly, "00:00:01").await.next_at, at("01:00"));
        advance(&hourly, "00:59:59.999").await;
        assert_eq!(ticks("01:00").await, "");
        tokio::join!(advance(&hourly, "01:00"), advance(&hourly, "01:00"));
        assert_eq!(ticks("01:00").await, "01:00");

        // A redeploy, of which the host learns late, and a clock that is set back.
        deploy(db, 2).await;
        assert!(!advance(&hourly, "02:00").await.has_ticked);
        version.set(2);
        for clock in ["01:00:01", "00:30", "01:00"] {
            assert_eq!(advance(&hourly, clock).await.next_at, at("02:00"));
        }
        assert_eq!(ticks("01:30").await, "");

        assert!(advance(&hourly, "05:20").await.news[0].contains("missed its ticks from 2030-01-01T02:00:00Z"));
        assert_eq!(run(db, at("05:20"), AttemptResult::RetryAt(at("23:00"))).await, ["05:00"]);
        assert!(advance(&hourly, "06:00").await.news[0].contains("skips the tick of 2030-01-01T06:00:00Z"));
        assert_eq!(run(db, at("06:00"), AttemptResult::Failed).await, ["05:00"]);
        advance(&hourly, "07:00").await;
        assert_eq!(ticks("07:00").await, "07:00");

        // While it was not deployed, it missed nothing.
        advance(&[], "07:30").await;
        advance(&hourly, "09:30").await;
        assert_eq!(ticks("09:30").await, "");
    })
    .await;
}

#[tokio::test]
async fn a_fixed_time_comes_once_on_the_days_that_the_clocks_change_and_an_interval_keeps_its_pace() {
    on_both(async |db, _| {
        prepare(db).await;
        deploy(db, 1).await;
        // In 2030, New York's clocks go forward at 07:00 UTC on 10 March, and back at 06:00 UTC on 3 November.
        for (cron, from, expected) in [
            ("30 2 * * *", "2030-03-10T04:50", "07:00"),
            ("30 * * * *", "2030-03-10T04:50", "05:30 06:30 07:30 08:30"),
            ("30 1 * * *", "2030-11-03T03:50", "05:30"),
            ("30 0,1 * * *", "2030-11-03T03:50", "04:30 05:30"),
            ("30 * * * *", "2030-11-03T03:50", "04:30 05:30 06:30 07:30"),
        ] {
            let schedules = schedule(cron, "America/New_York");
            let mut ticks = Vec::new();
            for now in (time(from)..time(from) + 4 * HOUR).step_by(600_000) {
                assert_eq!(step(db, (&function(), 1), &schedules, ROOM, now).await.unwrap().news, [""; 0]);
                ticks.extend(run(db, now, AttemptResult::Succeeded).await);
            }
            assert_eq!(ticks.join(" "), expected, "{cron} from {from}");
        }
    })
    .await;
}
