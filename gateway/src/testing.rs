//! Provides a gateway and stub sandboxes for unit tests that send no traffic.

use std::sync::Arc;
use std::time::Duration;

use rustls::RootCertStore;

use crate::{
    AuthorityKeys, Credential, Decision, Destination, EndSpan, Gateway, Limit, Policy, Secret, Settings, Tenant, Token,
};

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

    async fn token(&self, _: &Credential, _: &Destination, _: Option<&Arc<Token>>) -> Result<Arc<Token>, String> {
        unreachable!()
    }

    async fn last_token(&self, _: &Credential) -> Option<Arc<Token>> {
        unreachable!()
    }

    fn count_use(&self, _: &Credential, _: Limit) -> Result<(), Duration> {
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
