//! Installs the firewall rule that sends TCP connections for the resolver's made-up addresses to the guest.
//!
//! The rule is that of `iptables -t nat -A OUTPUT -p tcp -d 127.9.0.0/16 -j REDIRECT --to-ports PORT`. It is set
//! through iptables' legacy interface, the only one that gVisor has. That interface takes a whole table as one block of
//! bytes, whose structures are those of `linux/netfilter_ipv4/ip_tables.h` on a 64-bit machine.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto};

use super::resolver::NETWORK;
use crate::error::Context;

const IPT_SO_GET_INFO: i32 = 64;
const IPT_SO_SET_REPLACE: i32 = 64;
const TABLE_NAME: &[u8] = b"nat";
/// A bit for each chain that the table has. From the lowest bit up, the chains are PREROUTING, INPUT, FORWARD (which
/// this table lacks), OUTPUT and POSTROUTING.
const NAT_CHAINS: u32 = 0b11011;
/// The installed table has a policy for each of its four chains, the rule, and an entry that marks the end.
const ENTRY_COUNT: u32 = 6;
const VERDICT_ACCEPT: i32 = -2;
/// The flag of a NAT range that says that the range has ports.
const NF_NAT_RANGE_PROTO_SPECIFIED: u32 = 2;

// These are the sizes of the kernel's structures, and the offsets of the fields that are used.
const TABLE_NAME_BYTES: usize = 32;
const GET_INFO_BYTES: usize = 84;
const GET_INFO_ENTRY_COUNT_AT: usize = 76;
const MATCH_BYTES: usize = 84;
const MATCH_DESTINATION_AT: usize = 4;
const MATCH_DESTINATION_MASK_AT: usize = 12;
const MATCH_PROTOCOL_AT: usize = 80;
const ENTRY_BYTES: usize = 112;
const ENTRY_TARGET_OFFSET_AT: usize = 88;
const TARGET_HEADER_BYTES: usize = 32;
const TARGET_NAME_BYTES: usize = 30;

/// The packet and byte counters of one entry.
type Counters = [u64; 2];

/// Returns whether the rule is installed, judging by the number of entries in the `nat` table.
pub fn is_installed() -> io::Result<bool> {
    Ok(count_entries(&control_socket()?)? == ENTRY_COUNT)
}

/// Replaces the `nat` table with one that redirects to `port`.
pub fn install(port: u16) -> io::Result<()> {
    let socket = control_socket()?;
    // The kernel insists on returning the counters of the table that is replaced.
    let mut old_counters = vec![Counters::default(); count_entries(&socket)? as usize];
    let request = replace_request(port, &mut old_counters);

    // SAFETY: the call reads `request`, and writes a counter for each old entry into `old_counters`, which outlives it.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_IP,
            IPT_SO_SET_REPLACE,
            request.as_ptr().cast(),
            request.len() as u32,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error()).context("set the redirect rule");
    }
    Ok(())
}

/// Opens the raw socket through which tables are read and written. Do not keep it open, because gVisor cannot take a
/// snapshot of one.
fn control_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?)
}

/// Returns the number of entries in the current `nat` table.
fn count_entries(socket: &OwnedFd) -> io::Result<u32> {
    let mut info = padded::<GET_INFO_BYTES>(TABLE_NAME);
    let mut length = GET_INFO_BYTES as libc::socklen_t;
    // SAFETY: the call writes at most `length` bytes, which `info` has.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_IP, IPT_SO_GET_INFO, info.as_mut_ptr().cast(), &mut length)
    };
    if status != 0 {
        return Err(io::Error::last_os_error())
            .context("read the table `nat`; the kernel needs iptable_nat and xt_REDIRECT");
    }
    Ok(u32::from_ne_bytes(padded(&info[GET_INFO_ENTRY_COUNT_AT..])))
}

