//! Serves `/v1/aws-credentials`, where the holder of a key gets the credentials for Lambda's Invoke API.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::error::Result;
use hearth_engine::orgs::Traffic;
use schemars::JsonSchema;
use serde::Serialize;

use super::extract::{AnyKey, ReadyEngine};
use super::operation::Operation;
use crate::app_data::OwnUrl;
use crate::auth;

pub fn operations() -> Vec<Operation> {
    let summary = "Returns the caller's key in the form that AWS's SDKs need.";
    vec![Operation::new("GET /aws-credentials", show, summary).returns::<AwsCredentials>()]
}

/// Credentials for Lambda's Invoke API. They have the rights of the key that they come from, and end with it.
#[derive(Serialize, JsonSchema)]
struct AwsCredentials {
    /// The id of the key.
    access_key_id: String,
    secret_access_key: String,
    /// The URL at which a client on the server's own host reaches the server.
    url: String,
}

async fn show(
    engine: ReadyEngine,
    AnyKey(caller): AnyKey,
    request: HttpRequest,
    url: web::Data<OwnUrl>,
) -> Result<HttpResponse> {
    let access_key_id = caller.key_id.ok_or_else(auth::key_needed)?;
    auth::count_request(&engine, &request, &caller.org, Traffic::Api)?;
    let secret_access_key = engine.secrets.aws_secret_of_key(&access_key_id);
    let credentials = AwsCredentials { access_key_id, secret_access_key, url: url.0.clone() };
    Ok(HttpResponse::Ok().insert_header(("cache-control", "no-store")).json(credentials))
}
