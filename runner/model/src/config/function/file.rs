//! The keys of `hearth.toml`, their defaults, and the checks that involve more than one value.

use std::collections::BTreeMap;

use hearth_gateway::{Credential, EgressLists, MAX_CREDENTIALS, check_secret_reference};
use hearth_pool::{ConnectionSetting, SnapshotSetting};
use hearth_runtime::Limits;
use hearth_templates::image::check_reference;
use hearth_templates::project::{CommandLine, ConfigError, Declared, Text, check_steps};
use serde::Deserialize;
use toml::Spanned;

use super::lambda;
use super::settings::{DEFAULT_LIMITS, DEFAULT_PORT, Isolation, Protocol, Settings};
use crate::config::name::{TemplateRef, check_name, check_user};
use crate::config::permissions::PermissionsTable;
use crate::config::recipe::{BaseImage, check_target};
use crate::config::sandbox::{Durable, SessionSettings, Timer, Upgrade, default_background_millis};
use crate::config::schedule::ScheduleTable;
use crate::config::triggers::{RetryTable, TriggerSettings};
use crate::config::values::{
    Count, Cpus, DurationOrZero, DurationSetting, EnvValue, RequestPath, Size, check_variable_name,
};
use crate::config::webhook::{Scheme, WebhookTable};

const MIB: u64 = 1 << 20;
const DEFAULT_TIMEOUT_MILLIS: u64 = 60_000;
const DEFAULT_POOL_WARM: usize = 2;
const DEFAULT_POOL_MAX: usize = 32;
const DEFAULT_POOL_QUEUE: usize = 1000;

/// A variable with one of these names is most likely a setting that was written below `[env]` by accident.
#[rustfmt::skip]
const SETTING_NAMES: &[&str] = &[
    "name", "template", "image", "command", "protocol", "handler", "build", "user", "public", "isolation",
    "concurrency", "timeout", "memory", "cpus", "disk", "warmup", "after_restore", "snapshot", "warm", "max", "queue",
    "allow", "deny", "no_intercept", "webhook", "retry", "schedule", "background", "linger", "durable", "upgrade",
    "connection", "dockerfile", "invoke",
];

/// `hearth.toml` as it is written. A `Spanned` value knows its place in the file, so that an error can name its line.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FunctionFile {
    name: Option<Spanned<String>>,
    template: Option<TemplateRef>,
    image: Option<Spanned<String>>,
    dockerfile: Option<Spanned<String>>,
    target: Option<Spanned<String>>,
    command: Option<CommandLine>,
    protocol: Option<Protocol>,
    handler: Option<Spanned<String>>,
    build: Option<Spanned<Vec<String>>>,
    user: Option<Spanned<String>>,
    public: Option<bool>,
    isolation: Option<Isolation>,
    concurrency: Option<Spanned<Count<1, 1000>>>,
    timeout: Option<DurationSetting>,
    memory: Option<Size<{ 64 * MIB }>>,
    cpus: Option<Cpus>,
    disk: Option<Size<MIB>>,
    warmup: Option<Spanned<Vec<RequestPath>>>,
    after_restore: Option<RequestPath>,
    snapshot: Option<SnapshotSetting>,
    connection: Option<ConnectionSetting>,
    background: Option<DurationOrZero>,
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
    #[serde(default)]
    permissions: PermissionsTable,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [pool] table")]
struct PoolTable {
    warm: Option<Spanned<Count<0, 1000>>>,
    max: Option<Count<1, 1000>>,
    queue: Option<Count<0, 100_000>>,
    linger: Option<DurationOrZero>,
}

impl PoolTable {
    fn max(&self) -> usize {
        self.max.map_or(DEFAULT_POOL_MAX, |count| count.0)
    }

