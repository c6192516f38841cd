//! Writes the OCI bundle from which runsc starts a sandbox: `config.json`, and a root folder with only the guest in it.
//!
//! The layers and the writable disk are separate mounts. The guest combines them into the root that user code sees.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hearth_link::{MAX_OPEN_FILES, MAX_PROCESSES};
use serde_json::{Value, json};

use crate::console::{self, CONSOLE};

/// The folder in which runsc keeps the file behind the sandbox's writable layer.
pub const DISK_FOLDER: &str = "disk";
/// The folder in which the host listens for the guest.
pub const LINK_FOLDER: &str = "link";
/// The FIFO that is the guest's stdin. The host writes a byte to it when the guest should connect. Later servers open
/// it by this name, so the name must not change.
pub const GUEST_STDIN: &str = "doorbell";
/// The folder that is the guest's root.
const ROOT_FOLDER: &str = "init";
/// The mount points in the guest's root, apart from those of the layers.
const MOUNT_POINTS: [&str; 7] = ["dev", "disk", "link", "proc", "root", "sys", "tmp"];

/// The guest's capabilities. The guest passes only some of them on to user code.
const CAPABILITIES: [&str; 14] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_ADMIN",
    "CAP_NET_BIND_SERVICE",
    "CAP_NET_RAW",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_ADMIN",
    "CAP_SYS_CHROOT",
];
/// From this version on, the guest also has `CAP_SYS_PTRACE`, with which it halts user processes. A newer runsc
/// restores a snapshot only under the capabilities that it was taken with, so an older guest must not get this one.
const FIRST_GUEST_WITH_PTRACE: u16 = 3;

/// What differs from one sandbox's bundle to the next.
pub struct Bundle {
    /// The host's folder for each layer, from the bottom up.
    pub layers: Vec<PathBuf>,
    pub disk_bytes: u64,
    pub memory_bytes: u64,
    pub guest_version: u16,
    /// An OCI hook that runsc runs once the sandbox's host processes exist. Only a spare has one.
    pub hook: Option<Value>,
}

/// Returns the paths at which the guest sees its layers.
pub fn layer_mount_points(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("/layer{number}")).collect()
}

impl Bundle {
    /// Writes the bundle into a sandbox's folder, with the folders that it mounts and the guest's FIFOs.
    pub fn write(&self, folder: &Path, guest_program: &Path) -> io::Result<()> {
        self.write_root(&folder.join(ROOT_FOLDER), guest_program)?;
        for name in [DISK_FOLDER, LINK_FOLDER] {
            fs::create_dir(folder.join(name))?;
        }
        for name in [GUEST_STDIN, CONSOLE] {
            console::make_fifo(&folder.join(name))?;
        }
        fs::write(folder.join("config.json"), self.config(folder).to_string())
    }

    /// Creates the guest's root folder, which holds only mount points and the guest's program.
    fn write_root(&self, root: &Path, guest_program: &Path) -> io::Result<()> {
        for name in MOUNT_POINTS {
            fs::create_dir_all(root.join(name))?;
        }
        for mount_point in layer_mount_points(self.layers.len()) {
            fs::create_dir_all(root.join(mount_point.trim_start_matches('/')))?;
        }
        fs::set_permissions(root, Permissions::from_mode(0o755))?;

        let guest = root.join("guest");
        if fs::hard_link(guest_program, &guest).is_err() {
            fs::copy(guest_program, &guest)?;
        }
        Ok(())
    }

    /// Returns the contents of `config.json`.
    fn config(&self, folder: &Path) -> Value {
        let disk = folder.join(DISK_FOLDER);
        let mut mounts = vec![bind_mount(&folder.join(LINK_FOLDER), "/link", "ro"), bind_mount(&disk, "/disk", "rw")];
        let mut arguments = vec!["/guest".to_owned(), "gvisor".to_owned()];
        for (layer, mount_point) in self.layers.iter().zip(layer_mount_points(self.layers.len())) {
            mounts.push(bind_mount(layer, &mount_point, "ro"));
            arguments.push(mount_point);
        }

        let mut capabilities = CAPABILITIES.to_vec();
        if self.guest_version >= FIRST_GUEST_WITH_PTRACE {
            capabilities.push("CAP_SYS_PTRACE");
        }

        let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({"type": kind}));
        json!({
            "ociVersion": "1.0.2",
            "hostname": "sandbox",
            "root": {"path": ROOT_FOLDER, "readonly": true},
            "mounts": mounts,
            "hooks": {"createRuntime": self.hook.as_slice()},
            "process": {
                "args": arguments,
                "cwd": "/",
                "user": {"uid": 0, "gid": 0},
                "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
                "rlimits": [rlimit("RLIMIT_NPROC", MAX_PROCESSES), rlimit("RLIMIT_NOFILE", MAX_OPEN_FILES)],
            },
            // These make the disk a tmpfs whose pages are in a file on the host. Such a tmpfs has a size limit, is part
            // of a capture, and does not count as memory.
            "annotations": {
                "dev.gvisor.spec.mount.disk.source": disk.to_string_lossy(),
                "dev.gvisor.spec.mount.disk.type": "tmpfs",
                "dev.gvisor.spec.mount.disk.share": "container",
                "dev.gvisor.spec.mount.disk.options": format!("rw,size={}", self.disk_bytes),
            },
            "linux": {"namespaces": namespaces},
        })
    }
}

fn bind_mount(source: &Path, destination: &str, access: &str) -> Value {
    json!({"type": "bind", "source": source.to_string_lossy(), "destination": destination, "options": [access]})
}

fn rlimit(kind: &str, value: u32) -> Value {
    json!({"type": kind, "soft": value, "hard": value})
}
