//! A cgroup for each sandbox, beneath the server's own, on v1, v2 or a mix of both.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use crate::Breach;

/// Host threads of one sandbox. Reaching this kills it, so it lies well above what its own process limit allows.
pub const MAX_TASKS: u32 = 4096;
const CPU_PERIOD_MICROS: u32 = 100_000;
const SERVER_LEAF: &str = "hearth-server";

/// What this host lets Hearth enforce.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Enforcement {
    pub memory: bool,
    pub cpus: bool,
    pub tasks: bool,
    /// Without it, sandboxes are frozen by signals.
    pub freezer: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Place {
    path: PathBuf,
    v2: bool,
}

impl Place {
    /// Adds up these lines of a file of names and numbers.
    fn sum(&self, file: &str, names: &[&str]) -> u64 {
        let text = fs::read_to_string(self.path.join(file)).unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| names.contains(name));
        lines.filter_map(|(_, number)| number.parse::<u64>().ok()).sum()
    }
}

/// For each controller, the folder of a cgroup that has it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup {
    memory: Option<Place>,
    cpu: Option<Place>,
    pids: Option<Place>,
    freezer: Option<Place>,
}

/// The server's own cgroup, in each hierarchy where it may make children.
pub struct OwnCgroup {
    pub cgroup: Cgroup,
    /// The v2 cgroup that the server left for a leaf, with the controllers that it then switched on.
    vacated: Option<(PathBuf, Vec<&'static str>)>,
}

impl OwnCgroup {
    pub fn find() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let memberships = read("/proc/self/cgroup");
        let mounts = read("/proc/self/mountinfo");
        let writable = |controller| {
            let path = locate(&memberships, &mounts, controller)?;
            let may_write = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
            (may_write(&path) && may_write(&path.join("cgroup.procs"))).then_some(path)
        };
        let unified = writable("");
        let vacated = unified.as_deref().and_then(hand_down_controllers);
        let place = |controller: &'static str| {
            let has = |path: &&PathBuf| controller == "freezer" || lists(path, "cgroup.subtree_control", controller);
            // v2 comes first: a process frozen by v1 does not die of SIGKILL until it is thawed.
            let v2 = unified.as_ref().filter(has).map(|path| Place { path: path.clone(), v2: true });
            v2.or_else(|| writable(controller).map(|path| Place { path, v2: false }))
        };
        let cgroup =
            Cgroup { memory: place("memory"), cpu: place("cpu"), pids: place("pids"), freezer: place("freezer") };
        Self { cgroup, vacated }
    }

    /// The host's memory, or the limit of this cgroup if that is less.
    pub fn available_memory(&self) -> u64 {
        let system = rustix::system::sysinfo();
        (system.totalram * u64::from(system.mem_unit)).min(self.cgroup.memory_limit().unwrap_or(u64::MAX))
    }
}

impl Drop for OwnCgroup {
    fn drop(&mut self) {
        // Sandboxes that are still alive keep their limits.
        if let Some((path, controllers)) = &self.vacated
            && fs::read_dir(path).is_ok_and(|all| all.flatten().filter(|entry| entry.path().is_dir()).count() == 1)
        {
            for controller in controllers {
                let _ = fs::write(path.join("cgroup.subtree_control"), format!("-{controller}"));
            }
            let _ = fs::write(path.join("cgroup.procs"), "0");
            let _ = fs::remove_dir(path.join(SERVER_LEAF));
        }
    }
}

/// For a new, single-threaded process. It neither allocates nor takes a lock.
pub fn join(doors: &[File]) -> io::Result<()> {
    Ok(doors.iter().try_for_each(|door| rustix::io::write(door, b"0").map(drop))?)
}

fn lists(folder: &Path, file: &str, word: &str) -> bool {
    fs::read_to_string(folder.join(file)).is_ok_and(|text| text.split_whitespace().any(|listed| listed == word))
}

