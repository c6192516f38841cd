//! Gives a running Firecracker process its guest, either by booting one or by restoring an image.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::jail::{self, DISK, INITRAMFS, Jail, KERNEL, STATE};
use super::machine::Machine;
use super::vmm::{Vmm, VmmRecord};
use super::vsock;
use crate::error::during;
use crate::image::{DIFF, MEMORY, Pedigree};
use crate::{Error, LAYER_IMAGE, Spec, blocking, record, sparse};

/// The offset of the filesystem's UUID in an EROFS image.
const EROFS_UUID_OFFSET: u64 = 1072;

/// How a VM gets its guest.
#[derive(Clone)]
pub enum LaunchMode {
    /// The VM boots the kernel in `toolkit`, and the guest must answer within `timeout`.
    Boot { toolkit: PathBuf, timeout: Duration },
    /// The VM continues from an image.
    Restore { image: PathBuf },
}

/// Starts the sandbox `spec` in `vmm`, and returns the [`Pedigree`] for its images. The VMM's folder is renamed to the
/// sandbox's id. After an error, the caller must destroy the VMM.
pub async fn launch(vmm: &mut Vmm, spec: &Spec, mode: LaunchMode) -> Result<Pedigree, Error> {
    let folder = vmm.folder.with_file_name(&spec.identity.id);
    fs::rename(&vmm.folder, &folder).map_err(during("name a sandbox's folder"))?;
    vmm.folder.clone_from(&folder);

    let machine = Machine::new(&spec.limits, spec.layers.len());
    let preparing = {
        let record = vmm.record.clone();
        let spec = spec.clone();
        let mode = mode.clone();
        blocking(move || prepare(&folder, record, &spec, &machine, &mode))
    };
    let pedigree = preparing.await.map_err(during("prepare a VM's files and cgroups"))?;

    match mode {
        LaunchMode::Restore { .. } => vmm.api().load_snapshot().await?,
        LaunchMode::Boot { timeout, .. } => {
            vmm.api().boot(&machine).await?;
            vmm.wait_for("boot a guest", timeout, vsock::connect(&vmm.jail_root())).await?;
            // The output of a successful boot is dropped, because it would not explain a later failure.
            vmm.diagnostics();
        }
    }
    Ok(pedigree)
}

/// Sets the cgroup's limits, puts the VM's files into the jail, and records the guest. This call blocks.
fn prepare(
    folder: &Path,
    record: VmmRecord,
    spec: &Spec,
    machine: &Machine,
    mode: &LaunchMode,
) -> io::Result<Pedigree> {
    record.cgroup.limit_memory_and_tasks(Machine::host_memory_limit(machine.ram_bytes))?;
    record.cgroup.limit_cpu(spec.limits.cpus)?;

    let jail = record.jail(folder);
    let layer_uuids = add_layers(&jail, &spec.layers)?;
    let origin = match mode {
        LaunchMode::Boot { toolkit, .. } => {
            create_boot_files(&jail, toolkit, machine)?;
            None
        }
        LaunchMode::Restore { image } => Some(check_and_copy_image(&jail, image, &layer_uuids)?),
    };
    File::create_new(folder.join(DIFF))?;
    for name in [DISK, STATE, DIFF] {
        jail.add_writable(name)?;
    }

    // Each capture fills in the id of its own image.
    let pedigree = Pedigree { id: String::new(), vm: record.name.clone(), origin, layers: layer_uuids };
    let guest = Some((spec.identity.clone(), pedigree.clone()));
    record::write(folder, &VmmRecord { guest, ..record })?;
    Ok(pedigree)
}

/// Links each layer's disk image into the jail, and returns the UUIDs of those images in hex.
fn add_layers(jail: &Jail, layers: &[PathBuf]) -> io::Result<Vec<String>> {
    let mut uuids = Vec::new();
    for (number, layer) in layers.iter().enumerate() {
        let name = jail::layer_name(number);
        jail.add_read_only(&layer.join(LAYER_IMAGE), &name)?;

        let mut uuid = [0; 16];
        File::open(jail.folder.join(name))?.read_exact_at(&mut uuid, EROFS_UUID_OFFSET)?;
        uuids.push(format!("{:032x}", u128::from_be_bytes(uuid)));
    }
    Ok(uuids)
}

/// Provides the kernel and the initramfs, and creates an empty disk, memory file and state file.
fn create_boot_files(jail: &Jail, toolkit: &Path, machine: &Machine) -> io::Result<()> {
    for name in [KERNEL, INITRAMFS] {
        jail.add_read_only(&toolkit.join(name), name)?;
    }
    machine.format_disk(&jail.folder.join(DISK))?;

    // Memory that a guest has never written is zeros, so this file of holes and the first diff make a whole image.
    File::create_new(jail.folder.join(MEMORY))?.set_len(machine.ram_bytes)?;
    File::create_new(jail.folder.join(STATE))?;
    Ok(())
}

/// Checks that an image can be restored with these layers, links its memory, and copies its disk and state. Returns the
/// image's id.
fn check_and_copy_image(jail: &Jail, image: &Path, layer_uuids: &[String]) -> io::Result<String> {
    let has_unapplied_diff = image.join(DIFF).exists();
    let pedigree = match Pedigree::of(image) {
        Some(pedigree) if !has_unapplied_diff => pedigree,
        _ => return Err(io::Error::other("the image is not a microVM's, or is not settled")),
    };
    // The guest's kernel has these disk images mounted, so they must be exactly the same.
    if pedigree.layers != layer_uuids {
        return Err(io::Error::other("its template or code now makes another disk image"));
    }

    jail.add_read_only(&image.join(MEMORY), MEMORY)?;
    for name in [DISK, STATE] {
        sparse::copy(&image.join(name), &jail.folder.join(name))?;
    }
    Ok(pedigree.id)
}
