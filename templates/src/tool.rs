//! Runs programs of the host, such as `apt-get` and `mmdebstrap`.

use std::collections::VecDeque;
use std::io;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;

/// How many of a failed program's last lines the error quotes.
const QUOTED_LINES: usize = 12;

/// Runs `command` to its end, and passes each line of its stdout and stderr to `on_line`.
pub(crate) fn run(mut command: Command, mut on_line: impl FnMut(&str)) -> io::Result<()> {
    let name = command.get_program().to_string_lossy().into_owned();
    let (reader, writer) = io::pipe()?;
    command.env("LC_ALL", "C").stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);

    // The program's files get the usual modes whatever this process's umask is, and it ends if its parent dies.
    let prepare_child = || {
        rustix::process::umask(0o022.into());
        Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)
    };
    // SAFETY: `prepare_child` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare_child) };
    let mut child =
        command.spawn().map_err(|error| io::Error::new(error.kind(), format!("cannot run {name}: {error}")))?;
    // The command holds the pipe's write end. While that is open, the loop below would never end.
    drop(command);

    let mut last_lines = VecDeque::new();
    for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        on_line(&line);
        if last_lines.len() == QUOTED_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    }

    let status = child.wait()?;
    if !status.success() {
        return Err(io::Error::other(format!("{name} failed ({status}):\n{}", Vec::from(last_lines).join("\n"))));
    }
    Ok(())
}

/// Runs a program, and returns the lines of its stdout and stderr.
pub(crate) fn output_lines(program: &str, arguments: &[&str]) -> io::Result<Vec<String>> {
    let mut command = Command::new(program);
    command.args(arguments);

    let mut lines = Vec::new();
    run(command, |line| lines.push(line.to_owned()))?;
    Ok(lines)
}

pub(crate) fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}
