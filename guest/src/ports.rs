//! The sandbox's TCP sockets, as `/proc/net` lists them.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use hearth_link::OWN_PORTS;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// A program may open another port a moment before its main one.
const LOOKS: usize = 10;
const LISTENING: &str = "0A";

struct Socket {
    local_port: u16,
    remote_port: u16,
    is_listening: bool,
    /// A connection that waits to be accepted has no inode on Linux, and is not listed on gVisor.
    has_owner: bool,
}

impl Socket {
    fn parse(line: &str) -> Option<Self> {
        let port = |address: &str| u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok();
        let [_, local, remote, state, _, _, _, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            local_port: port(local)?,
            remote_port: port(remote)?,
            is_listening: state == LISTENING,
            has_owner: inode != "0",
        })
    }
}

fn sockets() -> Vec<Socket> {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(Socket::parse).collect()
}

/// The ports that user processes listen on.
pub fn listening() -> BTreeSet<u16> {
    let ports = sockets().into_iter().filter(|socket| socket.is_listening).map(|socket| socket.local_port);
    ports.filter(|port| !OWN_PORTS.contains(port)).collect()
}

/// Whether a process holds the connection that was made to `port` from `peer_port`.
pub fn is_accepted(port: u16, peer_port: u16) -> bool {
    sockets().iter().any(|socket| socket.has_owner && socket.local_port == port && socket.remote_port == peer_port)
}

/// Returns once one port, which is not `expected`, has been the only one for a while.
pub async fn await_other(expected: u16) -> u16 {
    let mut last = BTreeSet::new();
    let mut looks = 0;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let now = listening();
        looks = if now == last { looks + 1 } else { 0 };
        match now.first() {
            Some(&port) if now.len() == 1 && port != expected && looks >= LOOKS => return port,
            _ => last = now,
        }
    }
}
