//! Defines the two traits through which the rest of Hearth uses gVisor and Firecracker.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::UnixStream;

use crate::cgroup::Enforcement;
use crate::cpu_use::CpuMeter;
use crate::error::{Breach, Error};
use crate::fingerprint::Fingerprint;
use crate::placement::Placement;
use crate::process::Liveness;
use crate::socket_folder::SocketFolder;
use crate::spec::{Identity, Limits, Spec};

/// Starts sandboxes on this host.
///
/// No method is cancel safe, so run each call to its end. Each call has a timeout, and leaves nothing behind when it
/// fails.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// Returns the fingerprint of the images that this runtime takes.
    fn fingerprint(&self) -> &Fingerprint;

    /// Returns whether each guest runs its own Linux kernel. Such a guest keeps its own clock, and only the guest knows
    /// when it is out of memory.
    fn has_own_kernel(&self) -> bool;

    /// Returns the name of a setting that keeps an image taken with the limits `taken` from being restored with the
    /// limits `wanted`. Returns `None` if the restore is possible.
    fn conflicting_limit(&self, taken: &Limits, wanted: &Limits) -> Option<&'static str> {
        if taken.disk_bytes != wanted.disk_bytes {
            return Some("disk");
        }
        if self.has_own_kernel() && taken.memory_bytes != wanted.memory_bytes {
            return Some("memory");
        }
        if self.has_own_kernel() && taken.cpus.ceil() != wanted.cpus.ceil() {
            return Some("cpus");
        }
        None
    }

    /// Returns how many cores a sandbox sees if it boots with these limits. A sandbox that is restored from one of its
    /// images sees the same number.
    fn cores(&self, limits: &Limits) -> usize {
        limits.cpus.ceil() as usize
    }

    /// Returns which limits the runtime can enforce on this host.
    fn enforcement(&self) -> Enforcement;

    /// Returns the host's memory in bytes, or the limit of the server's cgroup if that is less.
    fn available_memory(&self) -> u64;

    /// Starts a new sandbox from its layers alone.
    async fn boot(&self, spec: &Spec) -> Result<Box<dyn Instance>, Error>;

    /// Starts a copy of a captured sandbox. Call [`crate::image::apply_diff`] on `image` first. The image may be
    /// removed once this call returns.
    async fn restore(&self, spec: &Spec, image: &Path) -> Result<Box<dyn Instance>, Error>;

    /// Returns the sandboxes that an earlier server left in this data dir, found by their records. Call this before
    /// starting any sandbox. A sandbox that cannot be reopened or removed is logged and left out. Leftover spares are
    /// destroyed.
    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error>;

    /// Destroys the spares that the runtime has started ahead of need.
    async fn close(&self) {}
}

/// A handle to one sandbox. Unless it is destroyed, the sandbox outlives both this handle and the server's process.
#[async_trait]
pub trait Instance: Send + Sync {
    fn identity(&self) -> &Identity;

    /// Opens a new socket to the guest. This is cancel safe, and waits for ever if the guest does not answer.
    async fn connect(&self) -> Result<UnixStream, Error>;

    /// Returns the folder in which the guest can connect to further sockets. A microVM has none.
    fn socket_folder(&self) -> Option<SocketFolder> {
        None
    }

    /// Takes the sandbox off the CPU, and keeps its memory.
    async fn freeze(&self) -> Result<(), Error>;

    /// Lets a frozen sandbox run again.
    async fn thaw(&self) -> Result<(), Error>;

    /// Writes the sandbox's memory and disk, as of one instant, into the empty folder `image`. The sandbox keeps
    /// running. The capture is not held to the sandbox's CPU limit, so call [`Self::limit_cpu`] afterwards. The image
    /// needs [`crate::image::repair`].
    ///
    /// The guest's socket must be closed first. Before the next capture, either call [`crate::image::apply_diff`] on
    /// the image or discard it, because a microVM's image shares its diff file with the running VM.
    async fn capture(&self, image: &Path) -> Result<(), Error>;

    /// Limits the sandbox to the CPU time of `cpus` cores.
    fn limit_cpu(&self, cpus: f64) -> Result<(), Error>;

    /// Raises that limit, and lets the threads that the old limit is holding back run at once.
    fn raise_cpu_limit(&self, cpus: f64) -> Result<(), Error> {
        self.limit_cpu(cpus)
    }

    /// Moves the sandbox's threads to some of the host's cores. A microVM ignores this, because its system calls wake no
    /// thread of the host.
    async fn place(&self, _placement: Placement) -> Result<(), Error> {
        Ok(())
    }

    /// Lets the sandbox's timers fire up to `slack` late, so that it wakes less often. A microVM ignores this, because
    /// it does not wake while it is idle.
    async fn set_timer_slack(&self, _slack: Duration) -> Result<(), Error> {
        Ok(())
    }

    /// Waits until the sandbox has died. This is cancel safe.
    async fn died(&self);

    /// Returns a handle that can check, without waiting, whether the sandbox is still alive.
    fn liveness(&self) -> Liveness;

    fn cpu_meter(&self) -> CpuMeter;

    /// Returns how much of the host's memory the sandbox holds, not counting cached files.
    fn memory_bytes(&self) -> u64;

    /// Returns how much of that memory is the programs', and not the runtime's own.
    fn program_memory_bytes(&self) -> u64 {
        self.memory_bytes()
    }

    /// Replaces the sandbox's limit on memory with one at which it stalls, and nothing is killed. This may fail if the
    /// sandbox uses more already. A microVM needs no such limit, because its own kernel chooses what to kill.
    async fn stall_at(&self, _memory_bytes: u64) -> Result<(), Error> {
        Ok(())
    }

    /// Returns whether the sandbox is sure to go on after it has stalled.
    fn survives_stalls(&self) -> bool {
        true
    }

    /// Returns how much of the host's disk the sandbox's files take.
    fn disk_bytes(&self) -> u64;

    /// Returns roughly how many processes the sandbox has, or has had at one time. A microVM always reports 0.
    fn processes(&self) -> u64;

    /// Returns how many of the sandbox's processes the host has killed for lack of memory.
    fn oom_kills(&self) -> u64;

    /// Returns a limit, if any, at which the host has killed a process of the sandbox or refused it a thread.
    fn breach(&self) -> Option<Breach>;

    /// Returns what the runtime and the guest have printed about their own failures since the last call.
    fn diagnostics(&self) -> String;

    /// Kills the sandbox's processes, and removes its cgroups and its folder. After a failure, the next server tries
    /// again to remove what is left.
    async fn destroy(self: Box<Self>) -> Result<(), Error>;
}
