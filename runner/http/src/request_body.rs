//! Reads a request's body within a limit on its size and a limit on how slowly it may arrive.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use actix_web::{HttpRequest, web};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use hearth_engine::error::{Code, Error, Result};
use hearth_pool::format_size;
use tokio::time::{Instant, timeout};

use crate::body_memory::Reservation;
use crate::headers;

/// A caller may always stall for this long. A short `timeout` is meant for the function, and not for its caller's
/// network.
pub const MIN_CALLER_TIMEOUT: Duration = Duration::from_secs(10);
/// Each byte earns its caller this much more time, so a body must average 1000 bytes a second.
const TIME_PER_BYTE: Duration = Duration::from_millis(1);

/// Returns how long a caller may stall, given the function's `timeout`.
pub fn caller_timeout(timeout: Duration) -> Duration {
    timeout.max(MIN_CALLER_TIMEOUT)
}

/// Reads a request's body chunk by chunk, and fails if the body is too large or too slow.
pub struct BodyReader {
    payload: web::Payload,
    content_length: Option<u64>,
    is_chunked: bool,
    received_bytes: u64,
    max_bytes: u64,
    /// The words that end the error message for a body that is too large, and say which limit applies.
    limit_name: &'static str,
    /// The longest that the caller may stall.
    timeout: Duration,
    /// How much longer the caller may stall. Waiting uses this up, and each byte earns some back, up to `timeout`.
    time_left: Duration,
    rate_check: RateCheck,
}

/// Turns off a [`BodyReader`]'s check that the body arrives fast enough, even while another task is reading.
#[derive(Clone)]
pub struct RateCheck {
    is_enabled: Rc<Cell<bool>>,
}

impl RateCheck {
    pub fn disable(&self) {
        self.is_enabled.set(false);
    }
}

impl BodyReader {
    /// Returns a reader of at most `max_bytes`. The caller may stall for `timeout`, or for [`MIN_CALLER_TIMEOUT`] if
    /// that is longer.
    pub fn new(request: &HttpRequest, payload: web::Payload, max_bytes: u64, timeout: Duration) -> Self {
        let timeout = caller_timeout(timeout);
        Self {
            payload,
            content_length: headers::content_length(request),
            is_chunked: headers::is_chunked(request),
            received_bytes: 0,
            max_bytes,
            limit_name: "(`limits.body`)",
            timeout,
            time_left: timeout,
            rate_check: RateCheck { is_enabled: Rc::new(Cell::new(true)) },
        }
    }

    /// Names the size limit for error messages, if it is not `limits.body`. The name follows the words "the limit".
    pub fn bounded_by(self, limit_name: &'static str) -> Self {
        Self { limit_name, ..self }
    }

    pub fn content_length(&self) -> Option<u64> {
        self.content_length
    }

    /// Returns whether the request's headers say that it has a body, even an empty one.
    pub fn is_declared(&self) -> bool {
        self.is_chunked || self.content_length.is_some()
    }

    pub fn rate_check(&self) -> RateCheck {
        self.rate_check.clone()
    }

    /// Fails if the body's `Content-Length` is over the limit.
    pub fn check_length(&self) -> Result<()> {
        match self.content_length {
            Some(length) if length > self.max_bytes => Err(self.too_large()),
            _ => Ok(()),
        }
    }

    /// Returns the next chunk, or `None` at the end of the body. This is cancel safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.check_length()?;

        let began = Instant::now();
        let chunk = match timeout(self.time_left, self.payload.next()).await {
            Ok(chunk) => chunk,
            Err(_) if self.rate_check.is_enabled.get() => return Err(self.too_slow()),
            Err(_) => self.payload.next().await,
        };
        let chunk = chunk
            .transpose()
            .map_err(|error| Code::Invalid.because(format!("the request's body broke off: {error}")))?;

        let chunk_bytes = chunk.as_ref().map_or(0, Bytes::len);
        let unused_time = self.time_left.saturating_sub(began.elapsed());
        let earned_time = TIME_PER_BYTE * chunk_bytes as u32;
        self.time_left = self.timeout.min(unused_time + earned_time);

        self.received_bytes += chunk_bytes as u64;
        if self.received_bytes > self.max_bytes {
            return Err(self.too_large());
        }
        Ok(chunk)
    }

    /// Reads the whole body into memory, and grows `reservation` to cover it.
    pub async fn collect(mut self, reservation: &Reservation) -> Result<Bytes> {
        let mut body = BytesMut::new();
        while let Some(chunk) = self.next().await? {
            reservation.resize(body.len() + chunk.len())?;
            body.extend_from_slice(&chunk);
        }
        Ok(body.freeze())
    }

    fn too_large(&self) -> Error {
        let limit = format_size(self.max_bytes);
        Code::TooLarge.because(format!("the request's body is larger than {limit}, the limit {}", self.limit_name))
    }

    fn too_slow(&self) -> Error {
        let behind = humantime::format_duration(self.timeout);
        Code::Timeout.because(format!("the request's body stalled, or fell {behind} behind 1 kB a second"))
    }
}
