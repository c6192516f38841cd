//! Requests, and what counts as their failure.

use std::error::Error;

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use crate::record::Failure;

/// The rest of a body is read, and dropped.
const KEPT_BYTES: usize = 64 << 10;

/// A client, and the URL that paths follow. For a Hearth server, the client sends the key.
#[derive(Clone)]
pub struct Server {
    pub http: reqwest::Client,
    pub base: String,
}

pub struct Answer {
    headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<String> {
        Some(self.headers.get(name)?.to_str().ok()?.chars().take(40).collect())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

fn broken(error: reqwest::Error) -> Failure {
    let cause = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
    Failure::new(
        if error.is_connect() { "connect" } else { "broken" },
        cause.map(ToString::to_string).unwrap_or_default(),
    )
}

/// A status from 400 up is a failure, named by `Hearth-Error` or else by its number.
pub async fn send(request: RequestBuilder) -> Result<Answer, Failure> {
    let mut response = request.send().await.map_err(broken)?;
    let mut answer = Answer { headers: std::mem::take(response.headers_mut()), body: Vec::new() };
    while let Some(piece) = response.chunk().await.map_err(broken)? {
        answer.body.extend_from_slice(&piece[..piece.len().min(KEPT_BYTES - answer.body.len())]);
    }
    match (response.status().as_u16(), answer.header("hearth-error")) {
        (..400, _) => Ok(answer),
        (_, Some(code)) => Err(Failure::new(&code, answer.json()["detail"].as_str().unwrap_or_default())),
        (status, None) => Err(Failure::new(&format!("http_{status}"), String::from_utf8_lossy(&answer.body))),
    }
}

impl Server {
    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.base))
    }

    pub(crate) async fn api(&self, method: Method, path: &str, body: Value) -> Result<Value, Failure> {
        let request = self.request(method, &format!("/v1{path}"));
        Ok(send(if body.is_null() { request } else { request.body(body.to_string()) }).await?.json())
    }
}
