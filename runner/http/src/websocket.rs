//! The WebSocket handshake. After it, `proxy` and `forward` copy bytes both ways without parsing them.

use actix_web::HttpRequest;
use actix_web::http::Version;
use hyper::header::{HeaderMap, HeaderValue};

/// The size of the buffer into which a WebSocket's upstream side is read.
pub const READ_BUFFER_BYTES: usize = 16 << 10;

/// Returns whether the request opens a WebSocket. This must match exactly the requests whose payload actix turns into
/// the raw connection.
pub fn is_handshake(request: &HttpRequest) -> bool {
    let headers = request.headers();
    let has_body =
        headers.contains_key("transfer-encoding") || headers.get("content-length").is_some_and(|length| length != "0");
    request.version() == Version::HTTP_11
        && request.head().upgrade()
        && headers.get_all("upgrade").any(|kind| kind.as_bytes().trim_ascii().eq_ignore_ascii_case(b"websocket"))
        && !has_body
}

/// Sets the hop-by-hop headers that make an outgoing request a handshake.
pub fn set_handshake_headers(headers: &mut HeaderMap) {
    headers.insert("connection", HeaderValue::from_static("Upgrade"));
    headers.insert("upgrade", HeaderValue::from_static("websocket"));
}
