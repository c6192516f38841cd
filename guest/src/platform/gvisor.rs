//! Starts the guest on gVisor, where it reaches the host through a Unix socket in a folder that the host shares.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::{chdir, fchdir};

use crate::error::Context;
use crate::root::{self, NOSUID_NODEV, Root};

/// The guest's way to the host on gVisor.
pub struct Gvisor {
    /// The folder of the host's socket. It is outside the root that user code sees.
    link_folder: File,
}

impl Gvisor {
    /// Builds the root from the paths of `layers`, and enters it.
    pub fn enter(layers: &[&str]) -> io::Result<(Self, Root)> {
        // `await_host` needs reads of stdin to block.
        let is_non_blocking = false;
        rustix::io::ioctl_fionbio(io::stdin(), is_non_blocking)?;
        let link_folder = File::open("/link").context("open the link's folder")?;
        // `root::enter` binds this folder into the root, where another `/proc` is mounted over it below. Left mounted,
        // this one would only add to every snapshot.
        unmount("/proc", UnmountFlags::DETACH).context("unmount /proc")?;
        let extra_overlay_options = "";
        let root = root::enter(layers, extra_overlay_options)?;

        // By default, `/proc` caches the entries of a thousand ended threads, which would slow every snapshot and restore.
        root::mount_new("proc", "/proc", NOSUID_NODEV | MountFlags::NOEXEC, "dentry_cache_limit=0")?;

        // gVisor lets any root process follow the descriptors of any other. The guest's descriptors lead out of this
        // root, so empty folders are mounted over them.
        for folder in ["/proc/1/fd", "/proc/1/task"] {
            root::mount_new("tmpfs", folder, NOSUID_NODEV | MountFlags::RDONLY, "mode=500")?;
        }
        Ok((Self { link_folder }, root))
    }

    /// Blocks until the host listens, which it signals with a byte on stdin. Stdin is the only connection to the host
    /// that can stay open during a snapshot, and a restored copy gets a new one.
    pub fn await_host(&self) -> io::Result<()> {
        io::stdin().read_exact(&mut [0]).context("wait for the host")
    }

    /// Connects to the host's socket of this name. No path leads there from inside the root, so this briefly enters its
    /// folder. User code cannot follow `/proc/1/cwd` meanwhile, because it has fewer capabilities than the guest.
    pub fn connect(&self, name: &str) -> io::Result<UnixStream> {
        fchdir(&self.link_folder)?;
        let socket = UnixStream::connect(name);
        chdir("/")?;
        socket
    }
}
