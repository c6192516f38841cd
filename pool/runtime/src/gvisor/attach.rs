//! Mounts a sandbox's layers into the gofer of a spare, which is already running.
//!
//! A spare starts with an empty placeholder folder at each layer's mount point. The gofer opens a mount only when the
//! restore asks for it, so until then the real layer can still be mounted over the placeholder.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::bundle;
use crate::process::Process;

/// The path of the gofer's root folder within the gofer's mount namespace.
const GOFER_ROOT: &str = "/root";

/// One layer to mount. The paths are built before `fork`, because the child must not allocate.
struct LayerMount {
    source: CString,
    target: CString,
    /// A detached mount of `source`, once the child has made it.
    detached: Option<OwnedFd>,
}

/// Mounts `layers` read-only into `gofer`, which `runsc` started with `placeholder` at each layer's mount point. This
/// call blocks, and needs Linux 5.12.
pub fn attach_layers(runsc: &Process, gofer: &Process, placeholder: &Path, layers: &[PathBuf]) -> io::Result<()> {
    let mut mounts = Vec::new();
    for (layer, mount_point) in layers.iter().zip(bundle::layer_mount_points(layers.len())) {
        let source = CString::new(layer.as_os_str().as_bytes())?;
        let target = CString::new(format!("{GOFER_ROOT}{mount_point}"))?;
        mounts.push(LayerMount { source, target, detached: None });
    }
    let placeholder = rustix::fs::stat(placeholder)?;
    // An ordinary user may make mounts only inside the namespaces that were made for runsc.
    let runsc_namespaces = if rustix::process::geteuid().is_root() { None } else { Some(runsc.as_fd()) };

    // Only a process with a single thread can enter these namespaces, so a child does the work.
    // SAFETY: the child only makes system calls, and then exits; it neither allocates nor takes a lock.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let exit_code = match mount_layers(runsc_namespaces, gofer.as_fd(), &placeholder, &mut mounts) {
            Ok(()) => 0,
            Err(errno) => errno.raw_os_error(),
        };
        // SAFETY: the call takes no pointer, and runs none of the parent's exit handlers.
        unsafe { libc::_exit(exit_code) }
    }

    // A failed `fork` returns -1.
    let child = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    wait_for_child(child)
}

/// Waits for the child, whose exit code is 0 or an error number.
fn wait_for_child(child: Pid) -> io::Result<()> {
    let waited = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()))?;
    match waited.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        // A signal killed the child.
        None => Err(Errno::INTR.into()),
    }
}

/// Runs in the child. It makes a detached mount of each layer while the host's paths are still visible, and then
/// attaches those mounts inside the gofer's mount namespace.
fn mount_layers(
    runsc_namespaces: Option<BorrowedFd>,
    gofer: BorrowedFd,
    placeholder: &Stat,
    mounts: &mut [LayerMount],
) -> Result<(), Errno> {
    if let Some(runsc) = runsc_namespaces {
        move_into_thread_name_spaces(runsc, ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT)?;
    }
    for mount in mounts.iter_mut() {
        let detached = open_tree(CWD, mount.source.as_c_str(), OpenTreeFlags::OPEN_TREE_CLONE)?;
        restrict_mount(&detached)?;
        mount.detached = Some(detached);
    }

    move_into_thread_name_spaces(gofer, ThreadNameSpaceType::MOUNT)?;
    for mount in mounts.iter() {
        let target = rustix::fs::open(mount.target.as_c_str(), OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        // Another version of runsc may lay the gofer's root out differently, so only the placeholder is mounted over.
        let found = rustix::fs::fstat(&target)?;
        if found.st_dev != placeholder.st_dev || found.st_ino != placeholder.st_ino {
            return Err(Errno::NOTSUP);
        }

        let detached = mount.detached.as_ref().ok_or(Errno::BADF)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(detached, c"", target, c"", flags)?;
    }
    Ok(())
}

/// Makes a mount read-only, without setuid programs or devices, and unaffected by changes to the host's mounts.
fn restrict_mount(mount: &OwnedFd) -> Result<(), Errno> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let size = size_of_val(&attributes);
    let flags = libc::AT_EMPTY_PATH;
    // SAFETY: both pointers are valid during the call, which only reads through them.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, &attributes, size) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
