//! Sessions that add rows to their SQLite databases through the balancer, during all of the trial's faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle, sleep};
use std::time::Duration;

use hearth_harness::{Ledger, eventually};

use crate::cluster::network::BALANCER;
use crate::*;

/// The function of the sessions, which has the default `durable`.
pub const GATED: &str = "gated";
const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(400);

/// One thread for each session.
pub struct Writers {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Ledger>>,
}

impl Writers {
    /// Starts a session on each host, and keeps writing to it.
    pub fn start(hosts: &[Server]) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let mut threads = Vec::new();
        for (number, host) in hosts.iter().enumerate() {
            let session = format!("writer-{number}");
            NamedProbe::new(host, GATED).in_session(&session, "1");
            let key = host.key.clone();
            let is_over = is_over.clone();
            threads.push(thread::spawn(move || write_until(&is_over, &key, &session)));
        }
        Self { is_over, threads }
    }

    /// Stops writing, and asserts that no answered row was ever missing.
    pub fn assert_nothing_lost(self) {
        self.is_over.store(true, Ordering::SeqCst);
        let mut answered_rows = 0;
        for thread in self.threads {
            let ledger = thread.join().unwrap();
            assert!(ledger.answered_rows() > 20 && ledger.lost.is_empty(), "these rows were lost: {:?}", ledger.lost);
            answered_rows += ledger.answered_rows();
        }
        println!("all {answered_rows} answered rows were kept");
    }
}

fn write_until(is_over: &AtomicBool, key: &str, session: &str) -> Ledger {
    let mut ledger = Ledger::default();
    let mut write = || {
        let headers = [("X-API-Key", key), ("Hearth-Session", session)];
        let line = format!("POST /fn/{GATED}/eval");
        let reply = Wire::connect(BALANCER).exchange(&line, &headers, ledger.next_write().as_bytes());
        if reply.status == 200 {
            ledger.on_answer(&reply.json());
        }
        reply.status
    };
    while !is_over.load(Ordering::SeqCst) {
        sleep(PAUSE_BETWEEN_WRITES);
        write();
    }
    eventually(write, |&status| status == 200);
    ledger
}
