//! Sessions that set alarms, and calls that ask for callbacks, through the balancer during all of the trial's faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle, sleep};
use std::time::Duration;

use hearth_harness::{Promises, Upstream};

use crate::cluster::network::BALANCER;
use crate::*;

const PAUSE_BETWEEN_CALLS: Duration = Duration::from_millis(700);
/// Some alarms come due while their session's host is down, and some after another host has taken over.
const MAX_DELAY_SECONDS: u64 = 20;

/// The thread that makes the calls.
pub struct Alarms {
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<Promises>,
}

impl Alarms {
    /// Starts a session of the probe on each host, and keeps setting alarms in each.
    pub fn start(hosts: &[Server]) -> Self {
        let sessions: Vec<_> = (0..hosts.len()).map(|number| format!("sleeper-{number}")).collect();
        for (host, session) in hosts.iter().zip(&sessions) {
            host.in_session(session, "1");
        }
        let is_over = Arc::new(AtomicBool::new(false));
        let should_stop = is_over.clone();
        let key = hosts[0].key.clone();
        Self { is_over, thread: thread::spawn(move || call_until(&should_stop, &key, &sessions)) }
    }

    /// Stops calling, and asserts that every acknowledged alarm has run and every callback has arrived.
    pub fn assert_nothing_lost(self, host: &Server, receiver: &Upstream) {
        self.is_over.store(true, Ordering::SeqCst);
        let promises = self.thread.join().unwrap();
        assert_eq!(promises.broken(host, receiver), [""; 0]);
        let Promises { alarms, callbacks } = promises;
        assert!(alarms.len() > 20 && callbacks.len() > 20, "{alarms:?} {callbacks:?}");
        println!("all {} alarms ran, and all {} callbacks arrived", alarms.len(), callbacks.len());
    }
}

fn call_until(is_over: &AtomicBool, key: &str, sessions: &[String]) -> Promises {
    let call = |headers: &[(&str, &str)], expression: &str| {
        let headers = [headers, &[("X-API-Key", key)]].concat();
        Wire::connect(BALANCER).exchange("POST /fn/probe/eval", &headers, expression.as_bytes())
    };
    let mut promises = Promises::default();
    for (turn, session) in (0..).zip(sessions.iter().cycle()) {
        if is_over.load(Ordering::SeqCst) {
            break;
        }
        sleep(PAUSE_BETWEEN_CALLS);
        let reply = call(&[("Hearth-Session", session)], &Promises::set_alarm(session, 1 + turn % MAX_DELAY_SECONDS));
        if reply.status == 200 {
            promises.alarms.push(reply.json().as_str().unwrap().into());
        }
        let reply = call(&Promises::callback_headers(), "1");
        if reply.status == 202 {
            promises.callbacks.push(reply.header("hearth-invocation").into());
        }
    }
    promises
}
