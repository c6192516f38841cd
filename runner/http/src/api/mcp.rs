//! Serves `POST /mcp`. The tools are in the crate `hearth_mcp`, and call this server's own API with the caller's key.

use std::io;
use std::sync::Arc;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, web};
use futures_util::StreamExt;
use hearth_engine::error::{Code, Result};
use hearth_fair::{FairSemaphore, Share};
use hearth_mcp::{Api, MAX_MESSAGE_BYTES};
use http_body_util::{BodyExt, Full};

use super::extract::{AnyKey, ReadyEngine};
use super::input::{UPLOAD_TIMEOUT, text_header};
use crate::app_data::AppData;
use crate::body_memory::BodyMemory;
use crate::problem::WithProblems;
use crate::request_body::BodyReader;
use crate::{auth, headers, route};

/// Each message in progress holds a connection to the control socket. One org gets at most half of these.
const MAX_MESSAGES: usize = 512;

/// Bounds the messages in progress.
pub struct MessageSlots(FairSemaphore);

impl MessageSlots {
    pub fn new() -> Self {
        Self(FairSemaphore::new(MAX_MESSAGES, Share::Half))
    }
}

pub fn routes(config: &mut web::ServiceConfig) {
    config.service(web::resource("/mcp").post(WithProblems(handle)));
}

async fn handle(
    _: ReadyEngine,
    AnyKey(identity): AnyKey,
    data: web::Data<AppData>,
    body_memory: web::Data<BodyMemory>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    if is_from_another_site(&request) {
        return Ok(HttpResponse::Forbidden().body("a page of another origin may not call /mcp\n"));
    }
    // A request on the control socket that had no key would act as the operator.
    let key = auth::offered_key(&request).ok_or_else(auth::key_needed)?;
    let busy = || Code::Overloaded.because("too many calls of tools are under way; try again");
    let permit = data.mcp_slots.0.try_acquire(&identity.org).ok_or_else(busy)?;
    let reservation = body_memory.authenticated(&identity.org);
    let message =
        BodyReader::new(&request, payload, MAX_MESSAGE_BYTES as u64, UPLOAD_TIMEOUT).collect(&reservation).await?;

    let mut forwarded = hyper::Request::post("/mcp").header("host", "localhost");
    for (name, value) in request.headers() {
        if name == "accept" || name == "content-type" || name.as_str().starts_with("mcp-") {
            forwarded = forwarded.header(name.as_str(), value.as_bytes());
        }
    }
    let forwarded = forwarded.body(Full::new(message)).map_err(|error| Code::Invalid.because(error))?;
    let api = Api::new(data.own_client.http.clone(), "http://localhost", Some(String::from_utf8_lossy(key).into()));
    let output_memory = body_memory.authenticated(&identity.org);
    let api = api.with_budget(Arc::new(move |bytes| output_memory.resize(bytes).is_ok()));
    let (head, body) = hearth_mcp::answer_over_http(api, forwarded).await.into_parts();

    let mut response = HttpResponse::build(StatusCode::from_u16(head.status.as_u16()).unwrap_or_default());
    for (name, value) in &head.headers {
        response.append_header((name.as_str(), value.as_bytes()));
    }
    let held = (permit, reservation);
    let mut response = response.streaming(body.into_data_stream().map(move |piece| {
        let _until_the_end = &held;
        piece.map_err(io::Error::other)
    }));
    headers::set_framing(&request, &mut response);
    Ok(response)
}

fn is_from_another_site(request: &HttpRequest) -> bool {
    let Some(origin) = text_header(request.head(), "origin") else { return false };
    origin.split_once("://").map(|(_scheme, authority)| authority) != route::authority(request.head())
}
