//! The rules for headers that both proxying and forwarding follow.
//!
//! Callers are served by actix, while sandboxes and other hosts are called with hyper. The two use different versions
//! of the `http` crate, so each header has to be copied from one type to the other.

use actix_web::body::{BodySize, MessageBody};
use actix_web::http::{ConnectionType, Version, header as actix_header};
use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::sandboxes::{Audience, SandboxHandle};
use hyper::StatusCode;
use hyper::header::{COOKIE, HeaderMap, HeaderName, HeaderValue};

use crate::websocket;

/// Headers that describe one connection, or the framing of a body on it. A proxy does not pass them on.
pub const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Returns whether any of these comma-separated lists holds `token`. Case and `;parameters` are ignored.
pub fn lists_contain<'a>(lists: impl IntoIterator<Item = &'a [u8]>, token: &str) -> bool {
    let mut items = lists.into_iter().flat_map(|list| list.split(|&byte| byte == b','));
    items.any(|item| {
        let without_parameters = item.split(|&byte| byte == b';').next().unwrap_or_default();
        without_parameters.trim_ascii().eq_ignore_ascii_case(token.as_bytes())
    })
}

/// Returns whether the request's header `name` is a list that holds `token`.
pub fn has_token(request: &HttpRequest, name: &str, token: &str) -> bool {
    lists_contain(request.headers().get_all(name).map(actix_header::HeaderValue::as_bytes), token)
}

/// Returns whether the request's body is sent in chunks.
pub fn is_chunked(request: &HttpRequest) -> bool {
    request.headers().contains_key("transfer-encoding")
}

/// Returns the request's `Content-Length`. A chunked request has none, whatever that header says.
pub fn content_length(request: &HttpRequest) -> Option<u64> {
    if is_chunked(request) {
        return None;
    }
    request.headers().get("content-length")?.to_str().ok()?.trim().parse().ok()
}

/// Returns every value of a header.
pub fn values<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a [u8]> {
    headers.get_all(name).iter().map(HeaderValue::as_bytes).collect()
}

/// Sets a header of an outgoing request. A value that no header can hold is left out.
pub fn set(headers: &mut HeaderMap, name: &'static str, value: impl AsRef<[u8]>) {
    if let Ok(value) = HeaderValue::from_bytes(value.as_ref()) {
        headers.insert(name, value);
    }
}

/// Adds one of the caller's headers to an outgoing request, unless hyper finds it invalid.
pub fn copy_to_request(headers: &mut HeaderMap, name: &str, value: &[u8]) {
    if let Ok(name) = HeaderName::try_from(name)
        && let Ok(value) = HeaderValue::from_bytes(value)
    {
        headers.append(name, value);
    }
}

/// Joins the `Cookie` headers of an outgoing request into one. HTTP/2 may split that header, but HTTP/1.1 may not.
pub fn join_cookies(request: &HttpRequest, headers: &mut HeaderMap) {
    if request.version() == Version::HTTP_2 && headers.contains_key(COOKIE) {
        let cookies = values(headers, "cookie").join(&b"; "[..]);
        set(headers, "cookie", cookies);
    }
}

/// Adds a header to a response for the caller, unless actix finds it invalid.
pub fn append(headers: &mut actix_header::HeaderMap, name: &str, value: impl AsRef<[u8]>) {
    if let Ok(name) = actix_header::HeaderName::try_from(name)
        && let Ok(value) = actix_header::HeaderValue::from_bytes(value.as_ref())
    {
        headers.append(name, value);
    }
}

/// Copies the end-to-end headers that `is_wanted` accepts from an upstream's response to the caller's.
pub fn copy_to_response<B>(
    upstream: &hyper::Response<B>,
    to: &mut actix_header::HeaderMap,
    is_wanted: impl Fn(&str) -> bool,
) {
    let connection = values(upstream.headers(), "connection");
    for (name, value) in upstream.headers() {
        let name = name.as_str();
        let is_end_to_end = !HOP_BY_HOP.contains(&name) && !lists_contain(connection.iter().copied(), name);
        let is_exempt = match upstream.status() {
            StatusCode::SWITCHING_PROTOCOLS => name == "upgrade",
            // A 304 has no body, so its length describes the resource and frames nothing.
            StatusCode::NOT_MODIFIED => name == "content-length",
            _ => false,
        };
        if (is_end_to_end || is_exempt) && is_wanted(name) {
            append(to, name, value.as_bytes());
        }
    }
}

/// Sets how the end of the response's body is marked, for the requests where actix would get that wrong.
///
/// A streamed body cannot be chunked for HTTP/1.0 or after a refused WebSocket handshake, so closing the connection
/// ends it. The connection is also closed after any upgrade that did not take place.
pub fn set_framing(request: &HttpRequest, response: &mut HttpResponse) {
    let cannot_chunk = websocket::is_handshake(request) || request.version() == Version::HTTP_10;
    let ends_by_closing = cannot_chunk && response.body().size() == BodySize::Stream;
    response.head_mut().no_chunking(ends_by_closing);
    if ends_by_closing || request.head().upgrade() {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
}

/// Adds `Hearth-Recovered` if the sandbox went back to a snapshot and that has yet to be reported. In any case, this
/// makes the response spell its header names in camel case.
pub fn report_recovery(sandbox: &SandboxHandle, response: &mut HttpResponse) {
    for (name, value) in sandbox.take_loss_headers(Audience::Api) {
        append(response.headers_mut(), name, value);
    }
    response.head_mut().set_camel_case_headers(true);
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    /// Returns the sorted names of the headers that reach the caller.
    fn copied_names(status: u16, headers: &[(&str, &str)]) -> Vec<String> {
        let mut upstream = hyper::Response::builder().status(status);
        for &(name, value) in headers {
            upstream = upstream.header(name, value);
        }
        let mut copied = actix_header::HeaderMap::new();
        copy_to_response(&upstream.body(()).unwrap(), &mut copied, |_| true);
        let mut names: Vec<_> = copied.keys().map(ToString::to_string).collect();
        names.sort();
        names
    }

    #[test]
    fn a_token_is_found_whatever_its_case_and_parameters() {
        assert!(lists_contain([&b"wait=1, Respond-Async ;x=y"[..]], "respond-async"));
        assert!(!lists_contain([&b"respond-async-later"[..]], "respond-async"));
    }

    #[test]
    fn a_chunked_request_has_no_length() {
        let request = TestRequest::post().insert_header(("content-length", "5"));
        assert_eq!(content_length(&request.insert_header(("transfer-encoding", "chunked")).to_http_request()), None);
    }

    #[test]
    fn headers_of_the_upstream_connection_do_not_reach_the_caller() {
        let headers = [("connection", "x-private"), ("x-private", "1"), ("content-length", "5"), ("etag", "a")];
        assert_eq!(copied_names(200, &headers), ["etag"]);
    }

    #[test]
    fn a_304_keeps_its_length() {
        assert_eq!(copied_names(304, &[("content-length", "5")]), ["content-length"]);
    }
}
