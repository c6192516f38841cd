//! Runs the host's own programs.

use std::collections::VecDeque;
use std::io::{
    BufRead, BufReader, {self},
};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;

const LAST_LINES: usize = 12;

/// Passes each line of stdout and stderr to `hear`. A failure carries the last of them.
pub(crate) fn run(mut command: Command, mut hear: impl FnMut(&str)) -> io::Result<()> {
    let name = command.get_program().to_string_lossy().into_owned();
    let (reader, writer) = io::pipe()?;
    command.env("LC_ALL", "C").stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let prepare = || {
        rustix::process::umask(0o022.into());
        Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)
    };
    // SAFETY: `prepare` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    let mut child =
        command.spawn().map_err(|error| io::Error::new(error.kind(), format!("cannot run {name}: {error}")))?;
    drop(command);
    let mut last = VecDeque::new();
    for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        hear(&line);
        last.push_back(line);
        last.drain(..last.len().saturating_sub(LAST_LINES));
    }
    match child.wait()? {
        status if status.success() => Ok(()),
        status => Err(io::Error::other(format!("{name} failed ({status}):\n{}", Vec::from(last).join("\n")))),
    }
}

pub(crate) fn lines(program: &str, arguments: &[&str]) -> io::Result<Vec<String>> {
    let mut command = Command::new(program);
    let mut lines = Vec::new();
    command.args(arguments);
    run(command, |line| lines.push(line.to_owned())).map(|()| lines)
}

pub(crate) fn is_on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}
