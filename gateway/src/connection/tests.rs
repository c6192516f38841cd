//! Tests whole connections: a client on an in-memory stream, the gateway, and a mock server on loopback.

use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::authority::Authority;
use crate::io::Io;
use crate::mitm::CertificateAuthority;
use crate::tls::TlsClients;
use crate::{
    AuthorityKeys, Credential, Decision, Destination, EndSpan, Gateway, Limit, Patterns, Policy, SandboxGateway,
    Secret, Settings, Tenant, Token,
};

/// A sandbox whose rules a test can change.
struct Sandbox(Arc<Mutex<Value>>);

#[async_trait::async_trait]
impl Tenant for Sandbox {
    fn org(&self) -> &str {
        "acme"
    }

    fn policy(&self) -> Policy {
        let rules = serde_json::from_value(self.0.lock().clone()).unwrap();
        Policy { sandbox: Some(Arc::new(rules)), ..Policy::default() }
    }

    async fn secret(&self, name: &str) -> Result<Arc<Secret>, String> {
        Ok(Arc::new(Secret { value: format!("sk-{name}"), hosts: Patterns::default(), is_hidden: true }))
    }

    async fn token(&self, _: &Credential, _: &Destination, _: Option<&Arc<Token>>) -> Result<Arc<Token>, String> {
        Err("there is no token service".into())
    }

    async fn last_token(&self, _: &Credential) -> Option<Arc<Token>> {
        None
    }

    fn count_use(&self, _: &Credential, _: Limit) -> Result<(), Duration> {
        Ok(())
    }

    fn identify(&self, _: &mut hyper::HeaderMap) -> Result<(), String> {
        Err("this is no function".into())
    }

    fn record(&self, _: Decision) {}

    fn trace(&self, _: &Destination, _: &mut Request<Incoming>) -> EndSpan {
        Box::new(|_| {})
    }
}

/// A gateway that routes ports 80 and 443 of `api.test` to a mock server. One authority signs for both of them.
struct Fixture {
    gateway: Arc<SandboxGateway>,
    rules: Arc<Mutex<Value>>,
    server: TcpListener,
    keys: AuthorityKeys,
    roots: RootCertStore,
}

impl Fixture {
    async fn new(rules: Value) -> Self {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Destination::new("127.0.0.1", server.local_addr().unwrap().port()).unwrap();
        let hosts = [80, 443].map(|port| (Destination::new("api.test", port).unwrap(), mock.clone()));

        let keys = AuthorityKeys::generate().unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(keys.certificate.as_bytes()).unwrap()).unwrap();

        let settings = Settings { hosts: hosts.into(), ..Settings::default() };
        let rules = Arc::new(Mutex::new(rules));
        let gateway = Gateway::new(settings, &keys, roots.clone(), 16).unwrap().for_sandbox(Sandbox(rules.clone()));
        Self { gateway, rules, server, keys, roots }
    }

    fn connect_to_proxy(&self) -> DuplexStream {
        let (client, served) = tokio::io::duplex(64 << 10);
        tokio::spawn(self.gateway.clone().serve_proxy(served));
        client
    }

    fn connect_directly(&self) -> DuplexStream {
        let (client, served) = tokio::io::duplex(64 << 10);
        tokio::spawn(self.gateway.clone().serve_direct("api.test".into(), 443, served));
        client
    }

    async fn start_tls(&self, stream: DuplexStream) -> impl Io {
        let client = TlsClients::new(self.roots.clone()).unwrap().http1_only;
        client.connect("api.test".try_into().unwrap(), stream).await.unwrap()
    }

    async fn accept_tls(&self) -> impl Io {
        let config = Authority::new(&self.keys).unwrap().gen_server_config(&"api.test".parse().unwrap()).await;
        let mut config = Arc::unwrap_or_clone(config);
        config.alpn_protocols.clear();
        let (socket, _) = self.server.accept().await.unwrap();
        TlsAcceptor::from(Arc::new(config)).accept(socket).await.unwrap()
    }
}

async fn send(stream: &mut impl Io, text: &str) {
    stream.write_all(text.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
}

async fn read_through(stream: &mut impl Io, end: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end.as_bytes()) {
        bytes.push(stream.read_u8().await.unwrap());
    }
    String::from_utf8(bytes).unwrap()
}

