//! Lets a program read and write a socket of the host itself, so that the guest need not relay its bytes.
//!
//! The guest **offers** such a socket by connecting to the program's port from [`OFFER_ADDRESS`]. The program therefore
//! wakes and accepts as usual. `accept` then fetches the host's socket from the guest, and returns that instead.
//!
//! It is a Unix socket, so the other functions here make it look like the TCP connection that it has replaced. That
//! connection's two addresses are kept in the socket's name, which goes wherever the descriptor goes.

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicBool, Ordering};

use crate::address::Address;
use crate::originals;
use crate::protocol::{OFFER_ADDRESS, offer_name};
use crate::sys::{self, File};

const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_STREAM: c_int = 1;
const SOCK_NONBLOCK: c_int = 0o4000;
const SOL_SOCKET: c_int = 1;
const SO_PROTOCOL: c_int = 38;
const SO_DOMAIN: c_int = 39;
const IPPROTO_IP: c_int = 0;
const IP_OPTIONS: c_int = 4;
const IPPROTO_TCP: c_int = 6;
const TCP_NODELAY: c_int = 1;
const MSG_PEEK: c_int = 2;
const MSG_DONTWAIT: c_int = 0x40;
const MSG_NOSIGNAL: c_int = 0x4000;
const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
const TIOCOUTQ: u32 = 0x5411;
const FIONREAD: u32 = 0x541b;
const FIONBIO: usize = 0x5421;
const EPOLL_CTL_DEL: c_int = 2;
const EPOLLRDHUP: u32 = 0x2000;

const LOOPBACK: [u8; 4] = [127, 0, 0, 1];
/// How an IPv4 address begins when a socket of IPv6 reports it.
const MAPPED_PREFIX: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
const IPV4_ADDRESS_BYTES: usize = 16;
const IPV6_ADDRESS_BYTES: usize = 28;
/// A direct socket's abstract name is this, and then the local and the peer's address, each padded to the size of IPv6's.
const NAME_PREFIX: &[u8] = b"\0hearth-tcp";

/// Whether this process asks epoll to report hang-ups. An older gVisor never does that for a socket of the host.
static WAITS_FOR_HANG_UPS: AtomicBool = AtomicBool::new(false);

/// The two ends of the TCP connection that a direct socket stands for.
struct Ends {
    local: Address,
    peer: Address,
}

impl Ends {
    /// Returns `None` unless `socket` is a direct one. `errno` stays as it is.
    fn of(socket: c_int) -> Option<Self> {
        let name = sys::keeping_errno(|| Address::of(socket))?;
        Self::from_name(&name)
    }

    fn from_name(name: &Address) -> Option<Self> {
        let addresses = name.bytes.strip_prefix(&AF_UNIX.to_ne_bytes())?.strip_prefix(NAME_PREFIX)?;
        let (local, peer) = addresses.split_at_checked(IPV6_ADDRESS_BYTES)?;
        let length = if local.starts_with(&AF_INET.to_ne_bytes()) { IPV4_ADDRESS_BYTES } else { IPV6_ADDRESS_BYTES };
        Some(Self {
            local: Address::from_parts(&[local.get(..length)?]),
            peer: Address::from_parts(&[peer.get(..length)?]),
        })
    }

    fn name(&self) -> Address {
        let local = &self.local.bytes[..IPV6_ADDRESS_BYTES];
        let peer = &self.peer.bytes[..IPV6_ADDRESS_BYTES];
        Address::from_parts(&[&AF_UNIX.to_ne_bytes(), NAME_PREFIX, local, peer])
    }
}

/// Returns the four bytes of an IPv4 address, even if it is given as an IPv6 one.
fn ipv4_bytes(address: &mut Address) -> Option<&mut [u8; 4]> {
    match address.family() {
        AF_INET => address.bytes[4..].first_chunk_mut(),
        AF_INET6 if address.bytes[8..].starts_with(&MAPPED_PREFIX) => address.bytes[20..].first_chunk_mut(),
        _ => None,
    }
}

