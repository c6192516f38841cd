//! Keeps gVisor from using seccomp's notifications, which do not survive freezing.
//!
//! Newer releases drive each of a sandbox's host processes by such notifications. A freeze withdraws the one that is
//! pending, and after two freezes in a row gVisor takes the process for dead and kills it. gVisor asks once whether the
//! host has the feature, and uses futexes if it has not. A filter answers that one question with no.

use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter, sock_fprog};

const NUMBER: usize = offset_of!(seccomp_data, nr);
/// Each argument has 8 bytes, of which the low half comes first on x86-64 and ARM64.
const ARGUMENTS: usize = offset_of!(seccomp_data, args);

/// Fails `seccomp(SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, NULL)` as a kernel without the feature does.
/// With no filter to install, that call can only be the question. Each jump leads to the last instruction.
static FILTER: [sock_filter; 10] = [
    load(NUMBER),
    skip_unless(libc::SYS_seccomp as u32, 7),
    load(ARGUMENTS + 8),
    skip_unless(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32, 5),
    load(ARGUMENTS + 16),
    skip_unless(0, 3),
    load(ARGUMENTS + 20),
    skip_unless(0, 1),
    answer(libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32),
    answer(libc::SECCOMP_RET_ALLOW),
];

const fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

const fn skip_unless(value: u32, instructions: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | BPF_JEQ | BPF_K) as u16, jt: 0, jf: instructions, k: value }
}

const fn answer(action: u32) -> sock_filter {
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: action }
}

/// Applies to this thread and to all that it starts. It needs `CAP_SYS_ADMIN`, and neither allocates nor takes a lock.
pub fn hide_notifications() -> io::Result<()> {
    let program = sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
    // This filter confines nothing, so it should not switch on the CPU's slow defences. gVisor's own filters decide that.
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

    /// The error of an attempt to install the filter at an address where there is none.
    fn error_of(flags: libc::c_ulong, address: usize) -> Option<i32> {
        // SAFETY: the kernel checks the address, and only reads there.
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, address) };
        io::Error::last_os_error().raw_os_error()
    }

    #[test]
    fn only_the_question_about_notifications_is_refused() {
        let in_filtered_thread = || {
            // This stands in for the capability.
            rustix::thread::set_no_new_privs(true).unwrap();
            hide_notifications().unwrap();
            let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            [error_of(listener, 0), error_of(listener, 8), error_of(listener, 1 << 63), error_of(0, 0)]
        };
        let errors = std::thread::spawn(in_filtered_thread).join().unwrap();
        assert_eq!(errors, [libc::EINVAL, libc::EFAULT, libc::EFAULT, libc::EFAULT].map(Some));
    }
}
