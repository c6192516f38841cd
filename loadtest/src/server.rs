//! Sends HTTP requests to the server under test, and decides which responses count as failures.

use std::error::Error;

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use crate::failure::Failure;

/// How much of a response's body is kept. The rest is read and dropped.
const MAX_KEPT_BODY_BYTES: usize = 64 << 10;
const MAX_HEADER_CHARS: usize = 40;

/// The server under test.
#[derive(Clone)]
pub struct Server {
    /// The HTTP client. For a Hearth server, it adds the API key to each request.
    pub http: reqwest::Client,
    /// The URL to which paths are appended.
    pub base: String,
}

impl Server {
    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.base))
    }

    /// Calls a route beneath `/v1`, and returns its JSON. No body is sent if `body` is null.
    pub(crate) async fn api(&self, method: Method, path: &str, body: Value) -> Result<Value, Failure> {
        let mut request = self.request(method, &format!("/v1{path}"));
        if !body.is_null() {
            request = request.body(body.to_string());
        }
        Ok(send(request).await?.json())
    }

    /// Fetches the JSON of a route beneath `/v1`.
    pub(crate) async fn get(&self, path: &str) -> Result<Value, Failure> {
        self.api(Method::GET, path, Value::Null).await
    }
}

/// A response's headers, and the start of its body.
pub struct Answer {
    headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    /// Returns a header's value, truncated so that it can serve as a name in the report.
    pub fn header(&self, name: &str) -> Option<String> {
        let value = self.headers.get(name)?.to_str().ok()?;
        Some(value.chars().take(MAX_HEADER_CHARS).collect())
    }

    /// Parses the body. Returns null if it is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

/// Sends a request and reads its whole response. A status from 400 up is a failure, whose code is the `Hearth-Error`
/// header, or else the status.
pub async fn send(request: RequestBuilder) -> Result<Answer, Failure> {
    let mut response = request.send().await.map_err(transport_failure)?;
    let mut answer = Answer { headers: std::mem::take(response.headers_mut()), body: Vec::new() };
    while let Some(chunk) = response.chunk().await.map_err(transport_failure)? {
        let kept_bytes = chunk.len().min(MAX_KEPT_BODY_BYTES - answer.body.len());
        answer.body.extend_from_slice(&chunk[..kept_bytes]);
    }

    let status = response.status().as_u16();
    if status < 400 {
        return Ok(answer);
    }
    Err(match answer.header("hearth-error") {
        Some(code) => Failure::new(&code, answer.json()["detail"].as_str().unwrap_or_default()),
        None => Failure::new(&format!("http_{status}"), String::from_utf8_lossy(&answer.body)),
    })
}

/// Describes a request that got no whole response. The detail is the innermost cause, which says the most.
fn transport_failure(error: reqwest::Error) -> Failure {
    let mut cause: &dyn Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    Failure::new(if error.is_connect() { "connect" } else { "broken" }, cause)
}
