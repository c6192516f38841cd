//! Sends a request that has its credentials. If the upstream rejects a token, the token is renewed, and a small request
//! is sent once more.

use std::sync::Arc;

use hyper::body::{Body as _, Incoming};
use hyper::{HeaderMap, Request, Response, StatusCode};

use crate::destination::Destination;
use crate::gateway::SandboxGateway;
use crate::inject::{Injection, token_header};
use crate::mitm::Body;
use crate::refusal::Refusal;
use crate::upstream::Upstream;

/// A body of a known length up to this is kept, so that it can be sent again. Any other body is streamed.
const MAX_REPEATED_BYTES: u64 = 64 << 10;

impl SandboxGateway {
    pub(crate) async fn send(
        &self,
        upstream: &Upstream,
        request: Request<Incoming>,
        injection: &mut Injection<'_>,
    ) -> Result<Response<Incoming>, Refusal> {
        if let Some((aws, token)) = &injection.signature {
            return upstream.send(self.sign_for_aws(request, aws, token).await?).await;
        }
        if injection.tokens.is_empty() {
            return upstream.send(request.map(Body::from)).await;
        }

        let (mut head, body) = request.into_parts();
        let (body, kept_body) = if body.size_hint().exact().is_some_and(|bytes| bytes <= MAX_REPEATED_BYTES) {
            let bytes = self.buffer(body).await?;
            (Body::from(bytes.clone()), Some(bytes))
        } else {
            (Body::from(body), None)
        };
        let response = upstream.send(Request::from_parts(head.clone(), body)).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }

        let has_new_token = self.renew_tokens(upstream.destination(), injection, &mut head.headers).await?;
        match kept_body {
            Some(bytes) if has_new_token => upstream.send(Request::from_parts(head, bytes.into())).await,
            _ => Ok(response),
        }
    }

    /// Replaces the rejected tokens in `headers`. Returns whether any of them has changed.
    async fn renew_tokens(
        &self,
        destination: &Destination,
        injection: &mut Injection<'_>,
        headers: &mut HeaderMap,
    ) -> Result<bool, Refusal> {
        let mut has_new_token = false;
        for (credential, rejected) in std::mem::take(&mut injection.tokens) {
            match self.tenant.token(credential, destination, Some(&rejected)).await {
                Ok(token) if Arc::ptr_eq(&token, &rejected) => {}
                Ok(token) => {
                    injection.hide_token(credential, &token);
                    headers
                        .insert(&credential.header, token_header(credential, &token).map_err(Refusal::no_credential)?);
                    has_new_token = true;
                }
                Err(reason) if credential.is_required() => return Err(Refusal::no_credential(reason)),
                Err(_) => {}
            }
        }
        Ok(has_new_token)
    }
}
