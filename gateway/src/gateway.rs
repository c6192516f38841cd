//! The gateway's state: what all sandboxes of a host share, and what each sandbox has for itself. The modules that
//! serve a connection add their methods to [`SandboxGateway`].

use std::sync::Arc;

use hearth_fair::{FairSemaphore, Share};
use tokio::sync::{Semaphore, watch};

use crate::activity::Activity;
use crate::authority::{Authority, AuthorityKeys};
use crate::buffer::MAX_BUFFERED_BYTES;
use crate::resolver::{MAX_LOOKUPS_PER_SANDBOX, Resolver};
use crate::settings::Settings;
use crate::tenant::Tenant;
use crate::tls::{SetupError, TlsClients};

/// The most connections that one sandbox may have open. The gateway may open as many again for the sandbox's HTTP
/// requests.
pub const MAX_CONNECTIONS: usize = 256;

/// The part of the gateway that all sandboxes of a host share.
pub struct Gateway {
    pub(crate) settings: Settings,
    pub(crate) authority: Authority,
    pub(crate) resolver: Resolver,
    pub(crate) tls_clients: TlsClients,
    /// Limits the connections of all sandboxes together, because each may hold one of the server's open files.
    pub(crate) connections: FairSemaphore,
    /// Limits the bytes of the request bodies that are held in memory.
    pub(crate) buffered_bytes: FairSemaphore,
    /// Wakes every open connection when a policy has changed.
    pub(crate) policy_changes: watch::Sender<()>,
}

/// The gateway as one sandbox uses it, with that sandbox's identity and limits.
pub struct SandboxGateway {
    pub(crate) shared: Arc<Gateway>,
    pub(crate) tenant: Box<dyn Tenant>,
    /// Limits the connections that the sandbox opens.
    pub(crate) connections: Arc<Semaphore>,
    /// Limits the connections that the gateway opens for the sandbox's HTTP requests.
    pub(crate) upstream_connections: Arc<Semaphore>,
    /// Limits the sandbox's DNS look-ups in flight.
    pub(crate) lookups: Arc<Semaphore>,
    pub activity: Arc<Activity>,
}

impl Gateway {
    /// Creates a gateway that verifies upstream servers against `roots`, and that allows `max_connections` for all
    /// sandboxes together.
    pub fn new(
        settings: Settings,
        keys: &AuthorityKeys,
        roots: rustls::RootCertStore,
        max_connections: usize,
    ) -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            settings,
            authority: Authority::new(keys)?,
            resolver: Resolver::new(),
            tls_clients: TlsClients::new(roots)?,
            connections: FairSemaphore::new(max_connections, Share::Half),
            buffered_bytes: FairSemaphore::new(MAX_BUFFERED_BYTES, Share::Half),
            policy_changes: watch::Sender::new(()),
        }))
    }

    /// Returns the handle that serves one sandbox's connections.
    pub fn for_sandbox(self: &Arc<Self>, tenant: impl Tenant + 'static) -> Arc<SandboxGateway> {
        Arc::new(SandboxGateway {
            shared: self.clone(),
            tenant: Box::new(tenant),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            upstream_connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS_PER_SANDBOX)),
            activity: Arc::default(),
        })
    }

    /// Closes the open connections that are no longer allowed. Call this after any policy has changed.
    pub fn recheck_connections(&self) {
        self.policy_changes.send_replace(());
    }
}