/// Replaces the C library's function of this name, as do the other exported functions.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(listener: c_int, address: *mut u8, length: *mut u32, flags: c_int) -> c_int {
    // SAFETY: the call is given a buffer and its true length.
    let (mut peer, socket) =
        Address::written_by(|peer, size| unsafe { originals::accept4(listener, peer, size, flags) });
    if socket < 0 {
        return socket;
    }
    if let Some(ip) = ipv4_bytes(&mut peer)
        && *ip == OFFER_ADDRESS
    {
        *ip = LOOPBACK;
        // If the offer is not taken, the program just sees a connection that ends with nothing sent.
        if !WAITS_FOR_HANG_UPS.load(Ordering::Relaxed) {
            sys::keeping_errno(|| take_offer(socket, peer, flags));
        }
    }
    // SAFETY: the caller vouches for the pointers, as it would to the C library's function.
    unsafe { peer.copy_to(address, length) };
    socket
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: c_int, address: *mut u8, length: *mut u32) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe { accept4(listener, address, length, 0) }
}

/// Fetches the host's socket from the guest, and puts it in the place of `socket`. `flags` are those of the `accept4`.
fn take_offer(socket: c_int, peer: Address, flags: c_int) -> Option<()> {
    let name = Ends { local: Address::of(socket)?, peer }.name();
    let peer_port = u16::from_be_bytes([peer.bytes[2], peer.bytes[3]]);
    let offer = Address::from_parts(&[&AF_UNIX.to_ne_bytes(), b"\0", &offer_name(peer_port)]);
    let guest = File::from_result(sys::socket(c_int::from(AF_UNIX), SOCK_STREAM | sys::O_CLOEXEC, 0))?;
    let mut is_non_blocking = c_int::from(flags & SOCK_NONBLOCK != 0);

    // SAFETY: each pointer is to a live value of the given length, and `socket` has not reached the program yet.
    unsafe {
        succeeded(sys::connect(guest.0, offer.bytes.as_ptr(), offer.length))?;
        let direct = receive_descriptor(&guest)?;
        succeeded(sys::bind(direct.0, name.bytes.as_ptr(), name.length))?;
        succeeded(originals::ioctl(direct.0, FIONBIO, (&raw mut is_non_blocking).cast()))?;
        // This byte tells the guest that the offer is taken. It must come before the TCP connection ends.
        succeeded(sys::send(guest.0, b"!".as_ptr(), 1, MSG_NOSIGNAL) as c_int)?;
        succeeded(sys::dup3(direct.0, socket, flags & sys::O_CLOEXEC))
    }
}

fn succeeded(result: c_int) -> Option<()> {
    (result >= 0).then_some(())
}

