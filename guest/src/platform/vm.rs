//! In a microVM, the guest listens on vsock. The listener survives a snapshot, and no connection does.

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

use super::boot;
use crate::Step;
use crate::cage::Cage;
use crate::root::{self, Root};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
/// The host's time takes a moment to arrive, and that must not turn the clock back.
const MAX_LEAD: Duration = Duration::from_millis(250);

pub struct Vm {
    listener: VsockListener,
    /// Opened before user code could replace it.
    random: File,
}

impl Vm {
    pub fn enter(layers: u8, memory_bytes: u64) -> io::Result<(Self, Root, Cage)> {
        let layers = boot::prepare(layers)?;
        let cage = Cage::new(memory_bytes)?;
        let random = File::open("/dev/urandom")?;
        // With any of these on, the upper layer alone would not say what has changed.
        let options = ",index=off,metacopy=off,redirect_dir=off";
        let root = root::enter(&layers.iter().map(String::as_str).collect::<Vec<_>>(), options)?;
        let listener = VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT).step("listen on vsock")?;
        let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        eprintln!("hearth-guest: ready on {}", release.lines().next().unwrap_or("an unnamed root"));
        Ok((Self { listener, random }, root, cage))
    }

    /// A kernel with vsock's loopback would let user code call too.
    pub fn accept(&self) -> Option<UnixStream> {
        let (socket, _) = self.listener.accept().ok().filter(|(_, peer)| peer.cid() == VMADDR_CID_HOST)?;
        // SAFETY: the descriptor is open, and has no other owner. It is only read and written, as any socket can be.
        Some(unsafe { UnixStream::from_raw_fd(socket.into_raw_fd()) })
    }

    pub async fn await_caller(&self) -> io::Result<()> {
        // SAFETY: a borrowed descriptor is open, and the same, for as long as it lives.
        let listener = unsafe { AsyncFd::register_with_interest(self.listener.as_fd(), Interest::READABLE) }?;
        listener.readable().await.map(drop)
    }

    /// Copies of one snapshot would otherwise draw the same random numbers.
    pub fn reseed(&self, seed: &[u8; 32]) -> io::Result<()> {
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
        if failed { Err(io::Error::last_os_error()).step("reseed the kernel") } else { Ok(()) }
    }
}

pub fn set_clock(time: SystemTime) -> io::Result<()> {
    if SystemTime::now().duration_since(time).is_ok_and(|lead| lead < MAX_LEAD) {
        return Ok(());
    }
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let time = Timespec { tv_sec: since.as_secs() as i64, tv_nsec: since.subsec_nanos().into() };
    rustix::time::clock_settime(ClockId::Realtime, time).step("set the clock")
}
