//! The hardware that a sandbox's limits call for.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use crate::Limits;

const MAX_CORES: u8 = 32;
/// For the kernel and the guest, so that user code has all of `memory`. The kernel also needs a 64th of all there is.
const KERNEL_BYTES: u64 = 96 << 20;
/// For Firecracker itself, the host's page tables, and files on their way to the disk.
const MONITOR_BYTES: u64 = 128 << 20;

const KERNEL_OPTIONS: [&str; 6] = [
    // Only a panic is printed, and it ends the VM.
    "console=ttyS0 loglevel=1 panic=-1 reboot=k",
    // To its own kernel, a frozen VM looks like one that hangs.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=nowatchdog",
    // Each of these would dirty memory that nobody uses.
    "transparent_hugepage=madvise init_on_alloc=0 swiotlb=noforce",
    // Probes and self-tests that slow the boot.
    "i8042.noaux i8042.nomux i8042.dumbkbd 8250.nr_uarts=1 cryptomgr.notests no_timer_check",
    // Nothing in the guest has a policy for them.
    "audit=0 lsm=landlock,yama",
    // The root is the initramfs.
    "rdinit=/init",
];

/// Features are named, so that the host's `mke2fs.conf` cannot add one that the guest's kernel lacks. There is no
/// journal: memory and disk are only ever kept as a pair.
const EXT4_FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,large_file,sparse_super2,uninit_bg";
const BYTES_PER_INODE: u64 = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Machine {
    pub cores: u8,
    pub ram_bytes: u64,
    pub layers: usize,
    memory_bytes: u64,
    disk_bytes: u64,
}

impl Machine {
    pub fn new(limits: &Limits, layers: usize) -> Self {
        let &Limits { memory_bytes, cpus, disk_bytes } = limits;
        let ram_bytes = (memory_bytes + memory_bytes / 32 + KERNEL_BYTES).next_multiple_of(2 << 20);
        Self { cores: (cpus.ceil() as u8).clamp(1, MAX_CORES), ram_bytes, layers, memory_bytes, disk_bytes }
    }

    /// For the host's cgroup.
    pub fn host_memory(ram_bytes: u64) -> u64 {
        ram_bytes + ram_bytes / 64 + MONITOR_BYTES
    }

    pub fn command_line(&self) -> String {
        format!("{} -- vm {} {}", KERNEL_OPTIONS.join(" "), self.layers, self.memory_bytes)
    }

    /// An empty filesystem with about `disk` bytes free, in a file that is nearly all holes. Blocks.
    pub fn format_disk(&self, path: &Path) -> io::Result<()> {
        // The inodes take a 32nd, and ext4 holds back a 50th, up to 16 MiB.
        let bytes = self.disk_bytes + self.disk_bytes / 31 + (self.disk_bytes / 49).min(16 << 20) + (128 << 10);
        File::create_new(path)?.set_len(bytes.next_multiple_of(4096))?;
        let mut command = Command::new("mke2fs");
        command.env_clear().env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
        command.args(["-qF", "-b4096", "-I256", "-m0", &format!("-i{BYTES_PER_INODE}"), "-O", EXT4_FEATURES]);
        command.args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"]).arg(path);
        let output =
            command.output().map_err(|error| io::Error::other(format!("mke2fs: {error}; install e2fsprogs")))?;
        match output.status.success() {
            true => Ok(()),
            false => Err(io::Error::other(format!("mke2fs: {}", String::from_utf8_lossy(&output.stderr).trim()))),
        }
    }
}
