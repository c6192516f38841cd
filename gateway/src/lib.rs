//! The way out of every sandbox. It takes a byte stream and its sandbox's [`Tenant`], and applies policy and credentials.
//!
//! It listens on no socket, so no other process can use it or pose as a sandbox. Only an admitted route can be dialled.

mod address;
mod authority;
mod connection;
mod credential;
mod dial;
mod exchange;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod headers;
mod io;
mod path;
mod pattern;
mod policy;
mod redact;
mod refusal;
mod slots;
#[cfg(test)]
mod testing;
mod upstream;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use hearth_fair::{FairSemaphore, Share};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

pub use self::address::check_private_range;
use self::authority::Authority;
pub use self::authority::AuthorityKeys;
pub use self::credential::{
    AWS_PREFIX, Credential, MAX_CREDENTIALS, Secret, check_secret_name, check_secret_reference,
};
use self::dial::Dialer;
pub use self::dial::UpstreamProxy;
pub use self::pattern::{Destination, Pattern, Patterns};
pub use self::policy::{Lists, Policy, Rules};

/// Of one sandbox, and as many again for the HTTP requests that the gateway makes for it.
pub const MAX_CONNECTIONS: usize = 256;
/// At once, for one sandbox.
const MAX_LOOKUPS: usize = 8;

/// The operator's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    pub deny: Patterns,
    pub allow_private: Vec<IpNet>,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Names then go to the proxy, and their addresses are its to check.
    pub upstream_proxy_resolves: bool,
    pub hosts: HashMap<Destination, Destination>,
    /// Hearth's own.
    pub listeners: Vec<SocketAddr>,
}

/// One sandbox, as the server knows it.
#[async_trait]
pub trait Tenant: Send + Sync {
    /// The sandboxes of one org have one share of the host's look-ups and connections.
    fn org(&self) -> &str;

    /// As it is now.
    fn policy(&self) -> Policy;

    /// The error is shown to the sandbox.
    async fn secret(&self, name: &str) -> Result<Arc<Secret>, String>;

    fn record(&self, decision: Decision);

    /// For a request that is about to go out. It may change the headers that carry a trace.
    fn trace(&self, destination: &Destination, request: &mut hyper::Request<hyper::body::Incoming>) -> Ending;
}

/// Is told a response's status, or that none came.
pub type Ending = Box<dyn FnOnce(Option<u16>) + Send>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Decision {
    pub destination: String,
    /// The method and the path, where the gateway has read them.
    pub request: Option<String>,
    /// The rule that decided, or the cause of a refusal.
    pub rule: String,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Allowed,
    Injected,
    EgressDenied,
    CredentialUnavailable,
    UpstreamFailed,
}

impl Outcome {
    pub const ALL: [Self; 5] =
        [Self::Allowed, Self::Injected, Self::EgressDenied, Self::CredentialUnavailable, Self::UpstreamFailed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Injected => "injected",
            Self::EgressDenied => "egress_denied",
            Self::CredentialUnavailable => "credential_unavailable",
            Self::UpstreamFailed => "upstream_failed",
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the gateway's TLS cannot be set up")]
pub enum SetupError {
    Authority(#[from] rcgen::Error),
    Tls(#[from] rustls::Error),
}

pub struct Gateway {
    settings: Settings,
    authority: Authority,
    dialer: Dialer,
    /// Of all sandboxes. Each connection may hold one of the server's open files.
    connections: FairSemaphore,
    changes: watch::Sender<()>,
}

/// One sandbox's share of the gateway.
pub struct Gate {
    gateway: Arc<Gateway>,
    tenant: Box<dyn Tenant>,
    connections: Arc<Semaphore>,
    upstreams: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
}

impl Gateway {
    /// `roots` are what upstreams are verified against. `max_connections` is for all sandboxes together.
    pub fn new(
        settings: Settings,
        keys: &AuthorityKeys,
        roots: rustls::RootCertStore,
        max_connections: usize,
    ) -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            settings,
            authority: Authority::new(keys)?,
            dialer: Dialer::new(roots)?,
            connections: FairSemaphore::new(max_connections, Share::Half),
            changes: watch::Sender::new(()),
        }))
    }

    pub fn gate(self: &Arc<Self>, tenant: impl Tenant + 'static) -> Arc<Gate> {
        Arc::new(Gate {
            gateway: self.clone(),
            tenant: Box::new(tenant),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            upstreams: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
        })
    }

    /// Call this after any policy has changed. It cuts the open connections that are no longer allowed.
    pub fn reconsider(&self) {
        self.changes.send_replace(());
    }
}
