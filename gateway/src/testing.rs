//! Provides a gateway and stub sandboxes for unit tests that send no traffic.

use std::sync::Arc;

use rustls::RootCertStore;

use crate::{AuthorityKeys, Decision, Destination, EndSpan, Gateway, Policy, Secret, Settings, Tenant};

/// Returns a gateway with the default settings, which trusts no upstream server.
pub fn gateway(max_connections: usize) -> Arc<Gateway> {
    let keys = AuthorityKeys::generate().unwrap();
    Gateway::new(Settings::default(), &keys, RootCertStore::empty(), max_connections).unwrap()
}

/// A stub sandbox that knows only the name of its org.
pub struct SandboxOf(pub &'static str);

#[async_trait::async_trait]
impl Tenant for SandboxOf {
    fn org(&self) -> &str {
        self.0
    }

    fn policy(&self) -> Policy {
        unreachable!()
    }

    async fn secret(&self, _: &str) -> Result<Arc<Secret>, String> {
        unreachable!()
    }

    fn identify(&self, _: &mut hyper::HeaderMap) -> Result<(), String> {
        unreachable!()
    }

    fn record(&self, _: Decision) {}

    fn trace(&self, _: &Destination, _: &mut hyper::Request<hyper::body::Incoming>) -> EndSpan {
        unreachable!()
    }
}
