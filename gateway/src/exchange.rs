//! One request that the gateway reads: it gets its credentials, and its response loses them.

use std::sync::Arc;

use http_body_util::BodyExt;
use hudsucker::Body;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};

use crate::redact::Redactor;
use crate::refusal::{ERROR_HEADER, Refusal};
use crate::upstream::Upstream;
use crate::{Credential, Decision, Destination, Gate, Outcome, Policy, Secret, headers, path};

const MAX_LOGGED: usize = 200;

/// For the log. A query may hold anything.
pub(crate) fn describe(request: &Request<Incoming>) -> String {
    request.method().as_str().chars().chain([' ']).chain(request.uri().path().chars()).take(MAX_LOGGED).collect()
}

/// Fails unless the request's target and each `Host` name this destination, and one of them does.
pub(crate) fn check_host(request: &Request<Incoming>, destination: &Destination, is_tls: bool) -> Result<(), Refusal> {
    let in_target = request.uri().authority().map(|authority| authority.as_str());
    let in_headers = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let default_port = if is_tls { 443 } else { 80 };
    let mut named = in_target.into_iter().chain(in_headers).peekable();
    match named.peek().is_some()
        && named.all(|host| Destination::parse(host, Some(default_port)).as_ref() == Some(destination))
    {
        true => Ok(()),
        false => {
            Err(Refusal::denied(format!("the connection is to {destination}, and the request's Host must be that too")))
        }
    }
}

/// The two ends of a WebSocket, once both have switched.
pub(crate) type Switch = [OnUpgrade; 2];

#[derive(Default)]
struct Report {
    injected: Vec<String>,
    /// Why a rule for the host gave nothing.
    omission: Option<String>,
}

