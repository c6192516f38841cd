//! `hearth.toml`, and the settings that follow from it and from the files beside it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use hearth_gateway::{Credential, EgressLists, MAX_CREDENTIALS, check_secret_reference};
use hearth_link::message::DEFAULT_PATH;
use hearth_pool::{PoolConfig, Program, SnapshotSetting};
use hearth_runtime::Limits;
use hearth_templates::image::{Defaults, check_reference};
use hearth_templates::project::{
    CommandLine, ConfigError, Detected, Folder, Given, MAX_SETTINGS_BYTES, NOTHING_FOUND, Plan, Text, check_steps,
    detect,
};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::lambda;
use super::name::{TemplateRef, check_name, check_user};
use super::recipe::Source;
use super::sandbox::{SessionSettings, Timer};
use super::schedule::ScheduleTable;
use super::triggers::{RetryTable, TriggerSettings};
use super::values::{Count, Cpus, EnvValue, Size, Span, Target};
use super::webhook::WebhookTable;

pub const FILE: &str = "hearth.toml";
const DEFAULT_PORT: u16 = 8080;
const MIB: u64 = 1 << 20;
pub const DEFAULT_LIMITS: Limits = Limits { memory_bytes: 512 * MIB, cpus: 1.0, disk_bytes: 1024 * MIB };

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<Spanned<String>>,
    template: Option<TemplateRef>,
    image: Option<Spanned<String>>,
    command: Option<CommandLine>,
    protocol: Option<Protocol>,
    handler: Option<Spanned<String>>,
    build: Option<Spanned<Vec<String>>>,
    user: Option<Spanned<String>>,
    public: Option<bool>,
    isolation: Option<Isolation>,
    concurrency: Option<Spanned<Count<1, 1000>>>,
    timeout: Option<Span>,
    memory: Option<Size<{ 64 * MIB }>>,
    cpus: Option<Cpus>,
    disk: Option<Size<MIB>>,
    warmup: Option<Spanned<Vec<Target>>>,
    after_restore: Option<Target>,
    snapshot: Option<SnapshotSetting>,
    #[serde(default)]
    env: BTreeMap<Spanned<String>, EnvValue>,
    #[serde(default)]
    pool: PoolTable,
    #[serde(default)]
    session: SessionTable,
    #[serde(default)]
    secret_env: BTreeMap<Spanned<String>, String>,
    #[serde(default)]
    egress: EgressLists,
    #[serde(default)]
    credential: Vec<Spanned<Credential>>,
    #[serde(default)]
    webhook: Vec<Spanned<WebhookTable>>,
    #[serde(default)]
    schedule: Vec<Spanned<ScheduleTable>>,
    #[serde(default)]
    retry: RetryTable,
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
    Lambda,
}

impl TryFrom<String> for Protocol {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text {
            "http" => Ok(Self::Http),
            "stdio" => Ok(Self::Stdio),
            "lambda" => Ok(Self::Lambda),
            _ => Err(format!("unknown protocol {text:?}; use \"http\", \"stdio\" or \"lambda\"")),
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
    #[serde(default)]
    pub snapshot: SnapshotSetting,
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
    /// From the template and the build. All other variables beat these.
    #[serde(default)]
    pub inherited_env: BTreeMap<String, String>,
    /// For an image's own command. Any other runs in `/app`.
    #[serde(default)]
    pub workdir: Option<String>,
    #[serde(default)]
    pub triggers: TriggerSettings,
}

impl Settings {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis)
    }

    /// Whether that secret enters its sandboxes, or is added to their requests.
    pub fn hands_out(&self, secret: &str) -> bool {
        let mut injected = self.rules.credentials.iter().filter_map(|credential| credential.secret_name(None));
        self.secret_env.values().any(|name| name == secret) || injected.any(|name| name == secret)
    }

    /// Of a request, where that is less than the server's.
    pub fn max_body(&self) -> Option<u64> {
        (self.protocol == Protocol::Lambda).then_some(hearth_pool::MAX_LAMBDA_BODY)
    }

    pub fn rules(&self) -> PoolConfig {
        let Self { warm, max, queue, concurrency, .. } = *self;
        PoolConfig { warm, max, queue, concurrency, single_use: self.isolation == Isolation::Request }
    }

    pub fn program(&self, function: &str) -> Program {
        // Into a pipe, Python would hold its output back until the sandbox is gone.
        let defaults = [("PORT", &*self.port.to_string()), ("HEARTH_FUNCTION", function), ("PYTHONUNBUFFERED", "1")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let placeholders = self.rules.credentials.iter().filter_map(Credential::variable);
        let env = self
            .inherited_env
            .clone()
            .into_iter()
            .chain(defaults)
            .chain((self.protocol == Protocol::Lambda).then(|| lambda::variables(function, self)).into_iter().flatten())
            .chain(placeholders)
            .chain(self.env.clone())
            .collect();
        Program {
            argv: self.command.clone(),
            env,
            dir: self.workdir.clone().unwrap_or("/app".into()),
            user: self.user.clone(),
        }
    }
}

