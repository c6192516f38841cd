//! A run of the program for each request: the body in, the body out, and the rest as CGI variables.

use std::collections::BTreeMap;
use std::io;

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use hearth_link::Stream;
use hearth_link::message::{self, RUN_FAILED};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::{Body, Sandbox, SendError};

/// Output is held until the program has exited, so that its exit code can decide the status. More than this is streamed.
const HELD_BYTES: usize = 4 << 20;

impl Sandbox {
    pub(super) async fn run(&self, request: Request<Body>) -> Result<Response<Body>, SendError> {
        let (head, body) = request.into_parts();
        let open = || io::Result::Ok(self.link.open(&message::Request::Run(cgi_variables(&head)).encode()?)?);
        let mut stream = open().map_err(|error| SendError::RunFailed(format!("the program was not run: {error}")))?;
        feed(body, &mut stream).await.map_err(|_| SendError::RunFailed("the request's body broke off".into()))?;

        let mut held = BytesMut::new();
        let mut is_whole = false;
        while !is_whole && held.len() <= HELD_BYTES {
            held.reserve(4096);
            match stream.read_buf(&mut held).await {
                Ok(count) => is_whole = count == 0,
                Err(error) => return Err(self.blame(&error.to_string()).await),
            }
        }

        // Never a type that a browser would run.
        let is_text = !held.contains(&0)
            && str::from_utf8(&held).err().is_none_or(|error| !is_whole && error.error_len().is_none());
        let mut response = Response::new(Body::default());
        let kind = if is_text { "text/plain; charset=utf-8" } else { "application/octet-stream" };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        if is_whole {
            response.headers_mut().insert(CONTENT_LENGTH, held.len().into());
        }
        if head.method != Method::HEAD && is_whole {
            *response.body_mut() = Full::new(held.freeze()).map_err(|never| match never {}).boxed_unsync();
        } else if !is_whole {
            let rest = ReaderStream::with_capacity(stream, 64 << 10);
            *response.body_mut() =
                StreamBody::new(stream::iter([Ok(held.freeze())]).chain(rest).map_ok(Frame::data)).boxed_unsync();
        }
        Ok(response)
    }

    async fn blame(&self, reason: &str) -> SendError {
        if !reason.starts_with(RUN_FAILED) {
            return SendError::MayHaveRun(self.cause_or(reason).await);
        }
        // Where the kernel kills one process for its memory, the sandbox's end follows.
        let was_killed = reason.contains("signal 9") || reason.contains("code 137");
        match self.hint().await {
            super::Hint::None if !was_killed && self.is_alive() => SendError::RunFailed(reason.into()),
            _ => SendError::MayHaveRun(self.cause_or(reason).await),
        }
    }
}

/// Fails only if the body does. If the guest refuses it, the next read says why.
async fn feed(mut body: Body, stdin: &mut Stream) -> io::Result<()> {
    while let Some(frame) = body.frame().await {
        if let Some(piece) = frame?.data_ref()
            && stdin.write_all(piece).await.is_err()
        {
            break;
        }
    }
    stdin.shutdown().await
}

fn cgi_variables(head: &Parts) -> Vec<(String, Vec<u8>)> {
    let header = |name: &str| head.headers.get(name).map_or(&b""[..], HeaderValue::as_bytes);
    let path: Vec<u8> = percent_decode_str(head.uri.path()).collect();
    let mut variables: BTreeMap<String, Vec<u8>> = [
        ("GATEWAY_INTERFACE", &b"CGI/1.1"[..]),
        ("SERVER_PROTOCOL", b"HTTP/1.1"),
        ("REQUEST_METHOD", head.method.as_str().as_bytes()),
        ("REQUEST_URI", head.uri.path_and_query().map_or("/", |target| target.as_str()).as_bytes()),
        ("SCRIPT_NAME", header("x-forwarded-prefix")),
        // No variable can hold a NUL.
        ("PATH_INFO", if path.contains(&0) { head.uri.path().as_bytes() } else { &path }),
        ("QUERY_STRING", head.uri.query().unwrap_or_default().as_bytes()),
        ("REMOTE_ADDR", header("x-forwarded-for").rsplit(|&byte| byte == b',').next().unwrap_or_default().trim_ascii()),
    ]
    .into_iter()
    .map(|(name, value)| (name.into(), value.into()))
    .collect();
    for (name, value) in &head.headers {
        let (prefix, separator) = match name.as_str() {
            // Many programs take `HTTP_PROXY` for their proxy. And `X_A` must not pass for `X-A`.
            "proxy" | "transfer-encoding" => continue,
            name if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') => continue,
            "content-length" | "content-type" => ("", ", "),
            "cookie" => ("HTTP_", "; "),
            _ => ("HTTP_", ", "),
        };
        let joined =
            variables.entry(format!("{prefix}{}", name.as_str().to_uppercase().replace('-', "_"))).or_default();
        joined.extend_from_slice(if joined.is_empty() { b"" } else { separator.as_bytes() });
        joined.extend_from_slice(value.as_bytes());
    }
    variables.into_iter().collect()
}
