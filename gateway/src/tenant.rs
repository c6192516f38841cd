//! The interface through which the gateway asks the server about a sandbox, and reports what the sandbox did.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hyper::body::Incoming;
use hyper::{HeaderMap, Request};

use crate::credential::{Credential, Limit};
use crate::decision::Decision;
use crate::destination::Destination;
use crate::policy::Policy;
use crate::secret::{Secret, Token};

/// One sandbox, as the server knows it.
#[async_trait]
pub trait Tenant: Send + Sync {
    /// Returns the sandbox's org. All sandboxes of an org have one share of the host's look-ups and connections.
    fn org(&self) -> &str;

    /// Returns the current policy, which may differ from call to call.
    fn policy(&self) -> Policy;

    /// Fetches a secret by name. The error's text is shown to the sandbox.
    async fn secret(&self, name: &str) -> Result<Arc<Secret>, String>;

    /// Returns a token for a credential that needs one. `rejected` is a token that `destination` has just answered
    /// with 401, and it may be returned again if it is too new to be replaced. The error's text is shown to the sandbox.
    async fn token(
        &self,
        credential: &Credential,
        destination: &Destination,
        rejected: Option<&Arc<Token>>,
    ) -> Result<Arc<Token>, String>;

    /// Returns the credential's latest token, even if it has ended, without getting a new one.
    async fn last_token(&self, credential: &Credential) -> Option<Arc<Token>>;

    /// Counts one request against a credential's limit. Once that is reached, it returns the time until the next period.
    fn count_use(&self, credential: &Credential, limit: Limit) -> Result<(), Duration>;

    /// Marks a request for the front door as this sandbox's, in a way that overrides anything that the sandbox has
    /// sent. Fails if the sandbox may not call there at all. The error's text is shown to the sandbox.
    fn identify(&self, headers: &mut HeaderMap) -> Result<(), String>;

    /// Logs what the gateway did with a connection or a request.
    fn record(&self, decision: Decision);

    /// Starts the trace span of a request that is about to be sent. This may change the request's trace headers.
    fn trace(&self, destination: &Destination, request: &mut Request<Incoming>) -> EndSpan;
}

/// Ends a request's trace span. The argument is the response's status, or `None` if no response came.
pub type EndSpan = Box<dyn FnOnce(Option<u16>) + Send>;
