//! Finds out when a program that has just been started can serve, without running any of its handlers.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::relay::{self, RETRY_INTERVAL};
use crate::{ports, procfs};

/// How long [`await_open_port`] waits for the program to close the probe's connection.
const PROBE_CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// A program is idle if it uses at most `MAX_IDLE_TICKS` of CPU time during this interval.
const SETTLE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_IDLE_TICKS: u64 = 1;
/// Some programs are never idle, so the wait for that ends after this long.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Waits until a connection to `port` succeeds. The program sees a connection that is closed with nothing sent.
pub async fn await_open_port(port: u16) {
    let mut socket = loop {
        match relay::connect(port).await {
            Ok(socket) => break socket,
            Err(_) => sleep(RETRY_INTERVAL).await,
        }
    };
    // Waiting for the program's close lets a restored copy fault in its accept path before any caller waits for it.
    let _ = socket.shutdown().await;
    let _ = timeout(PROBE_CLOSE_TIMEOUT, socket.read(&mut [0])).await;
}

/// Waits until the program itself accepts connections on `port`.
///
/// An open port does not show that. A pre-fork server opens its port before any worker has loaded the app, and the
/// kernel queues connections meanwhile.
pub async fn await_accepting(port: u16) {
    while !is_probe_accepted(port).await {
        sleep(RETRY_INTERVAL).await;
    }
}

/// Makes a connection and closes it with nothing sent. Returns whether the program accepted that connection.
async fn is_probe_accepted(port: u16) -> bool {
    let Ok(mut socket) = relay::connect(port).await else { return false };
    let Ok(own_address) = socket.local_addr() else { return false };
    let _ = socket.shutdown().await;

    // Most servers close such a connection. Some hold on to it, and then it shows among their sockets.
    while timeout(RETRY_INTERVAL, socket.read(&mut [0])).await.is_err() {
        if ports::is_accepted(port, own_address.port()) {
            return true;
        }
    }
    // The connection also ends when a server that has failed closes its port.
    ports::listening().contains(&port)
}

/// Waits, for up to `SETTLE_TIMEOUT`, until a program of several processes is idle. One worker may be ready while
/// others are still starting, and each copy of a snapshot that is taken then would have to finish starting them.
pub async fn await_settled() {
    if procfs::processes().count() < 2 {
        return;
    }
    let deadline = Instant::now() + SETTLE_TIMEOUT;
    while Instant::now() < deadline {
        let before = procfs::cpu_ticks();
        sleep(SETTLE_INTERVAL).await;
        if procfs::cpu_ticks().abs_diff(before) <= MAX_IDLE_TICKS {
            return;
        }
    }
}