/// A function's folder, as far as it can be understood without its template.
pub struct Project {
    pub name: Option<String>,
    pub source: Source,
    pub plan: Plan,
    /// Its `command` and its `user` are empty where the template has the say.
    own: Settings,
}

impl Project {
    /// `label` is the folder in messages.
    pub fn read(path: &Path, label: &Path) -> Result<Self, ConfigError> {
        let folder = Folder { path, label };
        folder.refuse_misnamed(FILE)?;
        let text = folder.read_up_to(FILE, MAX_SETTINGS_BYTES)?.map_or_else(|| Text::decode(b"", FILE), Ok)?;
        let file: File = super::parse_toml(&text)?;
        file.check(&text)?;
        let rules = file.rules(&text)?;
        let protocol = file.protocol();
        if protocol == Protocol::Lambda
            && file.handler.is_none()
            && file.command.is_none()
            && file.image.is_none()
            && file.template.is_none()
        {
            return Err(ConfigError(lambda::NO_RUNTIME.into()));
        }
        let triggers = TriggerSettings::settle(&text, &file.webhook, &file.schedule, &file.retry)?;
        let build = file.build.as_ref().map(|steps| &steps.get_ref()[..]);
        let handler = file.handler.as_ref().map(|name| name.get_ref().as_str());
        let given = Given { command: file.command.as_ref(), handler, build, is_http: protocol == Protocol::Http };
        let Detected { command, needs_node, plan } = detect(folder, &given)?;
        let (template, source) = match (file.image.map(Spanned::into_inner), file.template) {
            (Some(image), _) => (image.clone(), Source::Image(image)),
            (_, Some(template)) => (template.name.clone(), Source::Template(template)),
            _ if command.is_none() => return Err(ConfigError(NOTHING_FOUND.into())),
            _ => {
                let name = if needs_node { "node" } else { "base" };
                (name.into(), Source::Template(TemplateRef::latest(name)))
            }
        };
        let max = file.pool.max.map_or(32, |max| max.0);
        let own = Settings {
            template,
            command: command.map(|line| line.0).unwrap_or_default(),
            protocol,
            user: file.user.map(Spanned::into_inner).unwrap_or_default(),
            public: file.public.unwrap_or(false),
            isolation: file.isolation.unwrap_or(Isolation::Reuse),
            concurrency: file.concurrency.map_or(1, |count| count.get_ref().0),
            timeout_millis: file.timeout.map_or(60_000, |span| span.0.as_millis() as u64),
            limits: Limits {
                memory_bytes: file.memory.map_or(DEFAULT_LIMITS.memory_bytes, |size| size.0),
                cpus: file.cpus.map_or(DEFAULT_LIMITS.cpus, |cpus| cpus.0),
                disk_bytes: file.disk.map_or(DEFAULT_LIMITS.disk_bytes, |size| size.0),
            },
            warmup: file.warmup.into_iter().flat_map(Spanned::into_inner).map(|target| target.0).collect(),
            after_restore: file.after_restore.map(|target| target.0),
            snapshot: file.snapshot.unwrap_or_default(),
            port: DEFAULT_PORT,
            env: file.env.into_iter().map(|(name, value)| (name.into_inner(), value.0)).collect(),
            warm: file.pool.warm.map_or(max.min(2), |count| count.get_ref().0),
            max,
            queue: file.pool.queue.map_or(1000, |count| count.0),
            session: file.session.settings(),
            secret_env: file.secret_env.into_iter().map(|(name, secret)| (name.into_inner(), secret)).collect(),
            rules,
            inherited_env: BTreeMap::new(),
            workdir: None,
            triggers,
        };
        Ok(Self { name: file.name.map(Spanned::into_inner), source, plan, own })
    }

