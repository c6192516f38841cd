//! Boots a microVM from a bare kernel to the state in which gVisor starts a guest: `/proc`, `/sys`, `/dev`, the disk
//! and the layers are mounted, the limits are set, and loopback is up.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;

use hearth_link::{MAX_OPEN_FILES, MAX_PROCESSES};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MountFlags};
use rustix::process::{Resource, Rlimit};

use crate::error::Context;
use crate::root::{NOSUID_NODEV, mount_new};

/// The devices that user code gets, with their major and minor numbers. Disks, the console and the kernel's log are
/// left out on purpose.
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
/// The symbolic links in `/dev`, with their targets.
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// Kernel settings under `/proc/sys`. A missing one is ignored, as such a kernel also lacks the feature that it turns
/// off.
const SYSCTLS: [(&str, &str); 6] = [
    // As on gVisor, only memory that is in use counts, so passing the limit is reported as running out of memory.
    ("vm/overcommit_memory", "1"),
    ("kernel/modules_disabled", "1"),
    ("user/max_user_namespaces", "0"),
    ("kernel/unprivileged_bpf_disabled", "1"),
    // The default depends on the machine's memory, and is too low on a small one.
    ("kernel/threads-max", "8192"),
    // The guest watches every file that a kept sandbox has written.
    ("fs/inotify/max_user_watches", "4194304"),
];
/// These are made read-only. Through them, root could change the kernel or have it run a program without any
/// capability.
const READ_ONLY_PATHS: [&str; 5] = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"];

/// Prepares the machine, and returns the paths at which the layers are mounted, from the bottom up.
pub fn prepare(layer_count: u8) -> io::Result<Vec<String>> {
    // The devices must get exactly the modes that they are made with. `root::enter` sets the usual mask later.
    rustix::process::umask(Mode::empty());
    load_modules()?;

    let no_options = "";
    mount_new("proc", "/proc", NOSUID_NODEV, no_options)?;
    mount_new("sysfs", "/sys", NOSUID_NODEV | MountFlags::RDONLY, no_options)?;
    let layers = mount_drives(layer_count)?;
    make_devices().context("fill /dev")?;

    lock_down_kernel()?;
    for (resource, limit) in [(Resource::Nproc, MAX_PROCESSES), (Resource::Nofile, MAX_OPEN_FILES)] {
        rustix::process::setrlimit(resource, Rlimit { current: Some(limit.into()), maximum: Some(limit.into()) })?;
    }

    rustix::system::sethostname(b"sandbox")?;
    bring_up_loopback().context("bring up the loopback interface")?;
    Ok(layers)
}

/// Loads the kernel modules that the host has put in `/modules`, in the order of their names, and then deletes them.
fn load_modules() -> io::Result<()> {
    let mut modules = Vec::new();
    for entry in fs::read_dir("/modules").context("list the modules")? {
        modules.push(entry?.path());
    }
    modules.sort();

    for module in modules {
        let step = format!("load {}; is it this kernel's?", module.display());
        rustix::system::finit_module(File::open(&module)?, c"", 0).context(&step)?;
    }
    fs::remove_dir_all("/modules")
}

/// Mounts the first drive as the disk, and the others as the layers. Returns the paths of the layers.
fn mount_drives(layer_count: u8) -> io::Result<Vec<String>> {
    let no_options = "";
    mount_new("devtmpfs", "/devices", MountFlags::empty(), no_options)?;
    mount_drive(0, "ext4", "/disk", MountFlags::NOATIME, c"noinit_itable")?;

    let mut layers = Vec::new();
    for number in 1..=layer_count {
        let target = format!("/layer{number}");
        mount_drive(number, "erofs", &target, MountFlags::RDONLY, c"")?;
        layers.push(target);
    }
    Ok(layers)
}

/// Mounts a virtio drive. Drive 0 is `vda`, drive 1 is `vdb`, and so on.
fn mount_drive(number: u8, filesystem: &str, target: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir(target)?;
    let drive = format!("/devices/vd{}", char::from(b'a'.saturating_add(number)));
    let step = format!("mount {drive} (the kernel needs ACPI, virtio_mmio, virtio_blk and {filesystem})");
    mount::mount(&*drive, target, filesystem, flags | MountFlags::NODEV, options).context(&step)
}

/// Applies `SYSCTLS`, and then keeps user code from changing the kernel's settings.
fn lock_down_kernel() -> io::Result<()> {
    for (name, value) in SYSCTLS {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    for path in READ_ONLY_PATHS {
        if fs::exists(path).unwrap_or(true) {
            // Only a mount can be made read-only, so the path is first mounted on itself.
            mount::mount_bind(path, path)?;
            let flags = MountFlags::BIND | MountFlags::RDONLY | NOSUID_NODEV;
            mount::mount_remount(path, flags, "").context(&format!("close {path}"))?;
        }
    }
    Ok(())
}

/// Builds the `/dev` that user code sees.
fn make_devices() -> io::Result<()> {
    mount_new("tmpfs", "/dev", MountFlags::NOSUID, "mode=755,size=1m")?;
    for (name, major, minor) in DEVICES {
        let number = rustix::fs::makedev(major, minor);
        rustix::fs::mknodat(CWD, format!("/dev/{name}"), FileType::CharacterDevice, 0o666.into(), number)?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, format!("/dev/{name}"))?;
    }
    mount_new("devpts", "/dev/pts", MountFlags::NOSUID, "newinstance,ptmxmode=666,mode=620")
}

fn bring_up_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    // SAFETY: zeros are a valid `ifreq`, and the call only reads it.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
