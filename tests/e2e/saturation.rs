//! What a host does when its CPU is full, and it has many running sandboxes.

use std::collections::BTreeSet;
use std::fs;

use hearth_harness::eventually;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde_json::json;

use crate::*;

const USUAL_SLACK_NANOS: u64 = 50_000;
const IDLE_SLACK_NANOS: u64 = 10_000_000;

/// Starts a server that may use only one core, so that a few sandboxes are many for it.
fn server_on_one_core() -> Server {
    let all_cores = sched_getaffinity(None).unwrap();
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu());

    let mut server = unstarted();
    sched_setaffinity(None, &one_core).unwrap();
    server.start();
    sched_setaffinity(None, &all_cores).unwrap();
    server
}

/// Returns the timer slacks that the threads of each of the server's sentries have.
fn slacks_by_sentry(server: &Server) -> Vec<BTreeSet<u64>> {
    let slack_of = |thread: fs::DirEntry| {
        let file = format!("/proc/{}/timerslack_ns", thread.file_name().display());
        fs::read_to_string(file).ok()?.trim().parse().ok()
    };
    let sentries = server.strays().into_iter().filter(|process| process.arguments.starts_with("runsc-sandbox "));
    let thread_lists = sentries.filter_map(|sentry| fs::read_dir(format!("/proc/{}/task", sentry.pid)).ok());
    thread_lists.map(|threads| threads.flatten().filter_map(slack_of).collect()).collect()
}

#[test]
fn an_idle_sandbox_wakes_less_often_only_while_its_host_is_saturated() {
    let server = server_on_one_core();
    // A host needs four running sandboxes for each core to be saturated.
    let idle = [(); 4].map(|()| server.create_temporary(json!({})));
    let busy = server.create_temporary(json!({}));
    server.run(&busy, "(while :; do :; done) >/dev/null 2>&1 &");

    let count_with =
        |slack| slacks_by_sentry(&server).iter().filter(|slacks| **slacks == BTreeSet::from([slack])).count();
    eventually(|| count_with(IDLE_SLACK_NANOS), |&count| count >= 4);

    // Other tests may keep the CPU full, so the saturation is ended by having fewer sandboxes.
    drop(busy);
    let [_last, others @ ..] = idle;
    drop(others);
    let all_slacks = || slacks_by_sentry(&server).into_iter().flatten().collect::<BTreeSet<_>>();
    eventually(all_slacks, |slacks| *slacks == BTreeSet::from([USUAL_SLACK_NANOS]));
}
