//! A mock server on loopback for sandboxes to call. It records each request that reaches it.
//!
//! | Path | Response |
//! |---|---|
//! | `/echo` | The request's body |
//! | `/events` | `first`, and then `second` once [`Upstream::gate`] has a permit |
//! | `/redirect?URL` | A redirect to that URL |
//! | `/headers?COUNT` | That many headers |
//! | `/reflect/WAY` | The request's `Authorization`, in one of the ways of [`Upstream::reflect`] |
//! | `/corrupt` | A body that claims to be gzip, and is not |
//! | `/ws` | An upgrade to a connection that echoes |
//! | `/v1/messages` | A language model's answer, which counts the messages that it was sent |
//! | `/token?TOKEN` | That OAuth token |
//! | `/files/PATH` | A file of [`Internet::files`](crate::Internet::files) |
//! | `/inbox/NAME[?STATUS,STATUS...]` | Those statuses in turn, and then 200. [`Upstream::inbox`] returns the requests. |
//! | Any other | `from upstream` |
//!
//! It also acts as a proxy, which connects every tunnel to the mock itself.

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Request, Response, Version, http};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// The head of a request that reached an upstream.
#[derive(Debug, Clone)]
pub struct Seen {
    /// The method and the target.
    pub line: String,
    pub version: Version,
    pub headers: HeaderMap,
}

/// A request to an inbox, with its body.
#[derive(Debug, Clone)]
pub struct Post {
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Post {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// One mock server. It speaks TLS or plain HTTP on the same port, whichever its client does.
pub struct Upstream {
    pub port: u16,
    /// A streamed response sends its second piece when this has a permit.
    pub gate: Semaphore,
    connections: AtomicUsize,
    seen: Mutex<Vec<Seen>>,
    posts: Mutex<Vec<Post>>,
    files: PathBuf,
}

impl Upstream {
    pub(crate) fn new(port: u16, files: PathBuf) -> Self {
        Self {
            port,
            gate: Semaphore::new(0),
            connections: AtomicUsize::new(0),
            seen: Mutex::default(),
            posts: Mutex::default(),
            files,
        }
    }

    /// Returns how many connections the upstream has ever accepted.
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    /// Returns the requests so far, oldest first.
    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    /// Returns the requests so far, and forgets them.
    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.seen.lock())
    }

    /// Returns the requests to `/inbox/NAME` so far, oldest first.
    pub fn inbox(&self, name: &str) -> Vec<Post> {
        let path = format!("/inbox/{name}");
        self.posts.lock().iter().filter(|post| post.path == path).cloned().collect()
    }

    /// Returns the latest request.
    pub fn last(&self) -> Seen {
        self.seen.lock().last().unwrap().clone()
    }

    /// Returns the method and target of each request that had `text` anywhere in its head.
    pub fn saw(&self, text: &str) -> Vec<String> {
        self.seen().into_iter().filter(|seen| format!("{seen:?}").contains(text)).map(|seen| seen.line).collect()
    }

    pub(crate) async fn accept_connections(self: Arc<Self>, listener: TcpListener, tls: TlsAcceptor) {
        while let Ok((socket, _)) = listener.accept().await {
            self.connections.fetch_add(1, Ordering::SeqCst);
            tokio::spawn(self.clone().serve_socket(socket, tls.clone()));
        }
    }

    async fn serve_socket(self: Arc<Self>, socket: TcpStream, tls: TlsAcceptor) -> io::Result<()> {
        let mut first_byte = [0];
        socket.set_nodelay(true)?;
        socket.peek(&mut first_byte).await?;
        if first_byte == [TLS_HANDSHAKE] {
            self.serve_http(tls.accept(socket).await?).await;
        } else {
            self.serve_http(socket).await;
        }
        Ok(())
    }

    async fn serve_http(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let service = hyper::service::service_fn(move |request| self.clone().answer(request));
        let _ = auto::Builder::new(TokioExecutor::new())
            .http1()
            .max_headers(200)
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await;
    }

