//! Forwards one HTTP request that the gateway can read. The request is checked and given its credentials, and the
//! secrets are removed from its response.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};

use crate::activity::InFlight;
use crate::decision::Decision;
use crate::destination::{Destination, Scheme};
use crate::gateway::SandboxGateway;
use crate::inject::Injection;
use crate::mitm::Body;
use crate::policy::Policy;
use crate::redact::Redactor;
use crate::refusal::{ERROR_HEADER, Refusal};
use crate::upstream::Upstream;
use crate::{front_door, headers, sigv4};

const MAX_DESCRIPTION_CHARS: usize = 200;
/// A refused request's body is read up to this size, and for at most `DISCARD_TIMEOUT`.
const MAX_DISCARDED_BYTES: usize = 64 << 10;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

/// The result of a forwarded request.
pub(crate) struct Forwarded {
    pub response: Response<Body>,
    /// This is set if the response accepts a WebSocket.
    pub websocket: Option<WebSocketUpgrade>,
}

/// The two streams of a WebSocket. Each becomes available once its side has switched protocols.
pub(crate) struct WebSocketUpgrade {
    pub client: OnUpgrade,
    pub server: OnUpgrade,
}

/// A request that may be sent.
struct Prepared<'a> {
    /// Describes the rule that allows the destination.
    allowed_by: String,
    is_websocket: bool,
    injection: Injection<'a>,
}

/// Returns a request's method and path for the log. The query is left out, because it may hold private data.
pub(crate) fn describe(request: &Request<Incoming>) -> String {
    let method = request.method().as_str().chars();
    let path = request.uri().path().chars();
    method.chain([' ']).chain(path).take(MAX_DESCRIPTION_CHARS).collect()
}

impl SandboxGateway {
    /// Sends a request to `upstream` if the current policy allows it, and returns the redacted response.
    pub(crate) async fn exchange(
        self: &Arc<Self>,
        upstream: &Upstream,
        mut request: Request<Incoming>,
    ) -> Result<Forwarded, Refusal> {
        let in_flight = self.activity.begin_request();
        let policy = self.tenant.policy();
        let Prepared { allowed_by, is_websocket, mut injection } =
            match self.prepare(&policy, upstream, &mut request).await {
                Ok(prepared) => prepared,
                Err(refusal) => {
                    discard_body(request).await;
                    return Err(refusal);
                }
            };

        // The request is logged before it is sent, because the sandbox may not wait for the response.
        let (outcome, rule) = injection.outcome_and_rule(allowed_by);
        let destination = upstream.destination().to_string();
        let decision = Decision { destination, request: Some(describe(&request)), rule, outcome };
        self.tenant.record(decision.clone());

        let client_upgrade = if is_websocket { Some(hyper::upgrade::on(&mut request)) } else { None };
        let end_span = self.tenant.trace(upstream.destination(), &mut request);
        let response = if is_websocket {
            upstream.send_websocket(request).await
        } else {
            self.send(upstream, request, &mut injection).await
        };
        end_span(response.as_ref().ok().map(|response| response.status().as_u16()));
        let mut response = response?;

        // Only Hearth may send this header.
        if !upstream.destination().is_front_door() {
            response.headers_mut().remove(ERROR_HEADER);
        }
        let websocket = accept_upgrade(&mut response, client_upgrade)?;
        let redactor = injection.into_redactor(response.status());
        let mut response = clean_response(response, redactor).await?;
        if websocket.is_some() {
            headers::add_websocket_upgrade(response.headers_mut());
        }
        Ok(Forwarded { response: response.map(|body| self.follow_body(body, decision, in_flight)), websocket })
    }

