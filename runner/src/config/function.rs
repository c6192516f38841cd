//! `hearth.toml`, and the settings that follow from it and from the files beside it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use hearth_gateway::{Credential, Lists, MAX_CREDENTIALS, check_secret_reference};
use hearth_pool::{Program, Rules};
use hearth_runtime::Limits;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::sandbox::{SessionSettings, Timer};
use super::text::{Mistake, Text};
use super::values::{CommandLine, Count, Cpus, EnvValue, Size, Span, Target};
use super::{check_name, detect};

pub const FILE: &str = "hearth.toml";
const NOT_BUILT: &[&str] = &["image", "handler", "webhook", "retry", "schedule"];
const DEFAULT_PORT: u16 = 8080;
const MIB: u64 = 1 << 20;
pub const DEFAULT_LIMITS: Limits = Limits { memory_bytes: 512 * MIB, cpus: 1.0, disk_bytes: 1024 * MIB };

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<Spanned<String>>,
    template: Option<Spanned<String>>,
    command: Option<CommandLine>,
    protocol: Option<Protocol>,
    build: Option<Spanned<Vec<String>>>,
    user: Option<Spanned<String>>,
    public: Option<bool>,
    isolation: Option<Isolation>,
    concurrency: Option<Spanned<Count<1, 1000>>>,
    timeout: Option<Span>,
    memory: Option<Size<{ 64 * MIB }>>,
    cpus: Option<Cpus>,
    disk: Option<Size<MIB>>,
    #[serde(default)]
    warmup: Vec<Target>,
    after_restore: Option<Target>,
    #[serde(default)]
    env: BTreeMap<Spanned<String>, EnvValue>,
    #[serde(default)]
    pool: PoolTable,
    #[serde(default)]
    session: SessionTable,
    #[serde(default)]
    secret_env: BTreeMap<Spanned<String>, String>,
    #[serde(default)]
    egress: Lists,
    #[serde(default)]
    credential: Vec<Spanned<Credential>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [session] table")]
struct SessionTable {
    concurrency: Option<Count<1, 1000>>,
    pause_after: Option<Timer>,
    suspend_after: Option<Timer>,
    delete_after: Option<Timer>,
    checkpoint_every: Option<Timer>,
}

