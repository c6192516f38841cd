//! Keeps gVisor from using seccomp's notifications, which do not survive freezing.
//!
//! Newer releases drive each of a sandbox's host processes by such notifications. A freeze withdraws the pending
//! notification, and after two freezes in a row gVisor takes the process for dead and kills it.
//!
//! gVisor probes once whether the host has the feature, and uses futexes if it does not. The filter in this module
//! makes that one probe fail.

use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter, sock_fprog};

// These are offsets into the data that a filter examines. Each argument has 8 bytes, and its low half comes first on
// x86-64 and ARM64.
const SYSCALL_NUMBER: usize = offset_of!(seccomp_data, nr);
const FLAGS_ARGUMENT: usize = offset_of!(seccomp_data, args) + 8;
const PROGRAM_ARGUMENT_LOW: usize = offset_of!(seccomp_data, args) + 16;
const PROGRAM_ARGUMENT_HIGH: usize = PROGRAM_ARGUMENT_LOW + 4;

/// A filter that fails `seccomp(SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, NULL)` as a kernel without
/// the feature does. That call passes no program to install, so it can only be the probe. Each skip leads to the last
/// instruction, which allows the call.
static FILTER: [sock_filter; 10] = [
    load(SYSCALL_NUMBER),
    skip_unless_equal(libc::SYS_seccomp as u32, 7),
    load(FLAGS_ARGUMENT),
    skip_unless_equal(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32, 5),
    load(PROGRAM_ARGUMENT_LOW),
    skip_unless_equal(0, 3),
    load(PROGRAM_ARGUMENT_HIGH),
    skip_unless_equal(0, 1),
    return_action(libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32),
    return_action(libc::SECCOMP_RET_ALLOW),
];

/// Returns an instruction that loads the 32 bits at `offset`.
const fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

/// Returns an instruction that skips the next `instructions` unless the loaded number equals `value`.
const fn skip_unless_equal(value: u32, instructions: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | BPF_JEQ | BPF_K) as u16, jt: 0, jf: instructions, k: value }
}

/// Returns an instruction that ends the filter with `action`.
const fn return_action(action: u32) -> sock_filter {
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: action }
}

/// Installs the filter for the calling thread and for everything that it starts. This needs `CAP_SYS_ADMIN`. It neither
/// allocates nor takes a lock, so it may run between `fork` and `exec`.
pub fn hide_notifications() -> io::Result<()> {
    let program = sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
    // This filter confines nothing, so it should not switch on the CPU's slow mitigations of speculative execution.
    // gVisor's own filters decide about those.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` and the instructions that it points to are valid during the call, which only reads them.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries to install a filter from an address that holds none, and returns the error number.
    fn error_of(flags: libc::c_ulong, address: usize) -> Option<i32> {
        // SAFETY: the kernel checks the address, and only reads there.
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, address) };
        io::Error::last_os_error().raw_os_error()
    }

    #[test]
    fn only_the_probe_for_notifications_is_refused() {
        let in_filtered_thread = || {
            // With this set, installing a filter needs no capability.
            rustix::thread::set_no_new_privs(true).unwrap();
            hide_notifications().unwrap();
            let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            [error_of(listener, 0), error_of(listener, 8), error_of(listener, 1 << 63), error_of(0, 0)]
        };
        let errors = std::thread::spawn(in_filtered_thread).join().unwrap();
        assert_eq!(errors, [libc::EINVAL, libc::EFAULT, libc::EFAULT, libc::EFAULT].map(Some));
    }
}
