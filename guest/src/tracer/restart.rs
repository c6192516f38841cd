//! Makes a call that a halt has interrupted begin again, where gVisor would have it fail with `EINTR`.
//!
//! Those are the calls on sockets, `epoll_wait`, and the waits for signals, semaphores and message queues. gVisor restarts
//! the rest by itself, such as `poll`, `select`, `wait4`, `futex` and sleeps.

use rustix::process::Pid;

/// The kernel's own result for "restart, unless a signal handler runs first". No program ever sees it.
const ERESTARTNOHAND: i64 = 514;

const ALWAYS_RESTARTED: [libc::c_long; 17] = [
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_semop,
    libc::SYS_flock,
];

/// A restarted call waits its whole timeout again, which makes an event loop's timer late by up to that long. So a longer
/// wait is left to fail with `EINTR`, as it does on Linux when its process is stopped.
const MAX_RESTARTED_TIMEOUT_MILLIS: i32 = 5000;

/// A system call that has just returned.
struct Call {
    number: libc::c_long,
    /// The third and the fourth, as the first has been overwritten on arm64.
    arguments: [u64; 2],
    result: i64,
}

/// `thread` is traced, and has stopped.
pub fn restart_interrupted_call(thread: Pid) {
    // SAFETY: zeros are valid registers.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    if !transfer(libc::PTRACE_GETREGSET as _, thread, &mut registers) {
        return;
    }
    let Some(call) = arch::last_call(thread, &registers) else { return };
    if call.result == -i64::from(libc::EINTR) && should_restart(thread, &call) {
        arch::set_result(&mut registers, -ERESTARTNOHAND);
        transfer(libc::PTRACE_SETREGSET as _, thread, &mut registers);
    }
}

fn should_restart(thread: Pid, call: &Call) -> bool {
    let [third, fourth] = call.arguments;
    match call.number {
        number if arch::EPOLL_WAITS.contains(&number) => fourth as i32 <= MAX_RESTARTED_TIMEOUT_MILLIS,
        libc::SYS_rt_sigtimedwait => is_short_or_endless(thread, third),
        libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => is_short_or_endless(thread, fourth),
        number => ALWAYS_RESTARTED.contains(&number),
    }
}

/// `timeout` is the address of a `timespec` in the thread, or null.
fn is_short_or_endless(thread: Pid, timeout: u64) -> bool {
    timeout == 0 || peek(thread, timeout).is_some_and(|seconds| seconds < MAX_RESTARTED_TIMEOUT_MILLIS as u64 / 1000)
}

fn peek(thread: Pid, address: u64) -> Option<u64> {
    let mut word = 0u64;
    let thread = libc::c_long::from(thread.as_raw_pid());
    // SAFETY: the kernel writes one word to `word`. `address` is only read, and in the other process.
    let outcome = unsafe {
        libc::syscall(libc::SYS_ptrace, libc::PTRACE_PEEKDATA as libc::c_long, thread, address, &raw mut word)
    };
    (outcome == 0).then_some(word)
}

/// Reads or writes a thread's registers. Returns whether it succeeded.
fn transfer(request: libc::c_long, thread: Pid, registers: &mut libc::user_regs_struct) -> bool {
    let mut buffer = libc::iovec { iov_len: size_of_val(registers), iov_base: std::ptr::from_mut(registers).cast() };
    let thread = libc::c_long::from(thread.as_raw_pid());
    // SAFETY: `buffer` describes `registers` exactly, and both outlive the call.
    unsafe { libc::syscall(libc::SYS_ptrace, request, thread, libc::NT_PRSTATUS as usize, &raw mut buffer) == 0 }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use super::{Call, Pid};

    pub const EPOLL_WAITS: [libc::c_long; 2] = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait];

    /// Outside a system call, `orig_rax` is -1.
    pub fn last_call(_: Pid, registers: &libc::user_regs_struct) -> Option<Call> {
        let number = libc::c_long::try_from(registers.orig_rax).ok()?;
        Some(Call { number, arguments: [registers.rdx, registers.r10], result: registers.rax as i64 })
    }

    pub fn set_result(registers: &mut libc::user_regs_struct, result: i64) {
        registers.rax = result as u64;
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use super::{Call, Pid, peek};

    pub const EPOLL_WAITS: [libc::c_long; 1] = [libc::SYS_epoll_pwait];
    const SVC_INSTRUCTION: u32 = 0xd400_0001;

    pub fn last_call(thread: Pid, registers: &libc::user_regs_struct) -> Option<Call> {
        let instruction = peek(thread, registers.pc.wrapping_sub(4))? as u32;
        let [result, _, third, fourth, _, _, _, _, number, ..] = registers.regs;
        let call = Call { number: number as libc::c_long, arguments: [third, fourth], result: result as i64 };
        (instruction == SVC_INSTRUCTION).then_some(call)
    }

    pub fn set_result(registers: &mut libc::user_regs_struct, result: i64) {
        registers.regs[0] = result as u64;
    }
}
