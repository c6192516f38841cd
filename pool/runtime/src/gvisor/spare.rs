//! A `runsc restore` that has made its processes, and waits in a hook for its layers and its image. It has run no guest,
//! so it can become any org's sandbox.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::instance::GvisorInstance;
use super::runsc::{self, DEADLINE};
use super::{attach, bundle};
use crate::cgroup::Cgroup;
use crate::process::Process;
use crate::{Error, Instance, Spec, blocking, console, during};

/// It says that it waits, and succeeds on a line from `gate`. Opening that for writing too keeps the second open from
/// blocking; then, if the server is gone, the read fails. It kills runsc, whose process group it is in, as that would
/// clear up only some of what is frozen.
const HOOK: &str = "exec 3<>gate 4<gate 3>&- && echo 1<>waiting && read -r line <&4 || kill -9 0";
const VACANT: &str = "vacant";
const IMAGE: &str = "image";

/// What runsc fixes before the hook.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    layers: usize,
    disk_bytes: u64,
    memory_bytes: u64,
}

impl Shape {
    pub fn of(spec: &Spec) -> Self {
        Self { layers: spec.layers.len(), disk_bytes: spec.limits.disk_bytes, memory_bytes: spec.limits.memory_bytes }
    }
}

pub struct Spare {
    instance: GvisorInstance,
    gate: Option<File>,
    runsc: Option<Arc<Process>>,
    /// Until it has been awaited.
    ending: Option<JoinHandle<Result<(), Error>>>,
}

impl Spare {
    /// Returns once it waits, frozen.
    pub async fn start(sandboxes: &Path, toolkit: &Path, parent: &Cgroup, shape: Shape) -> Result<Self, Error> {
        // As long as a sandbox's id, since runsc matches them by prefix.
        let name = format!("sp-{:016x}", rand::random::<u64>());
        let instance = GvisorInstance::new(toolkit.into(), sandboxes.join(&name), parent);
        let mut spare = Self { instance, gate: None, runsc: None, ending: None };
        match spare.launch(shape).await {
            Ok(()) => Ok(spare),
            Err(error) => Err(spare.abandon(error).await),
        }
    }

    async fn launch(&mut self, shape: Shape) -> Result<(), Error> {
        let folder = self.instance.folder.clone();
        let contents = bundle::Contents {
            layers: vec![folder.join(VACANT); shape.layers],
            disk_bytes: shape.disk_bytes,
            memory_bytes: shape.memory_bytes,
            guest_version: hearth_link::handshake::GUEST_VERSION,
            hook: Some(json!({"path": "/bin/sh", "args": ["sh", "-c", HOOK]})),
        };
        let mut command = self.instance.prepare(contents).await?;
        let make_entries = || {
            fs::create_dir(folder.join(VACANT))?;
            let fifo =
                |name| console::make_fifo(&folder.join(name)).and_then(|()| console::open_fifo(&folder.join(name)));
            io::Result::Ok((fifo("gate")?, pipe::Receiver::from_file(fifo("waiting")?)?))
        };
        let (gate, mut waiting) = make_entries().map_err(during("prepare a spare sandbox's folder"))?;
        self.gate = Some(gate);

        command.args(["restore", "--detach", "--image-path"]).arg(folder.join(IMAGE)).arg(self.instance.name());
        let child = command.spawn().map_err(during("run runsc"))?;
        self.runsc = child.id().and_then(|pid| Process::of_child(pid).ok()).map(Arc::new);
        let ending = self.ending.insert(tokio::spawn(runsc::outcome(child, "runsc restore")));
        let waits = tokio::select! {
            outcome = ending => Err(outcome),
            said = timeout(DEADLINE, waiting.read_u8()) => Ok(said.unwrap_or_else(|late| Err(late.into()))),
        };
        match waits {
            Ok(said) => {
                said.map_err(during("wait for runsc's hook"))?;
                self.instance.hold_processes()?;
                self.instance.freeze().await
            }
            Err(outcome) => {
                self.ending = None;
                outcome.map_err(during("wait for runsc"))??;
                Err(during("hold runsc back")(io::ErrorKind::Unsupported))
            }
        }
    }

    pub fn is_alive(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| !ending.is_finished()) && self.instance.pulse().is_alive()
    }

    pub async fn restore(mut self, spec: &Spec, image: &Path) -> Result<GvisorInstance, Error> {
        match self.release(spec, image.into()).await {
            Ok(()) => Ok(self.instance),
            Err(error) => Err(self.abandon(error).await),
        }
    }

    async fn release(&mut self, spec: &Spec, image: PathBuf) -> Result<(), Error> {
        let gone = || during("use a spare sandbox")(io::ErrorKind::NotFound);
        let (runsc, gofer) = self.runsc.clone().zip(self.instance.gofer()).ok_or_else(gone)?;
        self.instance.thaw().await?;
        let folder = self.instance.folder.clone();
        let layers = spec.layers.clone();
        let furnish = blocking(move || {
            std::os::unix::fs::symlink(image, folder.join(IMAGE))?;
            attach::attach([&runsc, &gofer], &folder.join(VACANT), &layers, &bundle::layer_places(layers.len()))
        });
        let (furnished, claimed) = tokio::join!(furnish, self.instance.claim(spec));
        claimed.and(furnished.map_err(during("mount layers into a spare sandbox")))?;

        self.gate.as_ref().ok_or_else(gone)?.write_all(b"\n").map_err(during("let runsc go on"))?;
        let outcome = self.await_runsc().await;
        self.instance.conclude(outcome, spec)
    }

    async fn await_runsc(&mut self) -> Result<(), Error> {
        let Some(mut ending) = self.ending.take() else { return Ok(()) };
        let outcome = timeout(DEADLINE, &mut ending).await;
        ending.abort();
        outcome.map_err(during("wait for runsc"))?.map_err(during("wait for runsc"))?
    }

    async fn abandon(self, error: Error) -> Error {
        self.clear().await;
        error
    }

    pub async fn clear(mut self) {
        self.instance.kill();
        self.gate = None;
        let _ = self.instance.thaw().await;
        let _ = self.await_runsc().await;
        self.instance.clear().await;
    }
}
