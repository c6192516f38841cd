//! Finds out when a program that has just been started can serve, without running any of its handlers.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::relay::{self, PROBE_EVERY};
use crate::{ports, procfs};

const SETTLE_INTERVAL: Duration = Duration::from_millis(100);
/// A program may never be idle.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns once the program itself takes connections on `port`.
///
/// An open port does not show that. A pre-fork server opens it before any worker has loaded the app, and the kernel
/// queues connections meanwhile.
pub async fn await_accepting(port: u16) {
    while !is_probe_accepted(port).await {
        sleep(PROBE_EVERY).await;
    }
}

/// The program sees a connection that is closed with nothing sent.
async fn is_probe_accepted(port: u16) -> bool {
    let Ok(mut socket) = relay::connect(port).await else { return false };
    let Ok(own_address) = socket.local_addr() else { return false };
    let _ = socket.shutdown().await;
    // Most servers close such a connection. Some hold on to it, and then it shows among their sockets.
    while timeout(PROBE_EVERY, socket.read(&mut [0])).await.is_err() {
        if ports::is_accepted(port, own_address.port()) {
            return true;
        }
    }
    // The connection also ends when a server that has failed closes its port.
    ports::listening().contains(&port)
}

/// Returns once a program of several processes is idle. One worker's being ready says nothing of the others, and each
/// copy would have to finish their start.
pub async fn await_settled() {
    if procfs::processes().count() < 2 {
        return;
    }
    let cpu_ticks = || procfs::processes().map(procfs::cpu_ticks).sum::<u64>();
    let deadline = Instant::now() + SETTLE_TIMEOUT;
    while Instant::now() < deadline {
        let before = cpu_ticks();
        sleep(SETTLE_INTERVAL).await;
        if cpu_ticks().abs_diff(before) <= 1 {
            return;
        }
    }
}
