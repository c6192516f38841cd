//! Builds the root that user code sees: read-only layers under an overlay, whose upper layer is on `/disk`.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Component, Path};

use hearth_link::disk::REMOVED;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind_recursive};

use crate::Step;

const ROOT: &str = "/root";
const UPPER: &str = "/disk/upper";
const WORK: &str = "/disk/work";
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub struct Root {
    pub identity: Identity,
    pub disk: Disk,
}

/// The file in which a sandbox finds its id. It is not in the environment, because copies share that.
pub struct Identity(File);

impl Identity {
    pub fn set(&self, sandbox: &str) -> io::Result<()> {
        let line = format!("{sandbox}\n");
        self.0.write_all_at(line.as_bytes(), 0)?;
        self.0.set_len(line.len() as u64)
    }
}

/// What holds the upper layer.
pub struct Disk(File);

impl Disk {
    pub fn upper_layer(&self) -> io::Result<OwnedFd> {
        Ok(rustix::fs::openat(&self.0, "upper", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    pub fn unnamed_file(&self) -> io::Result<File> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.0, "unnamed", flags, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::unlinkat(&self.0, "unnamed", AtFlags::empty())?;
        Ok(file.into())
    }

    /// Within a hundredth, as a write that does not fit may take nothing.
    pub fn is_full(&self) -> bool {
        rustix::fs::fstatfs(&self.0).is_ok_and(|disk| disk.f_bavail <= disk.f_blocks / 100)
    }
}

/// `layers` are listed from the bottom up. `options` are more of the overlay's, each after a comma.
pub fn enter(layers: &[&str], options: &str) -> io::Result<Root> {
    rustix::process::umask(0o022.into());
    for folder in [UPPER, WORK] {
        fs::create_dir(folder).step("prepare the disk")?;
    }
    let disk = Disk(File::open("/disk")?);
    let mut lower = Vec::new();
    for (number, layer) in layers.iter().enumerate().rev() {
        lower.push(layer.to_string());
        lower.extend(
            make_whiteouts(layer, &layers[..number], format!("/disk/removed{number}"))
                .step("hide what a layer has removed")?,
        );
    }
    let lower = lower.join(":");
    mount_new(
        "overlay",
        ROOT,
        MountFlags::empty(),
        &format!("lowerdir={lower},upperdir={UPPER},workdir={WORK}{options}"),
    )?;
    for folder in ["/proc", "/sys", "/dev"] {
        let target = format!("{ROOT}{folder}");
        fs::create_dir_all(&target).step("make a mount point")?;
        mount_bind_recursive(folder, &target).step(&format!("mount {folder}"))?;
    }
    // A process that is in a chroot cannot make a user namespace, so user code cannot regain capabilities.
    rustix::process::chroot(ROOT).step("enter the root")?;
    rustix::process::chdir("/")?;

    mount_new("tmpfs", "/dev/shm", INERT, "mode=1777")?;
    mount_new("tmpfs", "/run/hearth", INERT, "mode=755,size=8m")?;
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    name_the_host().step("write /etc/hosts")?;
    Ok(Root { identity: Identity(File::create("/run/hearth/sandbox-id").step("make the identity file")?), disk })
}

/// Only root could put a whiteout in a layer on the host. So a layer lists them, and they go into one beneath it.
fn make_whiteouts(layer: &str, beneath: &[&str], folder: String) -> io::Result<Option<String>> {
    let Ok(list) = fs::read(format!("{layer}/{REMOVED}")) else { return Ok(None) };
    fs::create_dir(&folder)?;
    let paths = list.split(|&byte| byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
    for path in paths.filter(|path| path.components().all(|part| matches!(part, Component::Normal(_)))) {
        // gVisor leaves one for each file that a build has renamed, and thousands of those would slow every restore.
        let is_absent = |layer: &&str| {
            fs::symlink_metadata(Path::new(layer).join(path))
                .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        if beneath.iter().all(is_absent) {
            continue;
        }
        let whiteout = Path::new(&folder).join(path);
        let made = whiteout.parent().map_or(Ok(()), fs::create_dir_all);
        match made.and_then(|()| Ok(rustix::fs::mknodat(CWD, &whiteout, FileType::CharacterDevice, Mode::empty(), 0)?))
        {
            // A folder above it is hidden already.
            Err(error) if matches!(error.kind(), io::ErrorKind::AlreadyExists | io::ErrorKind::NotADirectory) => {}
            outcome => outcome?,
        }
    }
    Ok(Some(folder))
}

pub fn mount_new(kind: &str, target: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    if !Path::new(target).is_dir() {
        fs::create_dir_all(target).step(&format!("make {target}"))?;
    }
    mount(kind, target, kind, flags, CString::new(options)?.as_c_str()).step(&format!("mount {kind} on {target}"))
}

/// Servers look up their own name when they start. All others are for the guest's resolver.
fn name_the_host() -> io::Result<()> {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    fs::create_dir_all("/etc")?;
    for (path, text) in [
        ("/etc/hostname", format!("{name}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {name}\n::1 localhost\n")),
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n".into()),
    ] {
        // An image may have a dangling link here.
        let _ = fs::remove_file(path);
        fs::write(path, text)?;
    }
    Ok(())
}
