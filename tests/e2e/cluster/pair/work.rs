//! Hosts share base snapshots, the queue, schedules, and the room in their pools.

use std::collections::HashSet;

use hearth_harness::eventually;

use super::PAIR;
use crate::cluster::{deliver, deploy_everywhere};
use crate::queue::accepted;
use crate::*;

#[test]
fn a_host_restores_the_base_snapshot_that_another_took() {
    let hosts @ [_, far] = &PAIR.get().cluster.hosts;
    deploy_everywhere(hosts, "restored", "pool.warm = 0");

    assert_eq!(NamedProbe::new(far, "restored").call().expect(200).header("hearth-start"), "restore");
}

#[test]
fn any_host_can_be_asked_about_a_build_of_e2bs_api() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let build = crate::e2b::call(near, "POST /v3/templates", &near.key, serde_json::json!({"name": "t"})).json();
    let line = format!("GET /templates/t/builds/{}/status", build["buildID"].as_str().unwrap());

    assert_eq!(crate::e2b::call(far, &line, &near.key, Value::Null).expect(200).json()["status"], "waiting");
}

#[test]
fn a_call_is_refused_only_when_every_hosts_pool_is_full() {
    let hosts @ [near, far] = &PAIR.get().cluster.hosts;
    deploy_everywhere(hosts, "narrow", "pool = { warm = 0, max = 1, queue = 0 }");
    let on_near = NamedProbe::new(near, "narrow");
    let on_far = NamedProbe::new(far, "narrow");

    let _near_is_full = on_near.occupy();
    eventually(|| on_near.call(), |reply| reply.status == 200 && reply.header("hearth-node") == far.node());

    eventually(|| far.pool("narrow"), |pool| pool["busy"] == 0);
    let _far_is_full = on_far.occupy();
    on_near.call().expect_error(429, "overloaded", "queue is full");
}

#[test]
fn a_sessions_deliveries_run_in_order_whichever_host_takes_them() {
    let hosts @ [near, far] = &PAIR.get().cluster.hosts;
    far.in_session("thread", "1");

    // The comment gives each delivery a body of its own.
    let ids = [0, 1, 2, 3].map(|number| {
        let expression = format!("next(counter) #{number}");
        accepted(deliver(&hosts[number % 2].address, &number.to_string(), Some("thread"), &expression))
    });

    assert_eq!(ids.map(|id| near.answer(&id)), [0, 1, 2, 3]);
}

#[test]
fn a_delivery_that_is_repeated_to_another_host_is_queued_once() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let deliver_to = |host: &Server| accepted(deliver(&host.address, "repeated", Some("thread"), "'repeated'"));

    assert_eq!(deliver_to(near), deliver_to(far));
}

#[test]
fn each_tick_of_a_schedule_runs_on_only_one_host() {
    let cluster = &PAIR.get().cluster;
    deploy_everywhere(&cluster.hosts, "ticking", "pool.warm = 0\n[[schedule]]\ncron = '* * * * * *'");
    let ticks = "FROM invocations WHERE trigger_kind = 'schedule' AND state = 'succeeded'";
    eventually(|| cluster.sql(&format!("SELECT COUNT(*) > 4 {ticks}")), |has_enough| has_enough == "t");

    // The probe's response holds the headers of its request.
    let time_of = |id| cluster.hosts[0].answer(id)["headers"]["hearth-scheduled-at"].to_string();
    let ids = cluster.sql(&format!("SELECT id {ticks}"));
    let times: Vec<_> = ids.lines().map(time_of).collect();

    assert_eq!(HashSet::<_>::from_iter(&times).len(), times.len(), "{times:?}");
    cluster.hosts[0].cli(&["function", "rm", "ticking", "--force"]).success();
}
