//! This module is the part of a sandbox's task that connects the link to the guest's socket. No socket survives a
//! capture, so the link is disconnected before each capture and connected again after it. Its streams carry on.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use hearth_link::Violation;
use hearth_link::handshake::{self, Hello, Incarnation, Welcome};
use hearth_runtime::Instance;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::SandboxTask;
use super::memory::IMAGE_HEADROOM_TIME;
use crate::sandbox::egress;
use crate::sandbox::guest::GUEST_TIMEOUT;
use crate::sandbox::output::Recording;

/// The task that moves the link's bytes to and from the socket.
pub(super) struct Pump {
    /// Dropping this sender makes the task stop and return the socket.
    stop: oneshot::Sender<()>,
    pub task: JoinHandle<Result<UnixStream, Violation>>,
}

impl Pump {
    /// Stops the pump, and waits until the guest has closed its end of the socket too.
    async fn disconnect(self) -> io::Result<()> {
        drop(self.stop);
        let mut socket = self.task.await?.map_err(io::Error::other)?;

        // The guest closes its end when it sees ours closed. Whatever it sends until then, it will send again.
        socket.shutdown().await?;
        match tokio::io::copy(&mut socket, &mut tokio::io::sink()).await {
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Err(error),
            _ => Ok(()),
        }
    }
}

/// The result of a capture that the sandbox has survived.
pub(super) struct Captured {
    /// The pump of the new connection to the guest.
    pub pump: Pump,
    /// Whether the image was written.
    pub outcome: Result<(), String>,
}

impl SandboxTask {
    /// Connects to the guest for the first time, and gives it the certificates for egress unless it already has them.
    pub(super) async fn connect(&self, instance: &dyn Instance) -> Result<Pump, String> {
        let (socket, hello) = self.handshake(instance).await?;
        // The link is new. What a restored guest says it has received is about the link of the sandbox that was saved.
        let received_by_guest = 0;
        let pump = self.spawn_pump(socket, received_by_guest)?;

        if let Some(egress) = &self.egress
            && egress.roots().digest != hello.roots
        {
            let sent = within_guest_timeout(egress::send_roots(&self.channels.link, egress.roots())).await;
            sent.map_err(|error| format!("the guest did not take its certificates: {error}"))?;
        }
        Ok(pump)
    }

    /// Disconnects from the guest, writes the sandbox's image, and connects again. An error means that the sandbox is
    /// lost. A failure that only spoils the image is returned in [`Captured::outcome`].
    pub(super) async fn capture(
        &mut self,
        instance: &dyn Instance,
        pump: Pump,
        recording: Recording,
        image: &Path,
    ) -> Result<Captured, String> {
        self.raise_headroom(instance, IMAGE_HEADROOM_TIME).await;
        let disconnected = within_guest_timeout(async {
            // Output that stayed in a pipe would be logged again by every copy.
            recording.finish().await;
            pump.disconnect().await
        });
        disconnected.await.map_err(|error| format!("the guest did not stop for a snapshot: {error}"))?;

        let outcome = instance.capture(image).await.map_err(|error| error.to_string());
        instance.limit_cpu(self.runtime_spec.limits.cpus).map_err(|error| error.to_string())?;

        let (socket, hello) = self.handshake(instance).await?;
        let pump = self.spawn_pump(socket, hello.received)?;
        Ok(Captured { pump, outcome })
    }

    /// Opens a socket to the guest, and tells the guest its identity, the time and a fresh random seed.
    async fn handshake(&self, instance: &dyn Instance) -> Result<(UnixStream, Hello), String> {
        let exchange = async {
            let mut socket = instance.connect().await.map_err(|error| error.to_string())?;
            let identity = &self.runtime_spec.identity;
            let welcome = Welcome {
                incarnation: Incarnation { sandbox: identity.id.clone(), epoch: identity.epoch },
                received: self.channels.link.received(),
                time: SystemTime::now(),
                seed: rand::random(),
            };
            let (version, hello) =
                handshake::welcome(&mut socket, &welcome).await.map_err(|error| error.to_string())?;
            self.channels.guest_version.store(version, Ordering::Relaxed);
            Ok((socket, hello))
        };
        tokio::select! {
            () = instance.died() => Err("its process ended".to_owned()),
            outcome = timeout(GUEST_TIMEOUT, exchange) => {
                outcome.unwrap_or_else(|_| Err("the guest did not answer".into()))
            }
        }
    }

    /// Starts to pump the link over `socket`. Sending resumes after what the guest has already received.
    fn spawn_pump(&self, mut socket: UnixStream, received_by_guest: u64) -> Result<Pump, String> {
        // This second handle lets a caller's thread write to the socket itself, without waking the pump's thread.
        let shortcut = socket.as_fd().try_clone_to_owned().map_err(|error| format!("cannot use the link: {error}"))?;
        let shortcut = std::os::unix::net::UnixStream::from(shortcut);

        let link = self.channels.link.clone();
        let (stop, stopped) = oneshot::channel();
        let task = self.host.spawn(async move {
            tokio::select! {
                biased;
                outcome = link.pump_with_shortcut(&mut socket, shortcut, received_by_guest) => outcome?,
                _ = stopped => {}
            }
            Ok(socket)
        });
        Ok(Pump { stop, task })
    }
}

/// Runs `step`, and fails it if it takes longer than `GUEST_TIMEOUT`.
async fn within_guest_timeout(step: impl Future<Output = io::Result<()>>) -> io::Result<()> {
    timeout(GUEST_TIMEOUT, step).await?
}
