//! Lists, stops and resumes whole trees of host processes, for the tasks that a cgroup cannot do on this host.

use std::collections::HashMap;
use std::{fs, io};

use rustix::process::{Pid, Signal, kill_process};

/// Returns the parent of a process, or `None` if the process is gone.
pub fn parent(pid: Pid) -> Option<Pid> {
    // The file reads `PID (NAME) STATE PARENT ...`. The name may hold any bytes, even parentheses.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let parent = std::str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
    Pid::from_raw(parent.parse().ok()?)
}

/// Returns the id of the process or thread that an entry of `/proc` or `/proc/PID/task` stands for, if any.
pub fn pid_of_entry(entry: &fs::DirEntry) -> Option<Pid> {
    let number = entry.file_name().to_str()?.parse().ok()?;
    Pid::from_raw(number)
}

/// Returns the ids of a process's threads.
pub fn threads(pid: Pid) -> io::Result<Vec<Pid>> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task"))?;
    Ok(tasks.flatten().filter_map(|task| pid_of_entry(&task)).collect())
}

/// Returns `roots` and all of their descendants. Each process comes after its parent.
pub fn list(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        if let Some(pid) = pid_of_entry(&entry)
            && let Some(parent) = parent(pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }

    let mut pending = roots.to_vec();
    let mut found = Vec::new();
    while let Some(pid) = pending.pop() {
        pending.extend(children.remove(&pid).unwrap_or_default());
        found.push(pid);
    }
    Ok(found)
}

/// Sends SIGSTOP to `roots` and all of their descendants, and returns the processes that it stopped. A process may
/// start another before it stops, so this repeats until a pass finds no new process.
pub fn stop(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let mut stopped = Vec::new();
    let mut running = roots.to_vec();
    while !running.is_empty() {
        for pid in running {
            let _ = kill_process(pid, Signal::STOP);
            stopped.push(pid);
        }
        running = list(roots)?;
        running.retain(|pid| !stopped.contains(pid));
    }
    Ok(stopped)
}

/// Undoes [`stop`]. Children are resumed first: while its parent is stopped, a child cannot be reaped, so its id cannot
/// pass to another process.
pub fn resume(stopped: &[Pid]) {
    for &pid in stopped.iter().rev() {
        let _ = kill_process(pid, Signal::CONT);
    }
}
