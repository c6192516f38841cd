//! Serves `/v1/address`. A client on the control socket has no other way to learn the server's URL.

use actix_web::{HttpResponse, web};
use hearth_engine::error::Result;
use hearth_model::config::RoutingConfig;
use schemars::JsonSchema;
use serde::Serialize;

use super::extract::Caller;
use super::operation::Operation;
use crate::app_data::OwnUrl;

pub fn operations() -> Vec<Operation> {
    vec![Operation::new("GET /address", show, "Returns the server's URL.").returns::<Address>()]
}

/// The address of the server's front door.
#[derive(Serialize, JsonSchema)]
struct Address {
    /// The URL at which a client on the server's own host reaches the server.
    url: String,
    /// The domain whose subdomains name functions and sandboxes.
    domain: String,
}

async fn show(_: Caller, url: web::Data<OwnUrl>, routing: web::Data<RoutingConfig>) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(Address { url: url.0.clone(), domain: routing.domain.clone() }))
}
