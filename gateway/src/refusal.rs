//! The gateway's own answers to a sandbox.

use hudsucker::Body;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::Outcome;

pub(crate) const ERROR_HEADER: &str = "hearth-error";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub outcome: Outcome,
    /// The cause, and the setting that would allow it.
    pub detail: String,
}

impl Refusal {
    pub fn denied(detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::EgressDenied, detail: detail.into() }
    }

    pub fn no_credential(detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::CredentialUnavailable, detail: detail.into() }
    }

    pub fn failed(detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::UpstreamFailed, detail: detail.into() }
    }

    /// It quotes nothing that the upstream has sent.
    pub fn broken(error: &hudsucker::Error) -> Self {
        Self::failed(match error {
            hudsucker::Error::Network(_) => "the response's body broke off",
            _ => "the response's body broke off, or is not in the coding that it names",
        })
    }

    pub fn response(&self) -> Response<Body> {
        let status =
            if self.outcome == Outcome::UpstreamFailed { StatusCode::BAD_GATEWAY } else { StatusCode::FORBIDDEN };
        let code = self.outcome.name();
        let detail = &self.detail;
        let problem =
            json!({"status": status.as_u16(), "title": status.canonical_reason(), "code": code, "detail": detail});
        let mut response = Response::new(Body::from(format!("{problem}\n")));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        response.headers_mut().insert(ERROR_HEADER, HeaderValue::from_static(code));
        // Of a refused tunnel, most clients show nothing else.
        if let Ok(reason) = ReasonPhrase::try_from(format!("{code}: {detail}")) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}
