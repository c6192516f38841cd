//! Starts the guest in a microVM, where the host connects to it over vsock.
//!
//! The listener survives a snapshot, but no connection does. The microVM has a kernel of its own, so the guest must
//! also correct the clock and reseed the kernel after each restore.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use hearth_link::handshake::VSOCK_PORT;
use rustix::time::{ClockId, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockListener};

use crate::error::Context;
use crate::root::{self, Root};

// These two requests come from `linux/random.h`.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// A clock that is ahead of the host's time by less than this is left alone. That time takes a moment to arrive, and
/// the delay must not turn the clock back.
const MAX_CLOCK_LEAD: Duration = Duration::from_millis(250);

/// The guest's way to the host, and to the kernel's random generator, in a microVM.
pub struct Vm {
    listener: VsockListener,
    /// `/dev/urandom`, which is opened before user code could replace it.
    random: File,
}

impl Vm {
    /// Builds the root from the paths of `layers`, enters it, and starts to listen for the host.
    pub fn enter(layers: &[String]) -> io::Result<(Self, Root)> {
        let random = File::open("/dev/urandom")?;

        // With any of these features on, the upper layer alone would not say what has changed.
        let overlay_options = ",index=off,metacopy=off,redirect_dir=off";
        let layers: Vec<&str> = layers.iter().map(String::as_str).collect();
        let root = root::enter(&layers, overlay_options)?;

        let listener = VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT).context("listen on vsock")?;
        let os_release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        eprintln!("hearth-guest: ready on {}", os_release.lines().next().unwrap_or("an unnamed root"));
        Ok((Self { listener, random }, root))
    }

    /// Blocks until a connection arrives. Returns `None` unless it comes from the host, because a kernel that has
    /// vsock's loopback would let user code connect too.
    pub fn accept(&self) -> Option<UnixStream> {
        let (socket, peer) = self.listener.accept().ok()?;
        if peer.cid() != VMADDR_CID_HOST {
            return None;
        }
        // SAFETY: the descriptor is open, and has no other owner. It is only read and written, as any socket can be.
        Some(unsafe { UnixStream::from_raw_fd(socket.into_raw_fd()) })
    }

    /// Waits until a connection is ready to be accepted.
    pub async fn await_pending_connection(&self) -> io::Result<()> {
        // SAFETY: a borrowed descriptor stays open, and refers to the same socket, for as long as the borrow lasts.
        let listener = unsafe { AsyncFd::register_with_interest(self.listener.as_fd(), Interest::READABLE) }?;
        listener.readable().await.map(drop)
    }

    /// Reseeds the kernel's random generator. Copies of one snapshot would otherwise draw the same random numbers.
    pub fn reseed_kernel(&self, seed: &[u8; 32]) -> io::Result<()> {
        #[repr(C)]
        struct Entropy {
            bits: i32,
            length: i32,
            bytes: [u8; 32],
        }
        let entropy = Entropy { bits: 256, length: 32, bytes: *seed };
        let random = self.random.as_raw_fd();
        // SAFETY: the first call reads `entropy`, which is laid out as `rand_pool_info`. The second takes no argument.
        let failed =
            unsafe { libc::ioctl(random, RNDADDENTROPY, &entropy) < 0 || libc::ioctl(random, RNDRESEEDCRNG) < 0 };
        if failed { Err(io::Error::last_os_error()).context("reseed the kernel") } else { Ok(()) }
    }
}

/// Sets the wall clock to the host's time, unless the clock is ahead by less than `MAX_CLOCK_LEAD`.
pub fn set_clock(time: SystemTime) -> io::Result<()> {
    if SystemTime::now().duration_since(time).is_ok_and(|lead| lead < MAX_CLOCK_LEAD) {
        return Ok(());
    }
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let time = Timespec { tv_sec: since_epoch.as_secs() as i64, tv_nsec: since_epoch.subsec_nanos().into() };
    rustix::time::clock_settime(ClockId::Realtime, time).context("set the clock")
}
