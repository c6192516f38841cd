//! Turns a sandbox's limits into a microVM's cores, RAM, kernel command line and writable disk.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use crate::Limits;

const MAX_CORES: u8 = 32;
/// Extra RAM for the kernel and the guest, so that user code can use all of its memory limit.
const KERNEL_BYTES: u64 = 96 << 20;
/// A microVM's RAM is rounded up to a multiple of this.
const RAM_ALIGNMENT: u64 = 2 << 20;
/// Extra memory on the host for Firecracker itself, its page tables, and files on their way to the disk.
const VMM_BYTES: u64 = 128 << 20;

const KERNEL_OPTIONS: [&str; 6] = [
    // The kernel prints only a panic, and a panic ends the VM.
    "console=ttyS0 loglevel=1 panic=-1 reboot=k",
    // Watchdogs are off, because a VM that was frozen looks to its own kernel like a VM that hangs.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=nowatchdog",
    // The default of each of these would dirty memory that nobody uses, and so enlarge snapshots.
    "transparent_hugepage=madvise init_on_alloc=0 swiotlb=noforce",
    // These skip probes and self-tests that slow the boot.
    "i8042.noaux i8042.nomux i8042.dumbkbd 8250.nr_uarts=1 cryptomgr.notests no_timer_check",
    // Nothing in the guest has a policy for auditing or for the other security modules.
    "audit=0 lsm=landlock,yama",
    // The kernel starts the guest straight from the initramfs.
    "rdinit=/init",
];

/// The features of the writable disk. They are listed in full, so that the host's `mke2fs.conf` cannot add one that the
/// guest's kernel lacks. No journal is needed, because memory and disk are only ever saved together.
const EXT4_FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,\
                             large_file,sparse_super2,uninit_bg";
const EXT4_BLOCK_BYTES: u64 = 4096;
const BYTES_PER_INODE: u64 = 8192;

/// The virtual hardware of one microVM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Machine {
    pub cores: u8,
    /// The VM's RAM, which is the memory limit plus room for the kernel and the guest.
    pub ram_bytes: u64,
    /// The number of read-only drives.
    pub layers: usize,
    /// The memory limit, which the guest applies to user code.
    memory_bytes: u64,
    disk_bytes: u64,
}

impl Machine {
    pub fn new(limits: &Limits, layers: usize) -> Self {
        let &Limits { memory_bytes, cpus, disk_bytes } = limits;
        let cores = (cpus.ceil() as u8).clamp(1, MAX_CORES);
        // Besides its fixed size, the kernel needs a 64th of all RAM. A 32nd of the limit covers that.
        let kernel_bytes = KERNEL_BYTES + memory_bytes / 32;
        let ram_bytes = (memory_bytes + kernel_bytes).next_multiple_of(RAM_ALIGNMENT);
        Self { cores, ram_bytes, layers, memory_bytes, disk_bytes }
    }

    /// Returns the memory limit for the host cgroup of a VM with this much RAM.
    pub fn host_memory_limit(ram_bytes: u64) -> u64 {
        ram_bytes + ram_bytes / 64 + VMM_BYTES
    }

    /// Returns the kernel's command line. The words after `--` are the guest's arguments.
    pub fn command_line(&self) -> String {
        format!("{} -- vm {} {}", KERNEL_OPTIONS.join(" "), self.layers, self.memory_bytes)
    }

    /// Creates the writable disk: an empty ext4 filesystem whose free space is about the disk limit, in a file that is
    /// nearly all holes. This call blocks.
    pub fn format_disk(&self, path: &Path) -> io::Result<()> {
        File::create_new(path)?.set_len(self.disk_file_bytes())?;

        let mut command = Command::new("mke2fs");
        command.env_clear().env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
        command.args(["-qF", &format!("-b{EXT4_BLOCK_BYTES}"), "-I256", "-m0", &format!("-i{BYTES_PER_INODE}")]);
        command.args(["-O", EXT4_FEATURES]);
        command.args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"]).arg(path);

        let not_run = |error| io::Error::other(format!("mke2fs: {error}; install e2fsprogs"));
        let output = command.output().map_err(not_run)?;
        if !output.status.success() {
            return Err(io::Error::other(format!("mke2fs: {}", String::from_utf8_lossy(&output.stderr).trim())));
        }
        Ok(())
    }

    /// Returns the disk limit plus what ext4 takes for itself.
    fn disk_file_bytes(&self) -> u64 {
        // The inodes take a 32nd of the total, and ext4 reserves a 50th of the total, up to 16 MiB.
        let inode_bytes = self.disk_bytes / 31;
        let reserved_bytes = (self.disk_bytes / 49).min(16 << 20);
        let other_metadata_bytes = 128 << 10;
        (self.disk_bytes + inode_bytes + reserved_bytes + other_metadata_bytes).next_multiple_of(EXT4_BLOCK_BYTES)
    }
}