    pub fn settings(&self, template: &Defaults) -> Result<Settings, ConfigError> {
        let mut settings = self.own.clone();
        let mut user = "sandbox";
        if settings.command.is_empty() {
            // As its makers have run it.
            (settings.command, user) = (template.command.clone(), "root");
            settings.workdir = Some(template.workdir.clone().unwrap_or("/".into()));
        }
        if settings.user.is_empty() {
            settings.user = template.user.as_deref().unwrap_or(user).into();
        }
        settings.inherited_env = template.env.clone();
        settings.inherited_env.extend(self.plan.env.clone());
        if !self.plan.programs.is_empty() {
            let path = template.env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
            settings.inherited_env.insert("PATH".into(), format!("{}:{path}", self.plan.programs.join(":")));
        }
        let port = settings.env.get("PORT").or(template.env.get("PORT")).and_then(|port| port.parse().ok());
        settings.port = port.filter(|&port| port != 0).unwrap_or(DEFAULT_PORT);
        if settings.command.is_empty() { Err(ConfigError(NOTHING_FOUND.into())) } else { Ok(settings) }
    }
}

fn is_setting(key: &str) -> bool {
    let keys = "name template image command protocol handler build user public isolation concurrency timeout memory cpus disk warmup after_restore snapshot warm max queue allow deny no_intercept webhook retry schedule";
    keys.split(' ').any(|setting| setting == key)
}

impl File {
    fn protocol(&self) -> Protocol {
        self.protocol.or(self.handler.as_ref().map(|_| Protocol::Lambda)).unwrap_or_default()
    }

    fn check(&self, text: &Text) -> Result<(), ConfigError> {
        let is_lambda = self.protocol() == Protocol::Lambda;
        text.check(&self.handler, |name| match self.command.is_none() && is_lambda {
            true => lambda::check_handler(name),
            false => Some("`handler` stands in place of `command` and `protocol`; remove those".into()),
        })?;
        text.check(&self.concurrency, |count| (is_lambda && count.0 > 1).then(|| lambda::NO_CONCURRENCY.into()))?;
        text.check(&self.warmup, |paths| (is_lambda && !paths.is_empty()).then(|| lambda::NO_WARMUP.into()))?;
        text.check(&self.name, |name| check_name(name).err())?;
        text.check(&self.image, |image| {
            self.template
                .as_ref()
                .map(|_| "give `template` or `image`, and not both".into())
                .or(check_reference(image).err())
        })?;
        text.check(&self.build, |steps| check_steps(steps))?;
        text.check(&self.user, |user| check_user(user))?;
        text.check(&self.concurrency, |count| {
            let conflicts = count.0 > 1 && self.isolation == Some(Isolation::Request);
            conflicts.then(|| "`concurrency` must be 1 with `isolation = \"request\"`; raise `pool.max` instead".into())
        })?;
        let max = self.pool.max.map_or(32, |max| max.0);
        text.check(&self.pool.warm, |warm| {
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

    fn rules(&self, text: &Text) -> Result<hearth_gateway::Rules, ConfigError> {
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

fn check_variable(text: &Text, table: &str, name: &Spanned<String>) -> Result<(), ConfigError> {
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
