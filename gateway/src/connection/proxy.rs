//! Serves a client that uses the gateway as its HTTP proxy. Such a client sends `CONNECT HOST:PORT` for a tunnel, or a
//! request with an absolute URL.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Method, Request, Response};

use super::server::{HttpVersion, serve_http};
use super::{Connection, Upgrade, invalid_destination};
use crate::destination::{Destination, Scheme};
use crate::exchange;
use crate::gateway::SandboxGateway;
use crate::io::Io;
use crate::mitm::Body;
use crate::refusal::Refusal;
use crate::upstream::Upstream;

impl SandboxGateway {
    /// Serves a connection whose client speaks to an HTTP proxy. Dropping the future closes the connection.
    pub async fn serve_proxy(self: Arc<Self>, stream: impl Io) {
        self.run_connection(stream, async |connection, stream| {
            let handler = connection.clone();
            serve_http(stream, HttpVersion::Http1, move |request| handler.clone().handle_proxy_request(request)).await;
            connection.run_upgrades().await;
        })
        .await;
    }
}

impl Connection {
    async fn handle_proxy_request(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let scheme = request.uri().scheme_str().and_then(Scheme::parse);
        let default_port = scheme.map(Scheme::default_port);
        let authority = request.uri().authority();
        let destination = authority.and_then(|authority| Destination::parse(authority.as_str(), default_port));

        match destination {
            Some(destination) if request.method() == Method::CONNECT => self.handle_connect(destination, request).await,
            Some(destination) if let Some(scheme) = scheme => match self.upstream_for(&destination, scheme).await {
                Ok(upstream) => self.forward(&upstream, request).await,
                Err(refusal) => self.refuse(Some(&destination), Some(exchange::describe(&request)), &refusal),
            },
            _ => self.refuse(None, None, &invalid_destination()),
        }
    }

    /// Opens a tunnel, which takes over the connection once the returned response has been sent.
    async fn handle_connect(&self, destination: Destination, mut request: Request<Incoming>) -> Response<Body> {
        match self.open_tunnel(destination.clone()).await {
            Ok(target) => {
                let client = hyper::upgrade::on(&mut request);
                *self.pending_upgrade.lock() = Some(Upgrade::Tunnel { client, target });
                Response::new(Body::empty())
            }
            Err(refusal) => self.refuse(Some(&destination), None, &refusal),
        }
    }

    /// Returns the last request's HTTP client if it fits, and otherwise admits the destination and creates a client.
    async fn upstream_for(&self, destination: &Destination, scheme: Scheme) -> Result<Arc<Upstream>, Refusal> {
        let last = self.last_upstream.lock().take();
        let reusable = last.filter(|last| last.destination() == destination && last.scheme() == scheme);
        let upstream = match reusable {
            Some(upstream) => upstream,
            None => {
                let (route, _rule) = self.admit(destination.clone()).await?;
                self.new_upstream(route, scheme)
            }
        };
        *self.last_upstream.lock() = Some(upstream.clone());
        Ok(upstream)
    }
}