/// On v2, a cgroup other than the root hands controllers to its children only while it holds no process. A server that
/// is alone in its cgroup, as under systemd's `Delegate=yes`, moves to a leaf to allow that.
fn hand_down_controllers(own: &Path) -> Option<(PathBuf, Vec<&'static str>)> {
    let mut wanted = vec!["memory", "cpu", "pids"];
    wanted.retain(|name| lists(own, "cgroup.controllers", name) && !lists(own, "cgroup.subtree_control", name));
    let is_root = !own.join("cgroup.type").exists();
    let is_alone = fs::read_to_string(own.join("cgroup.procs")).is_ok_and(|pids| pids.lines().count() == 1);
    if wanted.is_empty() || !(is_root || is_alone) {
        return None;
    }
    if !is_root {
        fs::create_dir_all(own.join(SERVER_LEAF)).ok()?;
        fs::write(own.join(SERVER_LEAF).join("cgroup.procs"), "0").ok()?;
    }
    wanted.retain(|name| fs::write(own.join("cgroup.subtree_control"), format!("+{name}")).is_ok());
    (!is_root).then(|| (own.into(), wanted))
}

/// The folder of this process's cgroup for a v1 controller, or for v2 if `controller` is empty.
fn locate(memberships: &str, mounts: &str, controller: &str) -> Option<PathBuf> {
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    })?;
    mounts.lines().find_map(|line| {
        let (place, filesystem) = line.split_once(" - ")?;
        let matches = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => controller.is_empty(),
            ["cgroup", _, options] => options.split(',').any(|name| name == controller),
            _ => false,
        };
        let mut fields = place.split(' ').skip(3);
        let root = fields.next()?;
        let mount_point = fields.next()?;
        matches.then_some(Path::new(mount_point).join(Path::new(own).strip_prefix(root).ok()?))
    })
}

impl Cgroup {
    pub fn enforcement(&self) -> Enforcement {
        Enforcement {
            memory: self.memory.is_some(),
            cpus: self.cpu.is_some(),
            tasks: self.pids.is_some(),
            freezer: self.freezer.is_some(),
        }
    }

    /// Names a child, so that it can be recorded before `create` makes it.
    pub fn child(&self, name: &str) -> Self {
        let below = |place: &Option<Place>| place.as_ref().map(|at| Place { path: at.path.join(name), v2: at.v2 });
        Self {
            memory: below(&self.memory),
            cpu: below(&self.cpu),
            pids: below(&self.pids),
            freezer: below(&self.freezer),
        }
    }

    fn places(&self) -> Vec<&Place> {
        let mut places: Vec<_> = [&self.memory, &self.cpu, &self.pids, &self.freezer].into_iter().flatten().collect();
        places.sort_by_key(|place| &place.path);
        places.dedup();
        places
    }

    /// Returns its doors, for `join`.
    pub fn create(&self) -> io::Result<Vec<File>> {
        self.places().iter().try_for_each(|place| fs::create_dir(&place.path))?;
        // On v1, moving one thread avoids a lock that stalls every other cgroup operation for milliseconds.
        let door = |place: &&Place| place.path.join(if place.v2 { "cgroup.procs" } else { "tasks" });
        self.places().iter().map(|place| OpenOptions::new().write(true).open(door(place))).collect()
    }

    pub fn limit_size(&self, memory_bytes: u64) -> io::Result<()> {
        if let Some(Place { path, v2 }) = &self.memory {
            let bytes = memory_bytes.to_string();
            // These exist only where the kernel accounts for swap.
            let (swap, value) = if *v2 { ("memory.swap.max", "0") } else { ("memory.memsw.limit_in_bytes", &*bytes) };
            // On v1 it may never be the lower of the two, so it goes first on the way up and last on the way down.
            let early = fs::write(path.join(swap), value);
            fs::write(path.join(if *v2 { "memory.max" } else { "memory.limit_in_bytes" }), &bytes)?;
            let _ = early.or_else(|_| fs::write(path.join(swap), value));
        }
        if let Some(Place { path, .. }) = &self.pids {
            fs::write(path.join("pids.max"), MAX_TASKS.to_string())?;
        }
        Ok(())
    }

