//! Offers a program a socket of the host, which it then reads and writes without the guest.
//!
//! `guest/native/src/direct.rs` is the other side, in the program, and describes the steps.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, UnixListener, UnixStream};

use crate::hooks::protocol::{OFFER_ADDRESS, offer_name};
use crate::platform::Platform;

/// Returns whether the program that listens on `port` has taken a new connection to `host_socket`.
pub async fn offer(platform: &Platform, port: u16, host_socket: &str) -> io::Result<bool> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((OFFER_ADDRESS, 0).into())?;
    let listener = listen(&offer_name(socket.local_addr()?.port()))?;

    // A program without the hook sees a connection that ends with nothing sent, and closes it.
    let mut connection = socket.connect((Ipv4Addr::LOCALHOST, port).into()).await?;
    connection.shutdown().await?;
    let mut hook = tokio::select! {
        biased;
        accepted = listener.accept() => accepted?.0,
        _ = connection.read_u8() => return Ok(false),
    };

    send_descriptor(&hook, platform.connect_direct(host_socket)?)?;
    Ok(hook.read_u8().await.is_ok())
}

fn listen(abstract_name: &[u8]) -> io::Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(abstract_name)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Sends a descriptor over a new connection, which is sure to have room for it.
fn send_descriptor(receiver: &UnixStream, descriptor: impl AsFd) -> io::Result<()> {
    let descriptors = [descriptor.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(receiver, &[IoSlice::new(b"!")], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}
