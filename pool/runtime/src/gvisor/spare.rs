//! Starts a spare, and later turns it into a sandbox.
//!
//! A spare is a `runsc restore` that has started the sentry and the gofer, and then waits in an OCI hook for its layers
//! and its image. No guest has run in a spare, so it can become any org's sandbox.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::attach::attach_layers;
use super::bundle::Bundle;
use super::instance::GvisorInstance;
use super::runsc::{self, COMMAND_TIMEOUT};
use crate::cgroup::Cgroup;
use crate::error::during;
use crate::process::Process;
use crate::{Error, Instance, Spec, blocking, console};

/// The shell script of the hook that holds runsc back. Its steps are:
///
/// 1. Open the FIFO `gate` for reading. Opening it for writing too, for a moment, keeps that from blocking.
/// 2. Write a line to the FIFO `waiting`, to tell the server that the spare is ready.
/// 3. Read a line from `gate` and succeed, which lets runsc continue. If the server has gone, the read fails.
/// 4. After any failure, kill the process group, which includes runsc. If runsc saw the hook fail, it would clean up
///    only part of the frozen sandbox.
const HOOK: &str = "exec 3<>gate 4<gate 3>&- && echo 1<>waiting && read -r line <&4 || kill -9 0";
const GATE_FIFO: &str = "gate";
const WAITING_FIFO: &str = "waiting";
/// The empty folder that is mounted in place of each layer until the spare is used.
const LAYER_PLACEHOLDER: &str = "vacant";
/// The image path that runsc is given. It becomes a symbolic link to the real image when the spare is used.
const IMAGE_LINK: &str = "image";

/// The settings that runsc applies before the hook. A spare can serve only a restore that has the same key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SpareKey {
    layer_count: usize,
    disk_bytes: u64,
    memory_bytes: u64,
}

impl SpareKey {
    pub fn of(spec: &Spec) -> Self {
        Self {
            layer_count: spec.layers.len(),
            disk_bytes: spec.limits.disk_bytes,
            memory_bytes: spec.limits.memory_bytes,
        }
    }
}

/// A frozen `runsc restore` that waits for its layers and its image.
pub struct Spare {
    instance: GvisorInstance,
    /// The server's end of the FIFO that the hook reads. A line lets runsc continue, and closing the FIFO kills runsc.
    gate: Option<File>,
    /// The runsc process, or `None` if it has not started or could not be opened.
    runsc: Option<Arc<Process>>,
    /// The task that waits for runsc to exit. This is `None` once the task's result has been taken.
    runsc_exit: Option<JoinHandle<Result<(), Error>>>,
}

impl Spare {
    /// Starts a spare, and returns once it is frozen in its hook.
    pub async fn start(sandboxes: &Path, toolkit: &Path, parent_cgroup: &Cgroup, key: SpareKey) -> Result<Self, Error> {
        // The name is as long as a sandbox's id, because runsc matches names by prefix.
        let name = format!("sp-{:016x}", rand::random::<u64>());
        let instance = GvisorInstance::new(toolkit.into(), sandboxes.join(&name), parent_cgroup);

        let mut spare = Self { instance, gate: None, runsc: None, runsc_exit: None };
        if let Err(error) = spare.run_until_hook(key).await {
            spare.discard().await;
            return Err(error);
        }
        Ok(spare)
    }

    /// Starts `runsc restore`, waits until it has reached the hook, and freezes it there.
    async fn run_until_hook(&mut self, key: SpareKey) -> Result<(), Error> {
        let folder = self.instance.folder.clone();
        let bundle = Bundle {
            layers: vec![folder.join(LAYER_PLACEHOLDER); key.layer_count],
            disk_bytes: key.disk_bytes,
            memory_bytes: key.memory_bytes,
            guest_version: hearth_link::handshake::GUEST_VERSION,
            hook: Some(json!({"path": "/bin/sh", "args": ["sh", "-c", HOOK]})),
        };
        let mut command = self.instance.prepare(bundle).await?;
        let (gate, mut waiting) = create_spare_files(&folder).map_err(during("prepare a spare sandbox's folder"))?;
        self.gate = Some(gate);

        command.args(["restore", "--detach", "--image-path"]).arg(folder.join(IMAGE_LINK)).arg(self.instance.name());
        let child = command.spawn().map_err(during("run runsc"))?;
        self.runsc = child.id().and_then(|pid| Process::open_child(pid).ok()).map(Arc::new);
        let runsc_exit = self.runsc_exit.insert(tokio::spawn(runsc::wait(child, "runsc restore")));

        tokio::select! {
            exited = runsc_exit => {
                self.runsc_exit = None;
                exited.map_err(during("wait for runsc"))??;
                // runsc succeeded without waiting in the hook, so spares cannot work with this version.
                Err(during("hold runsc back")(io::ErrorKind::Unsupported))
            }
            ready = wait_for_hook(&mut waiting) => {
                ready.map_err(during("wait for runsc's hook"))?;
                self.instance.open_main_processes()?;
                self.instance.freeze().await
            }
        }
    }

