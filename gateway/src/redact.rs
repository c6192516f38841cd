//! Takes secrets out of a response, and puts their placeholders there.

use std::time::Duration;

use async_compression::tokio::bufread::GzipDecoder;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hudsucker::Body;
use hyper::Response;
use hyper::body::{Body as _, Frame};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use memchr::memmem;
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::headers;
use crate::refusal::Refusal;

/// A body of up to this size keeps a `Content-Length`, if it all comes within `MOMENT`.
const MAX_SIZED: u64 = 64 << 10;
const MOMENT: Duration = Duration::from_millis(250);
/// Many a message ends as a secret begins, and its reader must not wait for the next. So after `MOMENT`, this many bytes
/// go on although they may be a secret's first.
const MAX_RELEASED: usize = 3;

#[derive(Default)]
pub(crate) struct Redactor {
    /// Each secret, with what stands for it.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The end of the stream so far, which may be the start of a secret.
    held: Vec<u8>,
    /// How many of those bytes have gone on all the same.
    released: usize,
}

impl Redactor {
    pub fn add(&mut self, secret: &str, placeholder: &str) {
        // A server reads a header without the spaces round it.
        let [secret, placeholder] = [secret, placeholder].map(|text| text.trim().as_bytes().to_vec());
        if !secret.is_empty() && !self.pairs.iter().any(|(known, _)| *known == secret) {
            self.pairs.push((secret, placeholder));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// Where, from `from` on, the rest of `text` could be the start of a secret.
    fn open_end(&self, text: &[u8], from: usize) -> usize {
        let of_one = |(secret, _): &(Vec<u8>, Vec<u8>)| {
            let earliest = from.max((text.len() + 1).saturating_sub(secret.len()));
            (earliest..text.len()).find(|&at| secret.starts_with(&text[at..]))
        };
        self.pairs.iter().filter_map(of_one).min().unwrap_or(text.len())
    }

    /// Returns the redacted text but for its first `skipped` bytes, and where its open end begins.
    fn replace(&self, text: &[u8], skipped: usize, is_last: bool) -> (Vec<u8>, usize) {
        let open_end = |from| if is_last { text.len() } else { self.open_end(text, from) };
        let find = |secret: &[u8], from: usize| memmem::find(&text[from..], secret).map(|at| from + at);
        let mut found: Vec<_> = self.pairs.iter().map(|(secret, _)| find(secret, 0)).collect();
        let mut out = Vec::with_capacity(text.len());
        let mut from = 0;
        let mut end = open_end(0);
        loop {
            let places =
                found.iter().zip(&self.pairs).filter_map(|(at, pair)| Some((at.filter(|&at| at < end)?, pair)));
            let next = places.min_by_key(|(at, (secret, _))| (*at, std::cmp::Reverse(secret.len())));
            out.extend_from_slice(text.get(from.max(skipped)..next.map_or(end, |(at, _)| at)).unwrap_or_default());
            let Some((at, (secret, placeholder))) = next else { return (out, end) };
            out.extend_from_slice(placeholder);
            from = at + secret.len();
            end = if end < from { open_end(from) } else { end };
            for (at, (secret, _)) in found.iter_mut().zip(&self.pairs).filter(|(at, _)| at.is_some_and(|at| at < from))
            {
                *at = find(secret, from);
            }
        }
    }

    fn feed(&mut self, piece: &[u8], is_last: bool) -> Bytes {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(piece);
        let (out, end) = self.replace(&text, self.released, is_last);
        (self.held, self.released) = (text[end..].to_vec(), self.released.saturating_sub(end));
        out.into()
    }

    fn release(&mut self) -> Bytes {
        Bytes::copy_from_slice(&self.held[std::mem::replace(&mut self.released, self.held.len())..])
    }

    fn clean(&self, headers: &mut HeaderMap) {
        let lowered: Vec<_> = self.pairs.iter().map(|(secret, _)| secret.to_ascii_lowercase()).collect();
        let is_telling =
            |name: &&header::HeaderName| lowered.iter().any(|secret| memmem::find(name.as_ref(), secret).is_some());
        for name in headers.keys().filter(is_telling).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            if self.pairs.iter().any(|(secret, _)| memmem::find(value.as_bytes(), secret).is_some()) {
                *value = HeaderValue::try_from(self.replace(value.as_bytes(), 0, true).0)
                    .unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    /// The response still has its hop-by-hop headers.
    pub async fn apply(self, mut response: Response<Body>) -> Result<Response<Body>, Refusal> {
        response.extensions_mut().remove::<ReasonPhrase>();
        if response.body().is_end_stream() {
            self.clean(response.headers_mut());
            return Ok(response);
        }
        let unreadable = || Refusal::failed("the response is in a coding that the gateway cannot search for secrets");
        let headers = response.headers_mut();
        if headers::items(headers, header::TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
            || headers::items(headers, header::CONTENT_ENCODING).count() > 1
        {
            return Err(unreadable());
        }
        // Before decoding, which takes a length of 0 at its word.
        headers.remove(header::CONTENT_LENGTH);
        let is_small = response.body().size_hint().exact().is_some_and(|bytes| bytes <= MAX_SIZED);
        let (mut head, body) = decode(response).map_err(|_| unreadable())?.into_parts();
        self.clean(&mut head.headers);

        let mut frames =
            Box::pin(stream::unfold(Flow { redactor: self, body: Some(body), trailers: None }, Flow::next).fuse());
        let mut ahead = Vec::new();
        let mut last = None;
        // Returns whether there is no more.
        let read_ahead = async {
            while ahead.len() as u64 <= MAX_SIZED && last.is_none() {
                match frames.next().await.transpose()?.map(Frame::into_data) {
                    Some(Ok(piece)) => ahead.extend_from_slice(&piece),
                    Some(Err(trailers)) => last = Some(trailers),
                    None => return Ok(true),
                }
            }
            Ok(false)
        };
        if is_small
            && timeout(MOMENT, read_ahead).await.unwrap_or(Ok(false)).map_err(|error| Refusal::broken(&error))?
        {
            return Ok(Response::from_parts(head, ahead.into()));
        }
        let first = (!ahead.is_empty()).then(|| Frame::data(ahead.into())).into_iter().chain(last).map(Ok);
        Ok(Response::from_parts(head, StreamBody::new(stream::iter(first).chain(frames)).into()))
    }
}

/// hudsucker would stop after the first of gzip's members, and lose the rest.
fn decode(mut response: Response<Body>) -> Result<Response<Body>, hudsucker::Error> {
    if !["gzip", "x-gzip"].iter().any(|name| headers::lists(response.headers(), header::CONTENT_ENCODING, name)) {
        return hudsucker::decode_response(response);
    }
    response.headers_mut().remove(header::CONTENT_ENCODING);
    Ok(response.map(|body| {
        let mut decoder = GzipDecoder::new(StreamReader::new(body.map_err(std::io::Error::other).into_data_stream()));
        decoder.multiple_members(true);
        Body::from_stream(ReaderStream::new(decoder))
    }))
}

struct Flow {
    redactor: Redactor,
    /// Until it has ended.
    body: Option<Body>,
    trailers: Option<HeaderMap>,
}

impl Flow {
    async fn next(mut self) -> Option<(Result<Frame<Bytes>, hudsucker::Error>, Self)> {
        while let Some(body) = &mut self.body {
            let may_release = (self.redactor.released + 1..=MAX_RELEASED).contains(&self.redactor.held.len());
            let frame = if may_release { timeout(MOMENT, body.frame()).await } else { Ok(body.frame().await) };
            let piece = match frame.map(|frame| frame.transpose().map(|frame| frame.map(Frame::into_data))) {
                Err(_) => self.redactor.release(),
                Ok(Err(error)) => return Some((Err(error), Self { body: None, ..self })),
                Ok(Ok(Some(Ok(piece)))) => self.redactor.feed(&piece, false),
                Ok(Ok(last)) => {
                    (self.body, self.trailers) = (None, last.and_then(|frame| frame.err()?.into_trailers().ok()));
                    self.redactor.feed(b"", true)
                }
            };
            if !piece.is_empty() {
                return Some((Ok(Frame::data(piece)), self));
            }
        }
        let mut trailers = self.trailers.take()?;
        self.redactor.clean(&mut trailers);
        Some((Ok(Frame::trailers(trailers)), self))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn redactor(secrets: &[impl AsRef<str>]) -> Redactor {
        let mut redactor = Redactor::default();
        secrets.iter().for_each(|secret| redactor.add(secret.as_ref(), &format!("<{}>", secret.as_ref().len())));
        redactor
    }

    proptest! {
        #[test]
        fn no_cut_of_the_stream_changes_what_comes_out(
            secrets in prop::collection::vec("[ab]{1,6}", 1..4),
            pieces in prop::collection::vec("[abc]{0,7}", 0..12),
        ) {
            let mut streaming = redactor(&secrets);
            let mut out: Vec<u8> = pieces.iter().flat_map(|piece| streaming.feed(piece.as_bytes(), false)).collect();
            out.extend(streaming.feed(b"", true));
            prop_assert_eq!(&out, &redactor(&secrets).feed(pieces.concat().as_bytes(), true));
            prop_assert!(secrets.iter().all(|secret| memmem::find(&out, secret.as_bytes()).is_none()));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_stream_gives_up_only_a_secrets_first_bytes() {
        let pieces = stream::iter(["yes", " sk-", "sec", "ret, sk-se", "cret"]).then(async |piece| {
            tokio::time::sleep(MOMENT * 4).await;
            Ok::<_, hudsucker::Error>(Bytes::from(piece))
        });
        let response = redactor(&["sk-secret"]).apply(Response::new(Body::from_stream(pieces))).await.unwrap();
        let out: Vec<_> = response.into_body().into_data_stream().map(Result::unwrap).collect().await;
        assert_eq!(out, ["ye", "s", " ", "sk-", "<9>, ", "<9>"]);
    }
}
