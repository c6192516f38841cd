//! Reads facts about the user's processes and their threads from `/proc`.

use std::fs::{self, File};
use std::io::Read;
use std::ops::RangeInclusive;

use rustix::process::Pid;

/// The positions of `utime`, `stime`, `cutime` and `cstime` among the fields that [`stat_fields`] returns.
const CPU_TIME_FIELDS: RangeInclusive<usize> = 11..=14;
/// The positions of `cutime` and `cstime` alone.
const CHILD_CPU_TIME_FIELDS: RangeInclusive<usize> = 13..=14;

/// No file that [`read_line`] reads is longer.
const MAX_LINE_BYTES: usize = 1024;

/// A thread of a user process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Thread {
    pub process: Pid,
    pub id: Pid,
}

impl Thread {
    fn path_of(&self, file: &str) -> String {
        format!("/proc/{}/task/{}/{file}", self.process, self.id)
    }

    /// Returns the thread's name, or `None` if the thread has ended.
    pub fn name(&self) -> Option<Vec<u8>> {
        read_line(&self.path_of("comm")).map(|line| line.trim_ascii_end().to_vec())
    }

    /// Returns whether one of the user's own processes, such as a debugger, traces the thread.
    pub fn is_traced_by_user(&self) -> bool {
        let status = fs::read(self.path_of("status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:")?.trim().parse::<u32>().ok());
        // The tracer is 0 if there is none, and 1 if it is the guest.
        tracer.is_some_and(|tracer| tracer > 1)
    }
}

/// Reads a file of one line with a single `read`. `fs::read` would make up to six system calls in its place, and those
/// are slow on gVisor.
fn read_line(path: &str) -> Option<Vec<u8>> {
    let mut line = [0; MAX_LINE_BYTES];
    let length = File::open(path).ok()?.read(&mut line).ok()?;
    Some(line[..length].to_vec())
}

/// Returns the entries of `folder` whose names are process or thread ids.
fn ids_in(folder: &str) -> impl Iterator<Item = Pid> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// Returns every process except the guest.
pub fn processes() -> impl Iterator<Item = Pid> {
    ids_in("/proc").filter(|pid| !pid.is_init())
}

/// Returns every thread except the guest's.
pub fn threads() -> impl Iterator<Item = Thread> {
    processes().flat_map(|process| ids_in(&format!("/proc/{process}/task")).map(move |id| Thread { process, id }))
}

/// Returns the file name of a process's program, or `None` if the process has ended. For a script, this is the name of
/// its interpreter.
pub fn program_name(process: Pid) -> Option<String> {
    let path = fs::read_link(format!("/proc/{process}/exe")).ok()?;
    let name = path.file_name()?.to_string_lossy().into_owned();
    if name != "busybox" && name != "coreutils" {
        return Some(name);
    }
    // These are many programs in one file, and the first argument says which is meant.
    let arguments = fs::read(format!("/proc/{process}/cmdline")).ok()?;
    let first = arguments.split(|&byte| byte == 0).next()?;
    let file_name = first.rsplit(|&byte| byte == b'/').next()?;
    Some(String::from_utf8_lossy(file_name).into_owned())
}

/// Returns the fields of a process's `stat` file that follow its name. The first of them is its state.
fn stat_fields(process: Pid) -> Vec<String> {
    let stat = read_line(&format!("/proc/{process}/stat")).unwrap_or_default();
    let fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(fields).split_whitespace().map(String::from).collect()
}

/// Returns whether a signal such as `SIGSTOP` has stopped the process.
pub fn is_stopped(process: Pid) -> bool {
    stat_fields(process).first().is_some_and(|state| state == "T")
}

/// Returns the CPU time that all user processes have used, including those that have ended, in hundredths of a second.
pub fn cpu_ticks() -> u64 {
    let sum = |process, positions| {
        let fields = stat_fields(process);
        let times: &[String] = fields.get(positions).unwrap_or_default();
        times.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum::<u64>()
    };
    // The time of a process that has ended is added to that of its parent, which may be the guest.
    processes().map(|process| sum(process, CPU_TIME_FIELDS)).sum::<u64>() + sum(Pid::INIT, CHILD_CPU_TIME_FIELDS)
}

/// Returns how much memory a process has, or 0 if it has ended.
pub fn resident_bytes(process: Pid) -> u64 {
    let sizes = fs::read_to_string(format!("/proc/{process}/statm")).unwrap_or_default();
    let pages = sizes.split_whitespace().nth(1).and_then(|pages| pages.parse::<u64>().ok());
    pages.unwrap_or(0) * rustix::param::page_size() as u64
}
