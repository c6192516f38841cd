//! The rule that brings TCP connections to the resolver's addresses to the guest. It is set through iptables' legacy
//! interface, the only one that gVisor has. Structures are as in `linux/netfilter_ipv4/ip_tables.h`, on 64 bits.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, sockopt};

use super::names::NETWORK;
use crate::Step;

const IPT_SO_GET_INFO: i32 = 64;
const IPT_SO_SET_REPLACE: i32 = 64;
/// PREROUTING, INPUT, OUTPUT and POSTROUTING.
const NAT_HOOKS: u32 = 0b11011;
const ENTRY_BYTES: usize = 112;
/// A policy for each hook, the rule, and the table's end.
const ENTRIES: u32 = 6;
const ACCEPT: i32 = -2;
const PORT_IS_GIVEN: u32 = 2;

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

/// `ip` is what it matches, as an `ipt_ip`.
fn entry(ip: &[u8], target: &str, data: &[u8]) -> Vec<u8> {
    let target_bytes = (32 + data.len()).next_multiple_of(8);
    let offsets = [ENTRY_BYTES, ENTRY_BYTES + target_bytes].map(|offset| (offset as u16).to_ne_bytes());
    let head = [&padded::<88>(ip)[..], &padded::<24>(offsets.as_flattened())].concat();
    let mut entry = [&head[..], &(target_bytes as u16).to_ne_bytes(), &padded::<30>(target.as_bytes()), data].concat();
    entry.resize(ENTRY_BYTES + target_bytes, 0);
    entry
}

/// It is closed again at once, as gVisor cannot capture one.
fn control_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?)
}

fn count_entries(socket: &OwnedFd) -> io::Result<u32> {
    let mut info = padded::<84>(b"nat");
    let mut length = 84;
    // SAFETY: the call writes at most `length` bytes, which `info` has.
    let outcome = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_IP, IPT_SO_GET_INFO, info.as_mut_ptr().cast(), &mut length)
    };
    match outcome {
        0 => Ok(u32::from_ne_bytes(padded(&info[76..]))),
        _ => Err(io::Error::last_os_error()).step("read the table `nat`; the kernel needs iptable_nat and xt_REDIRECT"),
    }
}

pub fn is_installed() -> io::Result<bool> {
    Ok(count_entries(&control_socket()?)? == ENTRIES)
}

pub fn install(port: u16) -> io::Result<()> {
    let mut matching = [0; 84];
    matching[4..6].copy_from_slice(&NETWORK);
    matching[12..14].fill(0xff);
    matching[80..82].copy_from_slice(&(libc::IPPROTO_TCP as u16).to_ne_bytes());
    let range =
        [&1u32.to_ne_bytes()[..], &PORT_IS_GIVEN.to_ne_bytes(), &[0; 8], &port.to_be_bytes(), &port.to_be_bytes()];
    let rule = entry(&matching, "REDIRECT", &range.concat());
    let accept = entry(&[], "", &ACCEPT.to_ne_bytes());
    let table = [&accept[..], &accept, &rule, &accept, &accept, &entry(&[], "ERROR", &padded::<30>(b"ERROR"))].concat();

    let socket = control_socket()?;
    let step = accept.len() as u32;
    let rule = rule.len() as u32;
    let old_entries = count_entries(&socket)?;
    let mut old_counters = vec![[0u64; 2]; old_entries as usize];
    let starts = [0, step, 0, 2 * step, 3 * step + rule];
    let policies = [0, step, 0, 2 * step + rule, 3 * step + rule];
    let numbers = [&[NAT_HOOKS, ENTRIES, table.len() as u32][..], &starts, &policies, &[old_entries]].concat();
    let mut request = padded::<32>(b"nat").to_vec();
    request.extend(numbers.iter().flat_map(|number| number.to_ne_bytes()));
    request.extend((old_counters.as_mut_ptr().expose_provenance() as u64).to_ne_bytes().into_iter().chain(table));
    // SAFETY: the call reads `request`, and writes a counter for each old entry into `old_counters`, which outlives it.
    let outcome = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_IP,
            IPT_SO_SET_REPLACE,
            request.as_ptr().cast(),
            request.len() as u32,
        )
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()).step("set the redirect rule") }
}

/// Ends a program's connection whose far end is gone. A SYN from that end's address has the program's side acknowledge
/// what it last had, and a socket that is not connected answers that with a reset.
pub fn reset(dialled: SocketAddrV4, program: SocketAddr) -> io::Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &dialled)?;
    Ok(rustix::net::connect(&socket, &program)?)
}