impl SessionTable {
    fn settings(&self) -> SessionSettings {
        let default = SessionSettings::default();
        let timers =
            default.timers.with([self.pause_after, self.suspend_after, self.delete_after, self.checkpoint_every]);
        SessionSettings { concurrency: self.concurrency.map_or(default.concurrency, |count| count.0), timers }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [pool] table")]
struct PoolTable {
    warm: Option<Spanned<Count<0, 1000>>>,
    max: Option<Count<1, 1000>>,
    queue: Option<Count<0, 100_000>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Protocol {
    #[default]
    Http,
    Stdio,
}

impl TryFrom<String> for Protocol {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text {
            "http" => Ok(Self::Http),
            "stdio" => Ok(Self::Stdio),
            "lambda" => Err("the protocol \"lambda\" is not built yet; use \"http\" or \"stdio\"".into()),
            _ => Err(format!("unknown protocol {text:?}; use \"http\" or \"stdio\"")),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    Reuse,
    Request,
}

/// A version's settings, with nothing left to defaults. They are stored as JSON, so a new field needs `serde(default)`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub template: String,
    pub command: Vec<String>,
    #[serde(default)]
    pub protocol: Protocol,
    pub user: String,
    pub public: bool,
    pub isolation: Isolation,
    pub concurrency: usize,
    pub timeout_millis: u64,
    pub limits: Limits,
    pub warmup: Vec<String>,
    pub after_restore: Option<String>,
    pub env: BTreeMap<String, String>,
    pub port: u16,
    pub warm: usize,
    pub max: usize,
    pub queue: usize,
    #[serde(default)]
    pub session: SessionSettings,
    /// A secret's name for each variable.
    #[serde(default)]
    pub secret_env: BTreeMap<String, String>,
    #[serde(default)]
    pub rules: hearth_gateway::Rules,
}

impl Settings {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis)
    }

    pub fn rules(&self) -> Rules {
        let Self { warm, max, queue, concurrency, .. } = *self;
        Rules { warm, max, queue, concurrency, single_use: self.isolation == Isolation::Request }
    }

    pub fn program(&self, function: &str) -> Program {
        // Into a pipe, Python would hold its output back until the sandbox is gone.
        let defaults = [("PORT", &*self.port.to_string()), ("HEARTH_FUNCTION", function), ("PYTHONUNBUFFERED", "1")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let placeholders = self.rules.credentials.iter().filter_map(Credential::variable);
        let env = defaults.into_iter().chain(placeholders).chain(self.env.clone()).collect();
        Program { argv: self.command.clone(), env, dir: "/app".into(), user: self.user.clone() }
    }
}

/// The name that the folder's `hearth.toml` gives, if any, and the settings. `label` is the folder in messages.
pub fn read_function(folder: &Path, label: &Path) -> Result<(Option<String>, Settings), Mistake> {
    let text = match detect::read(folder, label, FILE)? {
        Some(text) => text,
        None => detect::refuse_misnamed(folder, label, FILE).and_then(|()| Text::decode(b"", FILE))?,
    };
    let file: File = text.parse_toml(NOT_BUILT)?;
    file.check(&text)?;
    let rules = file.rules(&text)?;
    if file.build.is_none() {
        detect::refuse_dependencies(folder, label)?;
    }
    let command = file.command.map_or_else(|| detect::command(folder, label), Ok)?;
    let max = file.pool.max.map_or(32, |max| max.0);
    let env: BTreeMap<String, String> =
        file.env.into_iter().map(|(name, value)| (name.into_inner(), value.0)).collect();
    let settings = Settings {
        template: "base".into(),
        command: command.0,
        protocol: file.protocol.unwrap_or_default(),
        user: file.user.map_or_else(|| "sandbox".into(), Spanned::into_inner),
        public: file.public.unwrap_or(false),
        isolation: file.isolation.unwrap_or(Isolation::Reuse),
        concurrency: file.concurrency.map_or(1, |count| count.get_ref().0),
        timeout_millis: file.timeout.map_or(60_000, |span| span.0.as_millis() as u64),
        limits: Limits {
            memory_bytes: file.memory.map_or(DEFAULT_LIMITS.memory_bytes, |size| size.0),
            cpus: file.cpus.map_or(DEFAULT_LIMITS.cpus, |cpus| cpus.0),
            disk_bytes: file.disk.map_or(DEFAULT_LIMITS.disk_bytes, |size| size.0),
        },
        warmup: file.warmup.into_iter().map(|target| target.0).collect(),
        after_restore: file.after_restore.map(|target| target.0),
        port: env.get("PORT").and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_PORT),
        env,
        warm: file.pool.warm.map_or(max.min(2), |count| count.get_ref().0),
        max,
        queue: file.pool.queue.map_or(1000, |count| count.0),
        session: file.session.settings(),
        secret_env: file.secret_env.into_iter().map(|(name, secret)| (name.into_inner(), secret)).collect(),
        rules,
    };
    Ok((file.name.map(Spanned::into_inner), settings))
}

fn is_setting(key: &str) -> bool {
    let keys = "name template command protocol build user public isolation concurrency timeout memory cpus disk warmup after_restore warm max queue allow deny no_intercept";
    keys.split(' ').chain(NOT_BUILT.iter().copied()).any(|setting| setting == key)
}

/// Fails at the setting's line if it is given and `fault` finds something wrong with it.
fn check<T>(text: &Text, setting: &Option<Spanned<T>>, fault: impl Fn(&T) -> Option<String>) -> Result<(), Mistake> {
    let found = setting.as_ref().and_then(|value| Some(text.mistake(value.span().start, fault(value.get_ref())?)));
    found.map_or(Ok(()), Err)
}

impl File {
    fn check(&self, text: &Text) -> Result<(), Mistake> {
        check(text, &self.name, |name| check_name(name).err())?;
        check(text, &self.template, |template| {
            let is_base = matches!(template.as_str(), "base" | "base:latest");
            (!is_base)
                .then(|| format!("`template` cannot be {template:?}: templates other than \"base\" are not built yet"))
        })?;
        check(text, &self.build, |steps| {
            (!steps.is_empty()).then(|| "`build` steps are not built yet; remove them".into())
        })?;
        check(text, &self.user, |user| {
            let is_name = !user.is_empty() && user.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
            (!is_name)
                .then(|| format!("{user:?} is not a user's name; use \"sandbox\", \"root\" or one of the template's"))
        })?;
        check(text, &self.concurrency, |count| {
            let conflicts = count.0 > 1 && self.isolation == Some(Isolation::Request);
            conflicts.then(|| "`concurrency` must be 1 with `isolation = \"request\"`; raise `pool.max` instead".into())
        })?;
        let max = self.pool.max.map_or(32, |max| max.0);
        check(text, &self.pool.warm, |warm| {
            (warm.0 > max).then(|| format!("`warm` is more than `max` ({max}); raise `max`"))
        })?;
        for (name, value) in &self.env {
            if name.get_ref() == "PORT" && !matches!(value.0.parse::<u16>(), Ok(1..)) {
                return Err(text.mistake(name.span().start, "`PORT` must be a number from 1 to 65535"));
            }
            check_variable(text, "env", name)?;
        }
        for (name, secret) in &self.secret_env {
            check_variable(text, "secret_env", name)?;
            let is_taken = name.get_ref() == "PORT" || self.env.contains_key(name);
            let taken = is_taken.then(|| "this variable is set elsewhere too; remove one of them".to_owned());
            if let Some(cause) = taken.or(check_secret_reference(secret).err()) {
                return Err(text.mistake(name.span().start, cause));
            }
        }
        Ok(())
    }

    fn rules(&self, text: &Text) -> Result<hearth_gateway::Rules, Mistake> {
        let mut rules = hearth_gateway::Rules { egress: self.egress.clone(), credentials: Vec::new() };
        for credential in &self.credential {
            let at_its_line = |cause| text.mistake(credential.span().start, cause);
            if rules.credentials.len() == MAX_CREDENTIALS {
                return Err(at_its_line(format!("a function has up to {MAX_CREDENTIALS} credentials")));
            }
            rules.check(credential.get_ref()).map_err(at_its_line)?;
            rules.credentials.push(credential.get_ref().clone());
        }
        Ok(rules)
    }
}

fn check_variable(text: &Text, table: &str, name: &Spanned<String>) -> Result<(), Mistake> {
    let fault = match name.get_ref().as_str() {
        key if is_setting(key) && !text.content[name.span()].starts_with(['"', '\'']) => format!(
            "this setting stands under `[{table}]`, where it is only a variable; move it above the first [table] or to its \
             own, or put its name in quotes if you mean a variable"
        ),
        name if name.is_empty() || name.contains(['=', '\0']) => "a variable's name cannot be empty or hold `=`".into(),
        _ => return Ok(()),
    };
    Err(text.mistake(name.span().start, fault))
}
