//! Finds a program that listens on another port than it was told to.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use hearth_link::OWN_PORTS;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// A program may open another port a moment before its main one.
const LOOKS: usize = 10;
const LISTENING: &str = "0A";

fn listening() -> BTreeSet<u16> {
    let tables =
        ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default()).concat();
    let port = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTENING, ..] => u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok(),
        _ => None,
    };
    tables.lines().filter_map(port).filter(|port| !OWN_PORTS.contains(port)).collect()
}

/// Returns once one port, which is not `expected`, has been the only one for a while.
pub async fn await_other(expected: u16) -> u16 {
    let (mut last, mut looks) = (BTreeSet::new(), 0);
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