impl Gate {
    pub(crate) async fn exchange(
        self: &Arc<Self>,
        upstream: &Upstream,
        mut request: Request<Incoming>,
    ) -> Result<(Response<Body>, Option<Switch>), Refusal> {
        let policy = self.tenant.policy();
        let destination = &upstream.route().destination;
        let allowed_by = self.confirm(&policy, upstream.route())?;
        if request.method() == Method::CONNECT {
            return Err(Refusal::denied("a tunnel cannot be opened inside one that the gateway reads"));
        }
        let is_websocket = headers::lists(request.headers(), header::UPGRADE, "websocket");
        headers::prepare_request(request.headers_mut(), is_websocket);
        let mut path = request.uri().path().to_owned();
        let mut redactor = Redactor::default();
        let mut report = Report::default();
        if upstream.is_tls() {
            report = self.inject(&policy, destination, &mut request, &mut path, &mut redactor).await?;
        }
        if is_websocket && !report.injected.is_empty() {
            return Err(Refusal::denied(
                "a WebSocket cannot carry a credential; narrow the rule's `path_prefix`, or use `[secret_env]`",
            ));
        }
        if !redactor.is_empty() {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            request.headers_mut().remove("grpc-accept-encoding");
        }
        (*request.uri_mut(), *request.version_mut()) =
            (target(upstream, &path, request.uri().query())?, Version::HTTP_11);

        // Before it is sent: the sandbox may not wait for the response.
        let (outcome, rule) = match report {
            Report { injected, .. } if !injected.is_empty() => (Outcome::Injected, injected.join(", ")),
            Report { omission: Some(cause), .. } => (Outcome::Allowed, format!("no credential, as {cause}")),
            Report { .. } => (Outcome::Allowed, allowed_by),
        };
        let destination = destination.to_string();
        let described = Some(describe(&request));
        let decided = move |outcome, rule| Decision {
            destination: destination.clone(),
            request: described.clone(),
            rule,
            outcome,
        };
        self.tenant.record(decided(outcome, rule));
        let near = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let end_span = self.tenant.trace(&upstream.route().destination, &mut request);
        let response = upstream.send(request, is_websocket).await;
        end_span(response.as_ref().ok().map(|response| response.status().as_u16()));
        let mut response = response?;
        let switch = match (response.status(), near) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(near)) => Some([near, hyper::upgrade::on(&mut response)]),
            (StatusCode::SWITCHING_PROTOCOLS, None) => {
                return Err(Refusal::failed("the upstream switched protocols unasked"));
            }
            _ => None,
        };
        let mut response = response.map(Body::from);
        if !redactor.is_empty() {
            response = redactor.apply(response).await?;
        }
        *response.version_mut() = Version::HTTP_11;
        headers::remove_hop_by_hop(response.headers_mut());
        response.headers_mut().remove(ERROR_HEADER);
        if switch.is_some() {
            headers::ask_for_websocket(response.headers_mut());
        }
        let gate = self.clone();
        let note_break = move |error| {
            gate.tenant.record(decided(Outcome::UpstreamFailed, Refusal::broken(&error).detail));
            error
        };
        Ok((response.map(|body| body.map_err(note_break).boxed().into()), switch))
    }

    /// `redactor` gets all of the host's secrets, as one path may show what another was sent.
    async fn inject(
        &self,
        policy: &Policy,
        destination: &Destination,
        request: &mut Request<Incoming>,
        path: &mut String,
        redactor: &mut Redactor,
    ) -> Result<Report, Refusal> {
        let normalised = path::normalise(path);
        let fit = |credential: &Credential| credential.fit(request.method(), normalised.as_deref());
        let mut rules: Vec<_> =
            policy.credentials(destination).map(|credential| (fit(credential), credential)).collect();
        rules.sort_by_key(|(fit, _)| std::cmp::Reverse(*fit));
        let mut decided = Vec::new();
        let mut report = Report::default();
        for (fit, credential) in rules {
            let secret = self.secret(credential, policy, destination).await;
            let placeholder = credential.placeholder();
            if let Ok((_, secret)) = &secret
                && secret.is_hidden
            {
                credential
                    .spellings(&secret.value)
                    .zip(credential.spellings(&placeholder))
                    .for_each(|(secret, stand_in)| redactor.add(&secret, &stand_in));
            }
            if fit.is_none() {
                report.omission.get_or_insert_with(|| "the method or the path is not a rule's".into());
            }
            // Of the rules for one header, the one with the longest prefix holds.
            let Some(fit) = fit.filter(|_| !decided.contains(&&credential.header)) else { continue };
            decided.push(&credential.header);
            let value = secret.and_then(|(name, secret)| match credential.header_value(&secret.value) {
                Some(value) => Ok((name, value)),
                None => Err(format!(
                    "the secret {name:?} is not one line of printable ASCII, so no header can carry it; set it again"
                )),
            });
            let headers = request.headers_mut();
            match value {
                Ok((name, value)) => {
                    headers::remove_routing(headers);
                    headers.insert(&credential.header, value);
                    report.injected.push(format!("the secret {name:?} in {}", credential.header));
                    // What was matched is what is sent, however the server would have read the other.
                    normalised.iter().filter(|_| fit > 0).for_each(|normalised| path.clone_from(normalised));
                }
                Err(cause) if credential.is_required() => return Err(Refusal::no_credential(cause)),
                Err(cause) => {
                    if headers.get(&credential.header) == credential.header_value(&placeholder).as_ref() {
                        headers.remove(&credential.header);
                    }
                    report.omission = Some(cause);
                }
            }
        }
        Ok(report)
    }

    async fn secret(
        &self,
        credential: &Credential,
        policy: &Policy,
        to: &Destination,
    ) -> Result<(String, Arc<Secret>), String> {
        let name = credential.secret_name(policy.session.as_deref()).ok_or(match policy.session {
            Some(_) => "this session's name cannot stand for `{session}` in the secret's name",
            None => "the secret's name has `{session}`, and this sandbox is no session; call with `Hearth-Session`",
        })?;
        let secret = self.tenant.secret(&name).await?;
        if !secret.hosts.0.is_empty() && secret.hosts.find(to).is_none() {
            return Err(format!("the secret {name:?} may not go to {to}; set it again with that among its `hosts`"));
        }
        Ok((name, secret))
    }
}

fn target(upstream: &Upstream, path: &str, query: Option<&str>) -> Result<Uri, Refusal> {
    let Destination { host, port } = &upstream.route().destination;
    let (scheme, default_port) = if upstream.is_tls() { ("https", 443) } else { ("http", 80) };
    let authority = if *port == default_port { host.to_string() } else { format!("{host}:{port}") };
    let rest = query.map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));
    let target = Uri::builder().scheme(scheme).authority(authority).path_and_query(rest).build();
    target.map_err(|error| Refusal::denied(format!("the request's target cannot be forwarded: {error}")))
}
