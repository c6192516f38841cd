//! Reaps what sandboxes leave. Each process in a gVisor sandbox has one on the host, which outlives its sentry for a
//! moment and so becomes this process's child.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

/// For a child of our own to be reaped by whoever started it.
const OWNER_TIMEOUT: Duration = Duration::from_millis(10);

/// Makes this process a subreaper, so that it, and not a slow or absent init, reaps its sandboxes.
pub fn start() -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut deaths = signal(SignalKind::child())?;
    tokio::spawn(async move {
        loop {
            match first_dead_child() {
                Some(pid) if is_a_sandboxs(pid) => {
                    // SAFETY: a null pointer asks for no status.
                    unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
                }
                Some(_) => tokio::time::sleep(OWNER_TIMEOUT).await,
                None if deaths.recv().await.is_none() => return,
                None => {}
            }
        }
    });
    Ok(())
}

/// It is only looked at, and stays to be reaped.
fn first_dead_child() -> Option<libc::pid_t> {
    // SAFETY: zeros are a valid `siginfo_t`. The call writes only to it, and leaves its pid 0 if no child is dead.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL);
        info.si_pid()
    };
    (pid > 0).then_some(pid)
}

/// Commands that Hearth runs and waits for stay in its session, and in its process group or at the head of their own. A
/// sandbox's processes have another session, and a hook is in the group of its runsc.
fn is_a_sandboxs(pid: libc::pid_t) -> bool {
    // SAFETY: the calls take no pointer.
    unsafe { libc::getsid(pid) != libc::getsid(0) || ![pid, libc::getpgid(0)].contains(&libc::getpgid(pid)) }
}
