//! Takes a base snapshot, and restores copies of it.

use std::path::Path;
use std::sync::Arc;

use hearth_link::handshake::GUEST_VERSION;
use hearth_link::hooks::Finding;
use hearth_link::message::Request;
use hyper::Method;

use crate::launch::{await_port, await_runtime, call, prepare, start_program};
use crate::sandbox::Birth;
use crate::{Blueprint, Host, Name, Pinned, Protocol, Sandbox, SnapshotPoint, SnapshotSetting, StartError, Taken};

/// A base snapshot that is ready to be restored.
#[derive(Clone)]
pub struct BaseImage {
    pub files: Pinned,
    pub taken: Taken,
}

pub enum Baked {
    Snapshot(SnapshotPoint),
    /// No snapshot was taken, because the program listens on this port and not on its own.
    OtherPort(u16),
}

impl Host {
    /// Writes a base snapshot into the empty folder `image`.
    pub async fn bake(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        setting: SnapshotSetting,
        image: &Path,
    ) -> Result<SnapshotPoint, StartError> {
        match self.bake_or_find_port(blueprint, setting, image, false).await? {
            Baked::Snapshot(point) => Ok(point),
            Baked::OtherPort(_) => Err(StartError::Host("a port was found, though none was looked for".into())),
        }
    }

    /// With `finds_port`, it stops at a program that listens on a single other port than its own.
    pub async fn bake_or_find_port(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        setting: SnapshotSetting,
        image: &Path,
        finds_port: bool,
    ) -> Result<Baked, StartError> {
        let point = match SnapshotPoint::from_settings(setting, blueprint.after_restore.is_some()) {
            Some(point) if point.taken == Taken::BeforeStart && !finds_port => point,
            fixed => match self.bake_after_start(blueprint, fixed, image, finds_port).await? {
                Baked::Snapshot(point) => point,
                other_port => return Ok(other_port),
            },
        };
        if point.taken == Taken::BeforeStart {
            self.bake_before_start(blueprint, image).await?;
        }
        let image = image.to_owned();
        let settled = tokio::task::spawn_blocking(move || hearth_runtime::image::apply_diff(&image)).await;
        settled
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| StartError::Host(format!("the snapshot could not be written: {error}")))?;
        Ok(Baked::Snapshot(point))
    }

    /// Starts the program, and decides on the point unless that is `fixed`. It writes `image` only for `AfterStart`.
    async fn bake_after_start(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        fixed: Option<SnapshotPoint>,
        image: &Path,
        finds_port: bool,
    ) -> Result<Baked, StartError> {
        let sandbox = Sandbox::spawn(self, blueprint, Name::fresh(), Birth::Boot);
        let steps = async {
            if fixed.is_none() {
                sandbox.ask_in_time::<()>(&Request::Monitor).await?;
            }
            tokio::select! {
                started = start_program(&sandbox, blueprint) => started?,
                Some(port) = await_other_port(&sandbox, blueprint), if finds_port => return Ok(Baked::OtherPort(port)),
            }
            warm_up(&sandbox, blueprint).await?;
            sandbox.ask_in_time::<()>(&Request::AwaitSettled).await?;
            let point = match fixed {
                Some(point) => sandbox.halt().await.map(|()| point)?,
                None => {
                    SnapshotPoint::from_findings(&sandbox.ask_in_time::<Vec<Finding>>(&Request::HaltAndInspect).await?)
                }
            };
            if point.taken == Taken::AfterStart {
                sandbox.save_memory(image).await?;
            }
            Ok(Baked::Snapshot(point))
        };
        let baked = prepare(&sandbox, steps).await?;
        sandbox.destroy().await;
        Ok(baked)
    }

    async fn bake_before_start(self: &Arc<Self>, blueprint: &Blueprint, image: &Path) -> Result<(), StartError> {
        let sandbox = Sandbox::spawn(self, blueprint, Name::fresh(), Birth::Boot);
        let steps = async {
            sandbox.ask_in_time::<()>(&Request::Prepare(blueprint.program.clone())).await?;
            sandbox.halt().await?;
            sandbox.save_memory(image).await
        };
        prepare(&sandbox, steps).await?;
        sandbox.destroy().await;
        Ok(())
    }

    /// Restores a copy of a base snapshot, and makes it ready for its first request.
    pub async fn restore(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        image: BaseImage,
        name: Name,
    ) -> Result<Sandbox, StartError> {
        // A base snapshot of another guest is rebuilt, and never restored.
        let birth = Birth::Restore { image: image.files, guest_version: GUEST_VERSION };
        let sandbox = Sandbox::spawn(self, blueprint, name, birth);
        let steps = async {
            let starts_program = image.taken == Taken::BeforeStart;
            if starts_program && matches!(blueprint.protocol, Protocol::Http { .. } | Protocol::Lambda { .. }) {
                let is_lambda = matches!(blueprint.protocol, Protocol::Lambda { .. });
                sandbox.ask_in_time::<()>(&Request::StartPrepared { is_lambda }).await?;
            }
            sandbox.supervise();
            await_runtime(&sandbox, blueprint, true).await?;
            if starts_program {
                await_port(&sandbox, blueprint).await?;
                warm_up(&sandbox, blueprint).await?;
            }
            match &blueprint.after_restore {
                Some(path) => call(&sandbox, blueprint, "after_restore", Method::POST, path).await,
                None => Ok(()),
            }
        };
        prepare(&sandbox, steps).await?;
        if image.taken == Taken::AfterStart {
            sandbox.rehearse();
        }
        Ok(sandbox)
    }

    /// Shows that a copy of a base snapshot takes connections and lives on, and destroys it.
    pub async fn prove(self: &Arc<Self>, blueprint: &Blueprint, image: BaseImage) -> Result<(), StartError> {
        let sandbox = self.restore(blueprint, image, Name::fresh()).await?;
        let steps = async {
            await_port(&sandbox, blueprint).await?;
            // A timer that fell due during the snapshot may end the program just after it has accepted.
            tokio::time::sleep(crate::sandbox::DYING).await;
            Ok(())
        };
        prepare(&sandbox, steps).await.map_err(|error| match error {
            StartError::Function { cause, output } => {
                StartError::Function { cause: format!("in a trial copy of its snapshot, {cause}"), output }
            }
            host_error => host_error,
        })?;
        sandbox.destroy().await;
        Ok(())
    }
}

async fn await_other_port(sandbox: &Sandbox, blueprint: &Blueprint) -> Option<u16> {
    let Protocol::Http { port } = blueprint.protocol else { return None };
    sandbox.ask(&Request::AwaitOtherPort(port)).await.ok()
}

async fn warm_up(sandbox: &Sandbox, blueprint: &Blueprint) -> Result<(), String> {
    for path in &blueprint.warmup {
        call(sandbox, blueprint, "warmup", Method::GET, path).await?;
    }
    Ok(())
}
