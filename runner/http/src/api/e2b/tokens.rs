//! Derives and checks the credentials of the data plane. Each of them opens a single sandbox.

use actix_web::HttpRequest;
use actix_web::http::Method;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hearth_engine::Engine;
use hearth_model::clock;
use sha2::{Digest, Sha256};

use crate::api::input::{query_param, text_header};

/// Returns the token that opens a sandbox's commands and files.
pub fn access_token(engine: &Engine, sandbox_id: &str) -> String {
    engine.secrets.token("sandbox access", sandbox_id)
}

/// Returns the token that opens a sandbox's code interpreter, and its other ports if they are not public.
pub fn traffic_token(engine: &Engine, sandbox_id: &str) -> String {
    engine.secrets.token("sandbox ports", sandbox_id)
}

/// Returns whether the request's header `name` holds `token`.
pub fn has_token(request: &HttpRequest, name: &str, token: &str) -> bool {
    text_header(request.head(), name).is_some_and(|offered| equals_in_constant_time(offered, token))
}

pub fn equals_in_constant_time(offered: &str, expected: &str) -> bool {
    verify_slices_are_equal(offered.as_bytes(), expected.as_bytes()).is_ok()
}

/// Returns whether the request's URL was signed with the sandbox's access token, and has not expired. A signature
/// covers one file, one user, and either reading or writing.
pub fn has_valid_signature(request: &HttpRequest, access_token: &str) -> bool {
    // The `Authorization` header could name another user than the one that was signed for.
    if request.path() != "/files" || request.headers().contains_key("authorization") {
        return false;
    }
    let Some(signature) = query_param(request, "signature") else { return false };

    let path = query_param(request, "path").unwrap_or_default();
    let user = query_param(request, "username").unwrap_or_default();
    let operation = if request.method() == Method::GET { "read" } else { "write" };
    let mut signed_text = format!("{path}:{operation}:{user}:{access_token}");
    if let Some(expiration) = query_param(request, "signature_expiration") {
        match expiration.parse::<i64>() {
            Ok(seconds) if seconds >= clock::now() / 1000 => signed_text += &format!(":{seconds}"),
            _ => return false,
        }
    }

    let digest = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(signed_text));
    equals_in_constant_time(&signature, &format!("v1_{digest}"))
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    /// Returns a request to read `/a` as `me`, with a signature of `signed_text`.
    fn signed(signed_text: &str, more_query: &str) -> TestRequest {
        let digest = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(signed_text)).replace('+', "%2B");
        TestRequest::with_uri(&format!("/files?path=/a&username=me&signature=v1_{digest}{more_query}"))
    }

    fn is_valid(request: TestRequest) -> bool {
        has_valid_signature(&request.to_http_request(), "token")
    }

    #[test]
    fn a_signature_for_reading_does_not_allow_writing() {
        assert!(is_valid(signed("/a:read:me:token", "")));
        assert!(!is_valid(signed("/a:read:me:token", "").method(Method::POST)));
    }

    #[test]
    fn a_signature_expires() {
        assert!(is_valid(signed("/a:read:me:token:99999999999", "&signature_expiration=99999999999")));
        assert!(!is_valid(signed("/a:read:me:token:1", "&signature_expiration=1")));
    }

    #[test]
    fn a_signed_request_cannot_name_a_user_in_a_header() {
        assert!(!is_valid(signed("/a:read:me:token", "").insert_header(("authorization", "Basic cm9vdDo="))));
    }
}
