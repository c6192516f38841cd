//! Finds out from `/proc/net` which TCP ports programs listen on, and which connections they have accepted.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use hearth_link::OWN_PORTS;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// For how many polls an unexpected port must be the only one before it is reported. A program may open another port a
/// moment before its main one.
const STABLE_POLLS: usize = 10;
/// The code for a listening socket in the column `st`.
const LISTEN_STATE: &str = "0A";

/// One line of `/proc/net/tcp` or `/proc/net/tcp6`.
struct Socket {
    local_port: u16,
    remote_port: u16,
    is_listening: bool,
    /// Whether a process holds the socket. A connection that waits to be accepted has no inode on Linux, and is not
    /// listed at all on gVisor.
    has_owner: bool,
}

impl Socket {
    fn parse(line: &str) -> Option<Self> {
        let port = |address: &str| u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok();
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [_, local, remote, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        Some(Self {
            local_port: port(local)?,
            remote_port: port(remote)?,
            is_listening: state == LISTEN_STATE,
            has_owner: inode != "0",
        })
    }
}

fn sockets() -> Vec<Socket> {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(Socket::parse).collect()
}

/// Returns the ports that user processes listen on.
pub fn listening() -> BTreeSet<u16> {
    let ports = sockets().into_iter().filter(|socket| socket.is_listening).map(|socket| socket.local_port);
    ports.filter(|port| !OWN_PORTS.contains(port)).collect()
}

/// Returns whether a process holds the connection that was made to `port` from `peer_port`.
pub fn is_accepted(port: u16, peer_port: u16) -> bool {
    sockets().iter().any(|socket| socket.has_owner && socket.local_port == port && socket.remote_port == peer_port)
}

/// Waits until a single port other than `expected` has been the only open one for a while, and returns that port.
pub async fn await_other_port(expected: u16) -> u16 {
    let mut previous = BTreeSet::new();
    let mut unchanged_polls = 0;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let current = listening();
        unchanged_polls = if current == previous { unchanged_polls + 1 } else { 0 };
        if unchanged_polls >= STABLE_POLLS
            && current.len() == 1
            && let Some(&port) = current.first()
            && port != expected
        {
            return port;
        }
        previous = current;
    }
}
