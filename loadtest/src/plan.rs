//! A [`Plan`] describes one run completely: its options have been checked, and their defaults filled in.

use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use reqwest::header::HeaderMap;
use reqwest::{Method, Url};
use serde::Deserialize;

use crate::arrivals::Load;
use crate::threshold::Threshold;

/// Everything that is needed to carry out one run.
pub struct Plan {
    pub(crate) name: String,
    pub(crate) target: Target,
    pub(crate) load: Load,
    pub(crate) duration: Duration,
    /// The time allowed for each request, from when it was due.
    pub(crate) timeout: Duration,
    pub(crate) max_in_flight: usize,
    pub(crate) thresholds: Vec<Threshold>,
}

impl Plan {
    /// Returns whether the run needs a Hearth server and its key.
    pub fn needs_server(&self) -> bool {
        !matches!(self.target, Target::Url { .. })
    }
}

/// What a run sends its requests to.
#[derive(Clone)]
pub enum Target {
    /// Any HTTP server.
    Url { url: Url, request: RequestSpec },
    /// A function that the user has deployed.
    Function { name: String, path: String, request: RequestSpec },
    /// A function or sandboxes that the harness creates. `settings` holds more lines for the function's hearth.toml.
    Scenario { scenario: Scenario, settings: String },
}

impl Target {
    /// Returns the method and the path that are called, or else the scenario. Like the name, it has no query.
    pub fn describe(&self) -> String {
        match self {
            Self::Url { request, .. } => format!("{} {}", request.method, self.default_name()),
            Self::Function { name, path, request } => {
                let without_query = path.split('?').next().unwrap_or_default();
                format!("{} /fn/{name}{without_query}", request.method)
            }
            Self::Scenario { .. } => format!("the scenario {}", self.default_name()),
        }
    }

    /// Returns the name of a run that the user has not named.
    pub fn default_name(&self) -> String {
        match self {
            // The user information and the query are left out, because they may hold a password or a token.
            Self::Url { url, .. } => format!("{}{}", url.origin().ascii_serialization(), url.path()),
            Self::Function { name, .. } => name.clone(),
            Self::Scenario { scenario, .. } => format!("{scenario:?}").to_lowercase(),
        }
    }
}

/// The request that the user wants repeated.
#[derive(Clone)]
pub struct RequestSpec {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Option<Bytes>,
    /// Text that each response's body must contain.
    pub expect: Option<String>,
}

// The built-in workloads. The doc comments are shown in the command's help.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// Calls to sandboxes that are already serving
    Warm,
    /// An unused sandbox for each call
    Unused,
    /// Many calls at once to an idle function
    Burst,
    /// Users who think between calls, while their sessions pause and suspend
    Sessions,
    /// A new sandbox, to the end of its first command
    Create,
    /// A fork, to the end of the child's first command
    Forks,
    /// Signed deliveries, to the end of their invocations
    Webhooks,
}

impl Scenario {
    /// Returns whether the scenario deploys a function. The others create sandboxes through the API.
    pub fn deploys_function(self) -> bool {
        !matches!(self, Self::Create | Self::Forks)
    }
}