/// Builds a `struct ipt_replace`, followed by the new table. It holds a pointer to `old_counters`.
fn replace_request(port: u16, old_counters: &mut [Counters]) -> Vec<u8> {
    let plain_verdict = "";
    let accept = entry(&[], plain_verdict, &VERDICT_ACCEPT.to_ne_bytes());
    let mut table = Vec::new();
    let mut append = |entry: &[u8]| {
        let offset = table.len() as u32;
        table.extend_from_slice(entry);
        offset
    };
    let prerouting_policy = append(&accept);
    let input_policy = append(&accept);
    let output_rule = append(&redirect_rule(port));
    let output_policy = append(&accept);
    let postrouting_policy = append(&accept);
    append(&entry(&[], "ERROR", &padded::<TARGET_NAME_BYTES>(b"ERROR")));

    // These give the offset of each chain's first entry and of its policy. The 0 stands for the missing FORWARD chain.
    let chain_starts = [prerouting_policy, input_policy, 0, output_rule, postrouting_policy];
    let chain_policies = [prerouting_policy, input_policy, 0, output_policy, postrouting_policy];

    let mut request = padded::<TABLE_NAME_BYTES>(TABLE_NAME).to_vec();
    request.extend(NAT_CHAINS.to_ne_bytes());
    request.extend(ENTRY_COUNT.to_ne_bytes());
    request.extend((table.len() as u32).to_ne_bytes());
    request.extend(chain_starts.map(u32::to_ne_bytes).as_flattened());
    request.extend(chain_policies.map(u32::to_ne_bytes).as_flattened());
    request.extend((old_counters.len() as u32).to_ne_bytes());
    request.extend((old_counters.as_mut_ptr().expose_provenance() as u64).to_ne_bytes());
    request.extend(table);
    request
}

/// Builds the entry that redirects TCP connections for [`NETWORK`] to `port`.
fn redirect_rule(port: u16) -> Vec<u8> {
    let mut conditions = [0; MATCH_BYTES];
    conditions[MATCH_DESTINATION_AT..][..NETWORK.len()].copy_from_slice(&NETWORK);
    conditions[MATCH_DESTINATION_MASK_AT..][..NETWORK.len()].fill(0xff);
    conditions[MATCH_PROTOCOL_AT..][..2].copy_from_slice(&(libc::IPPROTO_TCP as u16).to_ne_bytes());

    // This is a `struct nf_nat_ipv4_multi_range_compat`: the number of ranges, and then one range, which has flags, a
    // first and a last address (both unused), and a first and a last port.
    let mut ranges = 1u32.to_ne_bytes().to_vec();
    ranges.extend(NF_NAT_RANGE_PROTO_SPECIFIED.to_ne_bytes());
    ranges.extend([0; 8]);
    ranges.extend(port.to_be_bytes());
    ranges.extend(port.to_be_bytes());

    entry(&conditions, "REDIRECT", &ranges)
}

/// Builds a `struct ipt_entry`, followed by its target. `conditions` is a `struct ipt_ip`, or empty to match every
/// packet. The target with an empty name is a plain verdict.
fn entry(conditions: &[u8], target_name: &str, target_data: &[u8]) -> Vec<u8> {
    let target_bytes = (TARGET_HEADER_BYTES + target_data.len()).next_multiple_of(8);
    let total_bytes = ENTRY_BYTES + target_bytes;

    // After the conditions come the offsets of the target and of the next entry.
    let mut entry = padded::<ENTRY_TARGET_OFFSET_AT>(conditions).to_vec();
    entry.extend((ENTRY_BYTES as u16).to_ne_bytes());
    entry.extend((total_bytes as u16).to_ne_bytes());
    entry.resize(ENTRY_BYTES, 0);

    entry.extend((target_bytes as u16).to_ne_bytes());
    entry.extend(padded::<TARGET_NAME_BYTES>(target_name.as_bytes()));
    entry.extend(target_data);
    entry.resize(total_bytes, 0);
    entry
}

/// Returns the first `N` of `bytes`, padded with zeros.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
