//! Builds and runs commands of `runsc`, gVisor's program.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::{Child, Command};

use super::confine::confine;
use crate::cgroup::JoinFiles;
use crate::error::{Error, during};

/// How long one runsc command may take.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// The flags of every command for a sandbox.
const FLAGS: [&str; 6] = [
    "--network=none",
    // The guest needs raw sockets to set its redirect rule. User code does not get the capability for them.
    "--net-raw",
    // The guest connects to the host's socket in its link folder. No other socket is mounted.
    "--host-uds=open",
    // The guest builds the overlay itself.
    "--overlay2=none",
    // Layers never change, so lookups can be cached.
    "--file-access-mounts=exclusive",
    // Hearth manages the sandbox's cgroup itself.
    "--ignore-cgroups",
];

/// A kernel setting that can keep an ordinary user from making user namespaces.
struct NamespaceSysctl {
    name: &'static str,
    forbidding_value: &'static str,
    allowing_value: &'static str,
}

const NAMESPACE_SYSCTLS: [NamespaceSysctl; 3] = [
    NamespaceSysctl { name: "user.max_user_namespaces", forbidding_value: "0", allowing_value: "15000" },
    NamespaceSysctl { name: "kernel.unprivileged_userns_clone", forbidding_value: "0", allowing_value: "1" },
    NamespaceSysctl {
        name: "kernel.apparmor_restrict_unprivileged_userns",
        forbidding_value: "1",
        allowing_value: "0",
    },
];

/// Returns a runsc command for the sandbox in `folder`. The caller adds the subcommand.
pub fn command(toolkit: &Path, folder: &Path) -> Command {
    let mut command = base_command(toolkit);
    command.current_dir(folder).arg(root_flag(folder)).args(FLAGS);
    command
}

/// Returns a runsc command with no arguments. Dropping its child kills the process.
fn base_command(toolkit: &Path) -> Command {
    let mut command = Command::new(toolkit.join("runsc"));
    // runsc gets a process group of its own, so that a Ctrl-C meant for the server does not stop it halfway.
    command.env_clear().process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

/// Returns the flag that names a sandbox's state folder. runsc passes this flag on to the sentry and the gofer, so it
/// also shows whether a recorded process id still belongs to that sandbox.
pub fn root_flag(folder: &Path) -> String {
    format!("--root={}", folder.display())
}

/// Checks that this account can make the namespaces that gVisor needs. The error says how to fix the problem.
pub async fn check_namespaces(toolkit: &Path) -> Result<(), Error> {
    let mut command = base_command(toolkit);
    command.arg("--version");
    confine(&mut command, JoinFiles::default());

    let explain =
        |error| Error::host("start runsc in namespaces of its own", format!("{error}. {}", namespace_advice()));
    run(command, "runsc --version").await.map_err(explain)
}

/// Returns advice for a host on which runsc cannot make namespaces. It names the kernel setting at fault, if any.
fn namespace_advice() -> String {
    for NamespaceSysctl { name, forbidding_value, allowing_value } in NAMESPACE_SYSCTLS {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        if std::fs::read_to_string(path).is_ok_and(|value| value.trim() == forbidding_value) {
            return format!("To allow them, run: sudo sysctl -w {name}={allowing_value}");
        }
    }
    "A container needs `--privileged`, and the data dir's filesystem must not be mounted `noexec`".into()
}

/// Runs a command to its end, or kills it after [`COMMAND_TIMEOUT`]. `name` stands for the command in errors.
pub async fn run(mut command: Command, name: &str) -> Result<(), Error> {
    let child = command.spawn().map_err(during("run runsc"))?;
    match tokio::time::timeout(COMMAND_TIMEOUT, wait(child, name)).await {
        Ok(result) => result,
        Err(_) => Err(command_error(name, format!("it did not end within {} s", COMMAND_TIMEOUT.as_secs()))),
    }
}

/// Waits for a command to exit, with no timeout. An error includes the command's stderr, if that is piped.
pub async fn wait(child: Child, name: &str) -> Result<(), Error> {
    let output = child.wait_with_output().await.map_err(during("wait for runsc"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(command_error(name, format!("{}. {}", output.status, stderr.trim())));
    }
    Ok(())
}

fn command_error(name: &str, output: String) -> Error {
    Error::Command { command: name.into(), output }
}