/// Waits for one byte that comes with one descriptor.
fn receive_descriptor(sender: &File) -> Option<File> {
    /// `struct cmsghdr`, with room for one descriptor.
    #[repr(C)]
    struct Control {
        length: usize,
        level_and_type: [c_int; 2],
        descriptor: c_int,
    }

    let mut byte = 0;
    let mut data = sys::IoVec { bytes: &raw mut byte, length: 1 };
    let mut control = Control { length: 0, level_and_type: [0; 2], descriptor: -1 };
    let mut message = sys::Message {
        name: core::ptr::null_mut(),
        name_length: 0,
        data: &raw mut data,
        data_count: 1,
        control: (&raw mut control).cast(),
        control_length: size_of::<Control>(),
        flags: 0,
    };
    // SAFETY: each pointer in the message is to a live value of the given length.
    unsafe { sys::recvmsg(sender.0, &raw mut message, MSG_CMSG_CLOEXEC) };
    File::from_result(control.descriptor)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getsockname(socket: c_int, address: *mut u8, length: *mut u32) -> c_int {
    let Some(name) = Address::of(socket) else { return -1 };
    let local = Ends::from_name(&name).map_or(name, |ends| ends.local);
    // SAFETY: the caller vouches for the pointers.
    unsafe { local.copy_to(address, length) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getpeername(socket: c_int, address: *mut u8, length: *mut u32) -> c_int {
    // SAFETY: the call is given a buffer and its true length.
    let (mut peer, result) = Address::written_by(|peer, size| unsafe { originals::getpeername(socket, peer, size) });
    if result < 0 {
        return result;
    }
    if peer.family() == AF_UNIX
        && let Some(ends) = Ends::of(socket)
    {
        peer = ends.peer;
    }
    // SAFETY: the caller vouches for the pointers.
    unsafe { peer.copy_to(address, length) };
    0
}

/// An option of TCP or IP has no effect on a direct socket.
#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(socket: c_int, level: c_int, name: c_int, value: *const u8, length: u32) -> c_int {
    // SAFETY: the caller vouches for the arguments.
    let result = unsafe { originals::setsockopt(socket, level, name, value, length) };
    if result < 0 && level != SOL_SOCKET && Ends::of(socket).is_some() { 0 } else { result }
}

/// On a direct socket, an option of TCP or IP reads as zeros, except that the socket never delays a write.
#[unsafe(no_mangle)]
unsafe extern "C" fn getsockopt(socket: c_int, level: c_int, name: c_int, value: *mut u8, length: *mut u32) -> c_int {
    // SAFETY: the caller vouches for the arguments.
    let result = unsafe { originals::getsockopt(socket, level, name, value, length) };
    let may_differ = if level == SOL_SOCKET { name == SO_DOMAIN || name == SO_PROTOCOL } else { result < 0 };
    if !may_differ || value.is_null() || length.is_null() {
        return result;
    }
    let Some(ends) = Ends::of(socket) else { return result };
    let number: c_int = match (level, name) {
        (SOL_SOCKET, SO_DOMAIN) => ends.local.family().into(),
        (SOL_SOCKET, _) => IPPROTO_TCP,
        (IPPROTO_TCP, TCP_NODELAY) => 1,
        (IPPROTO_IP, IP_OPTIONS) => {
            // SAFETY: the caller vouches for the pointer. Some servers refuse a peer whose list of options is not empty.
            unsafe { length.write(0) };
            return 0;
        }
        _ => 0,
    };
    // SAFETY: the caller vouches that `value` has `length` bytes.
    let value = unsafe { core::slice::from_raw_parts_mut(value, length.read() as usize) };
    for (byte, source) in value.iter_mut().zip(number.to_ne_bytes().into_iter().chain(core::iter::repeat(0))) {
        *byte = source;
    }
    0
}

/// gVisor cannot tell how many bytes are queued in a socket of the host. The C function is variadic, but its one further
/// argument is passed like this on both of the supported architectures.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: c_int, request: usize, argument: *mut c_void) -> c_int {
    // SAFETY: the caller vouches for the arguments.
    let result = unsafe { originals::ioctl(file, request, argument) };
    let asks_for_count = matches!(request as u32, FIONREAD | TIOCOUTQ) && !argument.is_null();
    if result >= 0 || !asks_for_count || Ends::of(file).is_none() {
        return result;
    }
    let count = if request as u32 == FIONREAD { count_readable(file) } else { 0 };
    // SAFETY: the argument of both requests is a pointer to an `int`.
    unsafe { argument.cast::<c_int>().write(count) };
    0
}

/// Returns how many bytes can be read at once, up to 4 KiB. It is not inlined, so that only it needs that much stack.
#[inline(never)]
fn count_readable(socket: c_int) -> c_int {
    let mut buffer = [0; 4096];
    // SAFETY: the call is given the buffer's true length.
    let count = unsafe { sys::recv(socket, buffer.as_mut_ptr(), buffer.len(), MSG_PEEK | MSG_DONTWAIT) };
    count.max(0) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_ctl(epoll: c_int, operation: c_int, file: c_int, event: *mut u32) -> c_int {
    // SAFETY: the caller vouches for the arguments. The kernel has read the event, which begins with its flags.
    unsafe {
        let result = originals::epoll_ctl(epoll, operation, file, event);
        if result == 0 && operation != EPOLL_CTL_DEL && event.read_unaligned() & EPOLLRDHUP != 0 {
            WAITS_FOR_HANG_UPS.store(true, Ordering::Relaxed);
        }
        result
    }
}
