//! Goes through the instructions of one stage, keeping track of its variables, its user and its folder.

use std::collections::BTreeMap;

use hearth_link::copy::Destination;
use hearth_link::message::{DEFAULT_PATH, Program};
use parse_dockerfile::{Command, Instruction, RunInstruction};

use super::expand::{Expander, split_words};
use super::lines::{self, Script};
use super::stages::check_total_size;
use super::transfers::{CACHES_FOLDER, Mount, Paths};
use super::{Action, Dockerfile, Stage};
use crate::image::Defaults;
use crate::project::{ConfigError, Step};

const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];
const MAX_STAGE_BYTES: usize = 8 << 20;
/// A heredoc that begins with `#!` is run from this file.
const SCRIPT_FILE: &str = "/tmp/.hearth/script";

/// What a stage inherits from its base, and passes on to the stages that are built on it.
#[derive(Debug, Clone, Default)]
pub struct StageState {
    pub defaults: Defaults,
    /// The values of the `ARG`s that have been declared.
    pub arguments: BTreeMap<String, String>,
}

impl Dockerfile {
    /// Returns a stage's steps, and its state after them. `base` is the state of what it is built on.
    pub fn evaluate(
        &self,
        stage: &Stage,
        architecture: &str,
        base: StageState,
    ) -> Result<(Vec<Step>, StageState), ConfigError> {
        let parsed = self.parse()?;
        let text = parsed.stages().nth(stage.index).ok_or_else(|| ConfigError("there is no such stage".into()))?;
        check_base(stage, architecture, &base).map_err(|cause| self.text.error_at(text.from.from.span.start, cause))?;

        let globals = self.global_arguments(architecture)?;
        let mut evaluator =
            Evaluator { dockerfile: self, stage, globals, state: base, has_own_cmd: false, own_port: None };
        let mut steps = Vec::new();
        let mut total_bytes = 0;
        for instruction in text.instructions {
            let offset = lines::offset_of(instruction);
            let actions = evaluator.apply(instruction).map_err(|cause| self.text.error_at(offset, cause))?;
            total_bytes += serde_json::to_vec(&actions).map_or(0, |json| json.len());
            if total_bytes > MAX_STAGE_BYTES {
                return Err(self.text.error_at(offset, "the stage is too large once its variables are expanded"));
            }
            if !actions.is_empty() {
                steps.push(Step::Instruction { title: self.title_at(offset), actions });
            }
        }
        if stage.index == self.target && parsed.instructions.iter().any(mounts_cache) {
            let actions = vec![Action::Remove(CACHES_FOLDER.into())];
            steps.push(Step::Instruction { title: "remove the caches".into(), actions });
        }
        Ok((steps, evaluator.state))
    }
}

fn mounts_cache(instruction: &Instruction<'_>) -> bool {
    let Instruction::Run(run) = instruction else { return false };
    Mount::parse_all(&run.options).is_ok_and(|mounts| mounts.iter().any(|mount| mount.kind() == "cache"))
}

fn check_base(stage: &Stage, architecture: &str, base: &StageState) -> Result<(), String> {
    if let Some(platform) = &stage.platform
        && !platform.split('/').zip(["linux", architecture]).all(|(wanted, own)| wanted == own)
    {
        return Err(format!("the server builds only for linux/{architecture}; remove `--platform`"));
    }
    if base.defaults.has_build_triggers {
        return Err("this image has ONBUILD instructions, which are not supported; choose another".into());
    }
    Ok(())
}

struct Evaluator<'a> {
    dockerfile: &'a Dockerfile,
    stage: &'a Stage,
    globals: Expander,
    state: StageState,
    has_own_cmd: bool,
    /// The first port that this stage exposes, which replaces that of its base.
    own_port: Option<u16>,
}

