//! Servers on loopback for sandboxes to call. Each notes what reaches it, and speaks TLS or not as its client does.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{HeaderMap, Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use crate::Server;

type Body = UnsyncBoxBody<Bytes, Infallible>;

#[derive(Debug, Clone)]
pub struct Seen {
    /// The method and the target.
    pub line: String,
    pub version: Version,
    pub headers: HeaderMap,
}

pub struct Upstream {
    pub port: u16,
    /// A stream sends its second piece when this has a permit.
    pub gate: Semaphore,
    connections: AtomicUsize,
    seen: Mutex<Vec<Seen>>,
    files: PathBuf,
}

impl Upstream {
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.seen.lock())
    }

    pub fn last(&self) -> Seen {
        self.seen.lock().last().unwrap().clone()
    }

    /// The lines of the requests that had this text anywhere in their head.
    pub fn saw(&self, text: &str) -> Vec<String> {
        self.seen().into_iter().filter(|seen| format!("{seen:?}").contains(text)).map(|seen| seen.line).collect()
    }

    async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let service = hyper::service::service_fn(move |request| self.clone().answer(request));
        let _ = auto::Builder::new(TokioExecutor::new())
            .http1()
            .max_headers(200)
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await;
    }

    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let uri = request.uri().clone();
        let headers = request.headers().clone();
        let upgrade = hyper::upgrade::on(&mut request);
        let target = if request.version() == Version::HTTP_2 {
            uri.path_and_query().unwrap().to_string()
        } else {
            uri.to_string()
        };
        let line = format!("{} {target}", request.method());
        self.seen.lock().push(Seen { line, version: request.version(), headers: headers.clone() });
        let body = request.into_body().collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let mut reflected = headers.get("authorization").map_or(Vec::new(), |value| value.as_bytes().into());
        let head = Response::builder();
        let whole = |bytes: &[u8]| Full::new(Bytes::copy_from_slice(bytes)).boxed_unsync();
        let in_two = |first: Vec<u8>, second: Vec<u8>| {
            let upstream = self.clone();
            let later =
                async move { upstream.gate.acquire().await.map(|permit| permit.forget()).map(|()| second).unwrap() };
            StreamBody::new(stream::iter([first]).chain(stream::once(later)).map(|piece| Ok(Frame::data(piece.into()))))
                .boxed_unsync()
        };
        let response = match uri.path() {
            // As a proxy, it takes every tunnel to itself.
            "" => {
                tokio::spawn(async move {
                    let mut far = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
                    tokio::io::copy_bidirectional(&mut TokioIo::new(upgrade.await.unwrap()), &mut far).await
                });
                head.body(whole(b""))
            }
            "/ws" => {
                tokio::spawn(async {
                    let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                    tokio::io::copy(&mut from, &mut to).await
                });
                head.status(101).header("connection", "upgrade").header("upgrade", "websocket").body(whole(b""))
            }
            "/echo" => head.body(whole(&body)),
            "/redirect" => head.status(302).header("location", uri.query().unwrap()).body(whole(b"")),
            // The count includes `Date` and `Content-Length`.
            "/headers" => {
                (2..uri.query().unwrap().parse().unwrap()).fold(head, |head, _| head.header("x", 1)).body(whole(b"x"))
            }
            "/events" => head.body(in_two(b"first\n".into(), b"second\n".into())),
            "/reflect/header" => {
                head.header("x-seen", &reflected[..]).header("hearth-error", "forged").body(whole(b""))
            }
            "/reflect/json" => head.body(whole(json!(String::from_utf8_lossy(&reflected)).to_string().as_bytes())),
            "/reflect/body" => head.body(whole(&reflected)),
            "/reflect/pieces" => {
                let rest = reflected.split_off(reflected.len() - 12);
                head.body(in_two(reflected, rest))
            }
            "/reflect/gzip" | "/reflect/odd" => {
                let member = |part: &[u8]| {
                    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                    gzip.write_all(part).and_then(|()| gzip.finish()).unwrap()
                };
                let members: Vec<_> = reflected.chunks(20).flat_map(member).collect();
                head.header("content-encoding", &uri.path()[9..]).body(whole(&members))
            }
            "/corrupt" => head.header("content-encoding", "gzip").body(in_two(b"no gzip at all".into(), Vec::new())),
            "/v1/messages" => {
                let heard = serde_json::from_slice::<Value>(&body).unwrap()["messages"].as_array().unwrap().len();
                head.body(whole(
                    json!({"content": [{"type": "text", "text": format!("I have {heard}")}]}).to_string().as_bytes(),
                ))
            }
            path if let Some(file) = path.strip_prefix("/files/") => match std::fs::read(self.files.join(file)) {
                Ok(bytes) => head.body(whole(&bytes)),
                Err(_) => head.status(404).body(whole(b"")),
            },
            _ => head.body(whole(b"from upstream")),
        };
        Ok(response.unwrap())
    }
}

