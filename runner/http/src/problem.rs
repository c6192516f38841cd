//! Turns the engine's errors into responses, as `application/problem+json` (RFC 9457).

use actix_web::http::StatusCode;
use actix_web::{Handler, HttpResponse, ResponseError};
use futures_util::TryFutureExt;
use futures_util::future::ErrInto;
use hearth_engine::error::{Code, Error, Result};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

// The body of an error response. Doc comments on this type appear in the OpenAPI description.
#[derive(Serialize, JsonSchema)]
pub struct Problem<'a> {
    status: u16,
    title: Option<&'a str>,
    /// The kind of error, which is also in the header `Hearth-Error`.
    code: &'a str,
    /// What went wrong, and what to do about it.
    detail: &'a str,
}

/// Returns the response for an error. If the request should be forwarded, the response's extensions say where to, and
/// the `forward` middleware acts on that.
pub fn response(error: &Error) -> HttpResponse {
    let code = error.code();
    let status = status_of(error);
    let mut response = HttpResponse::build(status);
    response.content_type("application/problem+json").insert_header(("hearth-error", code.name()));
    if matches!(code, Code::Overloaded | Code::Preparing) {
        response.insert_header(("retry-after", "1"));
    } else if code == Code::Unauthorized {
        response.insert_header(("www-authenticate", "Bearer"));
    }
    if let Error::Forward(target) = error {
        response.extensions_mut().insert((**target).clone());
    }

    let detail = &error.to_string();
    let problem =
        json!(Problem { status: status.as_u16(), title: status.canonical_reason(), code: code.name(), detail });
    let mut response = response.body(format!("{problem}\n"));
    response.head_mut().set_camel_case_headers(true);
    response
}

fn status_of(error: &Error) -> StatusCode {
    StatusCode::from_u16(error.code().http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

/// An engine error in the form that actix needs. Rust does not allow implementing actix's trait for the error itself.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct HttpError(#[from] pub Error);

impl ResponseError for HttpError {
    fn status_code(&self) -> StatusCode {
        status_of(&self.0)
    }

    fn error_response(&self) -> HttpResponse {
        response(&self.0)
    }
}

/// Wraps a handler that returns the engine's `Result`, so that actix answers its errors with [`response`].
#[derive(Clone)]
pub struct WithProblems<H>(pub H);

impl<Args, T, H: Handler<Args, Output = Result<T>>> Handler<Args> for WithProblems<H> {
    type Output = std::result::Result<T, HttpError>;
    type Future = ErrInto<H::Future, HttpError>;

    fn call(&self, args: Args) -> Self::Future {
        self.0.call(args).err_into()
    }
}
