//! Puts credentials into an intercepted request, and collects the secrets that must be removed from its response.

use std::cmp::Reverse;
use std::sync::Arc;

use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{HeaderMap, HeaderValue};

use crate::credential::{Credential, Specificity};
use crate::decision::Outcome;
use crate::destination::Destination;
use crate::gateway::SandboxGateway;
use crate::policy::Policy;
use crate::redact::Redactor;
use crate::refusal::Refusal;
use crate::secret::Secret;
use crate::{headers, path};

/// What the destination's credentials did to one request.
#[derive(Default)]
pub(crate) struct Injection {
    /// A description of each injected credential, for the log.
    injected: Vec<String>,
    /// Why a credential of this destination was not injected, for the log.
    skip_reason: Option<String>,
    /// The normalised path, if a `path_prefix` matched it. This path must be the one that is sent, because the server
    /// might read the original differently.
    pub matched_path: Option<String>,
    /// All hidden secrets of the destination, injected or not, because one path may show what another was sent.
    pub redactor: Redactor,
}

impl Injection {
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

    /// Has every form of a secret replaced by the same form of its credential's placeholder.
    fn hide(&mut self, credential: &Credential, secret: &Secret) {
        let secret_forms = credential.echoed_forms(&secret.value);
        let placeholder_forms = credential.echoed_forms(&credential.placeholder());
        for (secret, placeholder) in secret_forms.zip(placeholder_forms) {
            self.redactor.add(&secret, &placeholder);
        }
    }
}

/// A secret that may be sent to the request's destination.
struct NamedSecret {
    name: String,
    secret: Arc<Secret>,
}

impl SandboxGateway {
    /// Sets the header of each credential that matches a request. A request that gets a credential loses its routing
    /// headers. Fails if a required credential has no usable secret.
    pub(crate) async fn inject_credentials(
        &self,
        policy: &Policy,
        destination: &Destination,
        request: &mut Request<Incoming>,
    ) -> Result<Injection, Refusal> {
        let normalised_path = path::normalise(request.uri().path());
        let mut candidates: Vec<_> = policy
            .credentials(destination)
            .map(|credential| (credential, credential.matches_request(request.method(), normalised_path.as_deref())))
            .collect();
        // Of the credentials for one header, the most specific wins. The sort is stable, so ties keep the policy's
        // order.
        candidates.sort_by_key(|(_, specificity)| Reverse(*specificity));

        let mut injection = Injection::default();
        let mut decided_headers = Vec::new();
        for (credential, specificity) in candidates {
            let fetched = self.fetch_secret(credential, policy, destination).await;
            if let Ok(NamedSecret { secret, .. }) = &fetched
                && secret.is_hidden
            {
                injection.hide(credential, secret);
            }

            let Some(specificity) = specificity else {
                injection.skip_reason.get_or_insert_with(|| "no rule matches this method and path".into());
                continue;
            };
            if decided_headers.contains(&&credential.header) {
                continue;
            }
            decided_headers.push(&credential.header);

            match fetched.and_then(|fetched| header_value(credential, fetched)) {
                Ok((name, value)) => {
                    headers::remove_routing(request.headers_mut());
                    request.headers_mut().insert(&credential.header, value);
                    injection.injected.push(format!("the secret {name:?} in {}", credential.header));
                    if specificity != Specificity::AnyPath {
                        injection.matched_path.clone_from(&normalised_path);
                    }
                }
                Err(reason) if credential.is_required() => return Err(Refusal::no_credential(reason)),
                Err(reason) => {
                    remove_placeholder(request.headers_mut(), credential);
                    injection.skip_reason = Some(reason);
                }
            }
        }
        Ok(injection)
    }

    /// Fetches a credential's secret, and checks that it may go to `destination`. The error is shown to the sandbox.
    async fn fetch_secret(
        &self,
        credential: &Credential,
        policy: &Policy,
        destination: &Destination,
    ) -> Result<NamedSecret, String> {
        let name = credential.secret_name(policy.session.as_deref()).ok_or(match policy.session {
            Some(_) => "this session's name cannot stand for `{session}` in the secret's name",
            None => "the secret's name has `{session}`, and this sandbox is no session; call with `Hearth-Session`",
        })?;
        let secret = self.tenant.secret(&name).await?;
        if !secret.may_go_to(destination) {
            return Err(format!(
                "the secret {name:?} may not go to {destination}; set it again with that among its `hosts`"
            ));
        }
        Ok(NamedSecret { name, secret })
    }
}

/// Returns the secret's name, and the header value that carries the secret. The error is shown to the sandbox.
fn header_value(credential: &Credential, fetched: NamedSecret) -> Result<(String, HeaderValue), String> {
    let NamedSecret { name, secret } = fetched;
    match credential.header_value(&secret.value) {
        Some(value) => Ok((name, value)),
        None => Err(format!(
            "the secret {name:?} is not one line of printable ASCII, so no header can carry it; set it again"
        )),
    }
}

/// Removes a credential's header if it holds only the placeholder, which the server would reject as a wrong key.
fn remove_placeholder(headers: &mut HeaderMap, credential: &Credential) {
    let with_placeholder = credential.header_value(&credential.placeholder());
    if headers.get(&credential.header) == with_placeholder.as_ref() {
        headers.remove(&credential.header);
    }
}
