//! Gives the account `user` a `sudo` that needs no password.
//!
//! A setuid program gains nothing in a sandbox, so the usual sudo cannot work. Here, `sudo` is a copy of the guest's own
//! program, which acts as the [`client`]: it sends its command and its standard streams to a socket that only `user` and
//! root can reach. For each connection, the guest starts a [`helper`] as it would start any command of root's. The
//! helper runs the command, which thus never has more rights than such a command.

mod client;
mod helper;
mod options;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;

use hearth_link::message::{Program, SUDO_USER};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::account::Account;
use crate::error::Context;
use crate::processes::Processes;
use crate::program::{PreparedProgram, StandardStreams};
use crate::relay::RETRY_INTERVAL;

const PROGRAM: &str = "/run/hearth/sudo";
/// This link comes before the usual sudo on `PATH`.
const LINK: &str = "/usr/local/bin/sudo";
/// The mode of this folder decides who may connect, because gVisor does not tell a socket's peer.
const SOCKET_FOLDER: &str = "/run/hearth/sudo.d";
const SOCKET: &str = "/run/hearth/sudo.d/socket";
const HELPER_FLAG: &str = "--helper";

/// What the client asks the helper to run.
#[derive(Serialize, Deserialize)]
struct Order {
    argv: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    user: String,
    /// The working folder, or `None` for the user's home.
    dir: Option<PathBuf>,
}

/// Returns whether this process was started as `sudo`, and not as the guest.
pub fn is_own_name() -> bool {
    std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("sudo"))
}

/// The `main` of the client and of the helper.
pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = if arguments == [HELPER_FLAG] { helper::run().map(|()| 0) } else { client::run(arguments) };
    outcome.map(ExitCode::from).unwrap_or_else(|error| {
        eprintln!("sudo: {error}");
        ExitCode::FAILURE
    })
}

/// The guest's socket for `sudo`, which exists only once the host has asked for it.
#[derive(Default)]
pub struct Sudo {
    listener: OnceCell<UnixListener>,
}

impl Sudo {
    /// Installs the client, creates the account if it is missing, and begins to listen.
    pub fn enable(self: &Rc<Self>, processes: &Rc<Processes>) -> io::Result<()> {
        let account = Account::prepare(SUDO_USER)?;
        fs::copy("/proc/self/exe", PROGRAM).context("install sudo")?;
        fs::set_permissions(PROGRAM, Permissions::from_mode(0o755))?;
        // A template may have the link already, or a sudo of its own in that place.
        let _ = fs::create_dir_all("/usr/local/bin").and_then(|()| symlink(PROGRAM, LINK));

        DirBuilder::new().mode(0o700).create(SOCKET_FOLDER)?;
        let listener = UnixListener::bind(SOCKET)?;
        listener.set_nonblocking(true)?;
        fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
        chown(SOCKET_FOLDER, Some(account.uid), Some(account.gid))?;

        self.listener.get_or_init(|| listener);
        tokio::task::spawn_local(self.clone().accept_connections(processes.clone()));
        Ok(())
    }

    /// Starts a helper for each client, for as long as the incarnation lasts.
    pub async fn accept_connections(self: Rc<Self>, processes: Rc<Processes>) -> io::Result<()> {
        let Some(listener) = self.listener.get() else { return Ok(()) };
        let listener = tokio::net::UnixListener::from_std(listener.try_clone()?)?;
        loop {
            let accepted = listener.accept().await;
            processes.until_resumed().await;
            // After a failure, the client finds its connection closed, and reports that.
            if accepted.and_then(|(socket, _)| start_helper(&processes, socket)).is_err() {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

fn start_helper(processes: &Processes, socket: UnixStream) -> io::Result<()> {
    let socket = socket.into_std()?;
    socket.set_nonblocking(false)?;
    let nowhere = || File::options().write(true).open("/dev/null").map(Into::into);
    let streams = StandardStreams::Separate { stdin: None, stdout: nowhere()?, stderr: nowhere()? };

    let argv = vec![PROGRAM.into(), HELPER_FLAG.into()];
    let program = Program { argv, dir: "/".into(), user: "root".into(), ..Program::default() };
    let mut command = PreparedProgram::new(program)?.command(&[], streams)?;
    command.stdin(std::os::fd::OwnedFd::from(socket));
    processes.spawn(command).map(drop)
}
