//! Restarts a system call that a halt has interrupted, where gVisor would make that call fail with `EINTR`.
//!
//! This affects the calls on sockets, `epoll_wait`, and the waits for signals, semaphores and message queues. gVisor
//! restarts the rest by itself, such as `poll`, `select`, `wait4`, `futex` and sleeps.

use rustix::process::Pid;

/// The kernel's own result for "restart, unless a signal handler runs first". No program ever sees it.
const ERESTARTNOHAND: i64 = 514;

/// The calls that are restarted whatever their arguments are.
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

/// A restarted call waits its whole timeout again, which makes an event loop's timer late by up to that long. So a
/// longer wait is left to fail with `EINTR`, as it does on Linux when its process is stopped.
const MAX_RESTARTED_TIMEOUT_MILLIS: i32 = 5000;

/// A system call that has just returned.
struct Call {
    number: libc::c_long,
    /// The timeouts that are checked are in these two arguments. On arm64, the result has overwritten the first
    /// argument.
    third_argument: u64,
    fourth_argument: u64,
    result: i64,
}

/// Makes `thread` repeat its last system call when it goes on, if that call was interrupted and can be restarted. The
/// thread must be traced and stopped.
pub fn restart_interrupted_call(thread: Pid) {
    // SAFETY: zeros are valid registers.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    if !access_registers(libc::PTRACE_GETREGSET as _, thread, &mut registers) {
        return;
    }
    let Some(call) = arch::last_call(thread, &registers) else { return };
    if call.result == -i64::from(libc::EINTR) && should_restart(thread, &call) {
        arch::set_result(&mut registers, -ERESTARTNOHAND);
        access_registers(libc::PTRACE_SETREGSET as _, thread, &mut registers);
    }
}

fn should_restart(thread: Pid, call: &Call) -> bool {
    match call.number {
        number if arch::EPOLL_WAITS.contains(&number) => call.fourth_argument as i32 <= MAX_RESTARTED_TIMEOUT_MILLIS,
        libc::SYS_rt_sigtimedwait => is_short_or_endless(thread, call.third_argument),
        libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => is_short_or_endless(thread, call.fourth_argument),
        number => ALWAYS_RESTARTED.contains(&number),
    }
}

/// Returns whether a call's timeout allows a restart. `timeout_address` points to a `timespec` in the thread's memory,
/// or is null for a wait without end.
fn is_short_or_endless(thread: Pid, timeout_address: u64) -> bool {
    if timeout_address == 0 {
        return true;
    }
    peek(thread, timeout_address).is_some_and(|seconds| seconds < MAX_RESTARTED_TIMEOUT_MILLIS as u64 / 1000)
}

/// Reads one word of a traced thread's memory.
fn peek(thread: Pid, address: u64) -> Option<u64> {
    let mut word = 0u64;
    let thread = libc::c_long::from(thread.as_raw_pid());
    // SAFETY: the kernel writes one word to `word`. `address` is only read, and in the other process.
    let status = unsafe {
        libc::syscall(libc::SYS_ptrace, libc::PTRACE_PEEKDATA as libc::c_long, thread, address, &raw mut word)
    };
    (status == 0).then_some(word)
}

/// Reads or writes a thread's registers. Returns whether it succeeded.
fn access_registers(request: libc::c_long, thread: Pid, registers: &mut libc::user_regs_struct) -> bool {
    let mut buffer = libc::iovec { iov_len: size_of_val(registers), iov_base: std::ptr::from_mut(registers).cast() };
    let thread = libc::c_long::from(thread.as_raw_pid());
    // SAFETY: `buffer` describes `registers` exactly, and both outlive the call.
    unsafe { libc::syscall(libc::SYS_ptrace, request, thread, libc::NT_PRSTATUS as usize, &raw mut buffer) == 0 }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use super::{Call, Pid};

    pub const EPOLL_WAITS: [libc::c_long; 2] = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait];

    /// Returns the call that the thread has just made, or `None` if it is outside a call, where `orig_rax` is -1.
    pub fn last_call(_: Pid, registers: &libc::user_regs_struct) -> Option<Call> {
        let number = libc::c_long::try_from(registers.orig_rax).ok()?;
        Some(Call {
            number,
            third_argument: registers.rdx,
            fourth_argument: registers.r10,
            result: registers.rax as i64,
        })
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

    /// Returns the call that the thread has just made, or `None` if its last instruction was not a system call.
    pub fn last_call(thread: Pid, registers: &libc::user_regs_struct) -> Option<Call> {
        let instruction = peek(thread, registers.pc.wrapping_sub(4))? as u32;
        if instruction != SVC_INSTRUCTION {
            return None;
        }
        let [result, _, third_argument, fourth_argument, _, _, _, _, number, ..] = registers.regs;
        Some(Call { number: number as libc::c_long, third_argument, fourth_argument, result: result as i64 })
    }

    pub fn set_result(registers: &mut libc::user_regs_struct, result: i64) {
        registers.regs[0] = result as u64;
    }
}
