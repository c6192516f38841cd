//! These tests check how long a used sandbox runs after its last request.

use super::*;
use crate::pool::state::Cut;

const LAZY: PoolConfig = PoolConfig { warm: 0, max: 1, ..CONFIG };
const SECOND: Duration = Duration::from_secs(1);

/// Returns a pool whose sandbox, in slot 1, has just served a request.
fn used_pool(config: PoolConfig) -> Model {
    let mut model = Model::new(config);
    model.play(&[Step::Arrive, Step::FinishStart(0), Step::Release(0)]);
    model
}

/// Lets `seconds` pass, in each of which a probe finds `work`. Returns the sandbox's status then.
fn status_after(model: &mut Model, seconds: u64, work: Work) -> &Status {
    for _ in 0..seconds {
        model.wait(SECOND);
        model.try_step(Step::FinishProbe(0, work));
    }
    &model.sandboxes[&1].status
}

#[test]
fn a_quiet_sandbox_is_frozen_after_linger() {
    let mut model = used_pool(LAZY);
    assert_eq!(status_after(&mut model, 29, Work::Quiet), &Status::Running);
    assert_eq!(status_after(&mut model, 1, Work::Quiet), &Status::Frozen);
}

#[test]
fn linger_counts_from_the_end_of_the_work() {
    let mut model = used_pool(LAZY);
    status_after(&mut model, 100, Work::Working);
    assert_eq!(status_after(&mut model, 29, Work::Quiet), &Status::Running);
}

#[test]
fn work_past_background_is_frozen_and_reported() {
    let mut model = used_pool(LAZY);
    assert_eq!(status_after(&mut model, 930, Work::Working), &Status::Frozen);
    assert_eq!(model.cuts, [Cut::Background]);
}

#[test]
fn a_long_idle_sandbox_gets_sigterm() {
    assert_eq!(status_after(&mut used_pool(LAZY), 60, Work::Quiet), &Status::Terminating);
}

#[test]
fn a_sandbox_lingers_through_a_deploy_and_then_gets_sigterm() {
    let mut model = used_pool(LAZY);
    model.play(&[Step::Deploy(PoolConfig { linger: Duration::ZERO, ..LAZY })]);
    assert_eq!(status_after(&mut model, 29, Work::Quiet), &Status::Running);
    assert_eq!(status_after(&mut model, 1, Work::Quiet), &Status::Terminating);
}

#[test]
fn a_lingering_sandbox_leaves_its_place_to_the_new_version() {
    let mut model = used_pool(LAZY);
    model.play(&[Step::Deploy(LAZY), Step::Arrive, Step::FinishStart(0)]);
    assert_eq!(model.leases, [2]);
}

#[test]
fn no_more_than_max_sandboxes_linger() {
    let mut model = used_pool(LAZY);
    model.play(&[Step::Deploy(LAZY), Step::Arrive, Step::FinishStart(0), Step::Release(0), Step::Deploy(LAZY)]);
    assert_eq!((&model.sandboxes[&1].status, &model.cuts[..]), (&Status::Ended, &[Cut::TooManyLingering][..]));
}

#[test]
fn without_linger_a_sandbox_still_waits_for_one_probe() {
    let mut model = used_pool(PoolConfig { single_use: true, linger: Duration::ZERO, ..LAZY });
    assert_eq!(model.sandboxes[&1].status, Status::Running);
    assert_eq!(status_after(&mut model, 1, Work::Quiet), &Status::Terminating);
}

#[test]
fn a_working_sandbox_is_not_given_up_as_inactive() {
    let mut model = used_pool(LAZY);
    status_after(&mut model, 2, Work::Working);
    model.play(&[Step::Reclaim(ReclaimScope::Inactive)]);
    assert_eq!(model.sandboxes[&1].status, Status::Running);
}

#[test]
fn a_probe_from_before_a_request_says_nothing_about_the_work_after_it() {
    let mut model = used_pool(PoolConfig { linger: Duration::ZERO, ..LAZY });
    model.play(&[Step::Arrive, Step::Wait(SECOND), Step::Release(0), Step::FinishProbe(0, Work::Quiet)]);
    assert_eq!(model.sandboxes[&1].status, Status::Running);
}
