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
fn an_idle_sandbox_wakes_less_often_only_while_its_host_is_overloaded() {
    let server = server_on_one_core();
    let _idle = server.create_temporary(json!({}));
    let others = [(); 3].map(|()| server.create_temporary(json!({})));
    server.run(&others[0], "(while :; do :; done) >/dev/null 2>&1 &");

    let all_threads_have_idle_slack = BTreeSet::from([IDLE_SLACK_NANOS]);
    eventually(|| slacks_by_sentry(&server), |slacks| slacks.contains(&all_threads_have_idle_slack));

    drop(others);
    eventually(|| slacks_by_sentry(&server), |slacks| slacks.iter().flatten().all(|&slack| slack == USUAL_SLACK_NANOS));
}
