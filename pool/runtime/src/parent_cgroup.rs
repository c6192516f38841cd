//! Finds the parent of the sandboxes' cgroups, and prepares it. That is the server's own cgroup, unless the setting
//! `cgroup` names another.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::Error;
use crate::cgroup::{Cgroup, CgroupPath};

/// On v2, the child cgroup into which the parent's processes move. See [`enable_controllers`].
const LEAF: &str = "supervisor";
/// The controllers that enforce a sandbox's limits.
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// The controller name under which `/proc/self/cgroup` lists the v2 hierarchy.
const V2_HIERARCHY: &str = "";

/// The parent of the sandboxes' cgroups, in each hierarchy where the server may create children.
pub struct ParentCgroup {
    pub cgroup: Cgroup,
    leaf_move: Option<LeafMove>,
}

/// Records that the server moved out of its v2 cgroup into a leaf, so that the move can be undone.
struct LeafMove {
    /// The cgroup that the server started in.
    origin: PathBuf,
    /// The controllers that the server then enabled for the children of `origin`.
    controllers: Vec<&'static str>,
}

impl ParentCgroup {
    /// Prepares the cgroup `named`, or else the server's own. On v2, that may move the server into a leaf until the
    /// result is dropped.
    pub fn open(named: Option<&Path>) -> Result<Self, Error> {
        let hierarchies = Hierarchies::read(named);
        if let Some(named) = named
            && !CONTROLLERS.iter().chain(&[V2_HIERARCHY]).any(|name| hierarchies.named_folder(name).is_some())
        {
            let advice = "there is none that the server may change; start the unit that owns it, or unset `cgroup`";
            return Err(Error::host(
                "use the cgroup that the setting `cgroup` names",
                format!("{}: {advice}", named.display()),
            ));
        }

        let v2_folder = hierarchies.writable_folder(V2_HIERARCHY);
        let mut leaf_move = None;
        if let Some(folder) = &v2_folder {
            let is_named = hierarchies.named_folder(V2_HIERARCHY).is_some();
            let moved = enable_controllers(folder, is_named);
            // The move is never undone in a named cgroup, because that outlives the server.
            if !is_named {
                leaf_move = moved;
            }
        }

        let folder_for = |controller: &str| {
            // v2 is preferred, because a process frozen by v1 does not die of SIGKILL until it is thawed.
            if let Some(path) = &v2_folder
                && children_have_controller(path, controller)
            {
                return Some(CgroupPath { path: path.clone(), v2: true });
            }
            let path = hierarchies.writable_folder(controller)?;
            Some(CgroupPath { path, v2: false })
        };
        let cgroup = Cgroup {
            memory: folder_for("memory"),
            cpu: folder_for("cpu"),
            pids: folder_for("pids"),
            freezer: folder_for("freezer"),
        };
        Ok(Self { cgroup, leaf_move })
    }

    /// Returns the host's memory in bytes, or the limit of this cgroup if that is less.
    pub fn available_memory(&self) -> u64 {
        let limit = self.cgroup.memory_limit().unwrap_or(u64::MAX);
        host_memory_bytes().min(limit)
    }
}

impl Drop for ParentCgroup {
    /// Moves the server back out of its leaf, unless sandboxes are still alive and need their limits.
    fn drop(&mut self) {
        let Some(LeafMove { origin, controllers }) = &self.leaf_move else { return };
        let Ok(entries) = fs::read_dir(origin) else { return };
        let children = entries.flatten().filter(|entry| entry.path().is_dir()).count();
        let only_the_leaf_is_left = children == 1;
        if !only_the_leaf_is_left {
            return;
        }

        for controller in controllers {
            let _ = fs::write(origin.join("cgroup.subtree_control"), format!("-{controller}"));
        }
        // The id 0 stands for the writer.
        let _ = fs::write(origin.join("cgroup.procs"), "0");
        let _ = fs::remove_dir(origin.join(LEAF));
    }
}

/// Returns the size of the host's RAM.
pub fn host_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// Enables the controllers that sandboxes need for the children of the v2 cgroup `parent`.
///
/// A cgroup other than the root can enable controllers for its children only while it holds no process, so its processes
/// first move to a leaf. Returns that move, if any. Unless the operator has named the cgroup, no process but the server
/// is moved, so the server must be alone there, as it is under systemd's `Delegate=yes`.
fn enable_controllers(parent: &Path, is_named: bool) -> Option<LeafMove> {
    let mut wanted = CONTROLLERS.to_vec();
    wanted
        .retain(|name| file_lists(&parent.join("cgroup.controllers"), name) && !children_have_controller(parent, name));
    let is_root = !parent.join("cgroup.type").exists();
    let pids = fs::read_to_string(parent.join("cgroup.procs")).ok()?;
    let is_alone = pids.lines().count() == 1;
    if wanted.is_empty() || !(is_root || is_alone || is_named) {
        return None;
    }

    if !is_root {
        let leaf = parent.join(LEAF);
        fs::create_dir_all(&leaf).ok()?;
        for pid in pids.lines() {
            fs::write(leaf.join("cgroup.procs"), pid).ok()?;
        }
    }

    let mut enabled = Vec::new();
    for name in wanted {
        if fs::write(parent.join("cgroup.subtree_control"), format!("+{name}")).is_ok() {
            enabled.push(name);
        }
    }
    if is_root { None } else { Some(LeafMove { origin: parent.into(), controllers: enabled }) }
}

