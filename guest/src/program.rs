//! How the function's program is run: as whom, where, and with what left of root's powers.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use hearth_link::message::{DEFAULT_PATH, LOGIN_PATH, Program};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::Step;
use crate::account::Account;

/// Enough to install packages and run daemons. Nothing here changes mounts or the network, or traces the guest.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::AUDIT_WRITE);

const PROFILE: &str = "/etc/profile.d/00-hearth-path.sh";

pub enum Streams {
    /// Without `stdin`, it reads nothing.
    Plain {
        stdin: Option<OwnedFd>,
        stdout: OwnedFd,
        stderr: OwnedFd,
    },
    Terminal(OwnedFd),
}

pub struct Prepared {
    program: Program,
    account: Account,
}

impl Prepared {
    pub fn new(mut program: Program) -> io::Result<Self> {
        let account = Account::prepare(&program.user)?;
        program.dir = Path::new(&account.home).join(&program.dir).to_string_lossy().into();
        if !Path::new(&program.dir).is_dir() {
            return Err(io::Error::other(format!("there is no folder {} to run in", program.dir)));
        }
        for (name, value) in
            [("PATH", DEFAULT_PATH), ("LANG", "C.UTF-8"), ("HOME", &account.home), ("USER", &account.name)]
        {
            program.env.entry(name.into()).or_insert_with(|| value.into());
        }
        for (name, value) in crate::egress::variables() {
            program.env.entry(name.into()).or_insert(value);
        }
        crate::hooks::preload(&mut program.env);
        if program.env.contains_key(LOGIN_PATH) && !Path::new(PROFILE).exists() {
            let _ = std::fs::write(PROFILE, format!("PATH=${{{LOGIN_PATH}:-$PATH}}\n"));
        }
        let name = program.argv.first().ok_or_else(|| io::Error::other("the command is empty"))?;
        let folders = if name.contains('/') { "" } else { program.env.get("PATH").map_or("", String::as_str) };
        if !folders.split(':').any(|folder| Path::new(&program.dir).join(folder).join(name).is_file()) {
            return Err(io::Error::other(format!("cannot run `{name}`: there is no such program; change `command`")));
        }
        Ok(Self { program, account })
    }

    /// `variables` come from a caller, so the program's own win.
    pub fn command(&self, variables: &[(String, Vec<u8>)], streams: Streams) -> io::Result<Command> {
        let uid = Uid::from_raw(self.account.uid);
        let gid = Gid::from_raw(self.account.gid);
        let has_terminal = matches!(streams, Streams::Terminal(_));
        let (stdin, stdout, stderr) = match streams {
            Streams::Plain { stdin, stdout, stderr } => (stdin, stdout, stderr),
            Streams::Terminal(terminal) => (Some(terminal.try_clone()?), terminal.try_clone()?, terminal),
        };
        for pipe in stdin.iter().chain([&stdout, &stderr]) {
            // So that the program can open `/dev/stdout` and the like.
            rustix::fs::fchown(pipe, Some(uid), Some(gid)).step("hand over the program's pipes")?;
        }
        let mut command = Command::new(&self.program.argv[0]);
        command.args(&self.program.argv[1..]).current_dir(&self.program.dir);
        command.stdin(stdin.map_or_else(Stdio::null, Stdio::from)).stdout(stdout).stderr(stderr);
        command
            .env_clear()
            .envs(variables.iter().map(|(name, value)| (name, OsStr::from_bytes(value))))
            .envs(&self.program.env);
        // SAFETY: `confine` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || confine(uid, gid, has_terminal)) };
        Ok(command)
    }
}

/// Runs in the child, before `exec`.
fn confine(uid: Uid, gid: Gid, has_terminal: bool) -> io::Result<()> {
    if has_terminal {
        rustix::process::setsid()?;
        // SAFETY: stdin is open, as the terminal, and nothing closes it during the call.
        rustix::process::ioctl_tiocsctty(unsafe { BorrowedFd::borrow_raw(0) })?;
    } else {
        // Not a session: gVisor hangs up on a session leader's group when one member exits and another is stopped.
        rustix::process::setpgid(None, None)?;
    }
    for capability in CapabilitySet::all().difference(ROOT_CAPABILITIES).iter_names().map(|(_, flag)| flag) {
        match thread::remove_capability_from_bounding_set(capability) {
            // The kernel is older than this capability.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let kept = if uid.is_root() { ROOT_CAPABILITIES } else { CapabilitySet::empty() };
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}
