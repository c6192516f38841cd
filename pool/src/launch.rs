//! This module has the ways to start a sandbox without a base snapshot: boot a new one, wake a kept one from its
//! memory, boot on a kept one's files, or adopt one that an earlier server left running.

use std::path::Path;
use std::sync::Arc;

use hearth_link::message::Refusal;
use hearth_runtime::Instance;
use tokio::time::timeout;

use crate::host::Host;
use crate::sandbox::{Sandbox, StartMode, WorkError};
use crate::size::format_size;
use crate::spec::{LaunchSpec, Pinned, SandboxName};
use crate::startup::{StartError, call_after_restore, launch_program, run_startup, start_program};

/// Where a function's code is in its sandbox.
const CODE_FOLDER: &str = "/app";

/// Why a sandbox is booted on saved files.
#[derive(Debug, Clone, Copy)]
pub enum BootReason {
    /// The sandbox gets all of its files back. If they keep the program from serving, the sandbox still runs, so that
    /// the user can repair them.
    Continue,
    /// The new version's code replaces the saved code folder, and the boot fails unless the program serves.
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
        let sandbox = Sandbox::spawn(self, spec, name, StartMode::Restore { image, guest_version });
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

    /// Boots a sandbox, puts back the files that [`Sandbox::save_files`] wrote, and starts the program.
    pub async fn boot_on_files(
        self: &Arc<Self>,
        spec: &LaunchSpec,
        name: SandboxName,
        files: &Path,
        reason: BootReason,
    ) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, spec, name, StartMode::Boot);
        let steps = async {
            match reason {
                BootReason::Continue => {
                    import_saved_files(&sandbox, files, None).await?;
                    launch_program(&sandbox, spec).await
                }
                BootReason::Upgrade => {
                    import_saved_files(&sandbox, files, Some(CODE_FOLDER)).await?;
                    start_program(&sandbox, spec).await
                }
            }
        };
        run_startup(&sandbox, steps).await?;
        Ok(sandbox)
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

/// Sends the archive at `files` to the guest, which unpacks all of it but the folder `except`.
async fn import_saved_files(sandbox: &Sandbox, files: &Path, except: Option<&str>) -> Result<(), String> {
    let archive = tokio::fs::File::open(files).await.map_err(|error| error.to_string())?;
    let Ok(imported) = timeout(sandbox.timeout_for_files(), sandbox.import(archive, except)).await else {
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
