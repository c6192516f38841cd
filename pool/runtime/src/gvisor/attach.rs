//! Mounts layers into a gofer that runs already. It opens a mount only when the restore asks for it, so a layer can still
//! take the place of the empty folder that it was started with.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::{ThreadNameSpaceType as Space, move_into_thread_name_spaces as enter};

use crate::process::Process;

/// The gofer's root, in its own mount namespace.
const GOFER_ROOT: &str = "/root";

struct Mount {
    layer: CString,
    target: CString,
    tree: Option<OwnedFd>,
}

/// `runsc` started `gofer`, with `vacant` at each of the `targets`. Blocks. It needs Linux 5.12.
pub fn attach([runsc, gofer]: [&Process; 2], vacant: &Path, layers: &[PathBuf], targets: &[String]) -> io::Result<()> {
    let mount = |(layer, target): (&PathBuf, &String)| {
        let layer = CString::new(layer.as_os_str().as_bytes())?;
        let target = CString::new([GOFER_ROOT, target].concat())?;
        Ok(Mount { layer, target, tree: None })
    };
    let mut mounts = layers.iter().zip(targets).map(mount).collect::<io::Result<Vec<_>>>()?;
    let vacant = rustix::fs::stat(vacant)?;
    let is_root = rustix::process::geteuid().is_root();

    // Only a process with one thread can enter these namespaces.
    // SAFETY: the child only makes system calls, and then exits; it neither allocates nor takes a lock.
    let child = match unsafe { libc::fork() } {
        0 => {
            let outcome = graft((!is_root).then(|| runsc.as_fd()), gofer.as_fd(), &vacant, &mut mounts);
            // SAFETY: the call takes no pointer, and runs none of the parent's handlers.
            unsafe { libc::_exit(outcome.map_or_else(Errno::raw_os_error, |()| 0)) }
        }
        pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?,
    };
    let status = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()))?;
    match status.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.unwrap_or(libc::EINTR))),
    }
}

/// An ordinary user may mount only in the namespaces that were made for `runsc`.
fn graft(runsc: Option<BorrowedFd>, gofer: BorrowedFd, vacant: &Stat, mounts: &mut [Mount]) -> Result<(), Errno> {
    runsc.map_or(Ok(()), |runsc| enter(runsc, Space::USER | Space::MOUNT))?;
    for mount in &mut *mounts {
        let tree = open_tree(CWD, &*mount.layer, OpenTreeFlags::OPEN_TREE_CLONE)?;
        seal(mount.tree.insert(tree))?;
    }
    enter(gofer, Space::MOUNT)?;
    for Mount { target, tree, .. } in mounts {
        let target = rustix::fs::open(&**target, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        let found = rustix::fs::fstat(&target)?;
        // Another runsc may lay its root out in another way.
        if (found.st_dev, found.st_ino) != (vacant.st_dev, vacant.st_ino) {
            return Err(Errno::NOTSUP);
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(tree.as_ref().ok_or(Errno::BADF)?, c"", target, c"", flags)?;
    }
    Ok(())
}

/// Read-only, and with no tie to the host's mounts.
fn seal(tree: &OwnedFd) -> Result<(), Errno> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let size = size_of_val(&attributes);
    let flags = libc::AT_EMPTY_PATH;
    // SAFETY: both pointers are valid during the call, which only reads through them.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), flags, &attributes, size) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
