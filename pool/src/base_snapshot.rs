//! This module takes a base snapshot of a sandbox, and restores copies of it. Restoring a copy is how a pool starts a
//! sandbox quickly. `snapshot_point` decides whether the program is already running in the snapshot.

use std::path::Path;
use std::sync::Arc;

use hearth_link::hooks::Finding;
use hearth_link::message::Request;

use crate::host::Host;
use crate::sandbox::{EXIT_NOTICE_DELAY, Sandbox, StartMode};
use crate::snapshot_point::{SnapshotPoint, SnapshotSetting, SnapshotTiming};
use crate::spec::{LaunchSpec, Pinned, Protocol, SandboxName};
use crate::startup::{
    StartError, await_lambda_runtime, await_port, call_after_restore, enable_sudo, run_start_command, run_startup,
    start_program, warm_up,
};

/// The image of a base snapshot, on disk and ready to be restored.
#[derive(Clone)]
pub struct SnapshotImage {
    /// The image's folder.
    pub files: Pinned,
    pub taken: SnapshotTiming,
}

/// The result of an attempt to take a base snapshot.
pub enum SnapshotOutcome {
    /// The snapshot was taken at this point.
    Snapshot(SnapshotPoint),
    /// No snapshot was taken, because the program listens on this port instead of the one in its spec.
    OtherPort(u16),
}

impl Host {
    /// Writes a base snapshot into the empty folder `image`, and returns the point at which it was taken.
    pub async fn take_base_snapshot(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        setting: SnapshotSetting,
        image: &Path,
    ) -> Result<SnapshotPoint, StartError> {
        let finds_port = false;
        match self.take_base_snapshot_or_find_port(spec, setting, image, finds_port).await? {
            SnapshotOutcome::Snapshot(point) => Ok(point),
            SnapshotOutcome::OtherPort(_) => {
                Err(StartError::Host("a port was found, though none was looked for".into()))
            }
        }
    }

    /// Writes a base snapshot into the empty folder `image`. With `finds_port`, a program that listens on a single port
    /// other than the spec's is not snapshotted, and that port is returned instead.
    pub async fn take_base_snapshot_or_find_port(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        setting: SnapshotSetting,
        image: &Path,
        finds_port: bool,
    ) -> Result<SnapshotOutcome, StartError> {
        let point = match SnapshotPoint::from_settings(setting, spec.after_restore.is_some()) {
            // In this case alone, there is nothing to learn from running the program.
            Some(point) if point.taken == SnapshotTiming::BeforeStart && !finds_port => point,
            configured_point => match self.snapshot_after_start(spec, configured_point, image, finds_port).await? {
                SnapshotOutcome::Snapshot(point) => point,
                other_port => return Ok(other_port),
            },
        };
        if point.taken == SnapshotTiming::BeforeStart {
            self.snapshot_before_start(spec, image).await?;
        }
        finish_image(image).await?;
        Ok(SnapshotOutcome::Snapshot(point))
    }

    /// Runs the program in a new sandbox. Without a `configured_point`, the program's random draws are monitored, and
    /// they decide the point. `image` is written only if the point is after the program's start.
    async fn snapshot_after_start(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        configured_point: Option<SnapshotPoint>,
        image: &Path,
        finds_port: bool,
    ) -> Result<SnapshotOutcome, StartError> {
        let sandbox = Sandbox::spawn(self, spec, SandboxName::fresh(), StartMode::Boot);
        let steps = async {
            if configured_point.is_none() {
                sandbox.ask_with_timeout::<()>(&Request::Monitor).await?;
            }
            tokio::select! {
                started = start_program(&sandbox, spec) => started?,
                Some(port) = await_other_port(&sandbox, spec), if finds_port => {
                    return Ok(SnapshotOutcome::OtherPort(port));
                }
            }
            warm_up(&sandbox, spec).await?;
            sandbox.ask_with_timeout::<()>(&Request::AwaitSettled).await?;

            let point = match configured_point {
                Some(point) => {
                    sandbox.halt().await?;
                    point
                }
                None => {
                    let findings: Vec<Finding> = sandbox.ask_with_timeout(&Request::HaltAndInspect).await?;
                    SnapshotPoint::from_findings(&findings)
                }
            };
            if point.taken == SnapshotTiming::AfterStart {
                save_image(&sandbox, image).await?;
            }
            Ok(SnapshotOutcome::Snapshot(point))
        };
        let outcome = run_startup(&sandbox, steps).await?;
        sandbox.destroy().await;
        Ok(outcome)
    }

