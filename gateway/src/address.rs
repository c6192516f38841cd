//! Which addresses are not the internet's.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Public,
    /// `gateway.allow_private` can open it.
    Private,
    /// Nothing can.
    Forbidden(&'static str),
}

const METADATA: Class = Class::Forbidden("a cloud's metadata address");

/// The IPv4 address that an IPv6 one leads to through NAT64 or 6to4, or else the address itself.
pub(crate) fn unwrapped(address: IpAddr) -> IpAddr {
    let inner = |high: u16, low: u16| Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into();
    match address.to_canonical() {
        IpAddr::V6(outer) if let [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] = outer.segments() => {
            inner(high, low)
        }
        address => address,
    }
}

pub(crate) fn classify(address: IpAddr) -> Class {
    match unwrapped(address) {
        IpAddr::V4(address) => match address.octets() {
            [0 | 127, ..] => Class::Forbidden("a loopback address"),
            [169, 254, ..] => Class::Forbidden("a link-local address"),
            // Alibaba's, Azure's and Oracle's.
            [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, _] => METADATA,
            [224..=255, ..] => Class::Forbidden("a multicast or reserved address"),
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18..=19, ..] => Class::Private,
            _ if address.is_documentation() => Class::Private,
            _ => Class::Public,
        },
        IpAddr::V6(address) => match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 0 | 1] => Class::Forbidden("a loopback address"),
            [0xfe80..=0xfebf, ..] => Class::Forbidden("a link-local address"),
            // Amazon's, Google's, Oracle's and Akamai's.
            [0xfd00, 0xec2 | 0xc1, ..] | [0xfd20, 0xce, ..] | [0xfd00, 0xa9fe, 0xa9fe, ..] => METADATA,
            [0xfc00..=0xfdff, ..] | [0x2001, 0xdb8, ..] => Class::Private,
            // Teredo can lead to any IPv4 address.
            [0x2001, 0, ..] | [0..=0x1fff | 0x4000..=0xffff, ..] => Class::Forbidden("a multicast or reserved address"),
            _ => Class::Public,
        },
    }
}

/// Fails for an entry of `gateway.allow_private` that could never be reached.
pub fn check_private_range(range: &IpNet) -> Result<(), String> {
    match (classify(range.network()), classify(range.broadcast())) {
        (Class::Forbidden(what), last) if last == Class::Forbidden(what) => Err(format!(
            "{range} is {what}, which `allow_private` cannot open; for one service there, add a route under [gateway.hosts]"
        )),
        _ => Ok(()),
    }
}

/// `is_local` says whether this machine has an address.
pub(crate) fn is_listener(address: SocketAddr, listeners: &[SocketAddr], is_local: impl Fn(IpAddr) -> bool) -> bool {
    let ip = unwrapped(address.ip());
    let mut on_port = listeners.iter().filter(|listener| listener.port() == address.port());
    on_port.any(|listener| listener.ip().to_canonical() == ip || listener.ip().is_unspecified() && is_local(ip))
}

/// If the kernel does not say, it may be.
pub(crate) fn is_local(address: IpAddr) -> bool {
    if_addrs::get_if_addrs().map_or(true, |interfaces| interfaces.iter().any(|interface| interface.ip() == address))
}
