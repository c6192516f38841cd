//! Classifies IP addresses, to keep sandboxes away from the host itself and from its private networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

/// Whether sandboxes may reach an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AddressClass {
    /// An address on the internet.
    Public,
    /// An address that is closed unless `gateway.allow_private` opens it.
    Private,
    /// An address that `gateway.allow_private` cannot open. The text describes it in errors.
    Forbidden(&'static str),
}

const LOOPBACK: AddressClass = AddressClass::Forbidden("a loopback address");
const LINK_LOCAL: AddressClass = AddressClass::Forbidden("a link-local address");
const METADATA: AddressClass = AddressClass::Forbidden("a cloud's metadata address");
const RESERVED: AddressClass = AddressClass::Forbidden("a multicast or reserved address");

/// Returns the IPv4 address that an IPv6 address leads to (mapped, NAT64 or 6to4), or else the address itself.
pub(crate) fn effective_address(address: IpAddr) -> IpAddr {
    let address = address.to_canonical();
    let IpAddr::V6(ipv6) = address else { return address };
    match ipv6.segments() {
        // The first prefix is NAT64's, and the second is 6to4's.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => address,
    }
}

pub(crate) fn classify(address: IpAddr) -> AddressClass {
    match effective_address(address) {
        IpAddr::V4(address) => classify_ipv4(address),
        IpAddr::V6(address) => classify_ipv6(address),
    }
}

fn classify_ipv4(address: Ipv4Addr) -> AddressClass {
    match address.octets() {
        [0 | 127, ..] => LOOPBACK,
        [169, 254, ..] => LINK_LOCAL,
        // These are the metadata services of Alibaba, Azure and Oracle. Most other clouds use a link-local address.
        [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, _] => METADATA,
        [224..=255, ..] => RESERVED,
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => AddressClass::Private,
        // These ranges are for carrier-grade NAT and for benchmarks.
        [100, 64..=127, ..] | [198, 18..=19, ..] => AddressClass::Private,
        _ if address.is_documentation() => AddressClass::Private,
        _ => AddressClass::Public,
    }
}

fn classify_ipv6(address: Ipv6Addr) -> AddressClass {
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => LOOPBACK,
        [0xfe80..=0xfebf, ..] => LINK_LOCAL,
        // These are the metadata services of Amazon, Oracle, Google and Akamai.
        [0xfd00, 0xec2 | 0xc1, ..] | [0xfd20, 0xce, ..] | [0xfd00, 0xa9fe, 0xa9fe, ..] => METADATA,
        // These ranges are for unique local addresses and for documentation.
        [0xfc00..=0xfdff, ..] | [0x2001, 0xdb8, ..] => AddressClass::Private,
        // A Teredo address can lead to any IPv4 address.
        [0x2001, 0, ..] => RESERVED,
        // Only 2000::/3 is in use on the internet.
        [0x2000..=0x3fff, ..] => AddressClass::Public,
        _ => RESERVED,
    }
}

/// Fails for an entry of `gateway.allow_private` whose addresses could never be reached.
pub fn check_private_range(range: &IpNet) -> Result<(), String> {
    let first = classify(range.network());
    let last = classify(range.broadcast());
    match first {
        AddressClass::Forbidden(description) if first == last => Err(format!(
            "{range} is {description}, which `allow_private` cannot open; for one service there, add a route under [gateway.hosts]"
        )),
        _ => Ok(()),
    }
}

/// Returns whether a connection to `address` would reach one of `listeners`. A listener on the unspecified address
/// is reached through every address for which `is_local` is true.
pub(crate) fn is_listener(address: SocketAddr, listeners: &[SocketAddr], is_local: impl Fn(IpAddr) -> bool) -> bool {
    let ip = effective_address(address.ip());
    let mut on_same_port = listeners.iter().filter(|listener| listener.port() == address.port());
    on_same_port.any(|listener| listener.ip().to_canonical() == ip || (listener.ip().is_unspecified() && is_local(ip)))
}

/// Returns whether one of this machine's interfaces has `address`. If they cannot be listed, the safe answer is yes.
pub(crate) fn is_local(address: IpAddr) -> bool {
    match if_addrs::get_if_addrs() {
        Ok(interfaces) => interfaces.iter().any(|interface| interface.ip() == address),
        Err(_) => true,
    }
}
