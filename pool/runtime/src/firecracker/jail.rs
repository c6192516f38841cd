//! Confines a Firecracker process to its *jail*, a folder that is the only part of the filesystem which it uses.
//!
//! A guest that took over Firecracker would control that folder. So the host reaches each file through a hard link of
//! its own outside the jail, and never follows a symbolic link to a socket.

use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::thread::UnshareFlags;
use tokio::net::UnixStream;

use crate::cgroup::JoinFiles;
use crate::sparse;

// The names of the files in a toolkit.
pub const FIRECRACKER: &str = "firecracker";
pub const JAILER: &str = "jailer";
pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";

// The names of files in a jail. Snapshots and later servers refer to them, so they must not change.
pub const API_SOCKET: &str = "api";
pub const VSOCK_SOCKET: &str = "vsock";
pub const DISK: &str = "disk";
pub const STATE: &str = "state";

/// The range from which each VM gets its user and group id. It is above the ids that systemd and `useradd` hand out.
const VM_IDS: Range<u32> = 0x7100_0000..0x7200_0000;

/// Returns the name in the jail of a layer's disk image.
pub fn layer_name(number: usize) -> String {
    format!("layer{number}")
}

/// Picks a random user id for a VM. Returns `None` unless the server is root, because only root can use the jailer.
pub fn new_uid() -> Option<u32> {
    if rustix::process::geteuid().is_root() { Some(rand::random_range(VM_IDS)) } else { None }
}

/// The jail of one Firecracker process.
pub struct Jail<'a> {
    /// The sandbox's folder, which contains the jail.
    pub folder: &'a Path,
    /// The jailer's name for the VM.
    pub name: &'a str,
    /// The user and group id that Firecracker runs as, or `None` if it runs without the jailer.
    pub uid: Option<u32>,
}

impl Jail<'_> {
    /// Returns the path of the jail itself, which the jailer prescribes.
    pub fn root(&self) -> PathBuf {
        self.folder.join(FIRECRACKER).join(self.name).join("root")
    }

    /// Links `file` into the sandbox's folder and into the jail as `name`, for the VM to read.
    pub fn add_read_only(&self, file: &Path, name: &str) -> io::Result<()> {
        let host_link = self.folder.join(name);
        sparse::link_or_copy(file, &host_link)?;
        fs::set_permissions(&host_link, Permissions::from_mode(0o644))?;
        fs::hard_link(host_link, self.root().join(name))
    }

    /// Links the file `name`, which is already in the sandbox's folder, into the jail for the VM to write.
    pub fn add_writable(&self, name: &str) -> io::Result<()> {
        let host_link = self.folder.join(name);
        chown(&host_link, self.uid, self.uid)?;
        fs::hard_link(host_link, self.root().join(name))
    }

    /// Creates the jail, and returns the command that starts Firecracker in it. The new process writes its own id to
    /// `pid_file`, so that a crash of the server cannot leave the process unrecorded.
    pub fn command(&self, toolkit: &Path, console: File, cgroup: JoinFiles, pid_file: File) -> io::Result<Command> {
        fs::create_dir_all(self.root())?;
        let uses_jailer = self.uid.is_some();

        let mut command = Command::new(toolkit.join(if uses_jailer { JAILER } else { FIRECRACKER }));
        command.env_clear().current_dir(self.root()).args(["--id", self.name]);
        command.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
        if let Some(uid) = self.uid {
            let uid = uid.to_string();
            command.arg("--exec-file").arg(toolkit.join(FIRECRACKER)).arg("--chroot-base-dir").arg(self.folder);
            command.args(["--uid", &uid, "--gid", &uid, "--"]);
        }
        command.args(["--api-sock", API_SOCKET, "--level", "Error"]);

        let before_exec = move || {
            // In a Unix session of its own, the process gets no signal that is meant for the server, and the reaper
            // recognises it as a sandbox's.
            let pid = rustix::process::setsid()?;
            rustix::io::write(&pid_file, &pid.as_raw_pid().to_le_bytes())?;
            cgroup.join()?;
            if uses_jailer {
                // SAFETY: none of these flags unshares the descriptor table.
                unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC)? };
            }
            Ok(())
        };
        // SAFETY: `before_exec` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(before_exec) };
        Ok(command)
    }
}

/// Connects to a socket in a jail, and refuses a symbolic link in its place. The connection goes through a descriptor,
/// which also avoids the limit of 107 bytes on a socket's path.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    if !socket.metadata()?.file_type().is_socket() {
        return Err(io::Error::other("Firecracker's socket has been replaced"));
    }
    UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_symbolic_link_to_a_socket_is_not_followed() {
        let folder = tempfile::TempDir::new().unwrap();
        let socket = folder.path().join("socket");
        let link = folder.path().join(API_SOCKET);
        let _listener = tokio::net::UnixListener::bind(&socket).unwrap();
        std::os::unix::fs::symlink(&socket, &link).unwrap();

        connect(&socket).await.unwrap();
        assert!(connect(&link).await.unwrap_err().to_string().contains("has been replaced"));
    }
}