impl Evaluator<'_> {
    /// Applies an instruction to the state, and returns what it does to the files.
    fn apply(&mut self, instruction: &Instruction<'_>) -> Result<Vec<Action>, String> {
        let expander = self.expander();
        let workdir = self.workdir();
        let paths =
            Paths { stage: self.stage, workdir: &workdir, expander: &expander, content: &self.dockerfile.parseable };
        match instruction {
            Instruction::Run(run) => return self.run(run, &paths),
            Instruction::Copy(copy) => return paths.copy(&copy.options, &copy.src, &copy.dest.value),
            Instruction::Add(add) => return paths.add(&add.options, &add.src, &add.dest.value),
            Instruction::Workdir(workdir) => return Ok(vec![self.enter(&paths.absolute(&workdir.arguments.value)?)]),
            Instruction::Arg(arg) => self.declare_arguments(&arg.arguments.value)?,
            Instruction::Env(env) => self.set_variables(&env.arguments.value, &expander)?,
            Instruction::User(user) => {
                self.state.defaults.user = Some(expander.word(&user.arguments.value)?).filter(|user| !user.is_empty());
            }
            Instruction::Shell(shell) => {
                self.state.defaults.shell = shell.arguments.iter().map(|word| word.value.to_string()).collect();
            }
            Instruction::Cmd(cmd) => self.set_cmd(self.argv(&cmd.arguments)),
            Instruction::Entrypoint(entrypoint) => self.set_entrypoint(self.argv(&entrypoint.arguments)),
            Instruction::Expose(expose) => {
                for port in &expose.arguments {
                    let ports = expander.word(&port.value)?;
                    let first = ports.split(['-', '/']).next().filter(|_| !ports.ends_with("/udp"));
                    self.own_port = self.own_port.or(first.and_then(|port| port.parse().ok()));
                }
                self.state.defaults.port = self.own_port.or(self.state.defaults.port);
            }
            // The others only describe a container.
            _ => {}
        }
        Ok(Vec::new())
    }

    fn expander(&self) -> Expander {
        let mut variables = self.state.arguments.clone();
        variables.extend(self.state.defaults.env.clone());
        variables.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        Expander { variables, escape: self.dockerfile.escape }
    }

    fn workdir(&self) -> String {
        self.state.defaults.workdir.clone().unwrap_or("/".into())
    }

    fn enter(&mut self, folder: &str) -> Action {
        let folder = folder.trim_end_matches('/');
        self.state.defaults.workdir = Some(if folder.is_empty() { "/" } else { folder }.into());
        let owner = self.state.defaults.user.clone();
        Action::MakeFolder(Destination { path: self.workdir(), owner, mode: None })
    }

    fn declare_arguments(&mut self, text: &str) -> Result<(), String> {
        for declaration in split_words(text, self.dockerfile.escape) {
            let argument = self.dockerfile.declare_argument(declaration, &self.expander(), &self.globals)?;
            self.state.arguments.extend(argument);
            check_total_size(&self.state.arguments)?;
        }
        Ok(())
    }

    /// Applies `NAME=VALUE ...`, or the older form `NAME VALUE`.
    fn set_variables(&mut self, text: &str, expander: &Expander) -> Result<(), String> {
        let words = split_words(text, self.dockerfile.escape);
        let pairs = match text.split_once(char::is_whitespace) {
            Some((name, value)) if !name.contains('=') => vec![Some((name, value.trim()))],
            _ => words.iter().map(|word| word.split_once('=')).collect(),
        };
        for pair in pairs {
            let (name, value) = pair.filter(|(name, _)| !name.is_empty()).ok_or("write each variable as NAME=VALUE")?;
            self.state.defaults.env.insert(expander.word(name)?, expander.word(value)?);
            check_total_size(&self.state.defaults.env)?;
        }
        Ok(())
    }

    fn set_cmd(&mut self, argv: Vec<String>) {
        let defaults = &mut self.state.defaults;
        defaults.command.truncate(defaults.entrypoint_words);
        defaults.command.extend(argv);
        self.has_own_cmd = true;
    }

    /// Replaces the entry point. The base's `CMD` is dropped, because it was meant for the base's entry point.
    fn set_entrypoint(&mut self, mut argv: Vec<String>) {
        // This is another way to write that there is none.
        if argv == [""] {
            argv.clear();
        }
        let defaults = &mut self.state.defaults;
        let old_command = std::mem::replace(&mut defaults.command, argv);
        let old_words = std::mem::replace(&mut defaults.entrypoint_words, defaults.command.len());
        if self.has_own_cmd {
            defaults.command.extend(old_command.into_iter().skip(old_words));
        }
    }

    fn run(&self, run: &RunInstruction<'_>, paths: &Paths<'_>) -> Result<Vec<Action>, String> {
        let (mut actions, unmounts) = paths.mounts(&run.options)?;
        let argv = match self.dockerfile.scripts.get(&run.run.span.start) {
            Some(Script::Content(text)) if text.starts_with("#!") => {
                let to = Destination { path: SCRIPT_FILE.into(), owner: None, mode: Some(0o755) };
                actions.push(Action::Write { name: "script".into(), text: text.clone(), to });
                vec![SCRIPT_FILE.into()]
            }
            Some(Script::Content(text) | Script::WithHeredocs(text)) => self.in_shell(text.clone()),
            None => self.argv(&run.arguments),
        };
        let env = paths.expander.variables.clone();
        let user = self.state.defaults.user.clone().unwrap_or("root".into());
        actions.push(Action::Run(Program { argv, env, dir: self.workdir(), user, ..Program::default() }));
        actions.extend(unmounts);
        Ok(actions)
    }

    fn argv(&self, command: &Command<'_>) -> Vec<String> {
        // The parser was given a placeholder for `[]`, so this looks at the text itself.
        let is_empty_list =
            |span| self.dockerfile.text.content.get(span).is_some_and(|text: &str| text.replace(' ', "") == "[]");
        match command {
            Command::Shell(line) if is_empty_list(line.span.clone()) => Vec::new(),
            Command::Shell(line) => self.in_shell(lines::join_continued(line.value, self.dockerfile.escape).0),
            Command::Exec(words) => words.value.iter().map(|word| word.value.to_string()).collect(),
            _ => Vec::new(),
        }
    }

    fn in_shell(&self, script: String) -> Vec<String> {
        let shell = &self.state.defaults.shell;
        let mut argv = if shell.is_empty() { DEFAULT_SHELL.map(String::from).into() } else { shell.clone() };
        argv.push(script);
        argv
    }
}
