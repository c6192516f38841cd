//! Applies a [`Redactor`] to a response's head, body and trailers, while the body streams.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::{Body as _, Frame};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap};
use tokio::time::timeout;

use super::{Input, Redactor};
use crate::headers;
use crate::mitm::{self, Body, BodyError};
use crate::refusal::Refusal;

/// A body of up to this size is buffered, so that it can be sent with a `Content-Length`.
const MAX_BUFFERED_BYTES: u64 = 64 << 10;
/// A small body that takes longer than this to arrive is streamed after all.
const BUFFERING_TIMEOUT: Duration = Duration::from_millis(250);
/// The most held bytes that are sent anyway when a body stalls, although they may begin a secret. Many messages in a
/// stream happen to end as a secret begins, and their reader must not have to wait for the next message.
const MAX_RELEASED_BYTES: usize = 3;
/// How long a body must stall before held bytes are released.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);

type FrameResult = Result<Frame<Bytes>, BodyError>;

impl Redactor {
    /// Returns the response, decompressed and with its secrets replaced. Call this before the hop-by-hop headers are
    /// removed, because it reads `Transfer-Encoding`.
    pub async fn redact_response(self, mut response: Response<Body>) -> Result<Response<Body>, Refusal> {
        // The server's own reason phrase could contain a secret.
        response.extensions_mut().remove::<ReasonPhrase>();
        if response.body().is_end_stream() {
            self.redact_headers(response.headers_mut());
            return Ok(response);
        }

        let is_small = response.body().size_hint().exact().is_some_and(|bytes| bytes <= MAX_BUFFERED_BYTES);
        let (mut head, body) = decompress(response)?.into_parts();
        self.redact_headers(&mut head.headers);

        let redacted = RedactedBody { redactor: self, source: Some(body), trailers: None };
        let mut frames = Box::pin(redacted.into_stream());
        let mut buffer = Buffer::default();
        if is_small {
            match timeout(BUFFERING_TIMEOUT, buffer.fill(&mut frames)).await {
                Ok(Err(error)) => return Err(Refusal::broken_body(&error)),
                Ok(Ok(())) if buffer.is_whole_body => return Ok(Response::from_parts(head, buffer.data.into())),
                Ok(Ok(())) | Err(_) => {}
            }
        }
        let all_frames = stream::iter(buffer.into_frames()).chain(frames);
        Ok(Response::from_parts(head, StreamBody::new(all_frames).into()))
    }
}

/// Undoes a response's compression. Fails if the body is encoded in a way that would hide a secret from the search.
fn decompress(mut response: Response<Body>) -> Result<Response<Body>, Refusal> {
    let unsearchable =
        || Refusal::no_response("the response is in a coding that the gateway cannot search for secrets");

    let headers = response.headers_mut();
    let has_transfer_coding =
        headers::items(headers, header::TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"));
    if has_transfer_coding || headers::items(headers, header::CONTENT_ENCODING).count() > 1 {
        return Err(unsearchable());
    }
    // Redaction changes the length. The header must go before decoding, which skips a body that claims to be empty.
    headers.remove(header::CONTENT_LENGTH);
    mitm::decode_response(response).map_err(|_| unsearchable())
}

/// The start of a redacted body, which is read before the response's head is sent.
#[derive(Default)]
struct Buffer {
    data: Vec<u8>,
    trailers: Option<Frame<Bytes>>,
    /// Whether the body has ended without trailers, so that `data` is all there is to send.
    is_whole_body: bool,
}

impl Buffer {
    /// Reads until the body ends, has trailers or proves too large. Cancelling this loses no frame.
    async fn fill(&mut self, frames: &mut (impl Stream<Item = FrameResult> + Unpin)) -> Result<(), BodyError> {
        while self.data.len() as u64 <= MAX_BUFFERED_BYTES && self.trailers.is_none() {
            let Some(frame) = frames.next().await else {
                self.is_whole_body = true;
                break;
            };
            match frame?.into_data() {
                Ok(chunk) => self.data.extend_from_slice(&chunk),
                Err(trailers) => self.trailers = Some(trailers),
            }
        }
        Ok(())
    }

    fn into_frames(self) -> impl Iterator<Item = FrameResult> {
        let data = if self.data.is_empty() { None } else { Some(Frame::data(self.data.into())) };
        data.into_iter().chain(self.trailers).map(Ok)
    }
}

/// A body whose frames are redacted as they are read.
struct RedactedBody {
    redactor: Redactor,
    /// The upstream's body, or `None` once it has ended or failed.
    source: Option<Body>,
    /// The trailers, which wait here until the last data has been sent.
    trailers: Option<HeaderMap>,
}

impl RedactedBody {
    fn into_stream(self) -> impl Stream<Item = FrameResult> {
        let frames = stream::unfold(self, async |mut body| {
            let frame = body.next_frame().await?;
            Some((frame, body))
        });
        frames.fuse()
    }

    async fn next_frame(&mut self) -> Option<FrameResult> {
        while self.source.is_some() {
            match self.next_chunk().await {
                Ok(chunk) if chunk.is_empty() => {}
                Ok(chunk) => return Some(Ok(Frame::data(chunk))),
                Err(error) => {
                    self.source = None;
                    return Some(Err(error));
                }
            }
        }

        let mut trailers = self.trailers.take()?;
        self.redactor.redact_headers(&mut trailers);
        Some(Ok(Frame::trailers(trailers)))
    }

    /// Waits for the source's next frame or for a stall, and returns the bytes that can then be sent, if any.
    async fn next_chunk(&mut self) -> Result<Bytes, BodyError> {
        let Some(source) = &mut self.source else { return Ok(Bytes::new()) };

        let held = self.redactor.held.len();
        let may_release = self.redactor.released < held && held <= MAX_RELEASED_BYTES;
        let frame = if may_release {
            match timeout(STALL_TIMEOUT, source.frame()).await {
                Ok(frame) => frame,
                Err(_) => return Ok(self.redactor.release_held()),
            }
        } else {
            source.frame().await
        };

        if let Some(frame) = frame {
            match frame?.into_data() {
                Ok(chunk) => return Ok(self.redactor.feed(&chunk, Input::Partial)),
                Err(frame) => self.trailers = frame.into_trailers().ok(),
            }
        }
        self.source = None;
        Ok(self.redactor.feed(b"", Input::Complete))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::redact::tests::redactor;

    #[tokio::test(start_paused = true)]
    async fn a_stalled_stream_gives_up_only_a_secrets_first_bytes() {
        let slow_chunks = stream::iter(["yes", " sk-", "sec", "ret, sk-se", "cret"]).then(async |chunk| {
            tokio::time::sleep(STALL_TIMEOUT * 4).await;
            Ok::<_, BodyError>(Bytes::from(chunk))
        });
        let response = Response::new(Body::from_stream(slow_chunks));

        let redacted = redactor(&["sk-secret"]).redact_response(response).await.unwrap();
        let chunks: Vec<_> = redacted.into_body().into_data_stream().map(Result::unwrap).collect().await;
        assert_eq!(chunks, ["ye", "s", " ", "sk-", "<9>, ", "<9>"]);
    }
}
