//! Sends a request of the server's own, such as a callback, as a sandbox would send it. It is served like any request
//! to the proxy, so it can reach nothing that the tenant's sandboxes cannot.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderMap};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use url::{Position, Url};

use crate::decision::Outcome;
use crate::destination::Destination;
use crate::gateway::SandboxGateway;
use crate::refusal::{ERROR_HEADER, Refusal};
use crate::secret::Secret;

const MAX_URL_BYTES: usize = 2048;
const PIPE_BYTES: usize = 64 << 10;
const MAX_REFUSAL_BYTES: usize = 16 << 10;

/// An `http` or `https` URL outside Hearth.
pub struct OutsideUrl {
    uri: Uri,
    host: String,
    destination: Destination,
}

/// Why a request got no response. Each text may be shown to the URL's owner.
#[derive(Debug, thiserror::Error)]
pub enum PostError {
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    NotSent(String),
    /// The destination may have received the request.
    #[error("{0}")]
    NoResponse(String),
}

impl OutsideUrl {
    /// The error does not quote the URL, which may hold a token.
    pub fn parse(text: &str) -> Result<Self, String> {
        let wrong_form = || format!("a URL begins with https:// or http://, and has up to {MAX_URL_BYTES} bytes");
        let url = Url::parse(text).map_err(|_| wrong_form())?;
        if !["http", "https"].contains(&url.scheme()) || text.len() > MAX_URL_BYTES {
            return Err(wrong_form());
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err("a URL cannot hold a user or a password; have the receiver check the signature".into());
        }

        let host_and_port = url.host_str().zip(url.port_or_known_default());
        let destination = host_and_port.and_then(|(host, port)| Destination::new(host, port)).ok_or_else(wrong_form)?;
        if destination.is_front_door() {
            return Err("only a sandbox can call hearth.internal; give a URL outside Hearth".into());
        }
        Ok(Self {
            uri: url[..Position::AfterQuery].parse().map_err(|_| wrong_form())?,
            host: url[Position::BeforeHost..Position::AfterPort].into(),
            destination,
        })
    }

    pub(crate) fn destination(&self) -> &Destination {
        &self.destination
    }

    pub(crate) fn path(&self) -> &str {
        self.uri.path()
    }

    /// Returns whether the secret's `hosts` allow this URL.
    pub fn may_get(&self, secret: &Secret) -> bool {
        secret.may_go_to(&self.destination)
    }
}

impl SandboxGateway {
    /// Fails if the policy forbids the URL. A name that cannot be resolved now passes, since it is checked again when a
    /// request is sent.
    pub async fn check_allowed(&self, url: &OutsideUrl) -> Result<(), String> {
        match self.admit(url.destination.clone()).await {
            Err(Refusal { outcome: Outcome::EgressDenied, detail, .. }) => Err(detail),
            _ => Ok(()),
        }
    }

    /// Sends a POST, and returns its response. A redirect is returned, and not followed. The response's body is read
    /// only if `max_body_bytes` is given, and must then fit in that.
    pub async fn post(
        self: Arc<Self>,
        url: &OutsideUrl,
        headers: HeaderMap,
        body: Bytes,
        max_body_bytes: Option<usize>,
    ) -> Result<Response<Bytes>, PostError> {
        let mut request =
            Request::post(url.uri.clone()).header(HOST, &url.host).body(Full::new(body)).map_err(not_sent)?;
        request.headers_mut().extend(headers);

        let (client_end, proxy_end) = tokio::io::duplex(PIPE_BYTES);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(client_end)).await.map_err(not_sent)?;
        let carry_bytes = async {
            let _ = tokio::join!(connection, self.clone().serve_proxy(proxy_end));
            // Once both ends have finished, `exchange` has a response or an error to return.
            std::future::pending().await
        };
        let exchange = async {
            let response = sender.send_request(request).await.map_err(no_response)?;
            let (head, body) = response.into_parts();
            if !head.headers.contains_key(ERROR_HEADER) {
                let Some(max_bytes) = max_body_bytes else { return Ok(Response::from_parts(head, Bytes::new())) };
                return Ok(Response::from_parts(head, read_body(body, max_bytes).await?));
            }
            let problem = read_body(body, MAX_REFUSAL_BYTES).await?;
            let problem: serde_json::Value = serde_json::from_slice(&problem).map_err(no_response)?;
            let detail = problem["detail"].as_str().unwrap_or_default();
            if problem["sent"] == true {
                return Err(no_response(detail));
            }
            // A refusal can also come from a limit on connections, which a later attempt may pass.
            self.check_allowed(url).await.map_err(PostError::Denied)?;
            Err(not_sent(detail))
        };
        tokio::select! {
            outcome = exchange => outcome,
            never = carry_bytes => never,
        }
    }
}

async fn read_body(body: Incoming, max_bytes: usize) -> Result<Bytes, PostError> {
    Ok(Limited::new(body, max_bytes).collect().await.map_err(no_response)?.to_bytes())
}

fn not_sent(cause: impl ToString) -> PostError {
    PostError::NotSent(cause.to_string())
}

fn no_response(cause: impl ToString) -> PostError {
    PostError::NoResponse(cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_port_and_query_and_loses_its_fragment() {
        let url = OutsideUrl::parse("https://Example.com:8443/a b?c=1#d").unwrap();
        assert_eq!(url.uri, "https://example.com:8443/a%20b?c=1");
        assert_eq!(url.host, "example.com:8443");
    }

    #[test]
    fn only_a_plain_web_url_is_taken() {
        let too_long = format!("https://example.com/{}", "a".repeat(MAX_URL_BYTES));
        let refused =
            ["example.com", "ftp://example.com", "https://a:b@example.com", "http://Hearth.Internal.", &too_long];
        for text in refused {
            assert!(OutsideUrl::parse(text).is_err(), "{text}");
        }
    }
}
