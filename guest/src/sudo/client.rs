//! The `sudo` that users run. It hands its command to a helper, passes signals on, and exits as the command did.

use std::ffi::OsString;
use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};

use hearth_link::message::SUDO_USER;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::options::{self, Task};
use super::{Order, SOCKET};

const FORWARDED_SIGNALS: [libc::c_int; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];

/// The socket to the helper, for the signal handler.
static HELPER_SOCKET: AtomicI32 = AtomicI32::new(-1);

/// Returns the exit code for this process.
pub fn run(arguments: Vec<OsString>) -> io::Result<u8> {
    let task = options::parse(arguments, std::env::vars_os().collect()).map_err(io::Error::other)?;
    let socket = UnixStream::connect(SOCKET)
        .map_err(|error| io::Error::other(format!("only `{SUDO_USER}` and root may use sudo: {error}")))?;
    match task {
        Task::Print(text) => io::stdout().write_all(text.as_bytes()).map(|()| 0),
        Task::Run(order) => run_in_helper(socket, &order),
    }
}

fn run_in_helper(mut socket: UnixStream, order: &Order) -> io::Result<u8> {
    send_standard_streams(&socket)?;
    let mut line = serde_json::to_vec(order)?;
    line.push(b'\n');
    socket.write_all(&line)?;

    HELPER_SOCKET.store(socket.as_raw_fd(), Ordering::Relaxed);
    for signal in FORWARDED_SIGNALS {
        // SAFETY: the handler only reads an atomic and calls `write`, which are both safe in a signal handler.
        unsafe {
            // A signal that the caller ignores, as `nohup` does, must not reach the command.
            if libc::signal(signal, forward_signal as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }

    let mut exit_code = [0];
    socket.read_exact(&mut exit_code).map_err(|_| io::Error::other("its helper was killed, or could not start"))?;
    Ok(exit_code[0])
}

fn send_standard_streams(socket: &UnixStream) -> io::Result<()> {
    let stdin = io::stdin();
    let stdout = io::stdout();
    let stderr = io::stderr();
    let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&streams));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

extern "C" fn forward_signal(signal: libc::c_int) {
    let number = signal as u8;
    // SAFETY: the buffer is one valid byte.
    unsafe { libc::write(HELPER_SOCKET.load(Ordering::Relaxed), (&raw const number).cast(), 1) };
}
