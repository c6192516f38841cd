//! Errors in the forms from which the SDKs make their own exceptions.

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError};
use hearth_engine::error::{Code, Error, ForwardTarget};
use serde_json::{Value, json};

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    status: u16,
    message: String,
    target: Option<Box<ForwardTarget>>,
}

pub type Result<T> = std::result::Result<T, Fault>;

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let status = error.code().http_status();
        let message = error.to_string();
        let target = match error {
            Error::Forward(target) => Some(target),
            Error::Failed { .. } => None,
        };
        Self { status, message, target }
    }
}

impl Fault {
    /// The SDKs look for these words.
    pub fn gone() -> Self {
        Code::FunctionFailed.because("The sandbox was not found").into()
    }

    pub fn paused() -> Self {
        Code::FunctionFailed.because("The sandbox was not found running: it is paused, and `connect` resumes it").into()
    }

    pub fn not_built(what: &str) -> Self {
        Self {
            status: 501,
            message: format!("Hearth does not have {what} of E2B's API; see docs/compatibility.md"),
            target: None,
        }
    }

    /// For a file: the only limit on its size is the sandbox's disk.
    pub fn of_writing(self) -> Self {
        Self { status: if self.status == 413 { 507 } else { self.status }, ..self }
    }

    pub fn for_connect(&self) -> Value {
        let code = match self.status {
            400 | 413 => "invalid_argument",
            401 => "unauthenticated",
            404 => "not_found",
            409 => "already_exists",
            429 => "resource_exhausted",
            501 => "unimplemented",
            504 => "deadline_exceeded",
            _ => "unavailable",
        };
        json!({"code": code, "message": self.message})
    }
}

impl ResponseError for Fault {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self.status {
            429 => response.insert_header(("retry-after", "1")),
            // The SDKs would repeat these, although they may have had an effect.
            502 | 504 => response.insert_header(("should-retry", "false")),
            _ => &mut response,
        };
        self.target.iter().for_each(|target| drop(response.extensions_mut().insert((**target).clone())));
        response.json(json!({"code": self.status, "message": self.message}))
    }
}
