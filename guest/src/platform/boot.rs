//! Takes a bare kernel to where gVisor starts a guest: `/proc`, `/sys`, `/dev`, the disk and the layers.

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

use crate::Step;
use crate::root::{INERT, mount_new};

/// All that user code gets, with their numbers. Disks, the console and the kernel's log are not among them.
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// A kernel that lacks one also lacks what it turns off.
const SETTINGS: [(&str, &str); 5] = [
    // As on gVisor, only memory that is used counts, and passing the limit is told as that.
    ("vm/overcommit_memory", "1"),
    ("kernel/modules_disabled", "1"),
    ("user/max_user_namespaces", "0"),
    ("kernel/unprivileged_bpf_disabled", "1"),
    // A small machine gets fewer by itself.
    ("kernel/threads-max", "8192"),
];
/// Through these, root needs no capability to change the kernel, or to have it run a program.
const READ_ONLY: [&str; 5] = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"];

/// The first drive is the disk, and the layers follow. Returns where those are mounted.
pub fn prepare(layers: u8) -> io::Result<Vec<String>> {
    rustix::process::umask(Mode::empty());
    load_modules()?;
    mount_new("proc", "/proc", INERT, "")?;
    mount_new("sysfs", "/sys", INERT | MountFlags::RDONLY, "")?;
    mount_new("devtmpfs", "/devices", MountFlags::empty(), "")?;
    mount_drive(0, "ext4", "/disk", MountFlags::NOATIME, c"noinit_itable")?;
    let mount_layer = |number| {
        let place = format!("/layer{number}");
        mount_drive(number, "erofs", &place, MountFlags::RDONLY, c"").map(|()| place)
    };
    let layers = (1..=layers).map(mount_layer).collect::<io::Result<_>>()?;
    make_devices().step("fill /dev")?;
    for (name, value) in SETTINGS {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    for path in READ_ONLY.into_iter().filter(|path| fs::exists(path).unwrap_or(true)) {
        mount::mount_bind(path, path)?;
        mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | INERT, "").step(&format!("close {path}"))?;
    }
    for (resource, limit) in [(Resource::Nproc, MAX_PROCESSES), (Resource::Nofile, MAX_OPEN_FILES)] {
        rustix::process::setrlimit(resource, Rlimit { current: Some(limit.into()), maximum: Some(limit.into()) })?;
    }
    rustix::system::sethostname(b"sandbox")?;
    raise_loopback().step("bring up the loopback interface")?;
    Ok(layers)
}

fn load_modules() -> io::Result<()> {
    let mut modules = fs::read_dir("/modules")
        .step("list the modules")?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        let what = format!("load {}; is it this kernel's?", module.display());
        rustix::system::finit_module(File::open(&module)?, c"", 0).step(&what)?;
    }
    fs::remove_dir_all("/modules")
}

fn mount_drive(number: u8, kind: &str, place: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir(place)?;
    let drive = format!("/devices/vd{}", char::from(b'a'.saturating_add(number)));
    let what = format!("mount {drive} (the kernel needs ACPI, virtio_mmio, virtio_blk and {kind})");
    mount::mount(&*drive, place, kind, flags | MountFlags::NODEV, options).step(&what)
}

fn make_devices() -> io::Result<()> {
    mount_new("tmpfs", "/dev", MountFlags::NOSUID, "mode=755,size=1m")?;
    for (name, major, minor) in DEVICES {
        let number = rustix::fs::makedev(major, minor);
        rustix::fs::mknodat(CWD, format!("/dev/{name}"), FileType::CharacterDevice, 0o666.into(), number)?;
    }
    DEVICE_LINKS.iter().try_for_each(|(name, to)| symlink(to, format!("/dev/{name}")))?;
    mount_new("devpts", "/dev/pts", MountFlags::NOSUID, "newinstance,ptmxmode=666,mode=620")
}

fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    // SAFETY: zeros are a valid `ifreq`, and the call only reads it.
    let outcome = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    };
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
