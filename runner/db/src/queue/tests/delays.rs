//! Delayed calls wait apart from the queue until their time.

use super::*;

fn delayed(until: i64, session: &str) -> NewInvocation {
    let mut new = arrival(Trigger::Async, "", session);
    new.delayed_until = Some(until);
    new
}

async fn release(db: &Db, time: i64) -> bool {
    at(db, time, async |queue| queue.release_due_calls().await).await
}

#[tokio::test]
async fn a_delayed_call_can_be_claimed_only_once_its_time_has_come() {
    with_function(async |db| {
        admit(db, 0, &[delayed(5, "")]).await;
        assert!(!release(db, 4).await);
        assert!(claim(db, 4, Pool).await.is_empty());
        assert!(release(db, 5).await);
        assert_eq!(claim(db, 5, Pool).await.len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_delayed_call_takes_its_place_in_its_session_when_it_is_due() {
    with_function(async |db| {
        let early = [delayed(5, "s"), delayed(4, "s"), delayed(5, "s"), arrival(Trigger::Async, "", "s")];
        let late = [arrival(Trigger::Async, "", "s")];
        admit(db, 0, &early).await;
        release(db, 6).await;
        admit(db, 6, &late).await;
        assert_run_in_order(db, &[&early[3].id, &early[1].id, &early[0].id, &early[2].id, &late[0].id]).await;
    })
    .await;
}

#[tokio::test]
async fn delayed_calls_have_a_limit_of_their_own() {
    with_function(async |db| {
        let mut arrivals = [delayed(5, ""), delayed(5, ""), arrival(Trigger::Async, "", "")];
        for new in &mut arrivals {
            new.limit.count = 1;
        }
        let queued = |index: usize| Admission::Queued(arrivals[index].id.clone());
        assert_eq!(admit(db, 0, &arrivals).await, [queued(0), Admission::Full, queued(2)]);
    })
    .await;
}

#[tokio::test]
async fn a_delay_does_not_get_past_a_full_backlog() {
    with_function(async |db| {
        let mut arrivals = [arrival(Trigger::Async, "", ""), delayed(5, "")];
        arrivals[1].limit.count = 1;
        assert_eq!(admit(db, 0, &arrivals).await[1], Admission::Full);
    })
    .await;
}

#[tokio::test]
async fn a_session_that_no_longer_exists_can_set_no_alarm() {
    with_function(async |db| {
        let mut alarm = delayed(5, "s");
        alarm.caller = Some(crate::CallingSandbox { function: function().name, session: "s".into() });
        assert_eq!(admit(db, 0, &[alarm]).await, [Admission::SessionDeleted]);
    })
    .await;
}

#[tokio::test]
async fn delayed_calls_that_have_run_or_been_removed_leave_no_count() {
    with_function(async |db| {
        let arrivals = [delayed(5, ""), delayed(9, "")];
        admit(db, 0, &arrivals).await;
        at(db, 1, async |queue| queue.remove(&arrivals[1].id).await).await;
        release(db, 5).await;
        finish(db, 5, &claim(db, 5, Pool).await[0], AttemptResult::Succeeded).await;

        let counters = at(db, 6, async |queue| Ok(queue.counters)).await;
        assert_eq!(
            counters,
            QueueCounters { arrivals: 3, unfinished: 0, failed: 0, bytes: 0, delayed: 0, delayed_bytes: 0 }
        );
    })
    .await;
}

#[tokio::test]
async fn a_backlogs_age_does_not_include_a_delay() {
    with_function(async |db| {
        admit(db, 1, &[delayed(5, ""), delayed(9, "")]).await;
        release(db, 6).await;
        let backlog = Backlog { queued: 1, since: Some(5), delayed: 1, next_delayed_at: Some(9), ..Backlog::default() };
        assert_eq!(db.backlog(&function()).await.unwrap(), backlog);
    })
    .await;
}
