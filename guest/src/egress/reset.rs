//! Ends the redirected connections whose far ends a restore has taken away.
//!
//! The program is sent a SYN from the far end's address. Its side replies by acknowledging the last bytes that it had,
//! and that acknowledgement is answered with a reset, because nothing is connected at the far end. This works only
//! while there is no redirect rule, which would catch the acknowledgement.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// How long the resets may take together.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How long one SYN is given to be refused.
const REFUSAL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// The two ends of a redirected connection, as the program sees them.
#[derive(Clone, Copy, PartialEq)]
pub struct RedirectedConnection {
    pub dialled: SocketAddrV4,
    pub program: SocketAddr,
}

/// Resets the connections, and waits until that has happened, because gVisor handles packets in the background.
pub fn reset_all(connections: &[RedirectedConnection]) {
    for connection in connections {
        let _ = send_syn(connection);
    }
    let deadline = Instant::now() + TIMEOUT;
    for connection in connections {
        while Instant::now() < deadline && is_still_open(connection).unwrap_or(false) {}
    }
}

/// Sends another SYN. Once the connection is gone, that is refused.
fn is_still_open(connection: &RedirectedConnection) -> io::Result<bool> {
    let socket = send_syn(connection)?;
    let answered_count =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&REFUSAL_TIMEOUT)))?;
    Ok(answered_count == 0)
}

fn send_syn(connection: &RedirectedConnection) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &connection.dialled)?;
    match rustix::net::connect(&socket, &connection.program) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