    /// Writes into `image` a snapshot of a sandbox whose program is prepared, but has not been started.
    async fn snapshot_before_start(self: &Arc<Self>, spec: &LaunchSpec, image: &Path) -> Result<(), StartError> {
        let sandbox = Sandbox::spawn(self, spec, SandboxName::fresh(), StartMode::Boot);
        let steps = async {
            enable_sudo(&sandbox, spec).await?;
            sandbox.ask_with_timeout::<()>(&Request::Prepare(spec.program.clone())).await?;
            sandbox.halt().await?;
            save_image(&sandbox, image).await
        };
        run_startup(&sandbox, steps).await?;
        sandbox.destroy().await;
        Ok(())
    }

    /// Restores a copy of a base snapshot, and makes the copy ready for its first request.
    pub async fn restore(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        image: SnapshotImage,
        name: SandboxName,
    ) -> Result<Sandbox, StartError> {
        // The image holds the current guest, as a base snapshot of any other guest is rebuilt and never restored.
        let mode = StartMode::Restore(image.files);
        let sandbox = Sandbox::spawn(self, spec, name, mode);
        run_startup(&sandbox, prepare_copy(&sandbox, spec, image.taken)).await?;
        if image.taken == SnapshotTiming::AfterStart {
            sandbox.prefault_connection();
        }
        Ok(sandbox)
    }

    /// Checks that a copy of a base snapshot accepts connections and stays alive. The copy is then destroyed.
    pub async fn verify_base_snapshot(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        image: SnapshotImage,
    ) -> Result<(), StartError> {
        let sandbox = self.restore(spec, image, SandboxName::fresh()).await?;
        let steps = async {
            await_port(&sandbox, spec).await?;
            // A timer that fell due during the snapshot may end the program just after it has accepted a connection.
            tokio::time::sleep(EXIT_NOTICE_DELAY).await;
            Ok(())
        };
        run_startup(&sandbox, steps).await.map_err(|error| match error {
            StartError::Function { cause, output } => {
                StartError::Function { cause: format!("in a trial copy of its snapshot, {cause}"), output }
            }
            host_error => host_error,
        })?;
        sandbox.destroy().await;
        Ok(())
    }
}

async fn save_image(sandbox: &Sandbox, image: &Path) -> Result<(), String> {
    sandbox.save_memory(image).await?;
    hearth_runtime::image::repair(image).await.map_err(|error| error.to_string())
}

/// Makes a restored copy ready for requests. If the snapshot was taken before the program's start, this starts it.
async fn prepare_copy(sandbox: &Sandbox, spec: &LaunchSpec, taken: SnapshotTiming) -> Result<(), String> {
    let must_start_program = taken == SnapshotTiming::BeforeStart;
    if must_start_program && spec.protocol.is_long_running() {
        let is_lambda = matches!(spec.protocol, Protocol::Lambda { .. });
        sandbox.ask_with_timeout::<()>(&Request::StartPrepared { is_lambda }).await?;
    }
    sandbox.end_with_program();

    let is_copy = true;
    await_lambda_runtime(sandbox, spec, is_copy).await?;
    if must_start_program {
        run_start_command(sandbox, spec).await?;
        await_port(sandbox, spec).await?;
        warm_up(sandbox, spec).await?;
    }
    call_after_restore(sandbox, spec).await
}

/// Waits until an HTTP program listens on a single port other than the spec's, and returns that port. Returns `None`
/// for any other protocol, or if the guest cannot be asked.
async fn await_other_port(sandbox: &Sandbox, spec: &LaunchSpec) -> Option<u16> {
    let Protocol::Http { port } = spec.protocol else { return None };
    sandbox.ask(&Request::AwaitOtherPort(port)).await.ok()
}

/// Finishes the files of a captured image, which must be done before the image is restored.
async fn finish_image(image: &Path) -> Result<(), StartError> {
    let image = image.to_owned();
    let outcome = match tokio::task::spawn_blocking(move || hearth_runtime::image::apply_diff(&image)).await {
        Ok(outcome) => outcome,
        Err(join_error) => Err(join_error.into()),
    };
    outcome.map_err(|error| StartError::Host(format!("the snapshot could not be written: {error}")))
}
