//! Runs sandboxes on gVisor or Firecracker, behind the traits [`Runtime`] and [`Instance`].
//!
//! A runtime knows how to isolate, freeze and capture a sandbox. It does not know what runs inside, or where images are
//! stored. The traits assume only what a microVM can offer too:
//!
//! - A sandbox's layers are fixed when it boots.
//! - The only way into a sandbox is one Unix socket, which must be closed for a capture.
//! - An *image*, which is the result of a capture, is a folder of files.

mod cgroup;
mod console;
mod cpu;
mod cpu_use;
mod error;
mod fingerprint;
pub mod firecracker;
mod freezer;
pub mod gvisor;
pub mod image;
mod leftovers;
mod parent_cgroup;
mod placement;
mod process;
mod process_tree;
mod reaper;
mod record;
mod socket_folder;
mod sparse;
mod spec;
mod traits;

use std::io;

pub use cgroup::Enforcement;
pub use cpu_use::{CpuMeter, idle_cpu_time, server_cpu_time};
pub use error::{Breach, Error};
pub use fingerprint::Fingerprint;
pub use placement::{Placement, host_cores};
pub use process::Liveness;
pub use socket_folder::{SingleListener, SocketFolder};
pub use sparse::extents;
pub use spec::{Identity, LAYER_IMAGE, Limits, Options, Spec};
pub use traits::{Instance, Runtime};

/// Runs `work` on tokio's pool of blocking threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Says that the current test was skipped. This writes to stderr directly, because the test runner hides what a passing
/// test prints.
#[cfg(test)]
fn report_skipped(reason: &str) {
    use std::io::Write;
    let test = std::thread::current();
    writeln!(io::stderr(), "SKIPPED: {}, as {reason}", test.name().unwrap_or("a test")).unwrap();
}
