//! Errors as `application/problem+json`.

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::error::{Code, Error};

#[derive(Serialize, JsonSchema)]
pub struct Problem<'a> {
    status: u16,
    title: Option<&'a str>,
    /// Also in the header `Hearth-Error`.
    code: &'a str,
    /// The cause, and the way out.
    detail: &'a str,
}

impl ResponseError for Error {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.code.name_and_status().1).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let (code, _) = self.code.name_and_status();
        let status = self.status_code();
        let mut response = HttpResponse::build(status);
        response.content_type("application/problem+json").insert_header(("hearth-error", code));
        match self.code {
            Code::Overloaded => response.insert_header(("retry-after", "1")),
            Code::Unauthorized => response.insert_header(("www-authenticate", "Bearer")),
            _ => &mut response,
        };
        self.errand.iter().for_each(|errand| drop(response.extensions_mut().insert((**errand).clone())));
        let problem =
            json!(Problem { status: status.as_u16(), title: status.canonical_reason(), code, detail: &self.detail });
        let mut response = response.body(format!("{problem}\n"));
        response.head_mut().set_camel_case_headers(true);
        response
    }
}
