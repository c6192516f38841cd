//! Takes the files that a build copies. The SDKs send them with no key, to a URL that Hearth has signed.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::Code;
use hearth_model::clock;
use serde::Deserialize;
use serde_json::json;

use crate::api::e2b::error::Result;
use crate::api::e2b::extract::KeyHolder;
use crate::api::e2b::tokens::equals_in_constant_time;
use crate::api::extract::wait_for_engine;
use crate::api::input::{path_param, query};
use crate::api::sources::receive_source;

/// How long after a URL was made its upload may begin.
const URL_LIFETIME_MILLIS: i64 = 3_600_000;
const MAX_HASH_DIGITS: usize = 128;

/// The query of an upload's URL.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    org: String,
    expires: i64,
    signature: String,
}

fn signature(engine: &Engine, org: &str, hash: &str, expires: i64) -> String {
    engine.secrets.token("template upload", &json!([org, hash, expires]).to_string())
}

/// Says whether the org has uploaded these files before, and where to send them.
pub async fn locate(KeyHolder { engine, org }: KeyHolder, request: HttpRequest) -> Result<HttpResponse> {
    let hash = path_param(&request, "hash");
    if hash.len() > MAX_HASH_DIGITS || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Code::Invalid.because(format!("a hash is up to {MAX_HASH_DIGITS} hex digits")).into());
    }
    let expires = clock::now() + URL_LIFETIME_MILLIS;
    let signature = signature(&engine, &org, hash, expires);
    // The caller may name any host here, which misleads nobody else.
    let origin = format!("{}://{}", request.connection_info().scheme().to_owned(), request.connection_info().host());
    let url = format!("{origin}/templates/uploads/{hash}?org={org}&expires={expires}&signature={signature}");
    Ok(HttpResponse::Created().json(json!({"present": engine.builds.has_upload(&org, hash).await?, "url": url})))
}

pub async fn receive(request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let engine = wait_for_engine(&request).await?;
    let hash = path_param(&request, "hash");
    let Grant { org, expires, signature: offered } = query(&request)?;
    if expires < clock::now() || !equals_in_constant_time(&offered, &signature(engine, &org, hash, expires)) {
        return Err(Code::Unauthorized.because("this URL is not signed, or has expired; build again").into());
    }
    let folder = receive_source(engine, &org, &request, payload).await?;
    engine.builds.add_upload(&org, hash, folder).await?;
    Ok(HttpResponse::Ok().finish())
}
