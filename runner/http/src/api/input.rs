//! Reads what a caller sent to the API: parameters in the path, headers, the query, and the body.

use std::fmt::Display;
use std::marker::PhantomData;
use std::time::Duration;

use actix_web::dev::{Payload, RequestHead};
use actix_web::error::QueryPayloadError;
use actix_web::{FromRequest, HttpRequest, web};
use futures_util::future::LocalBoxFuture;
use hearth_engine::error::{Code, Error, Result};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use crate::audit::Audit;
use crate::body_memory::Reservation;
use crate::request_body::BodyReader;

/// How long a caller may stall between two pieces of a request's body.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The size limit of a JSON body, unless its route sets another.
const MAX_JSON_BYTES: u64 = 256 << 10;

/// Returns the path parameter `name`, as in `/sandboxes/{id}`.
///
/// A value that holds a NUL is returned as empty. PostgreSQL refuses NUL in text, and no name contains one.
pub fn path_param<'a>(request: &'a HttpRequest, name: &str) -> &'a str {
    match request.match_info().get(name) {
        Some(value) if !value.contains('\0') => value,
        _ => "",
    }
}

/// Returns the decoded rest of the path after its first `segments` segments, or `None` if that is not UTF-8 without
/// NUL.
///
/// This reads the raw path, because actix's router decodes some characters and leaves others encoded.
pub fn path_after(request: &HttpRequest, segments: usize) -> Option<String> {
    // The path begins with a slash, so the first part is empty and is no segment.
    let encoded = request.uri().path().splitn(segments + 2, '/').nth(segments + 1).unwrap_or_default();
    let decoded = percent_decode_str(encoded).decode_utf8().ok()?;
    if decoded.contains('\0') { None } else { Some(decoded.into_owned()) }
}

/// Returns a header's value, unless the header is missing or is not ASCII text.
pub fn text_header<'a>(request: &'a RequestHead, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}

/// Returns the first value of one parameter in the query, and ignores all other parameters.
pub fn query_param(request: &HttpRequest, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.query_string().as_bytes());
    let (_, value) = pairs.find(|(candidate, _)| candidate == name)?;
    Some(value.into_owned())
}

/// Parses the request's query.
pub fn query<T: DeserializeOwned>(request: &HttpRequest) -> Result<T> {
    if request.query_string().contains("%00") {
        return Err(Code::Invalid.because("the query holds a NUL"));
    }
    parse_query(request.query_string())
}

/// Parses text of the form `a=1&b=2`.
pub fn parse_query<T: DeserializeOwned>(text: &str) -> Result<T> {
    match web::Query::<T>::from_query(text) {
        Ok(query) => Ok(query.into_inner()),
        Err(QueryPayloadError::Deserialize(cause)) => Err(Code::Invalid.because(format!("in the query: {cause}"))),
        Err(error) => Err(Code::Invalid.because(error)),
    }
}

/// A JSON body that has not been read yet.
///
/// Extracting it reads nothing. The body is therefore still whole if the request has to be forwarded, and a bad body is
/// reported only to a caller who has passed the handler's other checks.
pub struct JsonBody<T> {
    request: HttpRequest,
    payload: web::Payload,
    content: PhantomData<T>,
}

impl<T: 'static> FromRequest for JsonBody<T> {
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let payload = web::Payload::from_request(request, payload);
        let request = request.clone();
        Box::pin(async move { Ok(Self::new(request, payload.await?)) })
    }
}

impl<T> JsonBody<T> {
    pub fn new(request: HttpRequest, payload: web::Payload) -> Self {
        Self { request, payload, content: PhantomData }
    }

    fn into_stream(self, max_bytes: u64) -> BodyReader {
        BodyReader::new(&self.request, self.payload, max_bytes, UPLOAD_TIMEOUT).bounded_by("for this route's JSON")
    }
}

impl<T: DeserializeOwned> JsonBody<T> {
    /// Reads and parses the body. An empty body counts as `{}`.
    pub async fn read(self) -> Result<T> {
        self.read_up_to(MAX_JSON_BYTES).await
    }

    /// Does the same as [`Self::read`], with another size limit.
    pub async fn read_up_to(self, max_bytes: u64) -> Result<T> {
        let audit = Audit::of(&self.request);
        let mut body = self.into_stream(max_bytes);
        let mut json = Vec::new();
        while let Some(piece) = body.next().await? {
            json.extend_from_slice(&piece);
        }
        parse_json(&json).inspect(|_| audit.set_fields_from(&json))
    }

    /// Does the same as [`Self::read`], for a limit so high that the body must count against the org's share of memory.
    pub async fn read_large(self, max_bytes: u64, reservation: &Reservation) -> Result<T> {
        let json = self.into_stream(max_bytes).collect(reservation).await?;
        parse_json(&json)
    }
}

fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // PowerShell puts a byte order mark in front of the JSON.
    let (text, is_malformed) = encoding_rs::UTF_8.decode_with_bom_removal(bytes);
    if is_malformed {
        return Err(invalid_json("it is not UTF-8"));
    }
    let json = match text.trim_ascii() {
        "" => "{}",
        json => json,
    };

    let mut deserializer = serde_json::Deserializer::from_str(json);
    let value = serde_path_to_error::deserialize(&mut deserializer).map_err(invalid_json)?;
    deserializer.end().map_err(invalid_json)?;
    Ok(value)
}

fn invalid_json(cause: impl Display) -> Error {
    Code::Invalid.because(format!("the body's JSON is wrong: {cause}"))
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_empty_body_is_an_empty_object() {
        assert_eq!(parse_json::<Value>(b" \r\n").unwrap(), json!({}));
    }

    #[test]
    fn a_byte_order_mark_before_the_json_is_ignored() {
        assert_eq!(parse_json::<Value>(b"\xef\xbb\xbf{\"a\": 1}").unwrap(), json!({"a": 1}));
    }

    #[test]
    fn a_body_that_is_not_utf8_is_refused() {
        assert!(parse_json::<Value>(b"\"caf\xe9\"").is_err());
    }

    #[test]
    fn text_after_the_json_is_refused() {
        assert!(parse_json::<Value>(b"{} {}").is_err());
    }

    fn secret_name_in(path: &str) -> Option<String> {
        path_after(&TestRequest::with_uri(path).to_http_request(), 2)
    }

    #[test]
    fn the_rest_of_a_path_is_decoded_once() {
        assert_eq!(secret_name_in("/v1/secrets/a/b%2Fc%2520").unwrap(), "a/b/c%20");
    }

    #[test]
    fn the_rest_of_a_path_cannot_hold_a_nul() {
        assert_eq!(secret_name_in("/v1/secrets/a%00"), None);
    }
}