    fn record(&self, request: &Request<Incoming>) {
        // HTTP/2 always has a whole URL. In HTTP/1.1 a whole URL shows that the client takes this for a proxy.
        let target = match request.version() {
            Version::HTTP_2 => request.uri().path_and_query().unwrap().to_string(),
            _ => request.uri().to_string(),
        };
        let line = format!("{} {target}", request.method());
        self.seen.lock().push(Seen { line, version: request.version(), headers: request.headers().clone() });
    }

    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> http::Result<Response<Body>> {
        self.record(&request);
        let upgrade = hyper::upgrade::on(&mut request);
        let (request, body) = request.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let query = request.uri.query().unwrap_or_default();

        let mut head = Response::builder();
        match request.uri.path() {
            // Only `CONNECT` has no path.
            "" => {
                tokio::spawn(tunnel(upgrade, self.port));
                head.body(whole(b""))
            }
            "/ws" => {
                tokio::spawn(echo(upgrade));
                head.status(101).header("connection", "upgrade").header("upgrade", "websocket").body(whole(b""))
            }
            "/echo" => head.body(whole(&body)),
            "/token" => head.body(whole(json!({"access_token": query}).to_string().as_bytes())),
            "/redirect" => head.status(302).header("location", query).body(whole(b"")),
            "/headers" => {
                // `Date` and `Content-Length` are the first two.
                for _ in 2..query.parse().unwrap() {
                    head = head.header("x", 1);
                }
                head.body(whole(b"x"))
            }
            "/events" => head.body(self.in_two_pieces(b"first\n", b"second\n")),
            "/corrupt" => head.header("content-encoding", "gzip").body(self.in_two_pieces(b"no gzip at all", b"")),
            "/v1/messages" => {
                let count = serde_json::from_slice::<Value>(&body).unwrap()["messages"].as_array().unwrap().len();
                let answer = json!({"content": [{"type": "text", "text": format!("I have {count}")}]});
                head.body(whole(answer.to_string().as_bytes()))
            }
            path if let Some(name) = path.strip_prefix("/inbox/") => {
                let status = query.split(',').nth(self.inbox(name).len()).and_then(|status| status.parse().ok());
                let body = String::from_utf8_lossy(&body).into();
                self.posts.lock().push(Post { path: path.into(), headers: request.headers, body });
                head.status(status.unwrap_or(200)).body(whole(b""))
            }
            path if let Some(way) = path.strip_prefix("/reflect/") => match request.headers.get("authorization") {
                Some(authorization) => self.reflect(way, authorization.as_bytes()),
                None => self.reflect(way, b""),
            },
            path if let Some(file) = path.strip_prefix("/files/") => match std::fs::read(self.files.join(file)) {
                Ok(bytes) => head.body(whole(&bytes)),
                Err(_) => head.status(404).body(whole(b"")),
            },
            _ => head.body(whole(b"from upstream")),
        }
    }

    /// Sends a credential back to the client, in one of the ways in which the gateway must find and redact it.
    fn reflect(self: Arc<Self>, way: &str, credential: &[u8]) -> http::Result<Response<Body>> {
        let head = Response::builder();
        match way {
            "header" => head.header("x-seen", credential).header("hearth-error", "forged").body(whole(b"")),
            "json" => head.body(whole(json!(String::from_utf8_lossy(credential)).to_string().as_bytes())),
            "body" => head.body(whole(credential)),
            "pieces" => {
                let (first, second) = credential.split_at(credential.len() - 12);
                head.body(self.in_two_pieces(first, second))
            }
            // The credential is split over several gzip members. `odd` is an encoding that nobody knows.
            "gzip" | "odd" => {
                let members: Vec<_> = credential.chunks(20).flat_map(gzip).collect();
                head.header("content-encoding", way).body(whole(&members))
            }
            _ => head.status(404).body(whole(b"")),
        }
    }

    /// Makes a body that sends `first` at once, and `second` when the gate has a permit.
    fn in_two_pieces(self: Arc<Self>, first: &[u8], second: &[u8]) -> Body {
        let first = Bytes::copy_from_slice(first);
        let second = Bytes::copy_from_slice(second);
        let later = async move {
            self.gate.acquire().await.unwrap().forget();
            second
        };
        let pieces = stream::iter([first]).chain(stream::once(later));
        StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
    }
}

fn whole(bytes: &[u8]) -> Body {
    Full::new(Bytes::copy_from_slice(bytes)).boxed_unsync()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn tunnel(upgrade: OnUpgrade, port: u16) {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let mut client = TokioIo::new(upgrade.await.unwrap());
    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
}

async fn echo(upgrade: OnUpgrade) {
    let (mut reader, mut writer) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
    let _ = tokio::io::copy(&mut reader, &mut writer).await;
}
