//! Turns the host's description of a program into a process: chooses its user, folder and environment, and drops
//! root's privileges. Both the function's program and commands are started this way.

use std::collections::BTreeMap;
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

use crate::account::Account;
use crate::error::Context;
use crate::{egress, hooks};

/// The capabilities of a program that runs as root. They are enough to install packages and to run daemons. None of
/// them allows changing mounts or the network, or tracing the guest.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::AUDIT_WRITE);

/// The script that makes login shells take their `PATH` from the variable [`LOGIN_PATH`].
const PROFILE_SCRIPT: &str = "/etc/profile.d/00-hearth-path.sh";

/// The stdin, stdout and stderr of a new process.
pub enum StandardStreams {
    /// Each stream has its own descriptor. Without `stdin`, the process reads from `/dev/null`.
    Separate { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    /// All three streams are this terminal, which also becomes the controlling terminal.
    Terminal(OwnedFd),
}

/// A program whose user, working folder and executable are known to exist. Its `argv` is never empty.
pub struct PreparedProgram {
    program: Program,
    account: Account,
    other_groups: Vec<Gid>,
}

impl PreparedProgram {
    /// Fills in the program's defaults, and checks that it can be run. This may create the user, its home folder and
    /// `PROFILE_SCRIPT`.
    pub fn new(mut program: Program) -> io::Result<Self> {
        let account = Account::prepare(&program.user)?;

        // An empty or relative folder is taken from the user's home.
        program.dir = Path::new(&account.home).join(&program.dir).to_string_lossy().into();
        if !Path::new(&program.dir).is_dir() {
            return Err(io::Error::other(format!("there is no folder {} to run in", program.dir)));
        }

        add_default_variables(&mut program.env, &account);
        if program.env.contains_key(LOGIN_PATH) && !Path::new(PROFILE_SCRIPT).exists() {
            let _ = std::fs::write(PROFILE_SCRIPT, format!("PATH=${{{LOGIN_PATH}:-$PATH}}\n"));
        }

        check_executable_exists(&program)?;
        // As in a container, a user who is given with a group has only that one.
        let other_groups = if program.user.contains(':') { Vec::new() } else { account.other_groups() };
        Ok(Self { program, account, other_groups: other_groups.into_iter().map(Gid::from_raw).collect() })
    }

    /// Builds the command that runs the program once. `request_variables` come from a caller, so where a name is in
    /// both, the program's own variable wins.
    pub fn command(&self, request_variables: &[(String, Vec<u8>)], streams: StandardStreams) -> io::Result<Command> {
        let uid = Uid::from_raw(self.account.uid);
        let gid = Gid::from_raw(self.account.gid);
        let other_groups = self.other_groups.clone();
        let has_terminal = matches!(streams, StandardStreams::Terminal(_));
        let (stdin, stdout, stderr) = match streams {
            StandardStreams::Separate { stdin, stdout, stderr } => (stdin, stdout, stderr),
            StandardStreams::Terminal(terminal) => (Some(terminal.try_clone()?), terminal.try_clone()?, terminal),
        };
        // The program must own its pipes in order to open them again, as `/dev/stdout` for example.
        for pipe in stdin.iter().chain([&stdout, &stderr]) {
            rustix::fs::fchown(pipe, Some(uid), Some(gid)).context("hand over the program's pipes")?;
        }

        let mut command = Command::new(&self.program.argv[0]);
        command.args(&self.program.argv[1..]).current_dir(&self.program.dir);
        command.stdin(stdin.map_or_else(Stdio::null, Stdio::from)).stdout(stdout).stderr(stderr);
        command.env_clear();
        for (name, value) in request_variables {
            command.env(name, OsStr::from_bytes(value));
        }
        command.envs(&self.program.env);

        let before_exec = move || {
            if has_terminal {
                start_terminal_session()?;
            } else {
                // This is a process group and not a session, because gVisor sends a hang-up to a session leader's group
                // when one member exits while another is stopped.
                rustix::process::setpgid(None, None)?;
            }
            drop_privileges(uid, gid, &other_groups)
        };
        // SAFETY: `before_exec` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(before_exec) };
        Ok(command)
    }
}

/// Adds the variables that every program gets. A value that the program already has is kept, except that `LD_PRELOAD`
/// is extended.
pub fn add_default_variables(env: &mut BTreeMap<String, String>, account: &Account) {
    let basics = [("PATH", DEFAULT_PATH), ("LANG", "C.UTF-8"), ("HOME", &account.home), ("USER", &account.name)];
    for (name, value) in basics {
        env.entry(name.into()).or_insert_with(|| value.into());
    }
    for (name, value) in egress::default_variables() {
        env.entry(name.into()).or_insert(value);
    }
    hooks::add_preload(env);
}

/// Looks for the executable as `execvp` will, so that a mistake is reported before anything is started.
fn check_executable_exists(program: &Program) -> io::Result<()> {
    let name = program.argv.first().ok_or_else(|| io::Error::other("the command is empty"))?;
    // A name with a slash is not searched for. The empty search path stands for the working folder.
    let search_path = match program.env.get("PATH") {
        Some(path) if !name.contains('/') => path,
        _ => "",
    };
    let exists = search_path.split(':').any(|folder| Path::new(&program.dir).join(folder).join(name).is_file());
    if !exists {
        return Err(io::Error::other(format!("cannot run `{name}`: there is no such program; change `command`")));
    }
    Ok(())
}

/// Starts a Unix session whose controlling terminal is stdin. This runs in the child, before `exec`.
fn start_terminal_session() -> io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: stdin is open, as the terminal, and nothing closes it during the call.
    let stdin = unsafe { BorrowedFd::borrow_raw(libc::STDIN_FILENO) };
    Ok(rustix::process::ioctl_tiocsctty(stdin)?)
}

/// Switches to a user, and to its groups. This runs in the child, before `exec`.
pub fn switch_user(uid: Uid, gid: Gid, other_groups: &[Gid]) -> io::Result<()> {
    thread::set_thread_groups(other_groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Switches to the program's user, and gives up capabilities for good. This runs in the child, before `exec`.
fn drop_privileges(uid: Uid, gid: Gid, other_groups: &[Gid]) -> io::Result<()> {
    for (_, capability) in CapabilitySet::all().difference(ROOT_CAPABILITIES).iter_names() {
        match thread::remove_capability_from_bounding_set(capability) {
            // `EINVAL` means that the kernel is older than this capability.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }

    switch_user(uid, gid, other_groups)?;

    let kept = if uid.is_root() { ROOT_CAPABILITIES } else { CapabilitySet::empty() };
    let capabilities = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, capabilities)?;
    Ok(thread::set_no_new_privs(true)?)
}
