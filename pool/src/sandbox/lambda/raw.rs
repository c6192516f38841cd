//! This module has the requests of Lambda's Invoke API. Such a request's body is the event itself, and its response's
//! body is the handler's result or error, unchanged.
//!
//! They are marked by headers, so that the queue can store them like any other request. A caller cannot forge those,
//! because the front door drops every header whose name begins with `hearth-`.

use bytes::Bytes;
use hearth_link::Stream;
use hearth_link::lambda::Outcome;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};

use crate::sandbox::body::{Body, streamed_body};

/// The header that marks a request's body as an event.
pub const RAW_EVENT_HEADER: &str = "hearth-raw-event";
/// The header with the JSON for the handler's client context, in ASCII.
pub const CLIENT_CONTEXT_HEADER: &str = "hearth-client-context";

pub fn client_context(head: &Parts) -> Option<String> {
    Some(head.headers.get(CLIENT_CONTEXT_HEADER)?.to_str().ok()?.to_owned())
}

/// Returns the response whose body is the rest of `stream`. A handler's error has the status 500, so that the queue
/// tries the event again.
pub fn response(outcome: &Outcome, stream: Stream) -> Response<Body> {
    let mut response = Response::new(streamed_body(Bytes::new(), stream));
    if let Outcome::Failed(_) = outcome {
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
    }
    response
}
