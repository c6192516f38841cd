//! The routes that E2B's SDKs call. They only translate: to and from the operations that `/v1` uses.
//!
//! The control plane takes a key. The data plane, which E2B calls envd, takes a token for one sandbox.

mod connect;
mod contents;
mod data_plane;
mod fault;
mod listing;
mod network;
mod paths;
mod process;
mod sandboxes;

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, Resource, guard, web};
use hearth_engine::error::Code;
use hearth_engine::sandboxes::SandboxHandle;
use hearth_engine::{Engine, keys};
use hearth_model::config::Term;

use self::fault::{Fault, Result};
use super::{Caller, Readiness, auth, in_path, when_ready};
use crate::relay;

/// The SDKs refuse by themselves what came after this version of envd, such as metadata on files.
const ENVD_VERSION: &str = "0.5.7";

/// They come before functions, as they too are found by their Host.
pub fn data_plane(routes: &mut web::ServiceConfig, domain: String) {
    let is_for_sandbox = guard::fn_guard(move |request| data_plane::Address::is_given(request.head(), &domain));
    routes.service(web::scope("").guard(is_for_sandbox).default_service(web::to(data_plane::handle)));
}

pub fn control_plane(routes: &mut web::ServiceConfig) {
    let both_versions =
        |rest: &str| web::resource([rest.to_owned(), format!("/v2{rest}")]).default_service(web::to(unknown));
    routes
        .service(both_versions("/sandboxes").get(listing::sandboxes).post(sandboxes::create))
        .service(resource("/sandboxes/{id}").get(listing::show).delete(sandboxes::kill))
        .service(both_versions("/sandboxes/{id}/{verb:connect|resume}").post(sandboxes::connect))
        .service(resource("/sandboxes/{id}/timeout").post(sandboxes::set_timeout))
        .service(resource("/sandboxes/{id}/pause").post(sandboxes::pause))
        .service(resource("/sandboxes/{id}/fork").post(sandboxes::fork))
        .service(resource("/sandboxes/{id}/network").put(sandboxes::set_network))
        .service(resource("/sandboxes/{id}/snapshots").post(sandboxes::snapshot))
        .service(resource("/snapshots").get(listing::snapshots))
        .service(resource("/templates/{id}").delete(sandboxes::delete_snapshot))
        .service(web::resource("/files").to(data_plane::refuse_signed_url))
        .service(resource("/{kind:(v[23]/)?(sandboxes|templates|volumes|secrets)}{rest:(/.*)?}"));
}

fn resource(path: &str) -> Resource {
    web::resource(path).default_service(web::to(unknown))
}

async fn unknown(request: HttpRequest) -> Result<HttpResponse> {
    Err(Fault::not_built(&format!("{} {}", request.method(), request.path())))
}

/// Gives the caller's org.
async fn admit<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a Arc<Engine>, String)> {
    let engine = when_ready(readiness).await?;
    let offered = request.headers().get("x-api-key");
    let caller = match offered.and_then(|key| key.as_bytes().strip_prefix(keys::E2B_PREFIX.as_bytes())) {
        Some(digits) => {
            engine.keys.find(&[keys::PREFIX.as_bytes(), digits].concat()).await?.map(|key| Caller::of(&key))
        }
        None => auth::identify(engine, request).await?,
    };
    let refusal = || Code::Unauthorized.because("this is no key of this Hearth server; `hearth env e2b` prints one");
    let caller = caller.ok_or_else(refusal)?;
    caller.may_manage(engine, request)?;
    Ok((engine, caller.org))
}

/// Only sandboxes with a term are seen here, so that code which kills all that it lists takes no session with it.
async fn find<'a>(
    readiness: &'a Readiness,
    request: &HttpRequest,
) -> Result<(&'a Arc<Engine>, Arc<SandboxHandle>, Term)> {
    let (engine, org) = admit(readiness, request).await?;
    let kept = relay::fenced(request, engine.sandboxes.get(&org, in_path(request, "id")).await?);
    let term = kept.term().ok_or_else(|| Code::NotFound.because("that sandbox was not made through E2B's API"))?;
    Ok((engine, kept, term))
}

/// Fails for the first option that is given.
fn refuse<const N: usize>(options: [(&str, bool); N]) -> Result<()> {
    options.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(name, _)| {
        Err(Code::Invalid.because(format!("Hearth cannot honour `{name}`; leave it out")).into())
    })
}

fn timestamp(millis: i64) -> String {
    jiff::Timestamp::from_millisecond(millis).unwrap_or_default().to_string()
}
