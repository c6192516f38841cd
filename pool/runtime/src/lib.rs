//! Sandbox runtimes behind one trait.
//!
//! A runtime knows how to isolate, freeze and capture. It knows nothing of what runs inside, or of where images are
//! kept. The traits assume only what a microVM offers too: layers are fixed when a sandbox boots, the only way in is
//! one Unix socket that no capture survives, and an image is a folder of files.

mod cgroup;
mod console;
mod cpu;
pub mod firecracker;
mod freezer;
pub mod gvisor;
pub mod image;
mod leftovers;
mod process;
mod reaper;
mod sparse;

use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

pub use cgroup::Enforcement;
pub use process::Pulse;
pub use sparse::extents;

/// For a runtime whose guests have their own kernel, each layer's folder holds an EROFS image of this name.
pub const LAYER_IMAGE: &str = "layer.erofs";

pub struct Options {
    /// A folder with the runtime's programs and the guest, on the same filesystem as `sandboxes`.
    pub toolkit: PathBuf,
    /// A digest of those.
    pub build: String,
    /// An absolute path. All that is in this folder is the runtime's.
    pub sandboxes: PathBuf,
}

/// Whose a sandbox is. The runtime keeps this beside it, for whoever finds it after a crash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: String,
    pub org: String,
    /// The node that runs it.
    pub owner: String,
    pub epoch: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub cpus: f64,
    pub disk_bytes: u64,
}

/// A restore needs the layers that its image was booted with, and limits that [`Runtime::fixes`] allows.
#[derive(Debug, Clone)]
pub struct Spec {
    pub identity: Identity,
    /// Read-only layers of the root, from the bottom up.
    pub layers: Vec<PathBuf>,
    pub limits: Limits,
    /// A folder with another build of the runtime and the guest, for an image that was taken with those.
    pub toolkit: Option<PathBuf>,
    /// Of the guest that is in the image, or that is to boot.
    pub guest_version: u16,
}

/// What an image depends on, apart from its layers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub runtime: String,
    /// A digest of the runtime's programs and the guest.
    pub build: String,
    pub architecture: String,
    pub cpu_features: Vec<String>,
    /// The CPU's model and the host's kernel, where the image holds a machine's own state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
}

impl Fingerprint {
    fn of_this_host(runtime: &str, build: String) -> Self {
        let runtime = runtime.into();
        let architecture = std::env::consts::ARCH.into();
        Self { runtime, build, architecture, cpu_features: cpu::features(), machine: None }
    }

