//! A handler's result as a response, by the rules of a function URL.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue, SET_COOKIE, TRANSFER_ENCODING};
use hyper::{Response, StatusCode};
use serde_json::Value;

const MAX_HEADERS: usize = 500;
const MAX_HEAD_BYTES: usize = 256 << 10;

fn wrong(field: &str, wanted: &str) -> String {
    format!("in the handler's result, `{field}` must be {wanted}")
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// A result with no `statusCode` is the body.
pub fn of_whole(json: Bytes) -> Result<Response<Bytes>, String> {
    let result: Value = serde_json::from_slice(&json).unwrap_or_default();
    if result["statusCode"].is_null() {
        return head(&Value::Null, "application/json").map(|head| head.map(|()| json));
    }
    let body = match &result["body"] {
        Value::Null => Vec::new(),
        body if result["isBase64Encoded"] == true => {
            let digits = text(body).replace(['\r', '\n', '='], "");
            BASE64_STANDARD_NO_PAD.decode(digits).map_err(|_| wrong("body", "base64, as `isBase64Encoded` says"))?
        }
        body => text(body).into_bytes(),
    };
    head(&result, "application/json").map(|head| head.map(|()| body.into()))
}

pub fn of_prelude(json: &[u8]) -> Result<Response<()>, String> {
    let prelude =
        serde_json::from_slice(json).map_err(|error| format!("the head of the handler's stream is no JSON: {error}"));
    head(&prelude?, "application/octet-stream")
}

pub fn of_bare_stream(content_type: &str) -> Result<Response<()>, String> {
    head(&Value::Null, if content_type.is_empty() { "application/octet-stream" } else { content_type })
}

fn head(result: &Value, default_type: &str) -> Result<Response<()>, String> {
    let mut response = Response::new(());
    let status = &result["statusCode"];
    if !status.is_null() {
        let status = text(status).parse::<StatusCode>().ok().filter(|status| (200..600).contains(&status.as_u16()));
        *response.status_mut() = status.ok_or_else(|| wrong("statusCode", "from 200 to 599"))?;
    }
    if !(result["headers"].is_null() || result["headers"].is_object()) {
        return Err(wrong("headers", "an object"));
    } else if !(result["cookies"].is_null() || result["cookies"].is_array()) {
        return Err(wrong("cookies", "a list"));
    }
    let headers = result["headers"].as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
    let headers = headers.chain([(SET_COOKIE.as_str(), &result["cookies"])]);
    let mut bytes = 0;
    for (name, values) in headers.filter(|(_, values)| !values.is_null()) {
        for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice).iter().map(text) {
            bytes += name.len() + value.len();
            if response.headers().len() == MAX_HEADERS || bytes > MAX_HEAD_BYTES {
                return Err(wrong("headers", "up to 500, of 256 KiB in all"));
            }
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) = header.ok_or_else(|| wrong("headers", "names and values that HTTP can carry"))?;
            response.headers_mut().append(name, value);
        }
    }
    // The body that is there decides these.
    let _ = [CONTENT_LENGTH, TRANSFER_ENCODING].map(|name| response.headers_mut().remove(name));
    if let Ok(kind) = HeaderValue::try_from(default_type) {
        response.headers_mut().entry(CONTENT_TYPE).or_insert(kind);
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(json: &'static str) -> String {
        of_whole(json.into())
            .map_or_else(|cause| cause, |it| format!("{} {:?} {:?}", it.status(), it.headers(), it.body()))
    }

    #[test]
    fn a_result_is_a_response_only_if_it_has_a_status() {
        assert_eq!(shown(r#""hi""#), r#"200 OK {"content-type": "application/json"} b"\"hi\"""#);
        assert_eq!(shown(r#"{"body":1}"#), r#"200 OK {"content-type": "application/json"} b"{\"body\":1}""#);
        assert_eq!(
            shown(r#"{"statusCode":"404","headers":{"A":1,"Content-Type":"b","Content-Length":9},"body":[2]}"#),
            r#"404 Not Found {"a": "1", "content-type": "b"} b"[2]""#
        );
    }

    #[test]
    fn what_http_cannot_carry_is_refused_by_name() {
        for (json, field) in [
            (r#"{"statusCode":101}"#, "`statusCode`"),
            (r#"{"statusCode":200,"headers":{"a":"b\r\nc: d"}}"#, "`headers`"),
            (r#"{"statusCode":200,"headers":[]}"#, "`headers`"),
            (r#"{"statusCode":200,"cookies":"a=1"}"#, "`cookies`"),
            (r#"{"statusCode":200,"body":"!","isBase64Encoded":true}"#, "`body`"),
        ] {
            assert!(shown(json).contains(field), "{json}");
        }
    }
}
