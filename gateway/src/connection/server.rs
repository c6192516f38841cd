//! Runs hyper's HTTP server on a sandbox's stream.

use std::convert::Infallible;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::io::Io;
use crate::mitm::Body;
use crate::upstream::{HTTP2_CONNECTION_WINDOW, HTTP2_STREAM_WINDOW};

const MAX_HTTP2_STREAMS: u32 = 100;
const MAX_HEAD_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HttpVersion {
    Http1,
    Http2,
}

/// Answers each request with `handle`. Returns when the connection ends, or has switched to another protocol.
pub(super) async fn serve_http<F>(stream: impl Io, version: HttpVersion, handle: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let service = service_fn(move |request| handle(request).map(Ok::<_, Infallible>));
    let stream = TokioIo::new(stream);
    // An error only means that the connection is over, so it is ignored.
    let _ = match version {
        HttpVersion::Http1 => {
            let mut server = http1::Builder::new();
            server
                .preserve_header_case(true)
                .title_case_headers(true)
                .max_buf_size(MAX_HEAD_BYTES)
                .auto_date_header(false);
            server.serve_connection(stream, service).with_upgrades().await
        }
        HttpVersion::Http2 => {
            let mut server = http2::Builder::new(TokioExecutor::new());
            server
                .initial_stream_window_size(HTTP2_STREAM_WINDOW)
                .initial_connection_window_size(HTTP2_CONNECTION_WINDOW)
                .max_concurrent_streams(MAX_HTTP2_STREAMS)
                .max_header_list_size(MAX_HEAD_BYTES as u32)
                .auto_date_header(false);
            server.serve_connection(stream, service).await
        }
    };
}
