//! The complete settings of a function's version, as the database stores them.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_gateway::Credential;
use hearth_pool::{ConnectionSetting, PoolConfig, Program, SnapshotSetting};
use hearth_runtime::Limits;
use serde::{Deserialize, Serialize};

use super::lambda;
use crate::config::permissions::Permissions;
use crate::config::sandbox::{SessionSettings, default_background_millis};
use crate::config::triggers::TriggerSettings;

/// The limits of a sandbox whose settings give none.
pub const DEFAULT_LIMITS: Limits = Limits { memory_bytes: 512 << 20, cpus: 1.0, disk_bytes: 1 << 30 };
/// The port that a function listens on unless its `PORT` variable says otherwise.
pub const DEFAULT_PORT: u16 = 8080;
const DEFAULT_WORKDIR: &str = "/app";
const DEFAULT_LINGER: Duration = Duration::from_secs(30);

/// How a request reaches a function's program.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Protocol {
    /// The program is an HTTP server.
    #[default]
    Http,
    /// The program runs once for each request, reads the body from stdin, and answers on stdout.
    Stdio,
    /// The program polls AWS Lambda's runtime API for events.
    Lambda,
}

impl TryFrom<String> for Protocol {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "http" => Ok(Self::Http),
            "stdio" => Ok(Self::Stdio),
            "lambda" => Ok(Self::Lambda),
            _ => Err(format!("unknown protocol {text:?}; use \"http\", \"stdio\" or \"lambda\"")),
        }
    }
}

/// Whether requests may share a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// A sandbox serves many requests.
    Reuse,
    /// Each request gets a fresh sandbox.
    Request,
}

/// A version's settings, with every default filled in. `docs/hearth-toml.md` describes them for users.
///
/// They are stored as JSON, so a new field needs `serde(default)`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The name of the template, or the reference of the image, that the function is built on.
    pub template: String,
    pub command: Vec<String>,
    #[serde(default)]
    pub protocol: Protocol,
    pub user: String,
    /// Whether the function can be called without a key.
    pub public: bool,
    pub isolation: Isolation,
    /// How many requests one sandbox serves at a time.
    pub concurrency: usize,
    pub timeout_millis: u64,
    pub limits: Limits,
    /// The paths that are called before the base snapshot is taken.
    pub warmup: Vec<String>,
    /// The path that is called each time a sandbox is restored from a snapshot.
    pub after_restore: Option<String>,
    #[serde(default)]
    pub snapshot: SnapshotSetting,
    #[serde(default)]
    pub connection: ConnectionSetting,
    pub env: BTreeMap<String, String>,
    pub port: u16,
    /// How many idle sandboxes the pool keeps ready.
    pub warm: usize,
    /// The most sandboxes that the pool may have.
    pub max: usize,
    /// How many requests may wait for a sandbox.
    pub queue: usize,
    /// How long a used sandbox runs after its last request or work. `None` leaves that to [`Self::linger`].
    #[serde(default)]
    pub linger_millis: Option<u64>,
    /// The longest that its own work keeps a sandbox awake after its last request.
    #[serde(default = "default_background_millis")]
    pub background_millis: u64,
    #[serde(default)]
    pub session: SessionSettings,
    /// Maps a variable's name to the name of the secret that gives its value.
    #[serde(default)]
    pub secret_env: BTreeMap<String, String>,
    /// The rules for outgoing traffic.
    #[serde(default)]
    pub rules: hearth_gateway::Rules,
    #[serde(default)]
    pub permissions: Permissions,
    /// The variables that come from the template and the build. All other variables override these.
    #[serde(default)]
    pub inherited_env: BTreeMap<String, String>,
    /// The folder that the template's own command runs in. Any other command runs in `/app`.
    #[serde(default)]
    pub workdir: Option<String>,
    #[serde(default)]
    pub triggers: TriggerSettings,
    /// Whether the top layer holds what the release steps wrote.
    #[serde(default)]
    pub has_release_layer: bool,
    /// Whether a Dockerfile has built the function. It has then copied what it needs of the code, which is no layer.
    #[serde(default)]
    pub has_dockerfile: bool,
}

impl Settings {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis)
    }

    /// Returns whether the secret of this name enters the function's sandboxes, or is added to their requests. A
    /// credential whose secret is named with `{session}` is not considered.
    pub fn exposes_secret(&self, secret: &str) -> bool {
        let mut injected = self.rules.credentials.iter().flat_map(|credential| credential.secret_names(None));
        self.secret_env.values().any(|name| name == secret) || injected.any(|name| name == secret)
    }

    /// Returns the limit that the protocol puts on a request's body, if any. The server's own limit applies too.
    pub fn max_body(&self) -> Option<u64> {
        match self.protocol {
            Protocol::Lambda => Some(hearth_pool::MAX_LAMBDA_BODY),
            Protocol::Http | Protocol::Stdio => None,
        }
    }

    /// Returns the configuration of this version's pool.
    pub fn pool_config(&self) -> PoolConfig {
        let Self { warm, max, queue, concurrency, .. } = *self;
        let single_use = self.isolation == Isolation::Request;
        PoolConfig { warm, max, queue, concurrency, single_use, linger: self.linger(), background: self.background() }
    }

    pub fn linger(&self) -> Duration {
        let default = if self.isolation == Isolation::Request { Duration::ZERO } else { DEFAULT_LINGER };
        self.linger_millis.map_or(default, Duration::from_millis)
    }

    pub fn background(&self) -> Duration {
        Duration::from_millis(self.background_millis)
    }

    /// Returns the program that each sandbox runs. Its variables do not include those of `secret_env`.
    pub fn program(&self, function: &str) -> Program {
        let workdir = self.workdir.as_deref().unwrap_or(DEFAULT_WORKDIR);

        // A later variable overrides an earlier one of the same name.
        let mut env = self.inherited_env.clone();
        env.insert("PORT".into(), self.port.to_string());
        env.insert("HEARTH_FUNCTION".into(), function.into());
        // Python buffers its output to a pipe, so without this its logs would be held back until the sandbox is gone.
        env.insert("PYTHONUNBUFFERED".into(), "1".into());
        if self.protocol == Protocol::Lambda {
            let own_region = self.env.get("AWS_REGION").map(String::as_str);
            env.extend(lambda::variables(function, self.limits.memory_bytes, workdir, own_region));
        }
        let placeholders = self.rules.credentials.iter().flat_map(Credential::variables);
        env.extend(placeholders);
        env.extend(self.env.clone());

        Program { argv: self.command.clone(), env, dir: workdir.into(), user: self.user.clone(), ..Program::default() }
    }
}
