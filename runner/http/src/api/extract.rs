//! The extractors that say, in a handler's signature, who may call the handler.
//!
//! | Extractor | Lets the request through when |
//! |---|---|
//! | [`ReadyEngine`] | the server has started. |
//! | [`AnyKey`] | it also has a valid key, even one that may only invoke functions. |
//! | [`Caller`] | the key may also manage its org, and the org is within its request rate. |
//! | [`Operator`] | the key is also the operator's. |
//! | [`FunctionInPath`] | [`Caller`] does. |
//! | [`SandboxInPath`] | [`Caller`] does, and the org has that sandbox on this host. |
//!
//! A request's faults are reported in a fixed order: not ready, unauthorized, not found, and then a bad query or body.
//! actix polls a handler's extractors concurrently, so each extractor runs all the earlier checks itself, and the
//! handler parses the query and the body afterwards.
//!
//! Give a handler [`ReadyEngine`] and at most one of the others. With two, a request would count twice against the
//! rate.

use std::ops::Deref;
use std::sync::Arc;

use actix_web::dev::Payload;
use actix_web::{FromRequest, HttpRequest, web};
use futures_util::future::LocalBoxFuture;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::SandboxHandle;
use hearth_model::FunctionKey;

use super::input::path_param;
use crate::app_data::when_ready;
use crate::audit::{self, Audit};
use crate::auth::{self, Identity};
use crate::forward;
use crate::problem::HttpError;

/// The future of an extractor that answers its errors in the format of `/v1`.
type Extraction<T> = LocalBoxFuture<'static, std::result::Result<T, HttpError>>;

/// Returns a value that the listener shares with all of its routes.
pub fn listener_data<T: 'static>(request: &HttpRequest) -> Result<&web::Data<T>> {
    let data = request.app_data::<web::Data<T>>();
    data.ok_or_else(|| Code::Unavailable.because("this listener is not set up for the API"))
}

/// Returns the engine, after waiting for a server that is still starting.
pub async fn wait_for_engine(request: &HttpRequest) -> Result<&Arc<Engine>> {
    when_ready(listener_data(request)?).await
}

/// Returns who sent the request, and fails if the caller is anonymous.
async fn authenticate(engine: &Engine, request: &HttpRequest) -> Result<Identity> {
    auth::identify(engine, request).await?.ok_or_else(auth::key_needed)
}

/// The engine of a server that has started. Extracting it checks no key.
pub struct ReadyEngine(Arc<Engine>);

impl Deref for ReadyEngine {
    type Target = Arc<Engine>;

    fn deref(&self) -> &Arc<Engine> {
        &self.0
    }
}

impl FromRequest for ReadyEngine {
    type Error = HttpError;
    type Future = Extraction<Self>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move { Ok(Self(wait_for_engine(&request).await?.clone())) })
    }
}

/// The holder of any valid key, or a trusted account on the control socket. The handler has to check what the key
/// allows, and to count the request.
pub struct AnyKey(pub Identity);

impl FromRequest for AnyKey {
    type Error = HttpError;
    type Future = Extraction<Self>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let engine = wait_for_engine(&request).await?;
            Ok(Self(authenticate(engine, &request).await?))
        })
    }
}

/// A caller who may manage its org. Extracting it counts the request against the org's request rate, unless the caller
/// is the operator.
pub struct Caller {
    pub org: String,
    pub is_operator: bool,
}

impl Caller {
    async fn admit(request: &HttpRequest) -> Result<Self> {
        let engine = wait_for_engine(request).await?;
        let identity = authenticate(engine, request).await?;
        identity.admit_to_api(engine, request)?;
        audit::begin(engine, &identity, request).await?;
        Ok(Self { org: identity.org, is_operator: identity.is_operator })
    }

    /// Fails unless `org` is the caller's own, or the caller is the operator and `org` exists. The error is the same in
    /// every case, so that one org cannot learn the names of the others.
    pub async fn check_can_see(&self, engine: &Engine, org: &str) -> Result<()> {
        if org == self.org {
            return Ok(());
        }
        if self.is_operator && engine.orgs.names().await?.iter().any(|name| name == org) {
            return Ok(());
        }
        Err(Code::NotFound.because(format!("there is no org {org:?}")))
    }
}

impl FromRequest for Caller {
    type Error = HttpError;
    type Future = Extraction<Self>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move { Ok(Self::admit(&request).await?) })
    }
}

/// The server's operator, who manages the hosts and all orgs.
pub struct Operator(pub Caller);

impl FromRequest for Operator {
    type Error = HttpError;
    type Future = Extraction<Self>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let caller = Caller::admit(&request).await?;
            if !caller.is_operator {
                return Err(Code::Unauthorized.because("this needs the operator's key").into());
            }
            Ok(Self(caller))
        })
    }
}

/// The function of the [`Caller`]'s org that the path's `{name}` names. The function need not exist yet.
pub struct FunctionInPath(pub FunctionKey);

impl FromRequest for FunctionInPath {
    type Error = HttpError;
    type Future = Extraction<Self>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let caller = Caller::admit(&request).await?;
            Ok(Self(FunctionKey { org: caller.org, name: path_param(&request, "name").into() }))
        })
    }
}

/// The kept sandbox of the [`Caller`]'s org that the path's `{id}` names. Extracting it does not wake the sandbox.
pub struct SandboxInPath(pub Arc<SandboxHandle>);

impl FromRequest for SandboxInPath {
    type Error = HttpError;
    type Future = Extraction<Self>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let engine = wait_for_engine(&request).await?;
            let caller = Caller::admit(&request).await?;
            Ok(Self(find_sandbox_in_path(engine, &caller.org, &request).await?))
        })
    }
}

/// Returns the org's sandbox that the path's `{id}` names. In a cluster, the response is then sent only while this host
/// holds its lease.
///
/// If another host owns the sandbox, this fails with `Error::Forward`. The body has not been read at that point, so the
/// `forward` middleware can forward the whole request.
pub async fn find_sandbox_in_path(engine: &Engine, org: &str, request: &HttpRequest) -> Result<Arc<SandboxHandle>> {
    let sandbox = engine.sandboxes.get(org, path_param(request, "id")).await?;
    Audit::of(request).set_session(&sandbox);
    Ok(forward::require_host_lease(request, sandbox))
}
