//! Proxies a waiting caller's request to each sandbox that the engine leases for it.

use actix_web::{HttpResponse, web};
use hearth_engine::error::Result;
use hearth_engine::functions::Version;
use hearth_engine::invoke::{Exchange, Placement, SendFailure, trace_headers};
use hearth_engine::sandboxes::OutputGate;
use hearth_pool::Lease;
use hyper::HeaderMap;

use super::Invocation;
use crate::proxy::{ProxyBody, ProxyFailure, ProxyRequest};
use crate::webhook::VerifiedDelivery;

pub(super) struct ProxyExchange<'a> {
    pub invocation: &'a Invocation<'a>,
    pub proxy: ProxyRequest<'a>,
    /// This is `None` once a body that cannot be sent twice has been sent.
    pub body: Option<ProxyBody>,
    /// The caller's side of a WebSocket.
    pub caller_socket: Option<web::Payload>,
    /// This is set if the caller is a webhook's sender.
    pub delivery: Option<&'a VerifiedDelivery>,
}

impl Exchange for ProxyExchange<'_> {
    type Response = HttpResponse;

    /// Checks the caller again, because a deploy may have made the function private while the request waited.
    fn admit(&self, version: &Version) -> Result<()> {
        if self.delivery.is_some() { Ok(()) } else { self.invocation.admit(version) }
    }

    async fn send(
        &mut self,
        lease: Lease,
        gate: OutputGate,
        placement: &Placement,
    ) -> std::result::Result<HttpResponse, SendFailure> {
        // This cannot panic: the engine calls again only after `Retry`, which is returned only if a copy was kept.
        let body = self.body.take().expect("a request is sent again only if its body was kept");
        self.body = body.try_clone();

        let timeout = placement.version.record.settings.timeout();
        let webhook_target = self.delivery.map(|delivery| delivery.target_in(&placement.version));
        let proxy = ProxyRequest { target: webhook_target.as_deref().unwrap_or(self.proxy.target), ..self.proxy };
        match proxy.exchange(lease, gate, body, timeout).await {
            Ok(response) => {
                let version = placement.version.clone();
                let sandbox = placement.sandbox.clone();
                let log_cut_off = move |cause: &str| version.log_warning(&sandbox, cause);
                Ok(proxy.respond(response, self.caller_socket.take(), timeout, log_cut_off)?)
            }
            Err(ProxyFailure { error, is_unreached: true }) if self.body.is_some() => Err(SendFailure::Retry(error)),
            Err(ProxyFailure { error, .. }) => Err(SendFailure::Final(error)),
        }
    }

    fn trace_headers(&self) -> HeaderMap {
        trace_headers(self.proxy.span, |name| Some(self.proxy.request.headers().get(name)?.as_bytes()))
    }

    fn status(response: &HttpResponse) -> u16 {
        response.status().as_u16()
    }
}
