//! Turns a refusal into the response that AWS's SDKs expect. They choose an exception by the name in one header.

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use hearth_engine::error::{Code, Error};
use serde_json::json;

/// Returns the response for an error that came before any handler saw the event. The SDKs retry a 429 and a 5xx.
pub fn response(error: &Error) -> HttpResponse {
    let (status, exception) = match error.code() {
        Code::Invalid => (StatusCode::BAD_REQUEST, "InvalidRequestContentException"),
        Code::Unauthorized | Code::Forbidden => (StatusCode::FORBIDDEN, "AccessDeniedException"),
        Code::NotFound | Code::UnknownTemplate => (StatusCode::NOT_FOUND, "ResourceNotFoundException"),
        Code::Conflict => (StatusCode::CONFLICT, "ResourceConflictException"),
        Code::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "RequestTooLargeException"),
        Code::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequestsException"),
        Code::FunctionFailed | Code::Unavailable | Code::Preparing | Code::SnapshotUnusable | Code::Timeout => {
            (StatusCode::INTERNAL_SERVER_ERROR, "ServiceException")
        }
    };
    let mut response = exception_response(status, exception, &error.to_string());
    if let Error::Forward(target) = error {
        response.extensions_mut().insert((**target).clone());
    }
    response
}

pub fn unsupported_operation() -> HttpResponse {
    let message =
        "of Lambda's API, Hearth has only Invoke and InvokeWithResponseStream; manage functions with `hearth`";
    exception_response(StatusCode::BAD_REQUEST, "UnknownOperationException", message)
}

fn exception_response(status: StatusCode, exception: &str, message: &str) -> HttpResponse {
    let at_fault = if status.is_server_error() { "Service" } else { "User" };
    let body = json!({"Type": at_fault, "message": message});
    HttpResponse::build(status).insert_header(("x-amzn-errortype", exception)).json(body)
}
