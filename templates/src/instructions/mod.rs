//! Turns the instructions of E2B's template builder into the steps of a build.
//!
//! They are like a Dockerfile's, but they run in a login shell of bash, and their variables are for the build alone.

use std::collections::BTreeMap;
use std::path::Path;

use hearth_link::copy::{Destination, Selection};
use hearth_link::message::{DEFAULT_PATH, LOGIN_PATH, Program, SUDO_USER};

use crate::dockerfile::{Action, Expander, Files, Origin};
use crate::image::Defaults;
use crate::project::Step;

/// Adds the user in `$1` unless it exists. Alpine has no `useradd`.
const ADD_USER: &str =
    r#"id "$1" >/dev/null 2>&1 || useradd --create-home --shell /bin/bash "$1" 2>/dev/null || adduser -D "$1""#;
const MAX_VARIABLES_BYTES: usize = 1 << 20;

#[derive(Debug, Clone)]
pub enum Instruction {
    Run {
        line: String,
        user: Option<String>,
    },
    /// Copies the files of the upload with this hash, which the client has selected with the pattern `source`.
    Copy {
        upload: String,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

/// Returns the command that runs a shell line as E2B does.
pub fn in_login_shell(line: &str) -> Vec<String> {
    ["/bin/bash", "-l", "-c", line].map(String::from).into()
}

/// Returns the step that fits an image, or a template that has no `sudo`, for E2B's SDKs.
pub fn preparation_step() -> Step {
    Step::shell_script("add what E2B's SDKs need", include_str!("prepare.sh"), &[])
}

/// Returns the variables of a step or a start command.
pub fn build_variables(defaults: &Defaults) -> BTreeMap<String, String> {
    let mut variables = defaults.env.clone();
    variables.extend(defaults.sandbox.build_env.clone());
    if let Some(path) = variables.get("PATH").cloned() {
        variables.insert(LOGIN_PATH.into(), path);
    }
    variables
}

impl Instruction {
    /// Changes `defaults` as the instruction says, and returns its step if it has work to do.
    pub fn evaluate(&self, defaults: &mut Defaults) -> Result<Option<Step>, String> {
        let user = defaults.user.clone().unwrap_or(SUDO_USER.into());
        let (title, action) = match self {
            Self::Run { line, user: own_user } => {
                let program = Program {
                    argv: in_login_shell(line),
                    env: build_variables(defaults),
                    dir: defaults.workdir.clone().unwrap_or_default(),
                    user: own_user.clone().unwrap_or(user),
                    ..Program::default()
                };
                (format!("RUN {line}"), Action::Run(program))
            }
            Self::Copy { upload, source, destination, owner, mode } => {
                let selection = Selection { root: upload.clone(), patterns: vec![source.clone()] };
                let path = absolute(destination, defaults, &user);
                let to = Destination { path, owner: owner.clone().or(Some(user)), mode: *mode };
                (format!("COPY {source} {destination}"), Action::Copy(Files { origin: Origin::Context, selection }, to))
            }
            Self::Workdir(folder) => {
                let path = absolute(folder, defaults, &user);
                defaults.workdir = Some(path.clone());
                (format!("WORKDIR {folder}"), Action::MakeFolder(Destination { path, owner: Some(user), mode: None }))
            }
            Self::User(name) => {
                defaults.user = Some(name.clone());
                // The guest knows these without being told.
                if ["root", SUDO_USER].contains(&name.as_str()) || name.starts_with(|first: char| first.is_numeric()) {
                    return Ok(None);
                }
                let account = name.split(':').next().unwrap_or_default();
                let argv = ["/bin/sh", "-c", ADD_USER, "sh", account].map(String::from).into();
                let program = Program { argv, dir: "/".into(), user: "root".into(), ..Program::default() };
                (format!("USER {name}"), Action::Run(program))
            }
            Self::Env(variables) => return set_variables(variables, defaults, &user).map(|()| None),
        };
        Ok(Some(Step::Instruction { title, actions: vec![action] }))
    }
}

fn home_of(user: &str) -> String {
    let name = user.split(':').next().unwrap_or_default();
    if name == "root" { "/root".into() } else { format!("/home/{name}") }
}

/// Resolves a path from the working folder, or else from the user's home.
fn absolute(path: &str, defaults: &Defaults, user: &str) -> String {
    let (folder, path) = match path.strip_prefix("~/") {
        Some(in_home) => (home_of(user), in_home),
        None => (defaults.workdir.clone().unwrap_or_else(|| home_of(user)), path),
    };
    let resolved = Path::new(&folder).join(path).to_string_lossy().into_owned();
    // A final `.` names a folder, as a final slash does.
    resolved.strip_suffix("/.").map(|folder| format!("{folder}/")).unwrap_or(resolved)
}

/// Each value may name the variables that were set before this instruction, as `$NAME` or `${NAME}`.
fn set_variables(new: &[(String, String)], defaults: &mut Defaults, user: &str) -> Result<(), String> {
    let mut variables = BTreeMap::from([("PATH".into(), DEFAULT_PATH.into()), ("HOME".into(), home_of(user))]);
    variables.extend(build_variables(defaults));
    // No value holds a NUL, so no character escapes another.
    let expander = Expander { variables, escape: '\0' };

    let build_env = &mut defaults.sandbox.build_env;
    for (name, value) in new {
        build_env.insert(name.clone(), expander.heredoc(value).map_err(|cause| format!("ENV {name}: {cause}"))?);
        if build_env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_VARIABLES_BYTES {
            return Err(format!("ENV {name}: the variables take more than {} KiB", MAX_VARIABLES_BYTES >> 10));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(defaults: &mut Defaults, name: &str, value: &str) -> String {
        Instruction::Env(vec![(name.into(), value.into())]).evaluate(defaults).unwrap();
        defaults.sandbox.build_env[name].clone()
    }

    #[test]
    fn a_value_may_name_earlier_variables() {
        let mut defaults = Defaults::default();
        set(&mut defaults, "A", "one");
        assert_eq!(set(&mut defaults, "PATH", "/${A}:$PATH"), format!("/one:{DEFAULT_PATH}"));
    }

    #[test]
    fn nothing_else_in_a_value_is_special() {
        let value = r#"$(id) `id` 'a' "b" \n"#;
        assert_eq!(set(&mut Defaults::default(), "A", value), value);
    }

    #[test]
    fn a_relative_path_counts_from_the_working_folder_or_the_home() {
        let in_app = Defaults { workdir: Some("/app".into()), ..Defaults::default() };
        assert_eq!(absolute(".", &in_app, "user"), "/app/");
        assert_eq!(absolute("~/a", &in_app, "root"), "/root/a");
        assert_eq!(absolute("a/", &Defaults::default(), "user"), "/home/user/a/");
    }
}
