//! The folder that is all of the filesystem that a Firecracker process sees, and the start of that process.
//!
//! A guest that took over Firecracker would own that folder. So the host reaches each file through a hard link of its
//! own beside the jail, and never follows a link to a socket.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::thread::UnshareFlags;
use tokio::net::UnixStream;

use crate::{cgroup, sparse};

pub const FIRECRACKER: &str = "firecracker";
pub const JAILER: &str = "jailer";
pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";
pub const API: &str = "api";
pub const VSOCK: &str = "vsock";
pub const DISK: &str = "disk";
pub const STATE: &str = "state";

/// Each VM has a user and group id of its own from here, above what systemd and `useradd` hand out.
const IDS: std::ops::Range<u32> = 0x7100_0000..0x7200_0000;

pub fn layer(number: usize) -> String {
    format!("layer{number}")
}

pub struct Jail<'a> {
    pub folder: &'a Path,
    /// The jailer's name for the VM.
    pub name: &'a str,
    /// `None` for an ordinary user, who cannot use the jailer.
    pub uid: Option<u32>,
}

pub fn new_uid() -> Option<u32> {
    rustix::process::geteuid().is_root().then(|| rand::random_range(IDS))
}

impl Jail<'_> {
    /// The jailer's layout.
    pub fn root(&self) -> PathBuf {
        self.folder.join(FIRECRACKER).join(self.name).join("root")
    }

    /// For the VM to read.
    pub fn share(&self, file: &Path, name: &str) -> io::Result<()> {
        sparse::link_or_copy(file, &self.folder.join(name))?;
        fs::set_permissions(self.folder.join(name), Permissions::from_mode(0o644))?;
        fs::hard_link(self.folder.join(name), self.root().join(name))
    }

    /// For the VM to write. The file is in the sandbox's folder already.
    pub fn hand_over(&self, name: &str) -> io::Result<()> {
        chown(self.folder.join(name), self.uid, self.uid)?;
        fs::hard_link(self.folder.join(name), self.root().join(name))
    }

    /// The process writes its own id to `pid_file`, so that no crash of the server leaves it unrecorded.
    pub fn command(
        &self,
        toolkit: &Path,
        console: File,
        cgroup_doors: Vec<File>,
        pid_file: File,
    ) -> io::Result<Command> {
        fs::create_dir_all(self.root())?;
        let mut command = Command::new(toolkit.join(if self.uid.is_some() { JAILER } else { FIRECRACKER }));
        command.env_clear().current_dir(self.root()).args(["--id", self.name]);
        command.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
        if let Some(uid) = self.uid.map(|uid| uid.to_string()) {
            command.arg("--exec-file").arg(toolkit.join(FIRECRACKER)).arg("--chroot-base-dir").arg(self.folder);
            command.args(["--uid", &uid, "--gid", &uid, "--"]);
        }
        command.args(["--api-sock", API, "--level", "Error"]);
        let is_root = self.uid.is_some();
        let enter = move || {
            // A session of its own: the server's signals pass it by, and the reaper knows it.
            let pid = rustix::process::setsid()?;
            rustix::io::write(&pid_file, &pid.as_raw_pid().to_le_bytes())?;
            cgroup::join(&cgroup_doors)?;
            if is_root {
                // SAFETY: none of these flags unshares the descriptor table.
                unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC)? };
            }
            Ok(())
        };
        // SAFETY: `enter` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
        Ok(command)
    }
}

/// Through a descriptor, which also gets round the limit of 107 bytes on a socket's path.
pub async fn dial(path: &Path) -> io::Result<UnixStream> {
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
    async fn a_link_in_the_jail_leads_to_no_socket_of_the_hosts() {
        let folder = tempfile::TempDir::new().unwrap();
        let [socket, link] = ["socket", API].map(|name| folder.path().join(name));
        let _listener = tokio::net::UnixListener::bind(&socket).unwrap();
        std::os::unix::fs::symlink(&socket, &link).unwrap();
        dial(&socket).await.unwrap();
        assert!(dial(&link).await.unwrap_err().to_string().contains("has been replaced"));
    }
}
