//! This module serves a request by running the program once, as CGI does. The request's body is the program's stdin,
//! its head becomes environment variables, and the program's stdout is the response's body.

use std::collections::BTreeMap;
use std::io;

use bytes::BytesMut;
use hearth_link::{ResetKind, Stream, message};
use http_body_util::BodyExt;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Sandbox;
use super::body::{Body, SendError, streamed_body, whole_body};
use super::hint::FailureHint;
use super::source_ip::source_ip;

/// Output is buffered until the program has exited, so that its exit code can decide the response's status. If there is
/// more than this, the response begins at once and is streamed.
const MAX_BUFFERED_BYTES: usize = 4 << 20;
/// The least free capacity that the buffer has for each read.
const MIN_READ_BYTES: usize = 4096;

/// The start of a program's output.
struct BufferedOutput {
    bytes: BytesMut,
    /// Whether the program has exited successfully, so that `bytes` is all of its output.
    is_complete: bool,
}

impl BufferedOutput {
    /// Reads until the output ends or exceeds `MAX_BUFFERED_BYTES`. If the program fails, the guest resets the stream.
    async fn read(stdout: &mut Stream) -> io::Result<Self> {
        let mut bytes = BytesMut::new();
        while bytes.len() <= MAX_BUFFERED_BYTES {
            bytes.reserve(MIN_READ_BYTES);
            if stdout.read_buf(&mut bytes).await? == 0 {
                return Ok(Self { bytes, is_complete: true });
            }
        }
        Ok(Self { bytes, is_complete: false })
    }

    /// Chooses between plain text and binary data. The result is never a type that a browser would run.
    fn content_type(&self) -> &'static str {
        let is_utf8 = match str::from_utf8(&self.bytes) {
            Ok(_) => true,
            // Incomplete output may stop in the middle of a character.
            Err(error) => !self.is_complete && error.error_len().is_none(),
        };
        if is_utf8 && !self.bytes.contains(&0) { "text/plain; charset=utf-8" } else { "application/octet-stream" }
    }
}

impl Sandbox {
    /// Runs the program for one request.
    pub(super) async fn send_stdio(&self, request: Request<Body>) -> Result<Response<Body>, SendError> {
        let (head, body) = request.into_parts();
        let mut stream =
            self.open_run(&head).map_err(|error| SendError::RunFailed(format!("the program was not run: {error}")))?;
        if write_stdin(body, &mut stream).await.is_err() {
            return Err(SendError::RunFailed("the request's body broke off".into()));
        }
        let output = match BufferedOutput::read(&mut stream).await {
            Ok(output) => output,
            Err(error) => return Err(self.classify_run_error(&error.to_string()).await),
        };

        let mut response = Response::new(Body::default());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(output.content_type()));
        if output.is_complete {
            response.headers_mut().insert(CONTENT_LENGTH, output.bytes.len().into());
            if head.method != Method::HEAD {
                *response.body_mut() = whole_body(output.bytes.freeze());
            }
        } else {
            *response.body_mut() = streamed_body(output.bytes.freeze(), stream);
        }
        Ok(response)
    }

    /// Opens the stream that is the stdin and the stdout of one run of the program.
    fn open_run(&self, head: &Parts) -> io::Result<Stream> {
        let request = message::Request::Run(cgi_variables(head));
        Ok(self.link.open(&request.encode()?)?)
    }

    /// Decides whether a run that was reset for `reason` failed by itself, or because its sandbox is in trouble.
    async fn classify_run_error(&self, reason: &str) -> SendError {
        if let ResetKind::RunFailed { was_killed } = ResetKind::of(reason) {
            let hint = self.hint().await;
            // A run that was killed may have been out of memory, and then the sandbox is about to end.
            if hint == FailureHint::None && !was_killed && self.is_alive() {
                return SendError::RunFailed(reason.into());
            }
        }
        SendError::MayHaveRun(self.explain_failure(reason).await)
    }
}

/// Copies the request's body to the program, and then closes its stdin. If the guest stops reading, that is no error
/// here: the next read says why.
async fn write_stdin(mut body: Body, stdin: &mut Stream) -> io::Result<()> {
    while let Some(frame) = body.frame().await {
        if let Some(piece) = frame?.data_ref()
            && stdin.write_all(piece).await.is_err()
        {
            break;
        }
    }
    stdin.shutdown().await
}

/// Returns the environment variables that describe a request to a CGI program.
fn cgi_variables(head: &Parts) -> Vec<(String, Vec<u8>)> {
    let header = |name: &str| head.headers.get(name).map(HeaderValue::as_bytes).unwrap_or_default();
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let decoded_path: Vec<u8> = percent_decode_str(head.uri.path()).collect();
    // No variable can hold a NUL, so a path with one stays encoded.
    let path = if decoded_path.contains(&0) { head.uri.path().as_bytes() } else { &decoded_path };

    let fixed: [(&str, &[u8]); 8] = [
        ("GATEWAY_INTERFACE", b"CGI/1.1"),
        ("SERVER_PROTOCOL", b"HTTP/1.1"),
        ("REQUEST_METHOD", head.method.as_str().as_bytes()),
        ("REQUEST_URI", target.as_bytes()),
        ("SCRIPT_NAME", header("x-forwarded-prefix")),
        ("PATH_INFO", path),
        ("QUERY_STRING", head.uri.query().unwrap_or_default().as_bytes()),
        ("REMOTE_ADDR", source_ip(&head.headers).as_bytes()),
    ];
    let mut variables = BTreeMap::from(fixed.map(|(name, value)| (name.to_owned(), value.to_vec())));

    for (name, value) in &head.headers {
        let Some(variable_name) = variable_for_header(name) else { continue };
        let variable = variables.entry(variable_name).or_default();
        if !variable.is_empty() {
            variable.extend_from_slice(if name == "cookie" { b"; " } else { b", " });
        }
        variable.extend_from_slice(value.as_bytes());
    }
    variables.into_iter().collect()
}

/// Returns the name of the variable that carries a header, or `None` if the program must not see that header.
fn variable_for_header(header: &HeaderName) -> Option<String> {
    let name = header.as_str();
    // A header such as `X_A` must not pass for `X-A`.
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return None;
    }
    let prefix = match name {
        // Many programs would take `HTTP_PROXY` for the address of their proxy.
        "proxy" => return None,
        // The program gets the body already decoded.
        "transfer-encoding" => return None,
        "content-length" | "content-type" => "",
        _ => "HTTP_",
    };
    Some(format!("{prefix}{}", name.to_uppercase().replace('-', "_")))
}
