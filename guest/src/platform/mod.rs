//! What differs between runtimes: what the guest finds when it starts, and how it reaches its host.

mod boot;
mod gvisor;
mod socket;
mod vm;

use std::io;
use std::os::unix::net::UnixStream;

use hearth_link::handshake::Welcome;

use self::gvisor::Gvisor;
pub use self::socket::Socket;
use self::vm::Vm;
use crate::cage::Cage;
use crate::root::Root;

pub enum Platform {
    Gvisor(Gvisor),
    Vm(Vm),
}

impl Platform {
    /// Builds the root, and enters it.
    pub fn enter(arguments: &[&str]) -> io::Result<(Self, Root, Option<Cage>)> {
        let is_init = std::process::id() == 1;
        match arguments {
            ["gvisor", layers @ ..] if is_init => {
                Gvisor::enter(layers).map(|(gvisor, root)| (Self::Gvisor(gvisor), root, None))
            }
            // A kernel first hands on the words of its command line that it does not know.
            [.., "vm", layers, memory]
                if is_init && let (Ok(layers), Ok(memory)) = (layers.parse(), memory.parse()) =>
            {
                Vm::enter(layers, memory).map(|(vm, root, cage)| (Self::Vm(vm), root, Some(cage)))
            }
            _ => Err(io::Error::other("this program runs only as the init of a Hearth sandbox")),
        }
    }

    /// Blocks until the host wants a socket. `None` means that it has changed its mind.
    pub fn await_host(&self) -> io::Result<Option<UnixStream>> {
        let socket = match self {
            Self::Gvisor(gvisor) => gvisor.await_host().map(|()| gvisor.dial().ok())?,
            Self::Vm(vm) => vm.accept(),
        };
        Ok(socket.filter(|socket| socket.set_nonblocking(true).is_ok()))
    }

    /// Returns if the host wants a new socket while the last one still seems open.
    pub async fn superseded(&self) -> io::Result<()> {
        match self {
            Self::Gvisor(_) => std::future::pending().await,
            Self::Vm(vm) => vm.await_caller().await,
        }
    }

    /// gVisor's kernel takes time and randomness from the host as they are asked for.
    pub fn refresh(&self, welcome: &Welcome) -> io::Result<()> {
        match self {
            Self::Gvisor(_) => Ok(()),
            Self::Vm(vm) => self.set_clock(welcome.time).and_then(|()| vm.reseed(&welcome.seed)),
        }
    }

    pub fn set_clock(&self, time: std::time::SystemTime) -> io::Result<()> {
        match self {
            Self::Gvisor(_) => Ok(()),
            Self::Vm(_) => vm::set_clock(time),
        }
    }
}