    /// Checks a request against the policy, and gives it its credentials and its final address.
    async fn prepare<'a>(
        &self,
        policy: &'a Policy,
        upstream: &'a Upstream,
        request: &mut Request<Incoming>,
    ) -> Result<Prepared<'a>, Refusal> {
        check_host(request, upstream)?;
        let allowed_by = self.recheck(policy, upstream.route())?;
        if request.method() == Method::CONNECT {
            return Err(Refusal::denied("a tunnel cannot be opened inside one that the gateway reads"));
        }

        let is_websocket = headers::has_item(request.headers(), header::UPGRADE, "websocket");
        headers::prepare_request(request.headers_mut(), is_websocket);
        let is_for_front_door = upstream.destination().is_front_door();
        if is_for_front_door {
            self.tenant.identify(request.headers_mut()).map_err(Refusal::denied)?;
        }
        let injection = match upstream.scheme() {
            Scheme::Https if is_for_front_door => return Err(front_door::wrong_url()),
            Scheme::Https => self.inject_credentials(policy, upstream.destination(), request).await?,
            Scheme::Http => Injection::default(),
        };
        // A WebSocket's messages are relayed unread, so an echoed secret could not be removed from them.
        if is_websocket && injection.has_credential() {
            return Err(Refusal::denied(
                "a WebSocket cannot carry a credential; narrow the rule's `path_prefix`, or use `[secret_env]`",
            ));
        }
        if injection.signature.is_some() {
            sigv4::refuse_signed_chunks(request.headers())?;
        }
        address_request(request, upstream, &injection)?;
        Ok(Prepared { allowed_by, is_websocket, injection })
    }

    /// Wraps a response's body so that a failure to read it is logged against the request of `decision`. That
    /// request stays in flight for as long as the body exists.
    fn follow_body(self: &Arc<Self>, body: Body, decision: Decision, in_flight: InFlight) -> Body {
        let gateway = self.clone();
        let log_error = move |error| {
            let _held_by_closure = &in_flight;
            let Refusal { outcome, detail, .. } = Refusal::broken_body(&error);
            gateway.tenant.record(Decision { outcome, rule: detail, ..decision.clone() });
            error
        };
        body.map_err(log_error).boxed().into()
    }
}

/// Reads the body of a refused request. A client that is cut off while it sends often reports only that, and not the
/// refusal. One that waits for `100 Continue` is not asked for its body.
async fn discard_body(request: Request<Incoming>) {
    if !request.headers().contains_key(header::EXPECT) {
        let body = Limited::new(request.into_body(), MAX_DISCARDED_BYTES);
        let _ = tokio::time::timeout(DISCARD_TIMEOUT, body.collect()).await;
    }
}

/// Fails unless a request names its host, and every name (in the URI and in `Host` headers) is the route's destination.
fn check_host(request: &Request<Incoming>, upstream: &Upstream) -> Result<(), Refusal> {
    let destination = upstream.destination();
    let default_port = Some(upstream.scheme().default_port());
    let in_uri = request.uri().authority().map(|authority| authority.as_str());
    let in_headers = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let mut hosts = in_uri.into_iter().chain(in_headers).peekable();

    let names_a_host = hosts.peek().is_some();
    if names_a_host && hosts.all(|host| Destination::parse(host, default_port).as_ref() == Some(destination)) {
        return Ok(());
    }
    Err(Refusal::denied(format!("the connection is to {destination}, and the request's Host must be that too")))
}

/// Gives a request the absolute URI that the HTTP client needs, and asks for an uncompressed response if there are
/// secrets to redact. A path that a credential matched is sent in its normalised form.
fn address_request(request: &mut Request<Incoming>, upstream: &Upstream, injection: &Injection) -> Result<(), Refusal> {
    if !injection.redactor.is_empty() {
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        request.headers_mut().remove("grpc-accept-encoding");
    }

    let path = injection.matched_path.as_deref().unwrap_or(request.uri().path());
    *request.uri_mut() = absolute_uri(upstream, path, request.uri().query())?;
    // The client still uses HTTP/2 if the server offers it.
    *request.version_mut() = Version::HTTP_11;
    Ok(())
}

fn absolute_uri(upstream: &Upstream, path: &str, query: Option<&str>) -> Result<Uri, Refusal> {
    let Destination { host, port } = upstream.destination();
    let scheme = upstream.scheme();
    let authority = if *port == scheme.default_port() { host.to_string() } else { format!("{host}:{port}") };
    let path_and_query = match query {
        Some(query) => format!("{path}?{query}"),
        None => path.to_owned(),
    };
    let uri = Uri::builder().scheme(scheme.name()).authority(authority).path_and_query(path_and_query).build();
    uri.map_err(|error| Refusal::denied(format!("the request's target cannot be forwarded: {error}")))
}

/// Returns both sides of the WebSocket if the response switches protocols. `client` is set if the request asked for
/// that.
fn accept_upgrade(
    response: &mut Response<Incoming>,
    client: Option<OnUpgrade>,
) -> Result<Option<WebSocketUpgrade>, Refusal> {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(None);
    }
    match client {
        Some(client) => Ok(Some(WebSocketUpgrade { client, server: hyper::upgrade::on(response) })),
        None => Err(Refusal::no_response("the upstream switched protocols unasked")),
    }
}

/// Removes what must not reach the sandbox: secrets and hop-by-hop headers.
async fn clean_response(response: Response<Incoming>, redactor: Redactor) -> Result<Response<Body>, Refusal> {
    let mut response = response.map(Body::from);
    if !redactor.is_empty() {
        response = redactor.redact_response(response).await?;
    }
    *response.version_mut() = Version::HTTP_11;
    headers::remove_hop_by_hop(response.headers_mut());
    Ok(response)
}
