//! Runs the `runsc` program.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::mount::MountPropagationFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;
use tokio::process::{Child, Command};

use super::seccomp;
use crate::cgroup::{self, MAX_TASKS};
use crate::{Error, during};

pub const DEADLINE: Duration = Duration::from_secs(120);

const FLAGS: [&str; 6] = [
    "--network=none",
    // For the guest's redirect rule. User code does not get the capability.
    "--net-raw",
    // The guest dials the socket in its link folder. No other socket is mounted.
    "--host-uds=open",
    // The guest builds the overlay itself.
    "--overlay2=none",
    // Layers never change, so lookups can be cached.
    "--file-access-mounts=exclusive",
    "--ignore-cgroups",
];

pub struct Runsc {
    program: PathBuf,
}

impl Runsc {
    pub fn of(toolkit: &Path) -> Self {
        Self { program: toolkit.join("runsc") }
    }

    /// A command for the sandbox in `folder`.
    pub fn command(&self, folder: &Path) -> Command {
        let mut command = self.bare_command();
        command.current_dir(folder).arg(root_flag(folder)).args(FLAGS);
        command
    }

    fn bare_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        // Its own process group, so that a Ctrl-C meant for the server does not end it halfway.
        command.env_clear().process_group(0).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        command
    }

    /// Fails, with what to run, if this account cannot make the namespaces that gVisor needs.
    pub async fn check_namespaces(&self) -> Result<(), Error> {
        let mut command = self.bare_command();
        enclose(command.arg("--version"), Vec::new());
        run(command, "runsc --version").await.map_err(|error| Error::Host {
            step: "start runsc in namespaces of its own",
            cause: io::Error::other(format!("{error}. {}", namespace_advice())),
        })
    }
}

/// runsc passes this flag on to the sentry and the gofer, so it also proves whose a recorded process id is.
pub fn root_flag(folder: &Path) -> String {
    format!("--root={}", folder.display())
}

fn namespace_advice() -> String {
    let is = |setting: &str, value: &str| {
        std::fs::read_to_string(format!("/proc/sys/{}", setting.replace('.', "/")))
            .is_ok_and(|text| text.trim() == value)
    };
    let switches = [
        ("user.max_user_namespaces", "0", "15000"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ];
    match switches.iter().find(|(setting, closed, _)| is(setting, closed)) {
        Some((setting, _, open)) => format!("To allow them, run: sudo sysctl -w {setting}={open}"),
        None => "A container needs `--privileged`, and the data dir's filesystem must not be mounted `noexec`".into(),
    }
}

/// Makes the command join cgroups and enter a mount namespace of its own, so that nothing which runsc mounts outlives it.
/// For an ordinary user, it also becomes root of a new user namespace.
pub fn enclose(command: &mut Command, cgroup_doors: Vec<File>) {
    let uid = rustix::process::geteuid();
    let gid = rustix::process::getegid();
    let maps = (!uid.is_root()).then(|| (format!("0 {uid} 1"), format!("0 {gid} 1")));
    let thread_limit = counts_threads_by_namespace().then_some(u64::from(MAX_TASKS));
    let enter = move || {
        cgroup::join(&cgroup_doors)?;
        // Its threads wake one another at each system call. If none takes the CPU as it wakes, they work in batches.
        // SAFETY: the pointer is valid during the call, and zeros are a valid `sched_param`.
        unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
        if let Some((uid_map, gid_map)) = &maps {
            // SAFETY: none of these flags unshares the descriptor table.
            unsafe {
                rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)?
            };
            write_setting(c"/proc/self/setgroups", "deny")?;
            write_setting(c"/proc/self/uid_map", uid_map)?;
            write_setting(c"/proc/self/gid_map", gid_map)?;
            // This stands in for the pids controller. It fails only if the limit is lower already.
            if thread_limit.is_some() {
                let _ = rustix::process::setrlimit(
                    Resource::Nproc,
                    Rlimit { current: thread_limit, maximum: thread_limit },
                );
            }
        } else {
            // SAFETY: this flag does not unshare the descriptor table.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? };
        }
        // Under systemd, mounts are shared, and new ones would otherwise appear on the host too.
        rustix::mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        seccomp::hide_notifications()
    };
    // SAFETY: `enter` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
}

/// Before Linux 5.14, a process limit counts all of the account's threads.
pub fn counts_threads_by_namespace() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    release.split('.').map_while(|part| part.parse::<u32>().ok()).take(2).ge([5, 14])
}

fn write_setting(path: &CStr, value: &str) -> rustix::io::Result<usize> {
    rustix::io::write(rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, value.as_bytes())
}

/// A failure carries the command's stderr, if that is piped.
pub async fn run(mut command: Command, name: &str) -> Result<(), Error> {
    let child = command.spawn().map_err(during("run runsc"))?;
    let late = |_| Err(failed(name, format!("it did not end within {} s", DEADLINE.as_secs())));
    tokio::time::timeout(DEADLINE, outcome(child, name)).await.unwrap_or_else(late)
}

pub async fn outcome(child: Child, name: &str) -> Result<(), Error> {
    match child.wait_with_output().await.map_err(during("wait for runsc"))? {
        output if output.status.success() => Ok(()),
        output => Err(failed(name, format!("{}. {}", output.status, String::from_utf8_lossy(&output.stderr).trim()))),
    }
}

fn failed(name: &str, output: String) -> Error {
    Error::Command { command: name.into(), output }
}
