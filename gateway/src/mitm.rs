//! The parts of hudsucker, a library for intercepting proxies, that the gateway uses. No other module imports it.
//!
//! hudsucker supplies the body type of every response, the decoders that let the gateway search a compressed response
//! for secrets, and the interface of the certificate authority. Its two larger parts (as of 0.25) cannot keep the
//! gateway's guarantees.
//!
//! Its `Proxy`:
//! - accepts only a TCP listener, which any local process could reach, and knows a client only by its address;
//! - dials WebSockets and unrecognised tunnels by itself, past any check of the address;
//! - shares one pool of upstream connections between all clients, whatever their policies.
//!
//! Its `RcgenAuthority`, which has no settings for any of this:
//! - gives each leaf certificate the authority's own key, which would then sign handshakes with untrusted code;
//! - backdates a leaf by only a minute, so a client whose clock is further behind rejects the leaf;
//! - names an IP address as if it were a DNS name, which clients reject.

use async_compression::tokio::bufread::GzipDecoder;
use http_body_util::BodyExt;
pub(crate) use hudsucker::certificate_authority::CertificateAuthority;
pub(crate) use hudsucker::{Body, Error as BodyError};
use hyper::Response;
use hyper::header::CONTENT_ENCODING;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::headers;

/// Decompresses a response's body as it streams, and removes `Content-Encoding`. Fails for an unknown encoding.
pub(crate) fn decode_response(mut response: Response<Body>) -> Result<Response<Body>, BodyError> {
    let is_gzip = ["gzip", "x-gzip"].iter().any(|name| headers::has_item(response.headers(), CONTENT_ENCODING, name));
    if !is_gzip {
        return hudsucker::decode_response(response);
    }

    // A gzip stream may have several members. hudsucker would stop after the first, and lose the rest.
    response.headers_mut().remove(CONTENT_ENCODING);
    Ok(response.map(|body| {
        let compressed = StreamReader::new(body.map_err(std::io::Error::other).into_data_stream());
        let mut decoder = GzipDecoder::new(compressed);
        decoder.multiple_members(true);
        Body::from_stream(ReaderStream::new(decoder))
    }))
}
