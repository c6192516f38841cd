//! This module has the ways to start a sandbox without a base snapshot: boot a new one, wake a kept one from its
//! memory, boot on a kept one's files, or adopt one that an earlier server left running.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_link::changes::Summary;
use hearth_link::message::Channel;
use hearth_link::message::Refusal;
use hearth_runtime::Instance;
use tokio::time::timeout;

use crate::host::Host;
use crate::sandbox::{Sandbox, StartMode, WorkError};
use crate::size::format_size;
use crate::spec::{LaunchSpec, Pinned, SandboxName};
use crate::startup::{StartError, call_after_restore, launch_program, run_start_command, run_startup, start_program};

/// Why a sandbox is booted on saved files.
#[derive(Debug, Clone, Copy)]
pub enum BootReason {
    /// If the files keep the program from serving, the sandbox still runs, so that the user can repair them.
    Continue,
    /// The sandbox is to run a new version, so the boot fails unless the program serves.
    Upgrade,
}

impl Host {
    /// Boots a sandbox, starts the program, and waits until the program is ready for requests.
    pub async fn boot(self: &Arc<Self>, spec: &LaunchSpec, name: SandboxName) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, spec, name, StartMode::Boot);
        run_startup(&sandbox, start_program(&sandbox, spec)).await?;
        Ok(sandbox)
    }

    /// Restores a kept sandbox as it was saved, whatever its program was doing.
    ///
    /// Set `is_copy` if the image was taken of a different sandbox. The program then gets its `after_restore` request.
    pub async fn wake(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        image: Pinned,
        guest_version: u16,
        name: SandboxName,
        is_copy: bool,
    ) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, spec, name, StartMode::Wake { image, guest_version });
        let steps = async {
            sandbox.restart_program_on_demand();
            if is_copy {
                call_after_restore(&sandbox, spec).await?;
            }
            Ok(())
        };
        run_startup(&sandbox, steps).await?;
        Ok(sandbox)
    }

    /// Boots a sandbox, unpacks the archive `files` in it, and starts the program.
    pub async fn boot_on_files(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        name: SandboxName,
        files: &Path,
        reason: BootReason,
    ) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, spec, name, StartMode::Boot);
        let steps = async {
            import_saved_files(&sandbox, files).await?;
            match reason {
                BootReason::Continue => {
                    launch_program(&sandbox, spec).await?;
                    // The owner must get at the saved files even if they make the start command fail or hang.
                    let outcome = timeout(spec.timeout, run_start_command(&sandbox, spec)).await;
                    if let Err(cause) = outcome.unwrap_or_else(|_| Err("the start command is not ready yet".into())) {
                        spec.logs.append(sandbox.id(), Channel::Stderr, 0, &[format!("hearth: {cause}\n").as_bytes()]);
                    }
                    Ok(())
                }
                BootReason::Upgrade => start_program(&sandbox, spec).await,
            }
        };
        run_startup(&sandbox, steps).await?;
        Ok(sandbox)
    }

    /// Returns what the layers of `spec` have at each of `paths`. This boots a sandbox for a moment, in which no program
    /// runs, because only a guest can read the layers of every runtime.
    pub async fn summarize_layers(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        paths: &[PathBuf],
    ) -> Result<Vec<Summary>, StartError> {
        let sandbox = Sandbox::spawn(self, spec, SandboxName::fresh(), StartMode::Boot);
        let steps = async {
            match timeout(sandbox.timeout_for_files(), sandbox.summarize(paths)).await {
                Ok(Ok(summaries)) if summaries.len() == paths.len() => Ok(summaries),
                _ => Err("its code could not be read".into()),
            }
        };
        let summaries = run_startup(&sandbox, steps).await?;
        sandbox.destroy().await;
        Ok(summaries)
    }

    /// Takes over a kept sandbox that an earlier server left. `epoch` must be higher than any that the sandbox has had.
    pub async fn adopt(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        instance: Box<dyn Instance>,
        epoch: u64,
    ) -> Result<Sandbox, StartError> {
        let name = SandboxName { id: instance.identity().id.clone(), epoch };
        let sandbox = Sandbox::spawn(self, spec, name, StartMode::Adopt(instance));
        // There are no steps to run. This only waits until the guest has connected.
        run_startup(&sandbox, async { Ok(()) }).await?;
        Ok(sandbox)
    }
}

/// Sends the archive at `files` to the guest, which unpacks it.
async fn import_saved_files(sandbox: &Sandbox, files: &Path) -> Result<(), String> {
    let archive = tokio::fs::File::open(files).await.map_err(|error| error.to_string())?;
    let Ok(imported) = timeout(sandbox.timeout_for_files(), sandbox.import(archive)).await else {
        return Err("the saved files took too long to put back".into());
    };
    imported.map_err(|error| match error {
        WorkError::Refused(Refusal::DiskFull) => {
            format!("the saved files do not fit in {}; raise `disk`", format_size(sandbox.limits().disk_bytes))
        }
        WorkError::Refused(Refusal::Invalid(cause) | Refusal::NotFound(cause) | Refusal::UnknownUser(cause)) => cause,
        WorkError::Broken(error) | WorkError::Input(error) => format!("the saved files could not be put back: {error}"),
    })
}