    /// Why an image taken under `self` cannot be restored on `host`, if it cannot.
    pub fn mismatch(&self, host: &Fingerprint) -> Option<String> {
        if (&self.runtime, &self.architecture) != (&host.runtime, &host.architecture) {
            return Some(format!("it was taken by {} on {}", self.runtime, self.architecture));
        }
        if self.build != host.build {
            return Some(format!("it was taken by another build of {} or of the guest", self.runtime));
        }
        if let (Some(needed), Some(found)) = (&self.machine, &host.machine)
            && needed != found
        {
            return Some(format!("it was taken on {needed}, and this is {found}"));
        }
        let missing = self.cpu_features.iter().find(|feature| !host.cpu_features.contains(feature));
        missing.map(|feature| format!("it needs the CPU feature {feature}"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Host { step: &'static str, cause: io::Error },
    #[error("`{command}` failed: {output}")]
    Command { command: String, output: String },
    #[error("the sandbox passed a limit: {0:?}")]
    Breach(Breach),
}

impl Error {
    /// Adds what the runtime and the guest have said.
    fn with_words(self, said: &str) -> Self {
        match self {
            Self::Command { command, output } if !said.is_empty() => {
                Self::Command { command, output: format!("{output} {said}") }
            }
            Self::Host { step, cause } if !said.is_empty() => {
                Self::Host { step, cause: io::Error::other(format!("{cause}: {said}")) }
            }
            other => other,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Breach {
    Memory,
    /// Of the host's threads, of which each process in a gVisor sandbox takes two or three.
    Threads,
}

/// For `map_err`: names the step that failed.
fn during<E: Into<io::Error>>(step: &'static str) -> impl Fn(E) -> Error {
    move |cause| Error::Host { step, cause: cause.into() }
}

/// No method is cancel safe: run each to its end. Each has a deadline, and leaves nothing behind when it fails.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn fingerprint(&self) -> &Fingerprint;

    /// Such a guest keeps its own time, and is the one to know when it is out of memory.
    fn has_own_kernel(&self) -> bool;

    /// The setting that an image taken under `taken` fixes and `wanted` changes, if there is one.
    fn fixes(&self, taken: &Limits, wanted: &Limits) -> Option<&'static str> {
        let changes = [
            ("disk", taken.disk_bytes != wanted.disk_bytes),
            ("memory", self.has_own_kernel() && taken.memory_bytes != wanted.memory_bytes),
            ("cpus", self.has_own_kernel() && taken.cpus.ceil() != wanted.cpus.ceil()),
        ];
        changes.into_iter().find(|(_, changes)| *changes).map(|(name, _)| name)
    }

    /// How many cores a sandbox sees if it boots with these limits. Copies of its images see as many.
    fn cores(&self, limits: &Limits) -> usize {
        limits.cpus.ceil() as usize
    }

    fn enforcement(&self) -> Enforcement;

    /// The host's memory, or the limit of the server's cgroup if that is less.
    fn available_memory(&self) -> u64;

    async fn boot(&self, spec: &Spec) -> Result<Box<dyn Instance>, Error>;

    /// Starts a copy of a captured sandbox. `image` is [settled](image::settle), and may be removed once this returns.
    async fn restore(&self, spec: &Spec, image: &Path) -> Result<Box<dyn Instance>, Error>;

    /// The sandboxes that an earlier server on this data dir left, found by its records. Call it before any boot.
    /// One that cannot be reopened or removed is logged, and left out.
    async fn adopt(&self) -> Result<Vec<Box<dyn Instance>>, Error>;

    /// Ends what it has started ahead.
    async fn close(&self) {}
}

/// One sandbox. It outlives this handle, and this process, unless it is destroyed.
#[async_trait]
pub trait Instance: Send + Sync {
    fn identity(&self) -> &Identity;

    /// A new socket to the guest. Cancel safe. It waits for ever if the guest does not answer.
    async fn connect(&self) -> Result<UnixStream, Error>;

    /// Takes the sandbox off the CPU, and keeps its memory.
    async fn freeze(&self) -> Result<(), Error>;

    async fn thaw(&self) -> Result<(), Error>;

    /// Writes memory and disk, as of one instant, into the empty folder `image`. The sandbox goes on running.
    /// The guest's socket must be closed first. Settle the image, or give it up, before the next capture.
    async fn capture(&self, image: &Path) -> Result<(), Error>;

    /// Returns when the sandbox has died. Cancel safe.
    async fn died(&self);

    fn pulse(&self) -> Pulse;

    /// The host's memory that it holds, apart from cached files.
    fn memory_bytes(&self) -> u64;

    /// What its files take of the host's disk.
    fn disk_bytes(&self) -> u64;

    /// Roughly how many processes it has, or has had at once.
    fn processes(&self) -> u64;

    /// How many of its processes the host has killed for memory.
    fn oom_kills(&self) -> u64;

    /// A limit at which the host has killed or refused some part of the sandbox.
    fn breach(&self) -> Option<Breach>;

    /// What the runtime and the guest have said about their own failures since the last call.
    fn diagnostics(&self) -> String;

    /// Ends every process and removes every trace, going on past failures.
    async fn destroy(self: Box<Self>) -> Result<(), Error>;
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Writes past the test runner, which would hide the output of a test that passes.
#[cfg(test)]
fn report_skipped(reason: &str) {
    use std::io::Write;
    let test = std::thread::current();
    writeln!(io::stderr(), "SKIPPED: {}, as {reason}", test.name().unwrap_or("a test")).unwrap();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_needs_its_build_and_every_cpu_feature_that_it_saw() {
        let on = |build: &str, features: &[&str]| Fingerprint {
            runtime: "gvisor".into(),
            build: build.into(),
            architecture: "x86_64".into(),
            cpu_features: features.iter().map(|feature| feature.to_string()).collect(),
            machine: Some("one".into()),
        };
        let image = on("a", &["avx"]);
        assert_eq!(image.mismatch(&on("a", &["avx", "avx2"])), None);
        assert_eq!(image.mismatch(&on("a", &["sse2"])).unwrap(), "it needs the CPU feature avx");
        assert!(image.mismatch(&on("b", &["avx"])).unwrap().contains("another build"));
        let other = Fingerprint { machine: Some("another".into()), ..image.clone() };
        assert_eq!(image.mismatch(&other).unwrap(), "it was taken on one, and this is another");
    }
}
