//! Runs a build's steps in its sandbox, and passes their output on line by line.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use hearth_link::copy::{Destination, Selection};
use hearth_link::exec::{Event, Exec};
use hearth_link::message::{Exit, Refusal};
use hearth_pool::{Program, Sandbox, WorkError, format_size};
use hearth_templates::dockerfile::{Action, tar_of_text};
use hearth_templates::project::{BuildFile, FileContent, Step};
use tokio::io::AsyncRead;
use tokio::time::timeout;

use super::build_log::BuildLog;
use super::indexes::Indexes;
use super::job::Job;
use crate::error::{Code, Error, Result};
use crate::failpoint::hurried;
use crate::storage::ARCHIVE;

/// How much a build may write.
pub(super) const BUILD_DISK_BYTES: u64 = 16 << 30;
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(3600);
/// Longer lines of output are broken up.
const MAX_LINE_BYTES: usize = 1000;
/// How many lines of a failed step's output its error quotes.
const QUOTED_LINES: usize = 20;

/// Installs the packages in its arguments, with whichever package manager the image has.
const INSTALL_SCRIPT: &str = r#"if command -v apt-get >/dev/null; then
  apt-get update -q && apt-get install -qy --no-install-recommends "$@" && apt-get clean && rm -rf /var/lib/apt/lists/*
elif command -v apk >/dev/null; then apk add --no-cache "$@"
elif dnf=$(command -v dnf || command -v microdnf); then $dnf install -y "$@" && $dnf clean all
else echo 'the source has no apt-get, apk or dnf; install packages in `steps`' >&2; exit 127; fi"#;

pub(super) struct StepRunner<'a> {
    pub sandbox: &'a Sandbox,
    pub job: &'a Job,
    pub indexes: &'a Indexes,
    pub build_log: &'a BuildLog,
}

impl StepRunner<'_> {
    /// Runs one step, and returns the last line of its output. If it fails, the error quotes the last several.
    pub async fn run(&self, step: &Step) -> Result<String> {
        let mut last_lines = VecDeque::new();
        let work = async {
            match step {
                Step::Files(files) => self.write_files(files).await,
                Step::Packages(names) => {
                    self.run_script(INSTALL_SCRIPT, names, &BTreeMap::new(), &mut last_lines).await
                }
                Step::Shell(line) => self.run_script(line, &[], &self.job.env, &mut last_lines).await,
                Step::Program { argv, .. } => self.run_program(argv.clone(), &self.job.env, &mut last_lines).await,
                Step::Instruction { actions, .. } => {
                    for action in actions {
                        self.run_action(action, &mut last_lines).await?;
                    }
                    Ok(())
                }
            }
        };
        let error = match timeout(hurried(STEP_TIMEOUT), work).await {
            Ok(Ok(())) => return Ok(last_lines.pop_back().unwrap_or_default()),
            Ok(Err(error)) => error,
            Err(_) => Code::Timeout.because("it did not end within an hour"),
        };
        let output: String = last_lines.iter().map(|line| format!("\n    {line}")).collect();
        let heading = if output.is_empty() { "" } else { ". Its last output:" };
        Err(error.code().because(format!("the step `{}` failed: {error}{heading}{output}", step.title())))
    }

    pub async fn write_files(&self, files: &[BuildFile]) -> Result<()> {
        for BuildFile { path, mode, content } in files {
            let content: Box<dyn AsyncRead + Send + Unpin> = match content {
                FileContent::Text(text) => Box::new(text.as_bytes()),
                FileContent::OnHost(file) => Box::new(tokio::fs::File::open(file).await?),
            };
            let written = timeout(STEP_TIMEOUT, self.sandbox.write_file(path, "root", Some(*mode), content)).await;
            if let Err(error) = written.unwrap_or_else(|elapsed| Err(WorkError::Broken(elapsed.into()))) {
                return Err(explain(self.sandbox, error).await);
            }
        }
        Ok(())
    }

    /// Fails if the release names a `user` that does not exist once the steps have run.
    pub async fn check_user_exists(&self) -> Result<()> {
        let Some(user) = self.job.defaults.user.clone() else { return Ok(()) };
        let program = Program { argv: vec!["true".into()], dir: "/".into(), user, ..Program::default() };
        match self.sandbox.exec(Exec::plain(program), Vec::new()).await {
            Err(WorkError::Refused(Refusal::UnknownUser(cause))) => Err(Code::Invalid.because(cause)),
            // Any other failure is ignored, because an image need not have the program `true`.
            _ => Ok(()),
        }
    }

    async fn run_script(
        &self,
        script: &str,
        arguments: &[String],
        env: &BTreeMap<String, String>,
        last_lines: &mut VecDeque<String>,
    ) -> Result<()> {
        // The second "sh" becomes `$0`, so that the arguments begin at `$1`.
        let mut argv = ["/bin/sh", "-ec", script, "sh"].map(String::from).to_vec();
        argv.extend_from_slice(arguments);
        self.run_program(argv, env, last_lines).await
    }

    async fn run_program(
        &self,
        argv: Vec<String>,
        env: &BTreeMap<String, String>,
        last_lines: &mut VecDeque<String>,
    ) -> Result<()> {
        let env = self.indexes.variables().chain(env.clone()).collect();
        let program =
            Program { argv, env, dir: self.job.dir.clone(), user: self.job.user().into(), ..Program::default() };
        self.run_to_success(program, last_lines).await
    }

    async fn run_action(&self, action: &Action, last_lines: &mut VecDeque<String>) -> Result<()> {
        let sandbox = self.sandbox;
        let outcome = match action {
            Action::Run(program) => {
                let env = self.indexes.variables_for_dockerfile().chain(program.env.clone()).collect();
                return self.run_to_success(Program { env, ..program.clone() }, last_lines).await;
            }
            Action::Copy(files, to) => {
                let packed =
                    self.job.packed.get(files).ok_or_else(|| Code::Unavailable.because("nothing was packed"))?;
                sandbox.unpack(to.clone(), tokio::fs::File::open(packed.folder.join(ARCHIVE)).await?).await
            }
            Action::Write { name, text, to } => {
                let tar = tar_of_text(name, text).map_err(|error| Code::Invalid.because(error))?;
                sandbox.unpack(to.clone(), tar.as_slice()).await
            }
            Action::MakeFolder(folder) => sandbox.ensure_folder(folder.clone()).await,
            Action::Move { from, to } => unless_missing(move_path(sandbox, from, to).await),
            Action::Remove(path) => unless_missing(sandbox.remove_file(path).await),
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(error) => Err(explain(sandbox, error).await),
        }
    }

    async fn run_to_success(&self, program: Program, last_lines: &mut VecDeque<String>) -> Result<()> {
        match self.run_and_log(program, last_lines).await {
            Ok(Exit::Code(0)) => Ok(()),
            Ok(_) if self.sandbox.is_just_out_of_memory().await => Err(Code::FunctionFailed.because(format!(
                "out of memory at {}; for more, raise the function's `memory`, or ask the operator to raise the org's \
                 quota or `limits.memory`",
                format_size(self.sandbox.limits().memory_bytes)
            ))),
            Ok(exit) => Err(Code::FunctionFailed.because(format!("it {exit}"))),
            Err(error) => Err(explain(self.sandbox, error).await),
        }
    }

    /// Runs a program to its end. Its output goes to the build's log, and the newest lines also go to `last_lines`.
    async fn run_and_log(
        &self,
        program: Program,
        last_lines: &mut VecDeque<String>,
    ) -> std::result::Result<Exit, WorkError> {
        let (_pid, mut events) = self.sandbox.exec(Exec::plain(program), Vec::new()).await?;
        // Stdout and stderr each have their own unfinished line.
        let mut pending = [Vec::new(), Vec::new()];
        loop {
            let mut exit = None;
            match events.next().await? {
                Event::Output(channel, bytes) => pending[channel as usize].extend(bytes),
                Event::Dropped(_) => {}
                Event::Ended(ending) => exit = Some(ending.exit),
            }
            let has_ended = exit.is_some();
            for output in &mut pending {
                for line in take_lines(output, has_ended) {
                    if last_lines.len() == QUOTED_LINES {
                        last_lines.pop_front();
                    }
                    last_lines.push_back(line.clone());
                    self.build_log.say(line).await;
                }
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }
}

/// Turns a failure of the sandbox into an error for the user. If the sandbox broke, it is asked for the cause.
pub(super) async fn explain(sandbox: &Sandbox, error: WorkError) -> Error {
    Code::FunctionFailed.because(match error {
        WorkError::Refused(Refusal::DiskFull) => format!("a build may write {}", format_size(BUILD_DISK_BYTES)),
        WorkError::Refused(Refusal::Invalid(cause) | Refusal::NotFound(cause) | Refusal::UnknownUser(cause)) => cause,
        WorkError::Broken(error) | WorkError::Input(error) => sandbox.explain_failure(&error.to_string()).await,
    })
}

/// Renames a path. A microVM's overlay cannot rename a folder of a lower layer, so that is copied and removed.
async fn move_path(sandbox: &Sandbox, from: &str, to: &str) -> std::result::Result<(), WorkError> {
    match sandbox.move_file(from.into(), to.into(), "root".into()).await {
        Err(WorkError::Refused(Refusal::Invalid(_))) => {
            let tar = sandbox.pack(Selection { root: from.into(), patterns: vec![String::new()] }).await?;
            sandbox.unpack(Destination { path: to.into(), owner: None, mode: None }, tar).await?;
            sandbox.remove_file(from).await
        }
        outcome => outcome.map(drop),
    }
}

/// Counts an operation on a path that does not exist as a success.
fn unless_missing<T>(outcome: std::result::Result<T, WorkError>) -> std::result::Result<(), WorkError> {
    match outcome {
        Ok(_) | Err(WorkError::Refused(Refusal::NotFound(_))) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Removes the finished lines from `output`, and returns those that are not empty. An unfinished line is taken too if
/// it is overlong or the program `has_ended`. A carriage return ends a line, so each redrawing of a progress bar is
/// one.
fn take_lines(output: &mut Vec<u8>, has_ended: bool) -> Vec<String> {
    let is_line_end = |byte: &u8| b"\r\n".contains(byte);
    let finished_bytes = output.iter().rposition(is_line_end).map_or(0, |index| index + 1);
    let takes_all = has_ended || output.len() - finished_bytes > MAX_LINE_BYTES;
    let taken: Vec<u8> = output.drain(..if takes_all { output.len() } else { finished_bytes }).collect();

    let lines = taken.split(is_line_end).flat_map(|line| line.chunks(MAX_LINE_BYTES));
    lines.map(|line| String::from_utf8_lossy(line).into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_line_waits_until_the_program_ends() {
        let mut output = b"one\ntw".to_vec();
        assert_eq!(take_lines(&mut output, false), ["one"]);
        assert_eq!(take_lines(&mut output, true), ["tw"]);
    }

    #[test]
    fn each_redrawing_of_a_progress_bar_is_a_line() {
        assert_eq!(take_lines(&mut b"10%\r20%\r\n".to_vec(), false), ["10%", "20%"]);
    }

    #[test]
    fn output_without_line_ends_is_not_held_without_bound() {
        let mut output = vec![b'x'; MAX_LINE_BYTES + 1];
        assert_eq!(take_lines(&mut output, false).len(), 2);
        assert!(output.is_empty());
    }
}
