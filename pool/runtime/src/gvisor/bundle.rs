//! The OCI bundle of a sandbox.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hearth_link::{MAX_OPEN_FILES, MAX_PROCESSES};
use serde_json::{Value, json};

use crate::console;

/// The guest's. It keeps only some of them for user code.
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
/// From this version on, the guest also has `CAP_SYS_PTRACE`, with which it halts user processes. A newer runsc restores
/// a snapshot only under the capabilities that it was taken with, so an older guest must not be given it.
const FIRST_GUEST_THAT_TRACES: u16 = 3;

pub struct Contents {
    pub layers: Vec<PathBuf>,
    pub disk_bytes: u64,
    pub memory_bytes: u64,
    pub guest_version: u16,
    /// It runs once the sandbox's processes exist.
    pub hook: Option<Value>,
}

pub fn layer_places(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("/layer{number}")).collect()
}

pub fn write(folder: &Path, contents: &Contents, guest: &Path) -> io::Result<()> {
    let layers = layer_places(contents.layers.len());
    let init = folder.join("init");
    let mount_points = ["/dev", "/disk", "/link", "/proc", "/root", "/sys", "/tmp"].into_iter();
    for mount_point in mount_points.chain(layers.iter().map(String::as_str)) {
        fs::create_dir_all(init.join(&mount_point[1..]))?;
    }
    fs::set_permissions(&init, Permissions::from_mode(0o755))?;
    fs::hard_link(guest, init.join("guest")).or_else(|_| fs::copy(guest, init.join("guest")).map(drop))?;
    for name in ["disk", "link"] {
        fs::create_dir(folder.join(name))?;
    }
    for name in ["doorbell", "console"] {
        console::make_fifo(&folder.join(name))?;
    }
    fs::write(folder.join("config.json"), config(folder, contents, &layers).to_string())
}

fn config(folder: &Path, contents: &Contents, layers: &[String]) -> Value {
    let bind = |source: &Path, destination: &str, access: &str| json!({"type": "bind", "source": source.to_string_lossy(), "destination": destination, "options": [access]});
    let limit = |kind: &str, value: u32| json!({"type": kind, "soft": value, "hard": value});
    let disk = folder.join("disk");
    let mut mounts = vec![bind(&folder.join("link"), "/link", "ro"), bind(&disk, "/disk", "rw")];
    mounts.extend(contents.layers.iter().zip(layers).map(|(source, destination)| bind(source, destination, "ro")));
    let arguments = [&["/guest".to_owned(), "gvisor".to_owned()], layers].concat();
    let tracing = (contents.guest_version >= FIRST_GUEST_THAT_TRACES).then_some("CAP_SYS_PTRACE");
    let capabilities: Vec<_> = CAPABILITIES.into_iter().chain(tracing).collect();
    json!({
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": "init", "readonly": true},
        "mounts": mounts,
        "hooks": {"createRuntime": contents.hook.as_slice()},
        "process": {
            "args": arguments,
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [limit("RLIMIT_NPROC", MAX_PROCESSES), limit("RLIMIT_NOFILE", MAX_OPEN_FILES)],
        },
        // A tmpfs whose pages lie in a file on the host: it has a size, is captured, and does not count as memory.
        "annotations": {
            "dev.gvisor.spec.mount.disk.source": disk.to_string_lossy(),
            "dev.gvisor.spec.mount.disk.type": "tmpfs",
            "dev.gvisor.spec.mount.disk.share": "container",
            "dev.gvisor.spec.mount.disk.options": format!("rw,size={}", contents.disk_bytes),
        },
        "linux": {
            "namespaces": [{"type": "pid"}, {"type": "network"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}],
        },
    })
}
