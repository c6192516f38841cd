//! This module turns a Lambda handler's result into an HTTP response, by the rules of a function URL. Each error is a
//! message that tells the handler's author which field is wrong.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue, SET_COOKIE, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response, StatusCode};
use serde_json::Value;

const MAX_HEADERS: usize = 500;
/// The most bytes that the names and values of all headers may have together.
const MAX_HEADER_BYTES: usize = 256 << 10;

const JSON_TYPE: &str = "application/json";
const BINARY_TYPE: &str = "application/octet-stream";

/// Builds the response for a result that is one JSON value. A result without a `statusCode` is itself the body.
pub fn from_result(json: Bytes) -> Result<Response<Bytes>, String> {
    let result: Value = serde_json::from_slice(&json).unwrap_or_default();
    if result["statusCode"].is_null() {
        return Ok(build_head(&Value::Null, JSON_TYPE)?.map(|()| json));
    }
    let body = decode_body(&result)?;
    Ok(build_head(&result, JSON_TYPE)?.map(|()| body.into()))
}

/// Builds the head of a streamed response from the JSON that begins the stream.
pub fn head_from_prelude(json: &[u8]) -> Result<Response<()>, String> {
    match serde_json::from_slice(json) {
        Ok(prelude) => build_head(&prelude, BINARY_TYPE),
        Err(error) => Err(format!("the head of the handler's stream is no JSON: {error}")),
    }
}

/// Builds the head of a streamed response for which the handler gave at most a content type. `content_type` is empty if
/// it gave none.
pub fn head_without_prelude(content_type: &str) -> Result<Response<()>, String> {
    let content_type = if content_type.is_empty() { BINARY_TYPE } else { content_type };
    build_head(&Value::Null, content_type)
}

/// Returns the bytes of the result's `body`, decoded from base64 if `isBase64Encoded` is true.
fn decode_body(result: &Value) -> Result<Vec<u8>, String> {
    let body = &result["body"];
    if body.is_null() {
        return Ok(Vec::new());
    }
    if result["isBase64Encoded"] != true {
        return Ok(text_of(body).into_bytes());
    }
    // Line breaks are allowed, and padding is optional.
    let digits = text_of(body).replace(['\r', '\n', '='], "");
    BASE64_STANDARD_NO_PAD.decode(digits).map_err(|_| field_error("body", "base64, as `isBase64Encoded` says"))
}

/// Builds a response's head from the `statusCode`, `headers` and `cookies` of `result`, all of which are optional.
fn build_head(result: &Value, default_content_type: &str) -> Result<Response<()>, String> {
    let status = parse_status(&result["statusCode"])?;
    let mut headers = parse_headers(result)?;
    // The body that is really sent decides these two headers.
    headers.remove(CONTENT_LENGTH);
    headers.remove(TRANSFER_ENCODING);
    if let Ok(content_type) = HeaderValue::try_from(default_content_type) {
        headers.entry(CONTENT_TYPE).or_insert(content_type);
    }

    let mut response = Response::new(());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

fn parse_status(status: &Value) -> Result<StatusCode, String> {
    if status.is_null() {
        return Ok(StatusCode::OK);
    }
    match text_of(status).parse::<StatusCode>() {
        Ok(status) if (200..600).contains(&status.as_u16()) => Ok(status),
        _ => Err(field_error("statusCode", "from 200 to 599")),
    }
}

/// Collects the `headers` of `result`, and its `cookies` as `Set-Cookie` headers.
fn parse_headers(result: &Value) -> Result<HeaderMap, String> {
    let mut headers = LimitedHeaders::default();
    let named_values = match &result["headers"] {
        Value::Null => None,
        Value::Object(named_values) => Some(named_values),
        _ => return Err(field_error("headers", "an object")),
    };
    let cookies = &result["cookies"];
    if !cookies.is_null() && !cookies.is_array() {
        return Err(field_error("cookies", "a list"));
    }

    if let Some(named_values) = named_values {
        for (name, values) in named_values {
            headers.append_all(name, values)?;
        }
    }
    headers.append_all(SET_COOKIE.as_str(), cookies)?;
    Ok(headers.map)
}

/// Headers that are kept within `MAX_HEADERS` and `MAX_HEADER_BYTES`.
#[derive(Default)]
struct LimitedHeaders {
    map: HeaderMap,
    bytes: usize,
}

impl LimitedHeaders {
    /// Adds one header for each item of a list, none for `null`, and one for any other value.
    fn append_all(&mut self, name: &str, values: &Value) -> Result<(), String> {
        let values = match values {
            Value::Null => &[],
            Value::Array(values) => values.as_slice(),
            value => std::slice::from_ref(value),
        };
        for value in values {
            self.append(name, text_of(value))?;
        }
        Ok(())
    }

    fn append(&mut self, name: &str, value: String) -> Result<(), String> {
        self.bytes += name.len() + value.len();
        if self.map.len() == MAX_HEADERS || self.bytes > MAX_HEADER_BYTES {
            return Err(field_error("headers", "up to 500, of 256 KiB in all"));
        }
        let invalid = || field_error("headers", "names and values that HTTP can carry");
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        let value = HeaderValue::try_from(value).map_err(|_| invalid())?;
        self.map.append(name, value);
        Ok(())
    }
}

/// Returns a JSON string without its quotes, and any other value as JSON.
fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn field_error(field: &str, expected: &str) -> String {
    format!("in the handler's result, `{field}` must be {expected}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the status, headers and body of the response for a result, as one line.
    fn describe_response(json: &'static str) -> String {
        let response = from_result(json.into()).unwrap();
        format!("{} {:?} {:?}", response.status(), response.headers(), response.body())
    }

    #[test]
    fn a_result_without_a_status_is_the_body() {
        assert_eq!(describe_response(r#""hi""#), r#"200 OK {"content-type": "application/json"} b"\"hi\"""#);
        assert_eq!(
            describe_response(r#"{"body":1}"#),
            r#"200 OK {"content-type": "application/json"} b"{\"body\":1}""#
        );
    }

    #[test]
    fn a_result_with_a_status_describes_the_response() {
        let result = r#"{"statusCode":"404","headers":{"A":1,"Content-Type":"b","Content-Length":9},"body":[2]}"#;
        assert_eq!(describe_response(result), r#"404 Not Found {"a": "1", "content-type": "b"} b"[2]""#);
    }

    #[test]
    fn the_error_for_an_invalid_result_names_the_field() {
        for (json, field) in [
            (r#"{"statusCode":101}"#, "`statusCode`"),
            (r#"{"statusCode":200,"headers":{"a":"b\r\nc: d"}}"#, "`headers`"),
            (r#"{"statusCode":200,"headers":[]}"#, "`headers`"),
            (r#"{"statusCode":200,"cookies":"a=1"}"#, "`cookies`"),
            (r#"{"statusCode":200,"body":"!","isBase64Encoded":true}"#, "`body`"),
        ] {
            assert!(from_result(json.into()).unwrap_err().contains(field), "{json}");
        }
    }
}