    pub fn limit_cpu(&self, cpus: f64) -> io::Result<()> {
        if let Some(Place { path, v2 }) = &self.cpu {
            let quota = (cpus * f64::from(CPU_PERIOD_MICROS)).round();
            let (file, value) = match v2 {
                true => ("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")),
                false => ("cpu.cfs_quota_us", quota.to_string()),
            };
            match fs::write(path.join(file), value) {
                // v1 refuses a quota above the parent's, which then is the limit.
                Err(error) if !v2 && error.kind() == io::ErrorKind::InvalidInput => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        match &self.freezer {
            Some(Place { path, v2: true }) => fs::write(path.join("cgroup.freeze"), if frozen { "1" } else { "0" }),
            Some(Place { path, .. }) => fs::write(path.join("freezer.state"), if frozen { "FROZEN" } else { "THAWED" }),
            None => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub fn oom_kills(&self) -> u64 {
        self.memory
            .as_ref()
            .map_or(0, |at| at.sum(if at.v2 { "memory.events" } else { "memory.oom_control" }, &["oom_kill"]))
    }

    pub fn breach(&self) -> Option<Breach> {
        if self.oom_kills() > 0 {
            return Some(Breach::Memory);
        }
        self.pids.as_ref().is_some_and(|at| at.sum("pids.events", &["max"]) > 0).then_some(Breach::Threads)
    }

    /// What cannot be reclaimed: all but cached files.
    pub fn memory_bytes(&self) -> Option<u64> {
        let place = self.memory.as_ref()?;
        let used =
            fs::read_to_string(place.path.join(if place.v2 { "memory.current" } else { "memory.usage_in_bytes" }));
        Some(
            used.ok()?
                .trim()
                .parse::<u64>()
                .ok()?
                .saturating_sub(place.sum("memory.stat", &["active_file", "inactive_file"])),
        )
    }

    /// The tightest limit on this cgroup or any above it.
    fn memory_limit(&self) -> Option<u64> {
        let limit = |folder: &Path| {
            let text = ["memory.max", "memory.limit_in_bytes"]
                .iter()
                .find_map(|file| fs::read_to_string(folder.join(file)).ok());
            text?.trim().parse().ok()
        };
        self.memory.as_ref()?.path.ancestors().filter_map(limit).min()
    }

    pub fn members(&self) -> Vec<i32> {
        let listed = self.places().first().and_then(|place| fs::read_to_string(place.path.join("cgroup.procs")).ok());
        listed.unwrap_or_default().lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Waits up to 2 s for each hierarchy's last threads to leave.
    pub fn remove(&self) -> io::Result<()> {
        let remove = |place: &&Place| {
            for _ in 0..200 {
                match fs::remove_dir(&place.path) {
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                    outcome => return outcome,
                }
            }
            Err(io::Error::other(format!("{} still holds a process", place.path.display())))
        };
        self.places().iter().map(remove).collect::<Vec<_>>().into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_cgroup_is_found_on_v1_v2_and_inside_a_container() {
        let mounts = "30 25 0:26 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw\n\
                      31 25 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
                      32 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      33 25 0:29 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n";
        let memberships = "5:memory:/box/inner\n4:cpuset:/\n3:cpu,cpuacct:/a\n0::/system.slice/hearth.service\n";
        let at = |controller| locate(memberships, mounts, controller);
        assert_eq!(at("").unwrap(), Path::new("/sys/fs/cgroup/unified/system.slice/hearth.service"));
        assert_eq!(at("cpu").unwrap(), Path::new("/sys/fs/cgroup/cpu,cpuacct/a"));
        assert_eq!(at("memory").unwrap(), Path::new("/sys/fs/cgroup/memory/inner"));
        assert_eq!(at("pids"), None);
    }
}