async fn read_head(stream: &mut impl Io) -> String {
    read_through(stream, "\r\n\r\n").await
}

fn credential(secret: &str, path_prefix: Option<&str>) -> Value {
    json!({"host": "api.test", "secret": secret, "path_prefix": path_prefix})
}

#[tokio::test]
async fn a_proxy_request_is_forwarded_without_its_hop_by_hop_headers() {
    let fixture = Fixture::new(json!({})).await;
    let mut client = fixture.connect_to_proxy();
    send(&mut client, "GET http://api.test/a?b HTTP/1.1\r\nHost: api.test\r\nProxy-Connection: close\r\n\r\n").await;

    let (mut server, _) = fixture.server.accept().await.unwrap();
    assert_eq!(read_head(&mut server).await, "GET /a?b HTTP/1.1\r\nHost: api.test\r\n\r\n");
}

#[tokio::test]
async fn a_tunnel_without_a_credential_is_relayed_unread() {
    let fixture = Fixture::new(json!({})).await;
    let mut client = fixture.connect_to_proxy();
    send(&mut client, "CONNECT api.test:443 HTTP/1.1\r\n\r\n").await;
    assert!(read_head(&mut client).await.starts_with("HTTP/1.1 200"));

    let (mut server, _) = fixture.server.accept().await.unwrap();
    send(&mut client, "not HTTP\n").await;
    assert_eq!(read_through(&mut server, "\n").await, "not HTTP\n");
}

#[tokio::test]
async fn the_most_specific_credential_is_sent_with_the_normalised_path() {
    let fixture = Fixture::new(json!({"credentials": [credential("any", None), credential("v1", Some("/v1"))]})).await;
    let mut client = fixture.start_tls(fixture.connect_directly()).await;
    send(&mut client, "GET /x/../v1/a HTTP/1.1\r\nHost: api.test\r\n\r\n").await;

    let request = read_head(&mut fixture.accept_tls().await).await;
    assert!(request.starts_with("GET /v1/a HTTP/1.1\r\n"), "{request}");
    assert!(request.contains("\r\nAuthorization: sk-v1\r\n"), "{request}");
}

#[tokio::test]
async fn an_echoed_secret_becomes_its_placeholder() {
    let fixture = Fixture::new(json!({"credentials": [credential("key", None)]})).await;
    let mut client = fixture.start_tls(fixture.connect_directly()).await;
    send(&mut client, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await;

    let mut server = fixture.accept_tls().await;
    read_head(&mut server).await;
    send(&mut server, "HTTP/1.1 200 sk-key\r\nEcho: sk-key\r\nContent-Length: 7\r\n\r\nsk-key!").await;

    let response = read_through(&mut client, "!").await;
    assert!(!response.contains("sk-key"), "{response}");
    assert_eq!(response.matches("hearth-placeholder-").count(), 2, "{response}");
}

#[tokio::test]
async fn an_intercepted_request_for_another_host_is_refused() {
    let fixture = Fixture::new(json!({"credentials": [credential("key", None)]})).await;
    let mut client = fixture.start_tls(fixture.connect_directly()).await;
    send(&mut client, "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n").await;
    assert!(read_head(&mut client).await.contains("the request's Host must be that too"));
}

#[tokio::test]
async fn a_denied_direct_client_gets_the_reason_over_tls() {
    let fixture = Fixture::new(json!({"egress": {"deny": ["api.test"]}})).await;
    let mut client = fixture.start_tls(fixture.connect_directly()).await;
    send(&mut client, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await;
    assert!(read_head(&mut client).await.starts_with("HTTP/1.1 403 egress_denied: api.test:443 is denied"));
}

#[tokio::test]
async fn a_changed_policy_closes_a_connection_that_it_denies() {
    let fixture = Fixture::new(json!({})).await;
    let mut client = fixture.connect_directly();
    let _server = fixture.server.accept().await.unwrap();

    *fixture.rules.lock() = json!({"egress": {"deny": ["api.test"]}});
    fixture.gateway.shared.recheck_connections();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
}
