//! Changes the answers to two system calls with which gVisor prepares itself.
//!
//! - Newer releases drive each of a sandbox's host processes by seccomp's notifications. A freeze withdraws the pending
//!   notification, and after two freezes in a row gVisor takes the process for dead and kills it. gVisor probes once
//!   whether the host has the feature, and uses futexes if it does not. So that probe is made to fail.
//! - Each runsc process registers for private memory barriers, which makes it wait for 10 to 20 ms. A start runs
//!   several such processes in turn. Only gVisor's KVM platform uses those barriers, and Hearth does not use that
//!   platform. So the call is skipped.

use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter, sock_fprog};

// These are offsets into the data that a filter examines. Each argument has 8 bytes, and its low half comes first on
// x86-64 and ARM64.
const SYSCALL_NUMBER: usize = offset_of!(seccomp_data, nr);
const COMMAND_ARGUMENT: usize = offset_of!(seccomp_data, args);
const FLAGS_ARGUMENT: usize = offset_of!(seccomp_data, args) + 8;
const PROGRAM_ARGUMENT_LOW: usize = offset_of!(seccomp_data, args) + 16;
const PROGRAM_ARGUMENT_HIGH: usize = PROGRAM_ARGUMENT_LOW + 4;

/// A filter that fails `seccomp(SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, NULL)` as a kernel without
/// the feature does. That call passes no program to install, so it can only be the probe. Each skip leads to the last
/// instruction, which allows the call.
static FAIL_NOTIFICATION_PROBE: [sock_filter; 10] = [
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

/// A filter under which `membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)` does nothing, and returns 0. An error
/// would make gVisor print a warning.
static SKIP_BARRIER_REGISTRATION: [sock_filter; 6] = [
    load(SYSCALL_NUMBER),
    skip_unless_equal(libc::SYS_membarrier as u32, 3),
    load(COMMAND_ARGUMENT),
    skip_unless_equal(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED as u32, 1),
    // With no error number added, this makes the call return 0.
    return_action(libc::SECCOMP_RET_ERRNO),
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

/// Installs the filters for the calling thread and for everything that it starts. This needs `CAP_SYS_ADMIN`. It neither
/// allocates nor takes a lock, so it may run between `fork` and `exec`.
pub fn install_filters() -> io::Result<()> {
    install(&FAIL_NOTIFICATION_PROBE)?;
    install(&SKIP_BARRIER_REGISTRATION)
}

fn install(filter: &[sock_filter]) -> io::Result<()> {
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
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
    use rustix::thread::{MembarrierCommand, membarrier};

    use super::*;

    /// Tries to install a filter from an address that holds none, and returns the error number.
    fn error_of(flags: libc::c_ulong, address: usize) -> Option<i32> {
        // SAFETY: the kernel checks the address, and only reads there.
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, address) };
        io::Error::last_os_error().raw_os_error()
    }

    fn in_filtered_thread<T: Send + 'static>(work: fn() -> T) -> T {
        let thread = std::thread::spawn(move || {
            // With this set, installing a filter needs no capability.
            rustix::thread::set_no_new_privs(true).unwrap();
            install_filters().unwrap();
            work()
        });
        thread.join().unwrap()
    }

    #[test]
    fn only_the_probe_for_notifications_is_refused() {
        let errors = in_filtered_thread(|| {
            let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            [error_of(listener, 0), error_of(listener, 8), error_of(listener, 1 << 63), error_of(0, 0)]
        });
        assert_eq!(errors, [libc::EINVAL, libc::EFAULT, libc::EFAULT, libc::EFAULT].map(Some));
    }

    #[test]
    fn the_registration_for_private_barriers_succeeds_without_effect() {
        let (registration, barrier) = in_filtered_thread(|| {
            (membarrier(MembarrierCommand::RegisterPrivateExpedited), membarrier(MembarrierCommand::PrivateExpedited))
        });
        assert_eq!((registration, barrier), (Ok(()), Err(rustix::io::Errno::PERM)));
    }
}
