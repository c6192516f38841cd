//! Reads the body of the request that starts a build.

use hearth_engine::builds::{Instructions, Source};
use hearth_engine::error::{Code, Error, Result};
use hearth_model::config::{TemplateRef, check_user};
use hearth_templates::builtin::AGENT_BASE;
use hearth_templates::image::{Login, check_reference};
use hearth_templates::instructions::Instruction;
use serde::Deserialize;

use super::parse_template;

const MAX_STEPS: usize = 500;
/// The names of the image that the SDKs start from by default.
const BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
const MAX_MODE: u32 = 0o7777;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct BuildBody {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Credentials>,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    steps: Vec<StepBody>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Credentials {
    Registry { username: String, password: String },
    Gcp { service_account_json: String },
    Aws {},
}

/// The SDKs also send fields that say how they have made an upload, and that mean nothing here.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StepBody {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    force: Option<bool>,
    files_hash: Option<String>,
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Code::Invalid.because(cause)
}

impl BuildBody {
    pub fn into_instructions(self) -> Result<Instructions> {
        if self.steps.len() > MAX_STEPS {
            return Err(invalid(format!("a template has up to {MAX_STEPS} steps")));
        }
        let arguments = self.steps.iter().flat_map(|step| &step.args);
        if arguments.chain(&self.start_cmd).chain(&self.ready_cmd).any(|text| text.contains('\0')) {
            return Err(invalid("a step or a command holds a NUL"));
        }

        let source = match (self.from_template, self.from_image) {
            (Some(_), Some(_)) => return Err(invalid("give `fromTemplate` or `fromImage`, and not both")),
            (Some(template), None) => Source::Template(parse_template(&template)?),
            (None, Some(reference)) if !BASE_IMAGES.contains(&reference.as_str()) => {
                check_reference(&reference).map_err(invalid)?;
                Source::Image { reference, login: self.from_image_registry.map(Credentials::into_login).transpose()? }
            }
            (None, _) => Source::Template(TemplateRef::latest(AGENT_BASE)),
        };
        let mut list = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            list.push(step.to_instruction().map_err(|cause| invalid(format!("step {}: {cause}", index + 1)))?);
        }
        Ok(Instructions {
            source,
            list,
            first_forced: self.steps.iter().position(|step| step.force == Some(true)),
            start_line: self.start_cmd.filter(|line| !line.is_empty()),
            ready_line: self.ready_cmd.filter(|line| !line.is_empty()),
        })
    }
}

impl Credentials {
    fn into_login(self) -> Result<Login> {
        match self {
            Self::Registry { username, password } => Ok(Login::Password { username, password }),
            Self::Gcp { service_account_json } => {
                Ok(Login::Password { username: "_json_key".into(), password: service_account_json })
            }
            Self::Aws {} => Err(invalid(
                "Hearth cannot honour a `fromImageRegistry` of AWS; give the image with the username `AWS`, and the \
                 password that `aws ecr get-login-password` prints",
            )),
        }
    }
}

impl StepBody {
    fn to_instruction(&self) -> std::result::Result<Instruction, String> {
        let optional = |index: usize| self.args.get(index).filter(|text| !text.is_empty()).cloned();
        let required = |index| optional(index).ok_or_else(|| format!("{} lacks an argument", self.kind));
        let user_at = |index| optional(index).map(|user| check_user(&user).map(|()| user)).transpose();
        Ok(match self.kind.as_str() {
            "RUN" => Instruction::Run { line: required(0)?, user: user_at(1)? },
            "COPY" => Instruction::Copy {
                upload: self.files_hash.clone().ok_or("COPY lacks its `filesHash`")?,
                source: required(0)?,
                destination: required(1)?,
                owner: user_at(2)?,
                mode: optional(3).map(|text| parse_mode(&text)).transpose()?,
            },
            "ENV" => {
                let (pairs, rest) = self.args.as_chunks();
                if !rest.is_empty() || pairs.iter().any(|[name, _]| name.is_empty() || name.contains('=')) {
                    return Err("ENV takes names and values in turn, and a name has no `=`".into());
                }
                Instruction::Env(pairs.iter().cloned().map(|[name, value]| (name, value)).collect())
            }
            "WORKDIR" => Instruction::Workdir(required(0)?),
            "USER" => Instruction::User(user_at(0)?.ok_or("USER lacks its name")?),
            other => return Err(format!("Hearth has no step of the type {other:?}")),
        })
    }
}

fn parse_mode(text: &str) -> std::result::Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= MAX_MODE);
    mode.ok_or_else(|| format!("{text:?} is not a mode such as 0755"))
}
