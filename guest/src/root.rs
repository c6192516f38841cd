//! Builds and enters the root filesystem that user code sees.
//!
//! The root is an overlay. Its lower layers are the read-only layers that the host supplies. Its upper layer, which
//! receives everything that the sandbox writes, is on `/disk`.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Component, Path};

use hearth_link::disk::REMOVED;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind_recursive};

use crate::error::Context;
use crate::layer::upper::Upper;

const OVERLAY_MOUNT: &str = "/root";
const UPPER_DIR: &str = "/disk/upper";
const WORK_DIR: &str = "/disk/work";
/// The mount flags that disable setuid programs and device files.
pub const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The files that the guest keeps open after it has entered the root.
pub struct Root {
    pub identity: IdentityFile,
    pub disk: Disk,
}

/// The file in which a sandbox finds its own id. An environment variable would not do, because all copies of a snapshot
/// share their environment.
pub struct IdentityFile(File);

impl IdentityFile {
    pub fn set(&self, sandbox_id: &str) -> io::Result<()> {
        let line = format!("{sandbox_id}\n");
        self.0.write_all_at(line.as_bytes(), 0)?;
        self.0.set_len(line.len() as u64)
    }
}

/// The filesystem that holds the upper layer. It is outside the root, so it is reached through this descriptor.
pub struct Disk(File);

impl Disk {
    /// Opens the folder of the upper layer.
    pub fn upper_layer(&self) -> io::Result<Upper> {
        Upper::new(rustix::fs::openat(&self.0, "upper", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// Creates a temporary file that has no name, and so disappears when it is closed.
    pub fn unnamed_file(&self) -> io::Result<File> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.0, "unnamed", flags, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::unlinkat(&self.0, "unnamed", AtFlags::empty())?;
        Ok(file.into())
    }

    pub fn used_bytes(&self) -> u64 {
        rustix::fs::fstatfs(&self.0).map_or(0, |disk| disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_bsize as u64)
    }

    /// Returns whether at most a hundredth of the disk is free. A write that does not fit may use no space at all, so a
    /// full disk can still have a little left.
    pub fn is_full(&self) -> bool {
        rustix::fs::fstatfs(&self.0).is_ok_and(|disk| disk.f_bavail <= disk.f_blocks / 100)
    }
}

/// Builds the root from `layers`, which are listed from the bottom up, and makes it the guest's own root.
///
/// `extra_options` is appended to the overlay's mount options, so each option in it begins with a comma.
pub fn enter(layers: &[&str], extra_options: &str) -> io::Result<Root> {
    rustix::process::umask(0o022.into());
    for folder in [UPPER_DIR, WORK_DIR] {
        fs::create_dir(folder).context("prepare the disk")?;
    }
    let disk = Disk(File::open("/disk")?);

    mount_overlay(layers, extra_options)?;
    for folder in ["/proc", "/sys", "/dev"] {
        let target = format!("{OVERLAY_MOUNT}{folder}");
        fs::create_dir_all(&target).context("make a mount point")?;
        mount_bind_recursive(folder, &target).context(&format!("mount {folder}"))?;
    }

    // A process that is in a chroot cannot make a user namespace, so user code cannot regain capabilities.
    rustix::process::chroot(OVERLAY_MOUNT).context("enter the root")?;
    rustix::process::chdir("/")?;

    mount_new("tmpfs", "/dev/shm", NOSUID_NODEV, "mode=1777")?;
    mount_new("tmpfs", "/run/hearth", NOSUID_NODEV, "mode=755,size=8m")?;
    // This fails if a layer already has `/tmp`, which then keeps its mode.
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    write_network_files().context("write /etc/hosts")?;

    let identity = File::create("/run/hearth/sandbox-id").context("make the identity file")?;
    Ok(Root { identity: IdentityFile(identity), disk })
}

/// Mounts the overlay at `OVERLAY_MOUNT`. A layer that removes paths gets a layer of whiteouts beneath it.
fn mount_overlay(layers: &[&str], extra_options: &str) -> io::Result<()> {
    // The overlay takes its lower layers from the top down.
    let mut lower_dirs = Vec::new();
    for (number, layer) in layers.iter().enumerate().rev() {
        lower_dirs.push(layer.to_string());

        if let Ok(removed_paths) = fs::read(format!("{layer}/{REMOVED}")) {
            let whiteout_layer = format!("/disk/removed{number}");
            make_whiteout_layer(&whiteout_layer, &removed_paths, &layers[..number])
                .context("hide what a layer has removed")?;
            lower_dirs.push(whiteout_layer);
        }
    }

    let lower_dirs = lower_dirs.join(":");
    let options = format!("lowerdir={lower_dirs},upperdir={UPPER_DIR},workdir={WORK_DIR}{extra_options}");
    mount_new("overlay", OVERLAY_MOUNT, MountFlags::empty(), &options)
}

/// Creates `folder` as a layer that hides `removed_paths`, a list with a NUL after each path, in the layers `beneath`.
///
/// An overlay marks a removed file with a special device file, called a whiteout. Only root could create one on the
/// host. So a layer lists the paths that it removes instead, and the guest puts their whiteouts right beneath it.
fn make_whiteout_layer(folder: &str, removed_paths: &[u8], beneath: &[&str]) -> io::Result<()> {
    fs::create_dir(folder)?;
    for path in removed_paths.split(|&byte| byte == 0) {
        let path = Path::new(OsStr::from_bytes(path));
        let stays_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
        // gVisor records a removal for each file that a build has renamed. Most of those hide nothing, and thousands of
        // whiteouts would slow every restore.
        if !stays_inside || beneath.iter().all(|layer| is_absent(&Path::new(layer).join(path))) {
            continue;
        }
        match make_whiteout(&Path::new(folder).join(path)) {
            // A folder above the path is hidden already.
            Err(error) if matches!(error.kind(), io::ErrorKind::AlreadyExists | io::ErrorKind::NotADirectory) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

fn is_absent(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

fn make_whiteout(path: &Path) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?)
}

/// Mounts a new filesystem that needs no device, after creating `target` if it is missing.
pub fn mount_new(filesystem: &str, target: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    if !Path::new(target).is_dir() {
        fs::create_dir_all(target).context(&format!("make {target}"))?;
    }
    let options = CString::new(options)?;
    mount(filesystem, target, filesystem, flags, options.as_c_str()).context(&format!("mount {filesystem} on {target}"))
}

/// Writes the files that name lookups use. The sandbox's own name goes in `/etc/hosts`, because servers look it up when
/// they start. All other names go to the guest's resolver.
fn write_network_files() -> io::Result<()> {
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    fs::create_dir_all("/etc")?;
    for (path, text) in [
        ("/etc/hostname", format!("{hostname}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {hostname}\n::1 localhost\n")),
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n".into()),
    ] {
        // An image may have a dangling link here.
        let _ = fs::remove_file(path);
        fs::write(path, text)?;
    }
    Ok(())
}