    fn warm(&self) -> usize {
        match &self.warm {
            Some(count) => count.get_ref().0,
            None => DEFAULT_POOL_WARM.min(self.max()),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [session] table")]
struct SessionTable {
    concurrency: Option<Count<1, 1000>>,
    pause_after: Option<Timer>,
    suspend_after: Option<Timer>,
    delete_after: Option<Timer>,
    checkpoint_every: Option<Timer>,
    durable: Option<Durable>,
    upgrade: Option<Upgrade>,
}

impl SessionTable {
    fn resolve(&self) -> SessionSettings {
        let default = SessionSettings::default();
        let timers = [self.pause_after, self.suspend_after, self.delete_after, self.checkpoint_every];
        SessionSettings {
            concurrency: self.concurrency.map_or(default.concurrency, |count| count.0),
            timers: default.timers.with(timers),
            durable: self.durable.unwrap_or(default.durable),
            upgrade: self.upgrade.unwrap_or(default.upgrade),
            ..default
        }
    }
}

impl FunctionFile {
    pub fn name(&self) -> Option<String> {
        self.name.clone().map(Spanned::into_inner)
    }

    pub fn target(&self) -> Option<&str> {
        self.target.as_ref().map(|name| name.get_ref().as_str())
    }

    pub fn dockerfile(&self) -> Option<&str> {
        self.dockerfile.as_ref().map(|name| name.get_ref().as_str())
    }

    /// Returns the `image` or the `template`, if the file names one.
    pub fn base_image(&self) -> Option<BaseImage> {
        match &self.image {
            Some(image) => Some(BaseImage::Image(image.get_ref().clone())),
            None => self.template.clone().map(BaseImage::Template),
        }
    }

    /// Returns the settings that project detection has to respect.
    pub fn declared(&self) -> Declared<'_> {
        Declared {
            command: self.command.as_ref(),
            handler: self.handler.as_ref().map(|name| name.get_ref().as_str()),
            build: self.build.as_ref().map(|steps| steps.get_ref().as_slice()),
            has_own_template: self.base_image().is_some(),
            is_http: self.protocol() == Protocol::Http,
            disables_collectstatic: self.env.keys().any(|name| name.get_ref() == "DISABLE_COLLECTSTATIC"),
        }
    }

    /// Returns the variables of `[env]`, and `_HANDLER` for a Lambda handler.
    fn variables(&self) -> BTreeMap<String, String> {
        let handler = self.handler.iter().map(|name| ("_HANDLER".to_owned(), name.get_ref().clone()));
        let own = self.env.iter().map(|(name, value)| (name.get_ref().clone(), value.0.clone()));
        handler.chain(own).collect()
    }

    /// Checks the file, and fills in the defaults.
    ///
    /// The result's `template` and `command` are empty, and so is its `user` unless the file gives one. They depend on
    /// the other files in the folder and on the template. `Project` fills them in later, along with `port`,
    /// `inherited_env` and `workdir`.
    pub fn resolve(&self, text: &Text) -> Result<Settings, ConfigError> {
        self.check_lambda_keys(text)?;
        self.check_build_keys(text)?;
        self.check_pool_keys(text)?;
        self.check_env(text)?;
        self.check_secret_env(text)?;
        let rules = self.egress_rules(text)?;
        self.check_lambda_has_runtime()?;
        let triggers = TriggerSettings::resolve(text, &self.webhook, &self.schedule, &self.retry)?;
        self.check_token_credentials(text, &triggers)?;

        let warmup = self.warmup.clone().map(Spanned::into_inner).unwrap_or_default();
        Ok(Settings {
            template: String::new(),
            command: Vec::new(),
            protocol: self.protocol(),
            user: self.user.clone().map(Spanned::into_inner).unwrap_or_default(),
            public: self.public.unwrap_or(false),
            isolation: self.isolation.unwrap_or(Isolation::Reuse),
            concurrency: self.concurrency.as_ref().map_or(1, |count| count.get_ref().0),
            timeout_millis: self.timeout.map_or(DEFAULT_TIMEOUT_MILLIS, |timeout| timeout.0.as_millis() as u64),
            limits: Limits {
                memory_bytes: self.memory.map_or(DEFAULT_LIMITS.memory_bytes, |size| size.0),
                cpus: self.cpus.map_or(DEFAULT_LIMITS.cpus, |cpus| cpus.0),
                disk_bytes: self.disk.map_or(DEFAULT_LIMITS.disk_bytes, |size| size.0),
            },
            warmup: warmup.into_iter().map(|path| path.0).collect(),
            after_restore: self.after_restore.clone().map(|path| path.0),
            snapshot: self.snapshot.unwrap_or_default(),
            connection: self.connection.unwrap_or_default(),
            port: DEFAULT_PORT,
            env: self.variables(),
            warm: self.pool.warm(),
            max: self.pool.max(),
            queue: self.pool.queue.map_or(DEFAULT_POOL_QUEUE, |count| count.0),
            linger_millis: self.pool.linger.map(|linger| linger.0.as_millis() as u64),
            background_millis: self.background.map_or(default_background_millis(), |limit| limit.0.as_millis() as u64),
            session: self.session.resolve(),
            secret_env: self.secret_env.iter().map(|(name, secret)| (name.get_ref().clone(), secret.clone())).collect(),
            rules,
            permissions: self.permissions.resolve(text)?,
            inherited_env: BTreeMap::new(),
            workdir: None,
            triggers,
            has_release_layer: false,
            has_dockerfile: false,
        })
    }

    fn protocol(&self) -> Protocol {
        match self.protocol {
            Some(protocol) => protocol,
            None if self.handler.is_some() => Protocol::Lambda,
            None => Protocol::Http,
        }
    }

    fn check_lambda_keys(&self, text: &Text) -> Result<(), ConfigError> {
        let is_lambda = self.protocol() == Protocol::Lambda;
        if let Some(handler) = &self.handler
            && (self.command.is_some() || !is_lambda)
        {
            return Err(text.error_in(handler, "`handler` stands in place of `command` and `protocol`; remove those"));
        }
        if !is_lambda {
            return Ok(());
        }

        text.check(&self.handler, |name| lambda::check_handler(name))?;
        if let Some(concurrency) = &self.concurrency
            && concurrency.get_ref().0 > 1
        {
            return Err(text.error_in(concurrency, lambda::NO_CONCURRENCY));
        }
        if let Some(warmup) = &self.warmup
            && !warmup.get_ref().is_empty()
        {
            return Err(text.error_in(warmup, lambda::NO_WARMUP));
        }
        Ok(())
    }

    /// Checks that a Lambda function says what runs it. An image or a template may bring its own runtime.
    fn check_lambda_has_runtime(&self) -> Result<(), ConfigError> {
        let has_runtime = self.handler.is_some()
            || self.command.is_some()
            || self.base_image().is_some()
            || self.dockerfile.is_some();
        if self.protocol() == Protocol::Lambda && !has_runtime {
            return Err(ConfigError(lambda::NO_RUNTIME.into()));
        }
        Ok(())
    }

    fn check_build_keys(&self, text: &Text) -> Result<(), ConfigError> {
        text.check(&self.name, |name| check_name(name))?;
        if let Some(image) = &self.image
            && self.template.is_some()
        {
            return Err(text.error_in(image, "give `template` or `image`, and not both"));
        }
        if let Some(dockerfile) = &self.dockerfile
            && (self.base_image().is_some() || self.build.is_some() || self.handler.is_some())
        {
            let cause = "`dockerfile` stands in place of `template`, `image`, `build` and `handler`; remove those";
            return Err(text.error_in(dockerfile, cause));
        }
        check_target(text, &self.target, &self.dockerfile)?;
        text.check(&self.image, |image| check_reference(image))?;
        text.check(&self.build, |steps| check_steps(steps))?;
        text.check(&self.user, |user| check_user(user))
    }

    fn check_pool_keys(&self, text: &Text) -> Result<(), ConfigError> {
        if let Some(concurrency) = &self.concurrency
            && concurrency.get_ref().0 > 1
            && self.isolation == Some(Isolation::Request)
        {
            let cause = "`concurrency` must be 1 with `isolation = \"request\"`; raise `pool.max` instead";
            return Err(text.error_in(concurrency, cause));
        }

        let max = self.pool.max();
        if let Some(warm) = &self.pool.warm
            && warm.get_ref().0 > max
        {
            return Err(text.error_in(warm, format!("`warm` is more than `max` ({max}); raise `max`")));
        }
        Ok(())
    }

    fn check_env(&self, text: &Text) -> Result<(), ConfigError> {
        for (name, value) in &self.env {
            if name.get_ref() == "PORT" && !matches!(value.0.parse::<u16>(), Ok(1..)) {
                return Err(text.error_in(name, "`PORT` must be a number from 1 to 65535"));
            }
            check_variable(text, "env", name)?;
        }
        Ok(())
    }

    fn check_secret_env(&self, text: &Text) -> Result<(), ConfigError> {
        for (name, secret) in &self.secret_env {
            check_variable(text, "secret_env", name)?;
            if name.get_ref() == "PORT" || self.env.contains_key(name) {
                return Err(text.error_in(name, "this variable is set elsewhere too; remove one of them"));
            }
            check_secret_reference(secret).map_err(|cause| text.error_in(name, cause))?;
        }
        Ok(())
    }

    /// Joins `[egress]` and each `[[credential]]`. A credential is checked against the lists and the earlier ones.
    fn egress_rules(&self, text: &Text) -> Result<hearth_gateway::Rules, ConfigError> {
        let mut rules = hearth_gateway::Rules { egress: self.egress.clone(), credentials: Vec::new() };
        for credential in &self.credential {
            if rules.credentials.len() == MAX_CREDENTIALS {
                return Err(text.error_in(credential, format!("a function has up to {MAX_CREDENTIALS} credentials")));
            }
            rules.check(credential.get_ref()).map_err(|cause| text.error_in(credential, cause))?;
            rules.credentials.push(credential.get_ref().clone());
        }
        Ok(rules)
    }

    /// Checks the credentials that get tokens against the rest of the file.
    fn check_token_credentials(&self, text: &Text, triggers: &TriggerSettings) -> Result<(), ConfigError> {
        let has_github_sessions =
            triggers.webhooks.iter().any(|webhook| webhook.scheme == Scheme::Github && !webhook.session.is_empty());
        for spanned in &self.credential {
            let credential = spanned.get_ref();
            if credential.needs_github_delivery() && !has_github_sessions {
                let cause =
                    "`installation = \"webhook\"` needs a [[webhook]] with `scheme = \"github\"` and a `session`";
                return Err(text.error_in(spanned, cause));
            }
            if let Some((variable, _)) = self.secret_env.iter().find(|(_, secret)| credential.mints_with(secret, None))
            {
                let cause = "a credential gets its tokens with this secret, so it cannot also enter the sandbox";
                return Err(text.error_in(variable, cause));
            }
        }
        Ok(())
    }
}

/// Checks a key of `[env]` or `[secret_env]`, whichever `table` names.
fn check_variable(text: &Text, table: &str, name: &Spanned<String>) -> Result<(), ConfigError> {
    let is_quoted = text.content[name.span()].starts_with(['"', '\'']);
    if SETTING_NAMES.contains(&name.get_ref().as_str()) && !is_quoted {
        let cause = format!(
            "this setting stands under `[{table}]`, where it is only a variable; move it above the first [table] or to its \
             own, or put its name in quotes if you mean a variable"
        );
        return Err(text.error_in(name, cause));
    }
    check_variable_name(name.get_ref()).map_err(|cause| text.error_in(name, cause))
}
