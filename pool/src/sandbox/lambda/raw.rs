//! This module has the requests of Lambda's Invoke API. Such a request's body is the event itself, and its response's
//! body is the handler's result or error, unchanged.
//!
//! They are marked by headers, so that the queue can store them like any other request. A caller cannot forge those,
//! because the front door drops every header whose name begins with `hearth-`.

use bytes::Bytes;
use hearth_link::Stream;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};

use crate::sandbox::body::{Body, streamed_body};

/// The header that marks a request's body as an event. Its value is Lambda's name for the type of invocation, which is
/// `RequestResponse` or, for a queued event, `Event`.
pub const RAW_EVENT_HEADER: &str = "hearth-lambda-invocation-type";
/// The header with the JSON for the handler's client context, in ASCII.
pub const CLIENT_CONTEXT_HEADER: &str = "hearth-client-context";

pub fn client_context(head: &Parts) -> Option<String> {
    Some(head.headers.get(CLIENT_CONTEXT_HEADER)?.to_str().ok()?.to_owned())
}

/// Returns whether a handler's error should be the response. The queue shows an attempt's failure better than a body.
pub fn wants_whole_error(head: &Parts) -> bool {
    head.headers.get(RAW_EVENT_HEADER).is_some_and(|invocation_type| invocation_type == "RequestResponse")
}

/// Returns the response whose body is the rest of `stream`.
pub fn response(status: StatusCode, stream: Stream) -> Response<Body> {
    let mut response = Response::new(streamed_body(Bytes::new(), stream));
    *response.status_mut() = status;
    response
}
