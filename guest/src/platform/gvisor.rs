//! On gVisor, the guest dials a Unix socket in a folder of the host's.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use rustix::mount::MountFlags;
use rustix::process::{chdir, fchdir};

use crate::Step;
use crate::root::{self, INERT, Root};

pub struct Gvisor {
    /// Lies outside the root that user code sees.
    link_folder: File,
}

impl Gvisor {
    pub fn enter(layers: &[&str]) -> io::Result<(Self, Root)> {
        rustix::io::ioctl_fionbio(io::stdin(), false)?;
        let link_folder = File::open("/link").step("open the link's folder")?;
        let root = root::enter(layers, "")?;
        // gVisor lets any root process follow the descriptors of any other, and the guest's lead out of this root.
        for folder in ["/proc/1/fd", "/proc/1/task"] {
            root::mount_new("tmpfs", folder, INERT | MountFlags::RDONLY, "mode=500")?;
        }
        Ok((Self { link_folder }, root))
    }

    /// Blocks until the host listens, which it says with a byte on stdin. That is the one tie to the host that
    /// can be open during a checkpoint, and a restored copy gets a new one.
    pub fn await_host(&self) -> io::Result<()> {
        io::stdin().read_exact(&mut [0]).step("wait for the host")
    }

    pub fn dial(&self) -> io::Result<UnixStream> {
        fchdir(&self.link_folder)?;
        let socket = UnixStream::connect("socket");
        chdir("/")?;
        socket
    }
}
