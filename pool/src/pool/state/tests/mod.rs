//! These tests drive a pool's state machine through a model, with random histories and with chosen ones.

mod lingering;
mod model;
mod simulation;

use std::time::Duration;

use proptest::prelude::*;

use self::model::{Model, Status, Step};
use super::forecast::REVIEW_INTERVAL;
use super::warm_list::SETTLE_TIME;
use super::{CpuSample, Event, FIRST_BACKOFF, GrantSource, LONG_REFILL_DELAY, REFILL_DELAY, Rejection, RunOn};
use crate::budget::ReclaimScope;
use crate::pool::config::{PoolConfig, PoolCounts};
use crate::sandbox::Work;

const CONFIG: PoolConfig = PoolConfig {
    warm: 1,
    max: 2,
    queue: 1,
    concurrency: 1,
    single_use: false,
    linger: Duration::from_secs(30),
    background: Duration::from_secs(900),
};
const BURSTY_CONFIG: PoolConfig = PoolConfig { max: 8, queue: 100, single_use: true, linger: Duration::ZERO, ..CONFIG };

fn any_config() -> impl Strategy<Value = PoolConfig> {
    let seconds = || prop_oneof![Just(0), 0..100u64].prop_map(Duration::from_secs);
    (0..4usize, 1..6usize, 0..5usize, 1..4usize, any::<bool>(), seconds(), seconds()).prop_map(
        |(warm, max, queue, concurrency, single_use, linger, background)| PoolConfig {
            warm: warm.min(max),
            max,
            queue,
            concurrency: if single_use { 1 } else { concurrency },
            single_use,
            linger,
            background,
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    let choice = || 0..16usize;
    let scope = prop_oneof![Just(ReclaimScope::Inactive), Just(ReclaimScope::Any)];
    prop_oneof![
        8 => Just(Step::Arrive),
        1 => prop_oneof![Just(Step::Retry), scope.prop_map(Step::Reclaim), choice().prop_map(Step::SkipStart)],
        1 => prop_oneof![Just(Step::TakeWarm), choice().prop_map(Step::Cancel)],
        6 => choice().prop_map(Step::FinishStart),
        1 => choice().prop_map(Step::FailStart),
        6 => prop_oneof![4 => choice().prop_map(Step::Release), 1 => choice().prop_map(Step::Abandon)],
        3 => (choice(), prop_oneof![Just(Work::Working), Just(Work::Quiet)]).prop_map(|(at, work)| Step::FinishProbe(at, work)),
        1 => (0.0..1.0, 0.0..1.0).prop_map(|(free_share, own_share)| Step::FinishSample(CpuSample { free_share, own_share })),
        1 => choice().prop_map(Step::Exit),
        1 => choice().prop_map(Step::Kill),
        4 => choice().prop_map(Step::CleanUp),
        1 => any_config().prop_map(Step::Deploy),
        3 => prop_oneof![0..100u64, 0..100_000u64].prop_map(|millis| Step::Wait(Duration::from_millis(millis))),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_history_breaks_an_invariant_or_loses_a_slot(
        config in any_config(),
        steps in prop::collection::vec(any_step(), 0..200),
    ) {
        let mut model = Model::new(config);
        for step in steps {
            model.try_step(step);
        }

        model.run_until_quiet();
        let warm = model.config.warm;
        prop_assert_eq!(model.state.counts(), PoolCounts { warm, live: warm, busy: 0, queued: 0 });
        prop_assert!(model.sandboxes.values().all(|sandbox| sandbox.status == Status::Frozen));

        model.send(Event::Closed(RunOn::Lingering));
        model.run_until_quiet();
        prop_assert_eq!(model.state.counts(), PoolCounts::default());
    }
}

/// Returns a pool with one warm sandbox, at which one more request has arrived than `max` and `queue` have room for.
fn overloaded_pool() -> Model {
    let mut model = Model::new(CONFIG);
    model.play(&[Step::FinishStart(0), Step::Arrive, Step::Arrive, Step::Arrive, Step::Arrive]);
    model
}

#[test]
fn a_request_beyond_the_queue_is_rejected() {
    assert_eq!(overloaded_pool().rejections, [Rejection::QueueFull]);
}

#[test]
fn requests_get_a_warm_sandbox_then_a_new_one_then_a_released_one() {
    let mut model = overloaded_pool();
    model.play(&[Step::FinishStart(0), Step::Release(0)]);
    assert_eq!(model.grants, [GrantSource::Warm, GrantSource::JustStarted, GrantSource::Reused]);
}

/// Returns a pool whose refill has failed twice, just before the end of its second, doubled backoff.
fn pool_in_backoff() -> Model {
    let mut model = Model::new(CONFIG);
    model.play(&[Step::FailStart(0), Step::Wait(FIRST_BACKOFF), Step::FailStart(0)]);
    model.wait(2 * FIRST_BACKOFF - Duration::from_millis(1));
    model
}

#[test]
fn each_failed_refill_doubles_the_wait_for_the_next() {
    assert_eq!(pool_in_backoff().state.counts().live, 0);
}

#[test]
fn a_request_during_a_backoff_gets_the_result_of_a_start_of_its_own() {
    let mut model = pool_in_backoff();
    model.play(&[Step::Arrive, Step::FailStart(0)]);
    assert_eq!(model.rejections, [Rejection::StartFailed]);
}

/// Sends `size` requests at once, and lets 70% of a review interval pass. Returns how many of the requests found no
/// warm sandbox, and how many sandboxes are warm afterwards.
fn burst(model: &mut Model, size: usize) -> (usize, usize) {
    model.play(&vec![Step::Arrive; size]);
    model.run_rounds(REVIEW_INTERVAL * 7 / 100);
    let misses = model.grants.drain(..).filter(|&source| source != GrantSource::Warm).count();
    (misses, model.state.counts().warm)
}

#[test]
fn the_number_of_warm_sandboxes_follows_recent_bursts() {
    let mut model = Model::new(BURSTY_CONFIG);
    let outcomes = [0, 5, 5, 3, 3, 3, 20, 0, 1, 0].map(|size| burst(&mut model, size));
    assert_eq!(outcomes, [(0, 1), (4, 5), (0, 5), (0, 3), (0, 3), (0, 3), (17, 8), (0, 8), (0, 1), (0, 1)]);
}

#[test]
fn a_pool_with_warm_set_to_zero_starts_nothing_ahead_after_a_burst() {
    let mut model = Model::new(PoolConfig { warm: 0, ..BURSTY_CONFIG });
    assert_eq!(burst(&mut model, 5), (5, 0));
}

/// Returns a pool whose slot 1 became ready `SETTLE_TIME` ago, and whose slot 2 has only just become ready.
fn pool_with_an_old_and_a_new_sandbox() -> Model {
    let mut model = Model::new(PoolConfig { warm: 2, ..CONFIG });
    model.play(&[Step::FinishStart(0), Step::Wait(SETTLE_TIME), Step::FinishStart(0)]);
    model
}

#[test]
fn a_warm_sandbox_is_frozen_only_once_it_has_settled() {
    let model = pool_with_an_old_and_a_new_sandbox();
    assert_eq!(model.sandboxes[&1].status, Status::Frozen);
    assert_eq!(model.sandboxes[&2].status, Status::Running);
}

#[test]
fn a_settled_sandbox_is_taken_before_a_settling_one() {
    let mut model = pool_with_an_old_and_a_new_sandbox();
    model.play(&[Step::Arrive, Step::Arrive]);
    assert_eq!(model.leases, [1, 2]);
}

/// Returns a pool that has had two warm sandboxes, and has just given one away.
fn half_full_pool() -> Model {
    let mut model = pool_with_an_old_and_a_new_sandbox();
    model.play(&[Step::TakeWarm]);
    model
}

#[test]
fn a_half_full_pool_lets_the_sandbox_that_it_gave_away_work_before_it_refills() {
    let mut model = half_full_pool();
    model.wait(LONG_REFILL_DELAY - REFILL_DELAY);
    assert_eq!(model.state.counts().live, 1);
    model.wait(REFILL_DELAY);
    assert_eq!(model.state.counts().live, 2);
}

#[test]
fn a_pool_that_has_given_most_of_its_sandboxes_away_refills_soon() {
    let mut model = half_full_pool();
    model.play(&[Step::TakeWarm, Step::Wait(REFILL_DELAY)]);
    assert_eq!(model.state.counts().live, 2);
}