/// Some upstreams, each of which a server reaches as `NAME.mock.test` on the ports 443 and 80.
pub struct Internet {
    upstreams: HashMap<&'static str, Arc<Upstream>>,
    /// What `/files/` serves.
    pub files: PathBuf,
    pub authority: PathBuf,
    /// For `[gateway]`, and for `[gateway.hosts]`.
    pub settings: String,
    pub routes: String,
    _runtime: tokio::runtime::Runtime,
}

impl std::ops::Index<&str> for Internet {
    type Output = Upstream;

    fn index(&self, name: &str) -> &Upstream {
        &self.upstreams[name]
    }
}

impl Internet {
    /// Only one named `h2` offers HTTP/2, and one named `untrusted` has a certificate for another name.
    pub fn new(server: &Server, names: &[&'static str]) -> Self {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, "mock authority");
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let authority = server.root.path().join("mock-ca.pem");
        let files = server.root.path().join("files");
        std::fs::write(&authority, issuer.pem()).and_then(|()| std::fs::create_dir(&files)).unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let mut upstreams = HashMap::new();
        let mut routes = String::new();
        for &name in names {
            let key = KeyPair::generate().unwrap();
            let host = if name == "untrusted" { "another.test" } else { "*.mock.test" };
            let certificate = CertificateParams::new([host.into()]).unwrap().signed_by(&key, &issuer).unwrap();
            let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
            let mut tls = ServerConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![certificate.into()], key)
                .unwrap();
            tls.alpn_protocols.extend((name == "h2").then(|| b"h2".into()).into_iter().chain([b"http/1.1".into()]));
            let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
            let port = listener.local_addr().unwrap().port();
            let (connections, seen) = Default::default();
            let upstream =
                Arc::new(Upstream { port, gate: Semaphore::new(0), connections, seen, files: files.clone() });
            runtime.spawn(accept(listener, Arc::new(tls).into(), upstream.clone()));
            routes.extend([443, 80].map(|asked| format!("'{name}.mock.test:{asked}' = '127.0.0.1:{port}'\n")));
            upstreams.insert(name, upstream);
        }
        Self { upstreams, files, authority, settings: String::new(), routes, _runtime: runtime }
    }

    /// Starts the server.
    pub fn connect<'a>(&self, server: &'a mut Server) -> &'a mut Server {
        let Self { settings, routes, .. } = self;
        let config = format!("[gateway]\nextra_roots = ['mock-ca.pem']\n{settings}\n[gateway.hosts]\n{routes}");
        std::fs::write(server.root.path().join("server.toml"), config).unwrap();
        server.set_variable("HEARTH_CONFIG", "server.toml").start()
    }
}

async fn accept(listener: TcpListener, tls: TlsAcceptor, upstream: Arc<Upstream>) {
    while let Ok((socket, _)) = listener.accept().await {
        upstream.connections.fetch_add(1, Ordering::SeqCst);
        let tls = tls.clone();
        let upstream = upstream.clone();
        tokio::spawn(async move {
            let mut first = [0];
            socket.set_nodelay(true)?;
            socket.peek(&mut first).await?;
            match first {
                [0x16] => upstream.serve(tls.accept(socket).await?).await,
                _ => upstream.serve(socket).await,
            }
            std::io::Result::Ok(())
        });
    }
}