/// Returns whether the children of a v2 cgroup can use `controller`. On v2, the freezer needs no enabling.
fn children_have_controller(v2_folder: &Path, controller: &str) -> bool {
    controller == "freezer" || file_lists(&v2_folder.join("cgroup.subtree_control"), controller)
}

fn file_lists(file: &Path, word: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|listed| listed == word))
}

/// What `/proc` says about the cgroup hierarchies of this process.
struct Hierarchies {
    /// The text of `/proc/self/cgroup`, whose lines are `ID:CONTROLLERS:PATH`.
    memberships: String,
    /// The text of `/proc/self/mountinfo`.
    mounts: String,
    /// The path of the cgroup that the operator has named.
    named: Option<PathBuf>,
}

impl Hierarchies {
    fn read(named: Option<&Path>) -> Self {
        Self {
            named: named.map(|path| Path::new("/").join(path)),
            memberships: fs::read_to_string("/proc/self/cgroup").unwrap_or_default(),
            mounts: fs::read_to_string("/proc/self/mountinfo").unwrap_or_default(),
        }
    }

    /// Returns the parent's folder for a v1 controller or for [`V2_HIERARCHY`], if this process may change it. On v1,
    /// systemd leaves some hierarchies alone, so the named cgroup need not be in all of them.
    fn writable_folder(&self, controller: &str) -> Option<PathBuf> {
        self.named_folder(controller).or_else(|| self.own_folder(controller).filter(|folder| is_writable(folder)))
    }

    fn named_folder(&self, controller: &str) -> Option<PathBuf> {
        self.folder(controller, self.named.as_ref()?).filter(|folder| is_writable(folder))
    }

    fn own_folder(&self, controller: &str) -> Option<PathBuf> {
        self.folder(controller, self.path_in_hierarchy(controller)?)
    }

    /// Returns where the cgroup with this path is mounted, in the hierarchy that has `controller`.
    fn folder(&self, controller: &str, path: &Path) -> Option<PathBuf> {
        for line in self.mounts.lines() {
            if let Some(mount) = parse_mount(line, controller)
                && let Ok(relative) = path.strip_prefix(mount.root)
            {
                return Some(mount.mount_point.join(relative));
            }
        }
        None
    }

    /// Returns the path of this process's cgroup from the root of the hierarchy that has `controller`.
    fn path_in_hierarchy(&self, controller: &str) -> Option<&Path> {
        self.memberships.lines().find_map(|line| {
            let (_id, rest) = line.split_once(':')?;
            let (controllers, path) = rest.split_once(':')?;
            let has_controller = controllers.split(',').any(|name| name == controller);
            has_controller.then_some(Path::new(path))
        })
    }
}

/// Returns whether this process may create children in a cgroup's folder, and move processes.
fn is_writable(folder: &Path) -> bool {
    [folder, &folder.join("cgroup.procs")].iter().all(|path| rustix::fs::access(*path, Access::WRITE_OK).is_ok())
}

/// A mount of a cgroup hierarchy.
struct CgroupMount<'a> {
    /// The cgroup that is mounted. In a container, this may be below the root of the hierarchy.
    root: &'a Path,
    mount_point: &'a Path,
}

/// Parses a line of `mountinfo`, if that line mounts the hierarchy that has `controller`. A line has the form
/// `ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS`.
fn parse_mount<'a>(line: &'a str, controller: &str) -> Option<CgroupMount<'a>> {
    let (mount, filesystem) = line.split_once(" - ")?;
    let filesystem_fields: Vec<_> = filesystem.split(' ').collect();
    let has_controller = match filesystem_fields[..] {
        ["cgroup2", ..] => controller == V2_HIERARCHY,
        ["cgroup", _source, options] => options.split(',').any(|name| name == controller),
        _ => false,
    };
    if !has_controller {
        return None;
    }

    let mount_fields: Vec<_> = mount.split(' ').collect();
    let [_id, _parent, _device, root, mount_point, ..] = mount_fields[..] else { return None };
    Some(CgroupMount { root: Path::new(root), mount_point: Path::new(mount_point) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks a controller up on a host that has both v1 and v2.
    fn folder(controller: &str) -> Option<PathBuf> {
        let mounts = "30 25 0:26 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw\n\
                      31 25 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
                      32 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      33 25 0:29 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n";
        let memberships = "5:memory:/box/inner\n4:cpuset:/\n3:cpu,cpuacct:/a\n0::/system.slice/hearth.service\n";
        Hierarchies { memberships: memberships.into(), mounts: mounts.into(), named: None }.own_folder(controller)
    }

    #[test]
    fn the_own_cgroup_is_found_on_v2() {
        assert_eq!(folder(V2_HIERARCHY).unwrap(), Path::new("/sys/fs/cgroup/unified/system.slice/hearth.service"));
    }

    #[test]
    fn a_v1_controller_is_found_in_a_hierarchy_that_it_shares() {
        assert_eq!(folder("cpu").unwrap(), Path::new("/sys/fs/cgroup/cpu,cpuacct/a"));
    }

    #[test]
    fn the_own_cgroup_is_found_where_a_container_mounts_part_of_a_hierarchy() {
        assert_eq!(folder("memory").unwrap(), Path::new("/sys/fs/cgroup/memory/inner"));
    }

    #[test]
    fn a_named_cgroup_that_does_not_exist_is_refused() {
        let error = ParentCgroup::open(Some(Path::new("/no-such.slice"))).err().unwrap();
        assert!(error.to_string().contains("/no-such.slice: there is none"), "{error}");
    }

    #[test]
    fn a_controller_that_is_not_mounted_has_no_folder() {
        assert_eq!(folder("pids"), None);
    }
}