    /// Returns whether runsc, the sentry and the gofer are all still there.
    pub fn is_alive(&self) -> bool {
        let runsc_is_running = self.runsc_exit.as_ref().is_some_and(|exit| !exit.is_finished());
        runsc_is_running && self.instance.liveness().is_alive()
    }

    /// Turns the spare into the sandbox `spec`, restored from `image`. On failure, the spare is destroyed.
    pub async fn restore(mut self, spec: &Spec, image: &Path) -> Result<GvisorInstance, Error> {
        if let Err(error) = self.continue_restore(spec, image.into()).await {
            self.discard().await;
            return Err(error);
        }
        Ok(self.instance)
    }

    /// Gives the spare its layers, its image and its identity, and then lets runsc finish.
    async fn continue_restore(&mut self, spec: &Spec, image: PathBuf) -> Result<(), Error> {
        let spare_is_gone = || during("use a spare sandbox")(io::ErrorKind::NotFound);
        let runsc = self.runsc.clone().ok_or_else(spare_is_gone)?;
        let gofer = self.instance.gofer().ok_or_else(spare_is_gone)?;
        self.instance.thaw().await?;

        let folder = self.instance.folder.clone();
        let layers = spec.layers.clone();
        let attaching = blocking(move || {
            std::os::unix::fs::symlink(image, folder.join(IMAGE_LINK))?;
            attach_layers(&runsc, &gofer, &folder.join(LAYER_PLACEHOLDER), &layers)
        });
        let (attached, assigned) = tokio::join!(attaching, self.instance.assign(spec));
        assigned?;
        attached.map_err(during("mount layers into a spare sandbox"))?;

        let mut gate = self.gate.as_ref().ok_or_else(spare_is_gone)?;
        gate.write_all(b"\n").map_err(during("let runsc go on"))?;
        let runsc_result = self.wait_for_runsc().await;
        self.instance.finish_start(runsc_result, spec)
    }

    /// Waits for runsc to exit, and kills it after the timeout. Succeeds at once if runsc was never started, or has
    /// been waited for already.
    async fn wait_for_runsc(&mut self) -> Result<(), Error> {
        let Some(mut runsc_exit) = self.runsc_exit.take() else { return Ok(()) };
        let waited = timeout(COMMAND_TIMEOUT, &mut runsc_exit).await;
        // Aborting the task drops its child process, which kills a runsc that is still running.
        runsc_exit.abort();

        let joined = waited.map_err(during("wait for runsc"))?;
        joined.map_err(during("wait for runsc"))?
    }

    /// Destroys the spare, and only logs a failure.
    pub async fn discard(mut self) {
        self.instance.kill();
        // With the gate closed, the hook kills runsc as soon as it is thawed.
        self.gate = None;
        let _ = self.instance.thaw().await;
        let _ = self.wait_for_runsc().await;
        self.instance.discard().await;
    }
}

/// Creates the layers' placeholder and the hook's FIFOs. Returns the server's ends of `gate` and of `waiting`.
fn create_spare_files(folder: &Path) -> io::Result<(File, pipe::Receiver)> {
    fs::create_dir(folder.join(LAYER_PLACEHOLDER))?;
    let gate = create_fifo(&folder.join(GATE_FIFO))?;
    let waiting = create_fifo(&folder.join(WAITING_FIFO))?;
    Ok((gate, pipe::Receiver::from_file(waiting)?))
}

fn create_fifo(path: &Path) -> io::Result<File> {
    console::make_fifo(path)?;
    console::open_fifo(path)
}

/// Waits until the hook reports that it is ready.
async fn wait_for_hook(waiting: &mut pipe::Receiver) -> io::Result<()> {
    timeout(COMMAND_TIMEOUT, waiting.read_u8()).await??;
    Ok(())
}
