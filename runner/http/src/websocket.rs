//! A WebSocket after its handshake: bytes both ways, unread.

use std::time::Duration;

use actix_web::http::Version as HttpVersion;
use actix_web::{HttpRequest, web};
use bytes::BytesMut;
use futures_util::StreamExt;
use hearth_pool::Reply;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::response_body::{Cut, Outlet};

const PIECE: usize = 16 << 10;
/// For the function to close its end after the caller has. If it does not, its sandbox is not used again.
const CLOSING_TIMEOUT: Duration = Duration::from_millis(250);

/// Exactly the requests whose payload actix turns into the raw connection.
pub fn is_asked(request: &HttpRequest) -> bool {
    let headers = request.headers();
    let has_body =
        headers.contains_key("transfer-encoding") || headers.get("content-length").is_some_and(|length| length != "0");
    request.version() == HttpVersion::HTTP_11
        && request.head().upgrade()
        && headers.get_all("upgrade").any(|kind| kind.as_bytes().trim_ascii().eq_ignore_ascii_case(b"websocket"))
        && !has_body
}

/// `reply` holds the room in the sandbox.
pub async fn relay(upgrade: OnUpgrade, mut reply: Reply, mut caller: web::Payload, outlet: Outlet) -> Result<(), Cut> {
    let broke = |error: &dyn std::error::Error| Cut::Function(error.to_string());
    let (mut from_function, mut to_function) =
        tokio::io::split(TokioIo::new(upgrade.await.map_err(|error| broke(&error))?));
    let activity = Notify::new();
    let inward = async {
        // A function that has stopped reading may still have its last words to say.
        while let Some(Ok(piece)) = caller.next().await {
            let _ = to_function.write_all(&piece).await;
            activity.notify_one();
        }
        let _ = to_function.shutdown().await;
        tokio::time::sleep(CLOSING_TIMEOUT).await;
    };
    let outward = async {
        let mut piece = BytesMut::with_capacity(PIECE);
        while from_function.read_buf(&mut piece).await.map_err(|error| broke(&error))? > 0 {
            match outlet.send(Some(piece.split().freeze())).await {
                Err(cut) if !outlet.has_caller_left() => return Err(cut),
                _ => activity.notify_one(),
            }
            piece.reserve(PIECE);
        }
        Ok(())
    };
    let silence = async { while timeout(outlet.timeout, activity.notified()).await.is_ok() {} };
    let departure = async {
        outlet.caller_left().await;
        tokio::time::sleep(CLOSING_TIMEOUT).await;
    };
    tokio::select! {
        biased;
        closed = outward => closed?,
        () = reply.eviction() => return Err(Cut::evicted()),
        () = inward => return Err(Cut::Caller),
        () = departure => return Err(Cut::Caller),
        () = silence => {
            let waited = humantime::format_duration(outlet.timeout);
            return Err(Cut::Function(format!("the WebSocket was silent both ways for {waited}; send pings, or raise `timeout`")));
        }
    }
    reply.complete();
    outlet.send(None).await
}
