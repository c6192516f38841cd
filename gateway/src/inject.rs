//! Puts credentials into an intercepted request, and collects the secrets that must be removed from its response.

use std::cmp::Reverse;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Request, StatusCode};

use crate::credential::{Aws, Credential, Specificity, TokenKind};
use crate::decision::Outcome;
use crate::destination::Destination;
use crate::gateway::SandboxGateway;
use crate::policy::Policy;
use crate::redact::Redactor;
use crate::refusal::Refusal;
use crate::secret::{Secret, Token};
use crate::{headers, path};

/// What the destination's credentials did to one request.
#[derive(Default)]
pub(crate) struct Injection<'a> {
    /// A description of each injected credential, for the log.
    injected: Vec<String>,
    /// Why a credential of this destination was not injected, for the log.
    skip_reason: Option<String>,
    /// The normalised path, if a `path_prefix` matched it. This path must be the one that is sent, because the server
    /// might read the original differently.
    pub matched_path: Option<String>,
    /// All hidden secrets of the destination, injected or not, because one path may show what another was sent.
    pub redactor: Redactor,
    /// Whether `redactor` has anything other than AWS's keys.
    hides_header_values: bool,
    /// The tokens that are in the request's headers.
    pub tokens: Vec<(&'a Credential, Arc<Token>)>,
    /// How the request is to be signed, once nothing else will change in it.
    pub signature: Option<(&'a Aws, Arc<Token>)>,
}

impl<'a> Injection<'a> {
    pub fn has_credential(&self) -> bool {
        !self.injected.is_empty()
    }

    /// Returns the outcome and the rule to log. `allowed_by` describes the rule that allows the destination.
    pub fn outcome_and_rule(&self, allowed_by: String) -> (Outcome, String) {
        if self.has_credential() {
            (Outcome::Injected, self.injected.join(", "))
        } else if let Some(reason) = &self.skip_reason {
            (Outcome::Allowed, format!("no credential, as {reason}"))
        } else {
            (Outcome::Allowed, allowed_by)
        }
    }

    /// Returns what must be removed from a response with this status.
    ///
    /// An object from S3 is left alone, because the SDKs check its length, its coding and its checksum. S3 quotes a
    /// request only in an error.
    pub fn into_redactor(self, status: StatusCode) -> Redactor {
        let is_for_s3 = self.signature.is_some_and(|(aws, _)| aws.is_s3());
        if is_for_s3 && status.is_success() && !self.hides_header_values { Redactor::default() } else { self.redactor }
    }

    /// Has every form of a value replaced by the same form of its credential's placeholder.
    fn hide(&mut self, credential: &Credential, value: &str) {
        self.hides_header_values |= !matches!(credential.token_kind(), Some(TokenKind::Aws(_)));
        let placeholder_forms = credential.echoed_forms(&credential.placeholder());
        for (form, placeholder) in credential.echoed_forms(value).zip(placeholder_forms) {
            self.redactor.add(&form, &placeholder);
        }
    }

    pub fn hide_token(&mut self, credential: &Credential, token: &Token) {
        let aws_secret = token.aws_keys.as_ref().map(|keys| keys.secret_access_key());
        for value in token.earlier_values.iter().chain([&token.value]).map(String::as_str).chain(aws_secret) {
            self.hide(credential, value);
        }
    }

    /// Puts a secret or a token into a request. The error is shown to the sandbox.
    fn add(&mut self, credential: &'a Credential, value: Value, headers: &mut HeaderMap) -> Result<(), String> {
        let header = &credential.header;
        match (value, credential.token_kind()) {
            (Value::Token(keys), Some(TokenKind::Aws(aws))) => {
                self.injected.push(format!("a signature for AWS's {} in {}", aws.service, aws.region));
                self.signature = Some((aws, keys));
            }
            (Value::Token(token), _) => {
                headers.insert(header, token_header(credential, &token)?);
                self.injected.push(format!("a token in {header}"));
                self.tokens.push((credential, token));
            }
            (Value::Secret { name, secret }, _) => {
                let value = credential.header_value(&secret.value).ok_or_else(|| {
                    format!("the secret {name:?} is not one line of printable ASCII, so no header can carry it; set it again")
                })?;
                headers.insert(header, value);
                self.injected.push(format!("the secret {name:?} in {header}"));
            }
        }
        headers::remove_routing(headers);
        Ok(())
    }
}

/// What a credential may send to the request's destination.
enum Value {
    Secret { name: String, secret: Arc<Secret> },
    Token(Arc<Token>),
}

impl SandboxGateway {
    /// Sets the header of each credential that matches a request. A request that gets a credential loses its routing
    /// headers. Fails if a required credential has no usable secret, or if a credential has reached its limit.
    pub(crate) async fn inject_credentials<'a>(
        &self,
        policy: &'a Policy,
        destination: &'a Destination,
        request: &mut Request<Incoming>,
    ) -> Result<Injection<'a>, Refusal> {
        let normalised_path = path::normalise(request.uri().path());
        let (chosen, others) = choose_credentials(policy, destination, request, normalised_path.as_deref());
        if !chosen.is_empty() {
            refuse_token_service(policy, destination, normalised_path.as_deref())?;
        }

        let mut injection = Injection::default();
        if chosen.is_empty() && !others.is_empty() {
            injection.skip_reason = Some("no rule matches this method and path".into());
        }
        for credential in others {
            self.hide_unused(credential, policy, destination, &mut injection).await;
        }
        for (credential, specificity) in chosen {
            let value = self.fetch_and_hide(credential, policy, destination, &mut injection).await;
            match value.and_then(|value| injection.add(credential, value, request.headers_mut())) {
                Ok(()) => {
                    self.count_against_limit(credential)?;
                    if specificity != Specificity::AnyPath
                        && !matches!(credential.token_kind(), Some(TokenKind::Aws(_)))
                    {
                        injection.matched_path.clone_from(&normalised_path);
                    }
                }
                Err(reason) if credential.is_required() => return Err(Refusal::no_credential(reason)),
                Err(reason) => {
                    self.hide_unused(credential, policy, destination, &mut injection).await;
                    remove_placeholder(request.headers_mut(), credential);
                    injection.skip_reason = Some(reason);
                }
            }
        }
        Ok(injection)
    }

    fn count_against_limit(&self, credential: &Credential) -> Result<(), Refusal> {
        let Some(limit) = credential.limit() else { return Ok(()) };
        self.tenant.count_use(credential, limit).map_err(|wait| Refusal::over_limit(&credential.hosts(), wait))
    }

    /// Hides the value of a credential that this request does not get. No token is fetched just for that.
    async fn hide_unused(
        &self,
        credential: &Credential,
        policy: &Policy,
        destination: &Destination,
        injection: &mut Injection<'_>,
    ) {
        if credential.token_kind().is_none() {
            let _ = self.fetch_and_hide(credential, policy, destination, injection).await;
        } else if let Some(token) = self.tenant.last_token(credential).await {
            injection.hide_token(credential, &token);
        }
    }

    /// Fetches a credential's token or secret, and has it hidden in the response. The error is shown to the sandbox.
    async fn fetch_and_hide(
        &self,
        credential: &Credential,
        policy: &Policy,
        destination: &Destination,
        injection: &mut Injection<'_>,
    ) -> Result<Value, String> {
        if credential.token_kind().is_some() {
            let token = self.tenant.token(credential, destination, None).await?;
            injection.hide_token(credential, &token);
            return Ok(Value::Token(token));
        }

        let session = policy.session.as_deref();
        let name = credential.secret_name(session)?.unwrap_or_default();
        if policy.all_credentials().any(|other| other.mints_with(&name, session)) {
            return Err(format!("another credential gets tokens with the secret {name:?}, so it goes nowhere else"));
        }
        let secret = self.tenant.secret(&name).await?;
        let advise =
            |cause| format!("{cause}; or, if it is for getting tokens, give the rule `oauth2` or `github_app`");
        secret.check_may_go_to(&name, destination).map_err(advise)?;
        if secret.is_hidden {
            injection.hide(credential, &secret.value);
        }
        Ok(Value::Secret { name, secret })
    }
}

