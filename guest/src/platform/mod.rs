//! Hides the differences between gVisor and a microVM: what the guest finds when it starts, how it reaches the host,
//! and whether it must look after its own clock and entropy.

mod boot;
mod gvisor;
mod socket;
mod vm;

use std::io;
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use hearth_link::LINK_SOCKET;
use hearth_link::handshake::Welcome;

use self::gvisor::Gvisor;
pub use self::socket::HostSocket;
use self::vm::Vm;
use crate::cgroup::Cgroup;
use crate::changes::Kernel;
use crate::root::Root;

/// The runtime that the sandbox runs in.
pub enum Platform {
    Gvisor(Gvisor),
    Vm(Vm),
}

/// Everything that [`Platform::enter`] sets up.
pub struct Startup {
    pub platform: Platform,
    pub root: Root,
    /// Only a microVM has a cgroup.
    pub cgroup: Option<Cgroup>,
}

impl Platform {
    /// Builds the root filesystem, and enters it. The arguments are `gvisor LAYER_PATH...` or
    /// `vm LAYER_COUNT MEMORY_BYTES`. Fails without changing anything unless this process is PID 1.
    pub fn enter(arguments: &[&str]) -> io::Result<Startup> {
        let wrong_use = || io::Error::other("this program runs only as the init of a Hearth sandbox");
        if std::process::id() != 1 {
            return Err(wrong_use());
        }

        match arguments {
            ["gvisor", layers @ ..] => {
                let (gvisor, root) = Gvisor::enter(layers)?;
                Ok(Startup { platform: Self::Gvisor(gvisor), root, cgroup: None })
            }
            // Before these arguments, a kernel passes on the words of its own command line that it does not know.
            [.., "vm", layer_count, memory_bytes] => {
                let layer_count = layer_count.parse().map_err(|_| wrong_use())?;
                let memory_bytes = memory_bytes.parse().map_err(|_| wrong_use())?;
                let layers = boot::prepare(layer_count)?;
                let cgroup = Cgroup::create(memory_bytes)?;
                let (vm, root) = Vm::enter(&layers)?;
                Ok(Startup { platform: Self::Vm(vm), root, cgroup: Some(cgroup) })
            }
            _ => Err(wrong_use()),
        }
    }

    pub fn kernel(&self) -> Kernel {
        match self {
            Self::Gvisor(_) => Kernel::Gvisor,
            Self::Vm(_) => Kernel::Linux,
        }
    }

    /// Blocks until the host wants to talk, and returns a socket to it. Returns `None` if the host has given up by
    /// then, or if the connection came from someone else.
    pub fn await_host(&self) -> io::Result<Option<UnixStream>> {
        let socket = match self {
            Self::Gvisor(gvisor) => {
                gvisor.await_host()?;
                gvisor.connect(LINK_SOCKET).ok()
            }
            Self::Vm(vm) => vm.accept(),
        };
        let Some(socket) = socket else { return Ok(None) };
        if socket.set_nonblocking(true).is_err() {
            return Ok(None);
        }
        Ok(Some(socket))
    }

    /// Opens the socket of a direct connection, for which the host is listening. Only gVisor has those.
    pub fn connect_direct(&self, name: &str) -> io::Result<UnixStream> {
        match self {
            Self::Gvisor(gvisor) => gvisor.connect(name),
            Self::Vm(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Waits until the host opens a new socket while the current one still seems open. On gVisor, that never happens.
    pub async fn await_new_socket(&self) -> io::Result<()> {
        match self {
            Self::Gvisor(_) => std::future::pending().await,
            Self::Vm(vm) => vm.await_pending_connection().await,
        }
    }

    /// Gives a microVM's kernel the host's time and a new seed, in place of those from its snapshot. gVisor needs
    /// neither, because it asks the host whenever a program wants the time or random bytes.
    pub fn refresh_clock_and_entropy(&self, welcome: &Welcome) -> io::Result<()> {
        match self {
            Self::Gvisor(_) => Ok(()),
            Self::Vm(vm) => {
                vm::set_clock(welcome.time)?;
                vm.reseed_kernel(&welcome.seed)
            }
        }
    }

    /// Sets a microVM's clock. Does nothing on gVisor.
    pub fn set_clock(&self, time: SystemTime) -> io::Result<()> {
        match self {
            Self::Gvisor(_) => Ok(()),
            Self::Vm(_) => vm::set_clock(time),
        }
    }
}
