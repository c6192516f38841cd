//! The extractors that say who may call E2B's routes: [`KeyHolder`] and [`OwnedSandbox`] on the control plane, and
//! [`OpenedSandbox`] on the data plane.
//!
//! They follow the rules in `api::extract`, but answer their errors in E2B's format. Each carries the engine, because
//! `ReadyEngine` would answer in the format of `/v1` while the server starts.

use std::sync::Arc;

use actix_web::dev::Payload;
use actix_web::{FromRequest, HttpRequest};
use futures_util::future::LocalBoxFuture;
use hearth_engine::error::Code;
use hearth_engine::sandboxes::SandboxHandle;
use hearth_engine::{Engine, keys};
use hearth_link::OWN_PORTS;
use hearth_model::config::{RoutingConfig, Term};

use super::address::{ENVD_PORT, SandboxAddress};
use super::error::{E2bError, Result};
use super::tokens::{access_token, has_token, has_valid_signature, traffic_token};
use crate::api::extract::{find_sandbox_in_path, listener_data, wait_for_engine};
use crate::api::interpreter::INTERPRETER_PORT;
use crate::auth::{self, Identity};
use crate::{audit, forward};

/// A caller of the control plane, whose key may manage its org. Extracting it counts against the org's request rate,
/// unless the caller is the operator.
pub struct KeyHolder {
    pub engine: Arc<Engine>,
    pub org: String,
}

impl KeyHolder {
    async fn admit(request: &HttpRequest) -> Result<Self> {
        let engine = wait_for_engine(request).await?;
        let Some(identity) = identify(engine, request).await? else {
            let detail = "this is no key of this Hearth server; `hearth env e2b` prints one";
            return Err(Code::Unauthorized.because(detail).into());
        };
        identity.admit_to_api(engine, request)?;
        audit::begin(engine, &identity, request).await?;
        Ok(Self { engine: engine.clone(), org: identity.org })
    }
}

/// Returns who sent the request. Besides the usual credentials, this accepts a Hearth key that has E2B's prefix.
async fn identify(engine: &Engine, request: &HttpRequest) -> Result<Option<Identity>> {
    let offered = request.headers().get("x-api-key");
    let Some(digits) = offered.and_then(|key| key.as_bytes().strip_prefix(keys::E2B_PREFIX.as_bytes())) else {
        return Ok(auth::identify(engine, request).await?);
    };
    let key = [keys::PREFIX.as_bytes(), digits].concat();
    let record = engine.keys.find(&key).await?;
    Ok(record.map(|record| Identity::of(&record)))
}

impl FromRequest for KeyHolder {
    type Error = E2bError;
    type Future = LocalBoxFuture<'static, Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move { Self::admit(&request).await })
    }
}

/// The sandbox of a [`KeyHolder`]'s org that the path's `{id}` names.
///
/// E2B's routes see only the sandboxes that have a term, so that code which kills everything it lists spares the
/// sessions.
pub struct OwnedSandbox {
    pub engine: Arc<Engine>,
    pub sandbox: Arc<SandboxHandle>,
    /// The sandbox's term, as it was when the request arrived.
    pub term: Term,
}

impl FromRequest for OwnedSandbox {
    type Error = E2bError;
    type Future = LocalBoxFuture<'static, Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let KeyHolder { engine, org } = KeyHolder::admit(&request).await?;
            let sandbox = find_sandbox_in_path(&engine, &org, &request).await?;
            match sandbox.term() {
                Some(term) => Ok(Self { engine, sandbox, term }),
                None => Err(Code::NotFound.because("that sandbox was not made through E2B's API").into()),
            }
        })
    }
}

/// The sandbox that a request to the data plane names, once the request has shown the token that its port needs.
pub struct OpenedSandbox {
    pub engine: Arc<Engine>,
    pub sandbox: Arc<SandboxHandle>,
    pub port: u16,
}

impl FromRequest for OpenedSandbox {
    type Error = E2bError;
    type Future = LocalBoxFuture<'static, Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let engine = wait_for_engine(&request).await?;
            let routing = listener_data::<RoutingConfig>(&request)?;
            let address = SandboxAddress::of(request.head(), &routing.domain).ok_or_else(E2bError::sandbox_gone)?;
            let sandbox = match engine.sandboxes.by_id(&address.sandbox_id).await? {
                Some(sandbox) if sandbox.term().is_some() => forward::require_host_lease(&request, sandbox),
                _ => return Err(E2bError::sandbox_gone()),
            };
            check_port_access(engine, &request, &sandbox, address.port)?;
            Ok(Self { engine: engine.clone(), sandbox, port: address.port })
        })
    }
}

/// Fails unless the request has the credential that this port of the sandbox needs.
fn check_port_access(engine: &Engine, request: &HttpRequest, sandbox: &SandboxHandle, port: u16) -> Result<()> {
    if port == ENVD_PORT {
        let token = access_token(engine, &sandbox.id);
        if has_token(request, "x-access-token", &token) || has_valid_signature(request, &token) {
            return Ok(());
        }
        let detail = "this sandbox needs its token in `X-Access-Token`, or a signature that has not expired";
        return Err(Code::Unauthorized.because(detail).into());
    }

    // The guest's proxy listens on Hearth's own ports, and would lend the sandbox's credentials to anyone who reached
    // it.
    if port == 0 || OWN_PORTS.contains(&port) {
        return Err(Code::Invalid.because("that port is Hearth's own").into());
    }

    // The code interpreter runs code as root, so its port is never public.
    let is_open = match port {
        INTERPRETER_PORT => has_token(request, "x-access-token", &access_token(engine, &sandbox.id)),
        _ => sandbox.record().spec.settings.has_public_ports,
    };
    if is_open || has_token(request, "e2b-traffic-access-token", &traffic_token(engine, &sandbox.id)) {
        return Ok(());
    }
    Err(E2bError::forbidden("this port needs the sandbox's traffic token in `E2B-Traffic-Access-Token`"))
}
