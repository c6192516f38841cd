//! The Connect protocol, with JSON and no compression.

use std::pin::pin;
use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::{HttpMessage, HttpRequest, HttpResponse, ResponseError, web};
use bytes::{Buf, Bytes, BytesMut};
use hearth_engine::error::Code;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::super::{large_json_body, work};
use super::data_plane::Call;
use super::{Fault, Result};
use crate::body_memory::Reservation;
use crate::headers;
use crate::request_body::Incoming;
use crate::response_body::{Cut, Outlet, Relayed};

const STREAMED: &str = "application/connect+json";
const MAX_MESSAGE: usize = 32 << 20;
/// A frame's flags (1 byte), and its length (4, big-endian).
const FRAME_HEAD: usize = 5;
const IS_LAST: u8 = 2;

fn number(request: &HttpRequest, name: &str) -> Option<u64> {
    request.headers().get(name)?.to_str().ok()?.parse::<u32>().ok().map(u64::from).filter(|&number| number > 0)
}

pub fn timeout(request: &HttpRequest) -> Option<Duration> {
    number(request, "connect-timeout-ms").map(Duration::from_millis)
}

pub fn late() -> Fault {
    Code::Timeout.because("the time ran out").into()
}

pub async fn unary<T: DeserializeOwned>(call: &Call, payload: web::Payload) -> Result<T> {
    if call.request.content_type() != "application/json" {
        return Err(Fault::not_built("any codec but JSON"));
    }
    Ok(large_json_body(&call.request, payload, MAX_MESSAGE as u64, &call.reservation).await?)
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

/// A stream of one message.
pub fn single(message: &Value) -> HttpResponse {
    HttpResponse::Ok().content_type(STREAMED).body([frame(0, message), frame(IS_LAST, &json!({}))].concat())
}

/// A stream has its error in its last frame.
pub fn conclude(request: &HttpRequest, outcome: Result<HttpResponse>) -> HttpResponse {
    outcome.unwrap_or_else(|fault| match request.content_type() {
        STREAMED => {
            HttpResponse::Ok().content_type(STREAMED).body(frame(IS_LAST, &json!({"error": fault.for_connect()})))
        }
        _ => HttpResponse::build(fault.status_code()).json(fault.for_connect()),
    })
}

/// The messages of a request's stream.
pub struct Messages<'a> {
    body: Incoming,
    unread: BytesMut,
    reservation: &'a Reservation,
}

impl<'a> Messages<'a> {
    pub fn new(call: &'a Call, payload: web::Payload) -> Result<Self> {
        let request = &call.request;
        if request.content_type() != STREAMED {
            return Err(Fault::not_built("any codec but JSON"));
        }
        let timeout = timeout(request).unwrap_or(Duration::from_secs(86_400));
        Ok(Self {
            body: Incoming::new(request, payload, u64::MAX, timeout),
            unread: BytesMut::new(),
            reservation: &call.reservation,
        })
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let wrong = |cause: &dyn std::fmt::Display| Code::Invalid.because(format!("a message is wrong: {cause}"));
        loop {
            if let Some(&[flags, ref length @ ..]) = self.unread.first_chunk::<FRAME_HEAD>() {
                let length = u32::from_be_bytes(*length) as usize;
                if flags != 0 || length > MAX_MESSAGE {
                    return Err(wrong(&"it is compressed, or over 32 MiB").into());
                } else if self.unread.len() >= FRAME_HEAD + length {
                    self.unread.advance(FRAME_HEAD);
                    return Ok(Some(
                        serde_json::from_slice(&self.unread.split_to(length)).map_err(|error| wrong(&error))?,
                    ));
                }
            }
            match self.body.next().await? {
                Some(piece) => {
                    self.reservation.resize(self.unread.len() + piece.len())?;
                    self.unread.extend_from_slice(&piece);
                }
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(wrong(&"it is cut off").into()),
            }
        }
    }

    pub async fn only<T: DeserializeOwned>(call: &'a Call, payload: web::Payload) -> Result<T> {
        let mut messages = Self::new(call, payload)?;
        match (messages.next().await?, messages.next::<Value>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Code::Invalid.because("this call takes one message").into()),
        }
    }
}

/// Sends `first`, and then what `next` gives until that is `None`. `keepalive` fills the silences.
pub fn stream(
    request: &HttpRequest,
    [first, keepalive]: [Value; 2],
    mut next: impl AsyncFnMut() -> Result<Option<Value>> + 'static,
) -> HttpResponse {
    let silence = Duration::from_secs(number(request, "keepalive-ping-interval").unwrap_or(50));
    let span = timeout(request);
    let fill = async move |outlet: Outlet| {
        let mut message = Ok(Some(first));
        let mut deadline = pin!(sleep(span.unwrap_or_default()));
        while let Ok(Some(told)) = &message {
            outlet.send(Some(frame(0, told))).await?;
            let mut coming = pin!(next());
            message = loop {
                tokio::select! {
                    biased;
                    () = &mut deadline, if span.is_some() => break Err(late()),
                    message = &mut coming => break message,
                    () = outlet.caller_left() => return Err(Cut::Caller),
                    () = sleep(silence) => outlet.send(Some(frame(0, &keepalive))).await?,
                }
            };
        }
        let last = message.map_or_else(|fault| json!({"error": fault.for_connect()}), |_| json!({}));
        outlet.send(Some(frame(IS_LAST, &last))).await?;
        outlet.send(None).await
    };
    let body = Relayed::spawn(BodySize::Stream, work::TIMEOUT, fill, |_| {});
    let mut response = HttpResponse::Ok().content_type(STREAMED).body(body);
    headers::frame_for(request, &mut response);
    response
}
