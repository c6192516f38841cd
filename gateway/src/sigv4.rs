//! Signs a request for AWS with Signature Version 4, in place of the signature that the sandbox's SDK has made with
//! placeholders.
//!
//! A signature covers a hash of the body. If the SDK has sent that hash, or has said that there is none, the body is
//! streamed. Otherwise it is read into memory and hashed.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
};
use aws_sigv4::sign::v4;
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;

use crate::credential::Aws;
use crate::gateway::SandboxGateway;
use crate::mitm::Body;
use crate::refusal::Refusal;
use crate::secret::Token;

const CONTENT_HASH: &str = "x-amz-content-sha256";
/// A content hash that begins with this says that each chunk of the body has a signature of its own.
const SIGNED_CHUNKS: &str = "STREAMING-AWS4-";
const OLD_SIGNATURE: [&str; 3] = ["authorization", "x-amz-date", "x-amz-security-token"];

/// Fails if the SDK has signed each chunk of the body, because those signatures cannot be replaced.
pub(crate) fn refuse_signed_chunks(headers: &HeaderMap) -> Result<(), Refusal> {
    if headers.get(CONTENT_HASH).is_some_and(|hash| hash.as_bytes().starts_with(SIGNED_CHUNKS.as_bytes())) {
        return Err(Refusal::denied(
            "the gateway cannot sign each chunk of a body; turn off the SDK's payload signing or chunked encoding",
        ));
    }
    Ok(())
}

impl SandboxGateway {
    /// Signs a request whose URI is absolute, and which has passed [`refuse_signed_chunks`].
    pub(crate) async fn sign_for_aws(
        &self,
        request: Request<Incoming>,
        aws: &Aws,
        token: &Token,
    ) -> Result<Request<Body>, Refusal> {
        let keys = token.aws_keys.as_ref().ok_or_else(|| Refusal::no_credential("there are no keys for AWS"))?;
        let (mut head, body) = request.into_parts();
        let declared_hash = head.headers.get(CONTENT_HASH).and_then(|hash| hash.to_str().ok()).map(str::to_owned);
        let hash = match declared_hash {
            Some(hash) => SignableBody::Precomputed(hash),
            None if aws.is_s3() => SignableBody::UnsignedPayload,
            None => {
                let bytes = self.buffer(body).await?;
                sign(&mut head, SignableBody::Bytes(&bytes), aws, keys, SystemTime::now()).map_err(cannot_sign)?;
                return Ok(Request::from_parts(head, bytes.into()));
            }
        };
        sign(&mut head, hash, aws, keys, SystemTime::now()).map_err(cannot_sign)?;
        Ok(Request::from_parts(head, body.into()))
    }
}

type SigningError = Box<dyn std::error::Error + Send + Sync>;

fn cannot_sign(error: SigningError) -> Refusal {
    Refusal::denied(format!("the request cannot be signed for AWS: {error}"))
}

/// Replaces the signature in a request's headers.
fn sign(
    head: &mut Parts,
    body: SignableBody,
    aws: &Aws,
    keys: &Credentials,
    time: SystemTime,
) -> Result<(), SigningError> {
    for name in OLD_SIGNATURE {
        head.headers.remove(name);
    }
    let mut settings = SigningSettings::default();
    if aws.is_s3() {
        // S3's path is an object's key, in which `//` and `..` mean nothing special.
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    }
    let identity = keys.clone().into();
    let parameters = v4::SigningParams::builder().identity(&identity).name(&aws.service).region(&aws.region);
    let parameters = parameters.time(time).settings(settings).build()?.into();

    let mut signed_headers = Vec::new();
    for (name, value) in head.headers.iter().filter(|(name, _)| is_signed(name)) {
        signed_headers.push((name.as_str(), str::from_utf8(value.as_bytes())?));
    }
    let request = SignableRequest::new(head.method.as_str(), head.uri.to_string(), signed_headers.into_iter(), body)?;
    let (instructions, _signature) = aws_sigv4::http_request::sign(request, &parameters)?.into_parts();

    for (name, value) in instructions.headers() {
        let mut value = HeaderValue::try_from(value)?;
        value.set_sensitive(true);
        head.headers.insert(HeaderName::try_from(name)?, value);
    }
    Ok(())
}

/// Returns whether AWS wants a header to be signed. The signer adds `Host` from the URI.
fn is_signed(name: &HeaderName) -> bool {
    name.as_str().starts_with("x-amz") || matches!(name.as_str(), "content-type" | "content-md5")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The request and the signature are `get-vanilla` of AWS's test suite for Signature Version 4.
    #[test]
    fn the_placeholders_signature_is_replaced_by_the_one_that_aws_expects() {
        let request = Request::get("https://example.amazonaws.com/")
            .header("authorization", "AWS4-HMAC-SHA256 Credential=placeholder")
            .header("x-amz-date", "20300101T000000Z")
            .header("x-amz-security-token", "placeholder");
        let (mut head, ()) = request.body(()).unwrap().into_parts();
        let aws = Aws { service: "service".into(), region: "us-east-1".into() };
        let keys = Credentials::new("AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", None, None, "test");
        let time = humantime::parse_rfc3339("2015-08-30T12:36:00Z").unwrap();

        sign(&mut head, SignableBody::empty(), &aws, &keys, time).unwrap();
        assert_eq!(
            head.headers["authorization"],
            "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20150830/us-east-1/service/aws4_request, \
             SignedHeaders=host;x-amz-date, Signature=5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"
        );
    }
}
