//! Reaps the dead processes that sandboxes leave on the host.
//!
//! Each process in a gVisor sandbox has a helper process on the host. When the sandbox ends, its helpers outlive their
//! parent for a moment, and so become children of the server.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long to wait for other code in the server to reap a child that it started. Until then, that child hides any
/// other dead children.
const OWN_CHILD_DELAY: Duration = Duration::from_millis(10);

/// Makes the server a subreaper and starts the task that reaps. The host's init could be slow to reap, or absent.
pub fn start() -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let sigchld = signal(SignalKind::child())?;
    tokio::spawn(reap_sandbox_processes(sigchld));
    Ok(())
}

async fn reap_sandbox_processes(mut sigchld: Signal) {
    loop {
        match peek_dead_child() {
            Some(pid) if belongs_to_a_sandbox(pid) => {
                // SAFETY: a null pointer asks for no status.
                unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
            }
            Some(_) => tokio::time::sleep(OWN_CHILD_DELAY).await,
            None => {
                if sigchld.recv().await.is_none() {
                    return;
                }
            }
        }
    }
}

/// Returns the id of a dead child, without reaping it.
fn peek_dead_child() -> Option<libc::pid_t> {
    // SAFETY: zeros are a valid `siginfo_t`. The call writes only to it, and leaves its pid 0 if no child is dead.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL);
        info.si_pid()
    };
    (pid > 0).then_some(pid)
}

/// Tells a sandbox's process apart from a command whose exit status the server still wants.
///
/// The server's commands stay in its Unix session, and either stay in its process group or lead a group of their own.
/// A sandbox's processes are in another Unix session, except for a spare's hook, which is in the group of its runsc.
fn belongs_to_a_sandbox(pid: libc::pid_t) -> bool {
    // SAFETY: the calls take no pointer.
    let is_in_other_session = unsafe { libc::getsid(pid) != libc::getsid(0) };
    if is_in_other_session {
        return true;
    }

    // SAFETY: the call takes no pointer.
    let server_group = unsafe { libc::getpgid(0) };
    // SAFETY: the call takes no pointer.
    let group = unsafe { libc::getpgid(pid) };
    group != server_group && group != pid
}