/// Splits the destination's credentials into those that a request is to get, and the others.
fn choose_credentials<'a>(
    policy: &'a Policy,
    destination: &'a Destination,
    request: &Request<Incoming>,
    normalised_path: Option<&str>,
) -> (Vec<(&'a Credential, Specificity)>, Vec<&'a Credential>) {
    let mut candidates: Vec<_> = policy
        .credentials(destination)
        .map(|credential| {
            (credential, credential.matches_request(request.method(), request.uri().path(), normalised_path))
        })
        .collect();
    // Of the credentials for one header, the most specific wins. The sort is stable, so ties keep the policy's order.
    candidates.sort_by_key(|(_, specificity)| Reverse(*specificity));

    let mut chosen: Vec<(&Credential, Specificity)> = Vec::new();
    let mut others = Vec::new();
    for (credential, specificity) in candidates {
        match specificity {
            Some(specificity) if chosen.iter().all(|(earlier, _)| earlier.header != credential.header) => {
                chosen.push((credential, specificity));
            }
            _ => others.push(credential),
        }
    }
    (chosen, others)
}

/// Fails for a request to the token service of any of the sandbox's credentials.
fn refuse_token_service(policy: &Policy, destination: &Destination, path: Option<&str>) -> Result<(), Refusal> {
    let mut services = policy.all_credentials().filter_map(|credential| credential.token_service.as_ref());
    if services.any(|service| service.may_receive(destination, path)) {
        return Err(Refusal::denied(
            "only Hearth calls a credential's token service; call the API itself, and the gateway adds the token",
        ));
    }
    Ok(())
}

/// Returns the header value that carries a token. The error is shown to the sandbox.
pub(crate) fn token_header(credential: &Credential, token: &Token) -> Result<HeaderValue, String> {
    credential
        .header_value(&token.value)
        .ok_or_else(|| "the token service gave a token that no header can carry".into())
}

/// Removes a credential's header if it holds only the placeholder, which the server would reject as a wrong key.
fn remove_placeholder(headers: &mut HeaderMap, credential: &Credential) {
    let with_placeholder = credential.header_value(&credential.placeholder());
    if headers.get(&credential.header) == with_placeholder.as_ref() {
        headers.remove(&credential.header);
    }
}
