//! The errors that the gateway sends to a sandbox in place of the destination's response.

use std::time::Duration;

use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::decision::Outcome;
use crate::mitm::{Body, BodyError};
use crate::pattern::Pattern;

/// The header that marks a response as the gateway's own, and holds the error code.
pub(crate) const ERROR_HEADER: &str = "hearth-error";

/// Why a connection or a request was not forwarded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub outcome: Outcome,
    /// The cause, and the setting that would allow the traffic. The sandbox sees this text.
    pub detail: String,
    retry_after_seconds: Option<u64>,
    /// Whether the destination may have received the request.
    was_sent: bool,
}

impl Refusal {
    fn new(outcome: Outcome, detail: impl Into<String>) -> Self {
        Self { outcome, detail: detail.into(), retry_after_seconds: None, was_sent: false }
    }

    pub fn denied(detail: impl Into<String>) -> Self {
        Self::new(Outcome::EgressDenied, detail)
    }

    pub fn no_credential(detail: impl Into<String>) -> Self {
        Self::new(Outcome::CredentialUnavailable, detail)
    }

    /// Refuses a request because a credential's limit has been reached. `wait` is the time until its next period.
    pub fn over_limit(hosts: &Pattern, wait: Duration) -> Self {
        let seconds = wait.as_secs() + 1;
        let detail = format!("the credential for {hosts} has reached its `limit`; wait {seconds} s, or raise that");
        Self { retry_after_seconds: Some(seconds), ..Self::new(Outcome::Overloaded, detail) }
    }

    pub fn upstream_failed(detail: impl Into<String>) -> Self {
        Self::new(Outcome::UpstreamFailed, detail)
    }

    /// Describes a request that was sent, and whose response is missing or cannot be passed on.
    pub fn no_response(detail: impl Into<String>) -> Self {
        Self { was_sent: true, ..Self::upstream_failed(detail) }
    }

    /// Describes a response body that could not be read. The text quotes nothing that the upstream server has sent,
    /// because that may contain a secret.
    pub fn broken_body(error: &BodyError) -> Self {
        Self::no_response(match error {
            BodyError::Network(_) => "the response's body broke off",
            _ => "the response's body broke off, or is not in the coding that it names",
        })
    }

    /// Renders the refusal as an HTTP response with a JSON problem document.
    pub fn response(&self) -> Response<Body> {
        let status = match self.outcome {
            Outcome::UpstreamFailed => StatusCode::BAD_GATEWAY,
            Outcome::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::FORBIDDEN,
        };
        let code = self.outcome.name();
        let detail = &self.detail;
        let mut problem =
            json!({"status": status.as_u16(), "title": status.canonical_reason(), "code": code, "detail": detail});
        if self.was_sent {
            problem["sent"] = true.into();
        }

        let mut response = Response::new(Body::from(format!("{problem}\n")));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        response.headers_mut().insert(ERROR_HEADER, HeaderValue::from_static(code));
        if let Some(seconds) = self.retry_after_seconds {
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        // When a CONNECT is refused, most clients show only the status line, so the cause goes there too.
        if let Ok(reason) = ReasonPhrase::try_from(format!("{code}: {detail}")) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}
