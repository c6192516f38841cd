//! Puts a runsc process into its cgroup and its namespaces, between `fork` and `exec`. The sandbox inherits both.

use std::ffi::CStr;
use std::io;

use rustix::fs::{Mode, OFlags};
use rustix::mount::MountPropagationFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;
use tokio::process::Command;

use super::seccomp;
use crate::cgroup::{JoinFiles, MAX_TASKS};

/// The first Linux version whose process limit counts threads by user namespace. Before, it counted all of an account's
/// threads together.
const FIRST_LINUX_WITH_NAMESPACED_NPROC: [u32; 2] = [5, 14];

/// Makes the command join a cgroup and enter a mount namespace of its own, so that nothing which runsc mounts outlives
/// the sandbox. If the server is an ordinary user, the command also becomes root of a new user namespace.
pub fn confine(command: &mut Command, cgroup: JoinFiles) {
    let is_root = rustix::process::geteuid().is_root();
    let user_namespace = if is_root { None } else { Some(UserNamespace::for_current_user()) };

    let before_exec = move || {
        cgroup.join()?;
        use_batch_scheduling();
        match &user_namespace {
            Some(user_namespace) => user_namespace.enter()?,
            // SAFETY: this flag does not unshare the descriptor table.
            None => unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? },
        }
        // Under systemd, mounts are shared, so new mounts would otherwise appear on the host too.
        rustix::mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        seccomp::install_filters()
    };
    // SAFETY: `before_exec` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(before_exec) };
}

/// Returns whether [`confine`] limits a sandbox's threads by an rlimit, which works even without the pids controller.
pub fn limits_threads_by_rlimit() -> bool {
    if rustix::process::geteuid().is_root() {
        return false;
    }
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let major_and_minor = release.split('.').map_while(|part| part.parse::<u32>().ok()).take(2);
    major_and_minor.ge(FIRST_LINUX_WITH_NAMESPACED_NPROC)
}

/// Keeps a thread that wakes from taking the CPU at once. gVisor's threads wake one another at each system call, and
/// with this policy they work in batches. A failure only costs speed, so it is ignored.
fn use_batch_scheduling() {
    // SAFETY: the pointer is valid during the call, and zeros are a valid `sched_param`.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
}

/// The settings of a user namespace in which the server's account is root. They are computed before `fork`, because the
/// child must not allocate.
struct UserNamespace {
    uid_map: String,
    gid_map: String,
    limits_threads: bool,
}

impl UserNamespace {
    fn for_current_user() -> Self {
        Self {
            uid_map: format!("0 {} 1", rustix::process::geteuid()),
            gid_map: format!("0 {} 1", rustix::process::getegid()),
            limits_threads: limits_threads_by_rlimit(),
        }
    }

    /// Moves the calling process into new user, mount and network namespaces.
    fn enter(&self) -> io::Result<()> {
        // SAFETY: none of these flags unshares the descriptor table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)? };
        write_proc_file(c"/proc/self/setgroups", "deny")?;
        write_proc_file(c"/proc/self/uid_map", &self.uid_map)?;
        write_proc_file(c"/proc/self/gid_map", &self.gid_map)?;

        if self.limits_threads {
            let limit = Some(u64::from(MAX_TASKS));
            // This fails only if the limit is lower already.
            let _ = rustix::process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit });
        }
        Ok(())
    }
}

/// Writes to a file in `/proc` without allocating.
fn write_proc_file(path: &CStr, value: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value.as_bytes())?;
    Ok(())
}
