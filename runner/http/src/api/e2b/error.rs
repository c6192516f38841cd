//! Puts errors in the forms from which E2B's SDKs make their own exceptions.

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use hearth_engine::error::{Code, Error, ForwardTarget};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, E2bError>;

/// An error of any of E2B's routes.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct E2bError {
    status: StatusCode,
    message: String,
    /// The host that has to handle the request instead. The `forward` middleware finds this in the response's
    /// extensions.
    forward_to: Option<Box<ForwardTarget>>,
}

impl From<Error> for E2bError {
    fn from(error: Error) -> Self {
        let status = StatusCode::from_u16(error.code().http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let message = error.to_string();
        let forward_to = match error {
            Error::Forward(target) => Some(target),
            Error::Failed { .. } => None,
        };
        Self { status, message, forward_to }
    }
}

impl E2bError {
    fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), forward_to: None }
    }

    /// Returns the data plane's error for a sandbox that does not exist. The SDKs look for this status and these words.
    pub fn sandbox_gone() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    /// Returns the data plane's error for a paused sandbox. It begins with the words of [`Self::sandbox_gone`].
    pub fn sandbox_paused() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found running: it is paused, and `connect` resumes it")
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    /// Returns the error for a part of E2B's API that Hearth does not have.
    pub fn unsupported(feature: &str) -> Self {
        let message = format!("Hearth does not have {feature} of E2B's API; see docs/compatibility.md");
        Self::new(StatusCode::NOT_IMPLEMENTED, message)
    }

    pub fn unsupported_route(request: &HttpRequest) -> Self {
        Self::unsupported(&format!("{} {}", request.method(), request.path()))
    }

    /// Reports an upload that is too large as a full disk, because the sandbox's disk is the only limit on a file's
    /// size.
    pub fn for_upload(mut self) -> Self {
        if self.status == StatusCode::PAYLOAD_TOO_LARGE {
            self.status = StatusCode::INSUFFICIENT_STORAGE;
        }
        self
    }

    /// Returns the error as the Connect protocol writes it.
    pub fn to_connect_json(&self) -> Value {
        let code = match self.status {
            StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => "invalid_argument",
            StatusCode::UNAUTHORIZED => "unauthenticated",
            StatusCode::NOT_FOUND => "not_found",
            StatusCode::CONFLICT => "already_exists",
            StatusCode::TOO_MANY_REQUESTS => "resource_exhausted",
            StatusCode::NOT_IMPLEMENTED => "unimplemented",
            StatusCode::GATEWAY_TIMEOUT => "deadline_exceeded",
            _ => "unavailable",
        };
        json!({"code": code, "message": self.message})
    }
}

impl ResponseError for E2bError {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status);
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                response.insert_header(("retry-after", "1"));
            }
            // The SDKs would otherwise repeat these requests, although they may already have had an effect.
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => {
                response.insert_header(("should-retry", "false"));
            }
            _ => {}
        }
        if let Some(target) = &self.forward_to {
            response.extensions_mut().insert(ForwardTarget::clone(target));
        }
        response.json(json!({"code": self.status.as_u16(), "message": self.message}))
    }
}

/// Fails if the caller has set an option of E2B's that Hearth cannot honour, so that no option is silently ignored.
pub fn refuse_option(name: &str, is_set: bool) -> Result<()> {
    if is_set {
        return Err(Code::Invalid.because(format!("Hearth cannot honour `{name}`; leave it out")).into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_of_a_forward_reaches_the_responses_extensions() {
        let target = ForwardTarget::Sandbox("sb-1".into());
        let error = actix_web::Error::from(E2bError::from(Error::from(target.clone())));
        assert_eq!(HttpResponse::from_error(error).extensions().get(), Some(&target));
    }
}
